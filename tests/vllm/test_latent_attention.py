"""vLLM's own `MLAAttention` and metadata over our back end, beside attention with all keys expanded."""

import inspect
from types import SimpleNamespace

import pytest
import torch
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention.mla_attention import MLAAttention
from vllm.model_executor.layers.linear import ColumnParallelLinear
from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8StaticTensorSym
from vllm.v1.attention.backends.mla.cpu_mla import CPUMLAImpl
from vllm.v1.attention.selector import get_attn_backend

import ferrule
from batches import batch_of, builder_of, spec_of
from ferrule.vllm.layers import selection
from oracles import relative_error
from tiny_models import original_model

SIZES = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
HEADS, PAGE, SCALE = 4, 16, 0.07
DRAFTS = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}


def layer_in(config, **options):
    projection = ColumnParallelLinear(512, HEADS * 256, bias=False)
    projection.weight.normal_(0, 512**-0.5)
    layer = MLAAttention(
        HEADS,
        SCALE,
        q_lora_rank=None,
        kv_b_proj=projection,
        cache_config=config.cache_config,
        prefix="0.attn",
        **SIZES | options,
    )
    projection.quant_method.process_weights_after_loading(projection)
    finish = layer.process_weights_after_loading  # Before vLLM 0.35, it takes the dtype.
    finish(*[torch.float32] * len(inspect.signature(finish).parameters))
    layer._k_scale.fill_(0.02)
    return layer


def expanded(layer, q, latents, k_rope):
    k_nope, v = (latents @ layer.kv_b_proj.weight.T).view(-1, HEADS, 256).split(128, 2)
    k = torch.cat((k_nope, k_rope.expand(-1, HEADS, -1)), 2)
    by_head = (each.transpose(0, 1).double() for each in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(*by_head, is_causal=True, scale=SCALE).transpose(0, 1)


@pytest.mark.parametrize("backend", ["cpu", "sycl"])
@pytest.mark.parametrize(("cache_dtype", "error"), [("auto", 1e-4), ("fp8", 0.06)])
def test_prefill_in_chunks_and_decode_with_drafts(configure, backend, cache_dtype, error):
    config = configure(original_model("deepseek_v2", **SIZES), kv_cache_dtype=cache_dtype, speculative_config=DRAFTS)
    layer = layer_in(config)
    spec = spec_of(layer, config)
    layer.kv_cache = torch.full((40, PAGE, 576), 127 if cache_dtype == "fp8" else torch.nan, dtype=spec.dtype)
    builder = builder_of(layer, "0.attn", config)
    builder.chunked_prefill_workspace_size = 3 * PAGE  # So that a context takes several chunks.
    table = torch.randperm(39).view(3, 13) + 1
    inputs = [(torch.randn(200, HEADS, 192), torch.randn(200, 512), torch.randn(200, 1, 64)) for _ in table]
    expected = [expanded(layer, *request) for request in inputs]

    done = [0, 0, 0]
    for counts in ([20, 110], [1, 70, 33], [4, 4, 9], [1, 1, 1], [30, 8, 60]):
        contexts = done[: len(counts)]
        new = [slice(context, context + count) for context, count in zip(contexts, counts, strict=True)]
        batch = batch_of(contexts, counts, table[: len(counts)], PAGE)
        given = [torch.cat([inputs[i][part][tokens] for i, tokens in enumerate(new)]) for part in range(3)]
        with (
            set_forward_context(
                {"0.attn": builder.build(0, batch)}, config, slot_mapping={"0.attn": batch.slot_mapping}
            ),
            ferrule.use_backend(backend),
            ferrule.trace() as calls,
        ):
            got = layer(*given, output_shape=(sum(counts), HEADS * 128))
        for i, part in enumerate(got.split(counts)):
            assert relative_error(part, expected[i][new[i]].flatten(1)) < error
        assert ("mla_decode" in {call.op for call in calls}) == (counts[0] <= 4)
        done[: len(counts)] = [tokens.stop for tokens in new]


def test_queries_may_come_joined_and_results_are_never_quantised(configure):
    layer = layer_in(configure(original_model("deepseek_v2", **SIZES)))
    q, cache = torch.randn(1, HEADS, 576), torch.randn(1, PAGE, 576)
    metadata = SimpleNamespace(decode=SimpleNamespace(block_table=torch.tensor([[0]]), seq_lens=torch.tensor([1])))
    for queries in (q, q.split(512, -1)):
        result, _ = layer.impl.forward_mqa(queries, cache, metadata, layer)
        torch.testing.assert_close(result, cache[:, :1, :512].expand(1, HEADS, 512))
    assert not layer.impl.fused_output_quant_supported(kFp8StaticTensorSym)


def test_vllm_keeps_a_back_end_that_is_asked_for_or_that_we_lack(configure):
    original = original_model("deepseek_v2", **SIZES)
    configure(original, attention_backend="FERRULE_MLA")
    assert get_attn_backend(576, torch.float32, "auto", use_mla=True).get_name() == "FERRULE_MLA"
    assert get_attn_backend(576, torch.float32, "auto", use_mla=True, has_sink=True).get_name() != "FERRULE_MLA"
    configure(original, attention_backend="CPU_MLA")
    assert get_attn_backend(576, torch.float32, "auto", use_mla=True).get_name() == "CPU_MLA"


def test_a_sliding_window_is_left_to_vllm(configure, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: False)
    chosen = []
    monkeypatch.setattr(CPUMLAImpl, "__init__", lambda impl, **named: chosen.append(named["sliding_window"]) or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        layer_in(configure(original_model("deepseek_v2", **SIZES)), sliding_window=32)
    assert chosen == [32]


def test_where_vllm_may_be_faster_ours_must_be_asked_for(configure, monkeypatch):
    monkeypatch.setattr(selection, "slower_reason", lambda part: "it is faster")
    original = original_model("deepseek_v2", **SIZES)
    configure(original)
    assert get_attn_backend(320, torch.float16, "auto", use_mla=True).get_name() != "FERRULE_MLA"
    configure(original, attention_backend="FERRULE_MLA")
    assert get_attn_backend(320, torch.float16, "auto", use_mla=True).get_name() == "FERRULE_MLA"
