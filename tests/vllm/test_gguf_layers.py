import pytest
import torch
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.linear import MergedColumnParallelLinear
from vllm.model_executor.model_loader import get_model

import ferrule
from ferrule import QuantType
from ferrule.vllm.gguf.cuts import own_columns, own_rows
from ferrule.vllm.gguf.loader import FerruleGgufConfig
from oracles import relative_error
from tiny_models import original_model, write_gguf


def retyped(types):
    def edit(metadata, tensors):
        for name, qtype in types.items():
            values = ferrule.dequantize(*tensors[name])
            tensors[name] = (values.half() if qtype == QuantType.F16 else ferrule.quantize(values, qtype)), qtype

    return edit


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
        monkeypatch.setattr("ferrule.vllm.gguf.loader._KNOWN_TYPES", set())
    types = {"blk.0.attn_k.weight": QuantType.Q5_1, "blk.0.attn_v.weight": QuantType.F16}
    x, ids = torch.randn(5, 64), torch.tensor([0, 263, 7])
    with ferrule.use_backend(backend):
        model, original, _ = load("llama", edit=retyped(types), attention_bias=True)
        layer, original_layer = model.model.layers[0], original.model.layers[0]
        with ferrule.trace() as calls:
            parts = layer.self_attn.qkv_proj(x)[0].split([64, 32, 32], 1)
        assert [(call.op, call.backend) for call in calls] == [("quantized_matmul", backend)] * 3
        for name, part in zip("qkv", parts, strict=True):
            assert relative_error(part, getattr(original_layer.self_attn, f"{name}_proj")(x)) < 0.06
        assert (
            relative_error(layer.mlp.down_proj(torch.ones(1, 96))[0], original_layer.mlp.down_proj(torch.ones(1, 96)))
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
    with pytest.raises(ValueError, match="must have a plain activation"):
        experts.quant_method.process_weights_after_loading(experts)


def test_a_missing_matrix_is_named(load):
    with pytest.raises(ValueError, match=r"m\.gguf: it lacks the tensor blk\.1\.ffn_up\.weight"):
        load("llama", edit=lambda _, tensors: tensors.pop("blk.1.ffn_up.weight"))


def test_a_fused_matrix_of_the_file_is_split(configure):
    configure()
    layer = MergedColumnParallelLinear(64, [32, 16], bias=False, quant_config=FerruleGgufConfig())
    data, x = ferrule.quantize(torch.randn(48, 64), "q4_0"), torch.randn(3, 64)
    assert len(list(layer.load_weights([("qweight_type", torch.tensor(2)), ("qweight", data)]))) == 2
    layer.quant_method.process_weights_after_loading(layer)
    assert relative_error(layer(x)[0], x @ ferrule.dequantize(data, "q4_0").T) < 0.02
    with pytest.raises(ValueError, match="rows of 64 values in the GGUF file, and of 96 in the config"):
        own_columns(data, QuantType.Q4_0, 96, 0, 1, "w")


def test_cuts_keep_blocks_whole():
    data = ferrule.quantize(torch.randn(8, 768), "q4_k")
    values = ferrule.dequantize(data, "q4_k")
    assert torch.equal(
        ferrule.dequantize(own_columns(data, QuantType.Q4_K, 256, 1, 3, "w"), "q4_k"), values[:, 256:512]
    )
    with pytest.raises(ValueError, match="w cannot be cut for 2 ranks: each would get 384 values of a row, and Q4_K"):
        own_columns(data, QuantType.Q4_K, 384, 0, 2, "w")
    assert [own_rows(torch.arange(4), 2, rank, 4, "w").tolist() for rank in range(4)] == [
        [0, 1],
        [0, 1],
        [2, 3],
        [2, 3],
    ]
    with pytest.raises(ValueError, match="w has 8 rows in the GGUF file, which do not give 2 ranks 3 each"):
        own_rows(data, 3, 0, 2, "w")
