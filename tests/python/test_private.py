"""The private parts of Transformers that Ferrule relies on still do what it expects."""

import torch
from transformers import DynamicCache, Gemma3Config

from ferrule.transformers import private
from tiny_models import original_model

IDS = torch.tensor([[4, 5, 6]])


def test_the_attention_s_name_is_set_for_one_config():
    config = Gemma3Config(attn_implementation="eager")
    private.set_attention_implementation(config, "sdpa")
    assert [private.attention_implementation(each) for each in (config, config.text_config)] == ["sdpa", "eager"]


def test_which_models_have_the_usual_loop_and_inputs():
    llama, phi = original_model("llama"), original_model("phi3")
    assert private.has_usual_loop(type(llama))
    assert not private.has_usual_loop(type(llama.model))
    assert [private.has_usual_inputs(each) for each in (llama, phi)] == [True, False]
    switch = phi.config.original_max_position_embeddings + 1
    calls = range(1, switch), range(1, switch + 1), range(switch, switch + 9), range(switch + 1, switch + 9)
    assert [private.has_usual_inputs(phi, lengths) for lengths in calls] == [True, False, False, True]


def test_what_a_custom_loop_is_given():
    def loop(model, input_ids, logits_processor, stopping_criteria, generation_config, **kwargs):
        name = next(name for name in private.CACHE_NAMES if name in kwargs)
        outputs = private.prefill(model, input_ids, generation_config, kwargs)
        assert outputs[private.OUTPUT_CACHE_NAME].get_seq_length() == 3
        positions = private.advanced_kwargs(model, outputs, kwargs, 2)["position_ids"]
        return private.is_callers_cache(kwargs[name]), int(private.pad_token(generation_config)), positions.tolist()

    model, options = original_model("llama"), {"custom_generate": loop, "pad_token_id": 9, "max_new_tokens": 1}
    assert model.generate(IDS, **options) == (False, 9, [[0, 1, 2, 3, 4]])
    assert model.generate(IDS, past_key_values=DynamicCache(), **options)[0]


def test_a_state_dict_is_given_the_makers_names():
    model = original_model("qwen3moe")
    state = model.state_dict()
    gate = private.as_saved(model, state)["model.layers.0.mlp.experts.1.gate_proj.weight"]
    assert torch.equal(gate, state["model.layers.0.mlp.experts.gate_up_proj"][1, :32])


def test_the_hooks_that_capture_outputs_are_known():
    model = original_model("llama")
    model(IDS, output_hidden_states=True)
    hooks = [hook for module in model.modules() for hook in module._forward_hooks.values()]
    assert hooks
    assert all(map(private.is_idle_hook, hooks))
    assert not private.is_idle_hook(print)
