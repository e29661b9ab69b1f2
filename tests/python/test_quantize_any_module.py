"""`accelerate(module, quantize=...)` packs the matrices of any module, which then computes what it did."""

import copy
import io
import warnings

import pytest
import torch
import transformers
from torch import nn

import ferrule
from ferrule.transformers.modules.quantized import QuantizedMatrix
from oracles import assert_same, relative_error

pytestmark = pytest.mark.filterwarnings("ignore:.*of the weights stay floats")
IDS = torch.tensor([[5, 9, 33, 7, 100]])
SMALL = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "pad_token_id": 0}
HEADS = {"num_attention_heads": 4}
MOE = SMALL | HEADS | {"num_key_value_heads": 2, "head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2}


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def packed_names(model):
    return {name for name, module in model.named_modules() if isinstance(module, QuantizedMatrix)}


def quantized_like(original, run):
    model = ferrule.accelerate(copy.deepcopy(original.eval()), quantize="q8_0")
    assert relative_error(run(model), run(original)) < 0.05
    return model


def decoder(model_type, **fields):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type, **fields))
    for name, parameter in model.named_parameters():
        if "expert" in name or "router" in name or "_linear" in name:
            parameter.normal_(0, 0.2)
    return model.eval()


def logits(model):
    return model(IDS).logits


def reloaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def test_a_plain_module_keeps_its_ties_hooks_and_mode():
    model, seen = nn.Sequential(nn.Embedding(128, 64), nn.Linear(64, 64), nn.Linear(64, 128, bias=False)), []
    model[2].weight = model[0].weight
    model[1].register_forward_hook(lambda *_: seen.append(1))
    model[1].eval()
    expected = model(IDS)
    ferrule.accelerate(model, quantize="q8_0")
    assert relative_error(model(IDS), expected) < 0.05
    assert packed_names(model) == {"0", "1", "2"}
    assert model[0].shared is model[2].shared
    assert (seen, [each.training for each in model]) == ([1, 1], [True, False, True])


def test_a_linear_layer_alone():
    x = torch.randn(3, 64)
    assert packed_names(quantized_like(nn.Linear(64, 8), lambda each: each(x))) == {""}


def test_pytorch_s_encoder_reads_its_children_s_weights():
    x, layer = torch.randn(2, 5, 64), nn.TransformerEncoderLayer(64, 4, 96, batch_first=True)
    assert len(packed_names(quantized_like(nn.TransformerEncoder(layer, 2), lambda each: each(x)))) == 6


def test_a_subclass_is_packed_only_if_it_is_a_linear_layer():
    class Plain(nn.Linear):
        def forward(self, x):
            return x @ self.weight.T + self.bias

    class Clamped(nn.Linear):
        def forward(self, x):
            return super().forward(x).clamp(-1e3, 1e3)

    x = torch.randn(3, 64)
    assert packed_names(quantized_like(nn.Sequential(Plain(64, 64), Clamped(64, 8)), lambda each: each(x))) == {"0"}


def test_a_tie_to_a_module_in_floats_is_kept():
    model = nn.ModuleList([nn.Linear(64, 64), nn.EmbeddingBag(64, 64), nn.Linear(64, 64)])
    model[1].weight = model[0].weight
    with pytest.warns(UserWarning, match=r"50% of the weights stay floats, such as 0\.weight"):
        ferrule.accelerate(model, quantize="q8_0")
    assert model[1].weight is model[0].weight


def test_the_weight_reads_as_a_tensor_and_cannot_be_written():
    layer = ferrule.accelerate(nn.Linear(64, 8), quantize="q8_0").bfloat16()
    weight, x = layer.weight, torch.randn(3, 64).bfloat16()
    assert (weight.dtype, weight.shape, weight.device.type) == (torch.bfloat16, (8, 64), "cpu")
    assert_same(weight[2:4], ferrule.dequantize(weight, weight.qtype, torch.bfloat16)[2:4])
    with ferrule.trace() as calls:
        assert_same(x @ weight.T, nn.functional.linear(x, weight))
    assert [call.op for call in calls] == ["quantized_matmul"] * 2
    for write in (weight.zero_, lambda: weight.data.add_(1), lambda: nn.init.normal_(weight)):
        with pytest.raises(RuntimeError, match="cannot be changed in place"):
            write()


