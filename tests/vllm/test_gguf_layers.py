from functools import partial
from unittest.mock import patch

import pytest
import torch
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.linear import MergedColumnParallelLinear, QKVParallelLinear, RowParallelLinear
from vllm.model_executor.model_loader import get_model

import ferrule
from ferrule import QuantType
from ferrule.vllm.gguf.block_tensor import BlockTensor
from ferrule.vllm.gguf.loader import FerruleGgufConfig
from ferrule.vllm.gguf.store import Store
from oracles import relative_error
from tiny_models import original_model, write_gguf


def retyped(types):
    def edit(metadata, tensors):
        for name, qtype in types.items():
            values = ferrule.dequantize(*tensors[name])
            tensors[name] = (values.half() if qtype == QuantType.F16 else ferrule.quantize(values, qtype)), qtype

    return edit


def result_of(output):
    """In vLLM's own models, a linear layer returns its bias too."""
    return output[0] if isinstance(output, tuple) else output


@pytest.fixture
def load(configure, tmp_path):
    def both(architecture, qtype=QuantType.Q8_0, edit=lambda *_: None, **overrides):
        original = original_model(architecture, **overrides)
        path = write_gguf(tmp_path / "m.gguf", original, architecture, qtype, edit)
        config = configure(original, model=str(path))
        return get_model(vllm_config=config), original, config

    return both


@pytest.mark.parametrize("backend", ["cpu", "sycl"])
@pytest.mark.parametrize("is_known", [True, False])
def test_a_llama_with_parts_of_three_types(load, monkeypatch, backend, is_known):
    if not is_known:
        monkeypatch.setattr("ferrule.vllm.gguf.loader.ARCHITECTURES", ())
    types = {"blk.0.attn_k.weight": QuantType.Q5_1, "blk.0.attn_v.weight": QuantType.F16}
    x, ids = torch.randn(5, 64), torch.tensor([0, 263, 7])
    with ferrule.use_backend(backend):
        model, original, _ = load("llama", edit=retyped(types), attention_bias=True)
        layer, original_layer = model.model.layers[0], original.model.layers[0]
        with ferrule.trace() as calls:
            parts = result_of(layer.self_attn.qkv_proj(x)).split([64, 32, 32], 1)
        assert [(call.op, call.backend) for call in calls] == [("quantized_matmul", backend)] * 3
        for name, part in zip("qkv", parts, strict=True):
            assert relative_error(part, getattr(original_layer.self_attn, f"{name}_proj")(x)) < 0.06
        assert (
            relative_error(
                result_of(layer.mlp.down_proj(torch.ones(1, 96))), original_layer.mlp.down_proj(torch.ones(1, 96))
            )
            < 0.02
        )
        assert relative_error(model.embed_input_ids(ids), original.model.embed_tokens(ids)) < 0.01
        assert relative_error(model.compute_logits(x), original.lm_head(x)) < 0.02


@pytest.mark.parametrize("qtype", [QuantType.Q8_0, QuantType.F16])
def test_a_tied_head(load, qtype):
    model, original, _ = load("qwen3", qtype)
    x = torch.randn(5, 64)
    assert relative_error(model.compute_logits(x), original.lm_head(x)) < 0.02


@pytest.mark.parametrize("backend", ["cpu", "sycl"])
def test_experts_whose_projections_differ_in_type(load, backend):
    types = {"blk.0.ffn_gate_exps.weight": QuantType.F16, "blk.0.ffn_down_exps.weight": QuantType.Q5_1}
    x, ids, weights = torch.randn(5, 64), torch.rand(5, 4).argsort()[:, :2], torch.rand(5, 2)
    with ferrule.use_backend(backend):
        model, original, config = load("qwen3moe", edit=retyped(types))
        with set_forward_context(None, config):
            got = model.model.layers[0].mlp.experts.routed_experts.forward_modular(x, weights, ids.int())
    assert relative_error(got, original.model.layers[0].mlp.experts(x, ids, weights)) < 0.06


