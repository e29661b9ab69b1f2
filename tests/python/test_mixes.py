"""Which type each matrix gets."""

import pytest
import torch

import ferrule
from gguf_families import family_model, logits_of
from oracles import relative_error

WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}


def types_of(model):
    weights = {path: getattr(each, "weight", None) for path, each in model.named_modules()}
    return {path: each.qtype.name for path, each in weights.items() if isinstance(each, ferrule.PackedWeight)}


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize(("quantize", "head"), [("q4_0", "Q6_K"), ("q3_k_m", "Q6_K"), ("q8_0", "Q8_0")])
def test_the_head_has_six_bits_or_more(is_tied, quantize, head):
    types = types_of(ferrule.accelerate(family_model("llama", tie_word_embeddings=is_tied, **WIDE), quantize=quantize))
    assert types["lm_head"] == head
    assert types["model.embed_tokens"] == (head if is_tied else quantize[:4].upper())


def test_q4_k_m_has_more_bits_in_the_layers_where_llama_cpp_has():
    types = types_of(ferrule.accelerate(family_model("llama", num_hidden_layers=16, **WIDE), quantize="q4_k_m"))
    layers = 0, 1, 4, 7, 10, 13, 14, 15
    dear = {f"model.layers.{layer}.{name}" for layer in layers for name in ("self_attn.v_proj", "mlp.down_proj")}
    assert {path for path, name in types.items() if name != "Q4_K"} == dear | {"lm_head"}


def test_skipped_modules_stay_as_they_are():
    model = family_model("llama")
    expected, kinds = logits_of(model), [type(each) for each in model.model.layers[1].modules()]
    ferrule.accelerate(model, quantize="q8_0", skip=["lm_head", "layers.1", "self_attn.[qk]_proj"])
    packed = types_of(model)
    assert len(packed) == 3 * 5 + 1
    assert not any(name in path for path in packed for name in ("lm_head", "layers.1", "q_proj", "k_proj"))
    assert [type(each) for each in model.model.layers[1].modules()] == kinds
    assert relative_error(logits_of(model), expected) < 0.05
    assert model.generate(torch.tensor([[5]]), min_new_tokens=6, max_new_tokens=6).shape == (1, 7)
    with pytest.raises(ValueError, match="skip names 'head', but the model has no such module"):
        ferrule.accelerate(model, skip="head")