def test_bert_keeps_its_tables_of_positions():
    model = quantized_like(transformers.BertForMaskedLM(transformers.BertConfig(**SMALL, **HEADS)), logits)
    assert {name for name in packed_names(model) if "embeddings" in name} == {"bert.embeddings.word_embeddings"}


def test_t5():
    config = transformers.T5Config(vocab_size=128, d_model=64, d_kv=2, d_ff=96, num_layers=1, num_heads=32)
    original = transformers.T5ForConditionalGeneration(config)
    model = quantized_like(original, lambda each: each(IDS, decoder_input_ids=IDS).logits)
    assert not any("relative_attention_bias" in name for name in packed_names(model))
    assert model.shared.shared is model.decoder.embed_tokens.shared


def test_a_diffusion_transformer():
    diffusers = pytest.importorskip("diffusers")
    original = diffusers.DiTTransformer2DModel(4, 16, num_layers=1, sample_size=8, num_embeds_ada_norm=10)
    x, step = torch.randn(1, 4, 8, 8), torch.tensor([3])
    model = quantized_like(original, lambda each: each(x, step, step).sample)
    assert "transformer_blocks.0.attn1.to_q" in packed_names(model)


def test_a_model_with_no_float_parameter_has_a_dtype_and_a_device():
    model = quantized_like(decoder("olmo", **SMALL, **HEADS), logits)
    assert all(each.dtype == torch.uint8 for each in model.state_dict().values())
    model.load_state_dict(model.state_dict())
    assert (model.bfloat16().dtype, model.device.type, logits(model).dtype) == (torch.bfloat16, "cpu", torch.bfloat16)


def test_an_embedding_s_scale_rounds_as_the_original_s():
    original = decoder("gemma2", **SMALL | {"hidden_size": 96}, **HEADS).bfloat16()
    table = ferrule.accelerate(copy.deepcopy(original), quantize="q8_0").get_input_embeddings()
    original.get_input_embeddings().weight.copy_(table.weight)
    for each in (table, reloaded(table)):
        assert_same(each(IDS), original.get_input_embeddings()(IDS))


DBRX = {
    **{"vocab_size": 128, "d_model": 64, "n_heads": 4, "n_layers": 1},
    "attn_config": {"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 1e4},
    "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 96, "moe_num_experts": 4, "moe_top_k": 2},
}
EXPERTS = {
    "mixtral": MOE,
    "gpt_oss": MOE | {"swiglu_limit": 1.0},
    "llama4_text": MOE | {"intermediate_size_mlp": 96},
    "jetmoe": SMALL | {"kv_channels": 16, "num_key_value_heads": 2, "num_local_experts": 4},
    "dbrx": DBRX,
}


@pytest.mark.parametrize("quantize", [None, "q8_0"])
@pytest.mark.parametrize("model_type", EXPERTS)
def test_experts(model_type, quantize):
    original = decoder(model_type, **EXPERTS[model_type])
    model = ferrule.accelerate(copy.deepcopy(original))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(2):
            ferrule.accelerate(model, quantize=quantize)
    assert not any("router" in name or name.endswith(".gate") for name in packed_names(model))
    for each in (model, reloaded(model)):
        with ferrule.trace() as calls:
            assert relative_error(each(IDS[:, :3]).logits, logits(original)[:, :3]) < (0.05 if quantize else 1e-4)
        assert "quantized_moe" in {call.op for call in calls}
    with ferrule.trace() as calls:
        tokens = model.generate(IDS, max_new_tokens=6, min_new_tokens=6)
    assert any("replay: " in call.kernel for call in calls)
    if quantize is None:
        assert_same(tokens, original.generate(IDS, max_new_tokens=6, min_new_tokens=6))


@pytest.mark.parametrize("quantize", [None, "q8_0"])
def test_a_later_change_to_the_experts_gate_is_honoured(monkeypatch, quantize):
    original = decoder("mixtral", **MOE)
    model = ferrule.accelerate(copy.deepcopy(original), quantize=quantize)
    logits(model)
    kind = type(original.model.layers[0].mlp.experts)
    monkeypatch.setattr(kind, "_apply_gate", lambda _, both: torch.sub(*both.chunk(2, -1)))
    assert relative_error(logits(model), logits(original)) < 0.05
