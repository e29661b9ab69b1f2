import copy
import inspect

import pytest
import torch

import ferrule
from oracles import assert_same
from tiny_models import logits, original_model


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "qwen3moe"])
def test_a_quantised_model_knows_its_size(architecture):
    original = original_model(architecture)
    model = copy.deepcopy(ferrule.accelerate(copy.deepcopy(original), quantize="q8_0"))
    for got, expected in ((model, original), (model.model, original.model)):
        assert got.num_parameters() == expected.num_parameters()
        assert got.num_parameters(exclude_embeddings=True) == expected.num_parameters(exclude_embeddings=True)
    floats = sum(each.numel() for each in model.parameters())
    assert model.num_parameters(only_trainable=True) == floats
    assert model.get_memory_footprint(False) == 4 * floats + (original.num_parameters() - floats) // 32 * 34


@pytest.mark.parametrize(
    "call",
    [
        lambda model, path: model.resize_token_embeddings(300),
        lambda model, path: model.resize_token_embeddings(pad_to_multiple_of=64),
        lambda model, path: model.init_weights(),
        lambda model, path: model.dequantize(),
        lambda model, path: model.model.save_pretrained(path),
    ],
)
def test_a_method_that_needs_floats_says_so_and_changes_nothing(tmp_path, call):
    model = ferrule.accelerate(original_model("qwen3"), quantize="q8_0")
    before = logits(model)
    with pytest.raises(RuntimeError, match="quantis"):
        call(model, tmp_path)
    assert model.resize_token_embeddings(model.config.vocab_size) is model.get_input_embeddings()
    assert_same(logits(model), before)


def test_a_method_outlives_the_last_reference_to_its_model():
    def make():
        torch.manual_seed(0)
        model = ferrule.accelerate(original_model("llama"))
        model.generation_config = copy.deepcopy(model.generation_config)
        model.generation_config.update(max_new_tokens=3, min_new_tokens=3)
        return model

    ids, kept = torch.tensor([[4, 5]]), make()
    assert make().generate(ids).tolist() == kept.generate(ids, max_new_tokens=3).tolist()
    assert "logits_processor" in inspect.signature(kept.generate).parameters