def test_experts_with_a_clamped_activation_are_refused(load):
    experts = load("qwen3moe")[0].model.layers[0].mlp.experts.routed_experts
    experts.swiglu_limit = 7.0
    with pytest.raises(ValueError, match="the activation has a limit"):
        experts.quant_method.process_weights_after_loading(experts)


def test_a_missing_matrix_is_named(load):
    with pytest.raises(ValueError, match=r"m\.gguf: it lacks the tensor blk\.1\.ffn_up\.weight"):
        load("llama", edit=lambda _, tensors: tensors.pop("blk.1.ffn_up.weight"))


def loaded(kind, *sizes, data, qtype, rank=0, ranks=1):
    """A layer that vLLM's own code has filled, as that of one rank."""
    config = FerruleGgufConfig()
    with (
        patch.object(linear, "get_tensor_model_parallel_rank", lambda: rank),
        patch.object(linear, "get_tensor_model_parallel_world_size", lambda: ranks),
    ):
        layer = kind(*sizes, bias=False, quant_config=config, prefix="w")
    shape = ferrule.dequantize(data, qtype).shape
    layer.weight.weight_loader(layer.weight, BlockTensor.stored(config.store, shape, qtype, lambda: data))
    layer.quant_method.process_weights_after_loading(layer)
    ((matrix, _),) = layer.quant_method.matrices
    return matrix.unpack()


def test_cuts_keep_blocks_whole(configure):
    configure()
    data = ferrule.quantize(torch.randn(48, 768), "q4_k")
    load = partial(loaded, data=data, qtype=QuantType.Q4_K)
    assert torch.equal(load(RowParallelLinear, 768, 48, rank=1, ranks=3), data[:, 144:288])
    assert torch.equal(
        load(MergedColumnParallelLinear, 768, [32, 16], rank=1, ranks=2), data[[*range(16, 32), *range(40, 48)]]
    )
    # Four ranks share two key heads.
    assert torch.equal(
        load(QKVParallelLinear, 768, 6, 4, 2, rank=1, ranks=4), data[[*range(6, 12), *range(24, 30), *range(36, 42)]]
    )
    with pytest.raises(
        ValueError, match="w cannot be cut between the ranks: each would get 384 values of a row, and Q4_K"
    ):
        load(RowParallelLinear, 768, 48, ranks=2)


@pytest.mark.parametrize(
    ("change", "keeps_blocks"),
    [
        (lambda x: x.view(2, 3, 4, 64).transpose(0, 1).reshape(24, 64), True),
        (lambda x: x.T.contiguous().half().T, True),
        (lambda x: torch.cat(x.chunk(2)[::-1])[torch.arange(24).flip(0)], True),
        (lambda x: x.T.reshape(24, 64), False),
        (lambda x: x.view(24, 2, 32).transpose(1, 2).flatten(1), False),
        (lambda x: torch.cat((x[:, 7:], x[:, :7]), 1), False),
        (lambda x: x.clone().mul_(3) + 1, False),
    ],
)
def test_any_change_of_a_loader_gives_the_right_values(change, keeps_blocks):
    store, data = Store(), ferrule.quantize(torch.randn(24, 64), "q8_0")
    weight = BlockTensor.empty(store, (24, 64), torch.float32)
    assert not weight.is_loaded()
    weight.copy_(change(BlockTensor.stored(store, weight.shape, QuantType.Q8_0, lambda: data)))
    assert weight.is_loaded()
    assert [qtype for qtype, _ in weight.blocks()] == [QuantType.Q8_0 if keeps_blocks else QuantType.F32]
    torch.testing.assert_close(weight.floats(), change(ferrule.dequantize(data, "q8_0")).float(), rtol=1e-3, atol=0)
    with pytest.raises(ValueError, match="writes a part of a matrix's rows"):
        weight[:, :32] = 1
