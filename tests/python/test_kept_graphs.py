"""A model's decode graph serves its next call of `generate`, unless anything that it depends on has changed."""

import copy
import gc
import weakref

import pytest
import torch
from transformers import DynamicCache

import ferrule
from any_model import tiny_model
from ferrule.transformers.generation import held_cache, recorded_step
from oracles import assert_same, relative_error
from tiny_models import cache_name, original_model

PROMPTS = [
    [[5, 6, 7]],
    [[9, 8, 7, 6, 5, 4, 3]],
    [[4]],
    [[0, 0, 3, 4], [5, 6, 7, 8]],
    [[9, 9, 9], [0, 5, 6]],
    [[3, 3], [4, 4]],
]


@pytest.fixture
def recordings(monkeypatch):
    """Has an entry for each step that was recorded."""
    made, record = [], recorded_step.record_forward
    monkeypatch.setattr(recorded_step, "record_forward", lambda: made.append(None) or record())
    return made


def generate(model, prompt=PROMPTS[0], **options):
    ids = torch.tensor(prompt, device=model.device)
    options |= {"max_new_tokens": 6, "eos_token_id": None, "attention_mask": (ids > 0).long()}
    return model.generate(ids, return_dict_in_generate=True, output_logits=True, **options)


def assert_agree(got, expected):
    assert_same(got.sequences, expected.sequences)
    assert relative_error(torch.stack(got.logits), torch.stack(expected.logits)) < 5e-5


def contents(output):
    layers = output[cache_name(output)].layers
    return torch.cat([(each.keys if hasattr(each, "keys") else each.recurrent_states[0]).flatten() for each in layers])


@pytest.mark.parametrize("name", ["Llama", "Phi3", "Gemma3", "DeepseekV3", "Qwen3Next", "GptOss", "Jamba"])
def test_later_calls_give_the_original_s_results_and_leave_earlier_caches_alone(device, recordings, name):
    original = tiny_model(f"{name}ForCausalLM").to(device)
    model = ferrule.accelerate(copy.deepcopy(original))
    pairs = [(generate(model, prompt), generate(original, prompt)) for prompt in PROMPTS]
    for got, expected in pairs:
        assert_agree(got, expected)
        assert got[cache_name(got)].get_seq_length() == expected[cache_name(got)].get_seq_length()
    assert relative_error(*map(contents, pairs[0])) < 5e-5
    # One for each batch size, and one more where a prompt passes the sliding window.
    assert len(recordings) == (3 if name == "GptOss" else 2)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.model.layers[1].self_attn.kv_b_proj.weight.data.neg_(),
        lambda model: setattr(model.lm_head.weight, "data", -model.lm_head.weight.data),
        lambda model: setattr(model.model.norm, "variance_epsilon", 5.0),
        lambda model: setattr(model.config, "num_hidden_layers", 1),
        lambda model: model.model.layers.__setitem__(0, copy.deepcopy(model.model.layers[0]).half().float()),
        lambda model: model.load_state_dict({key: each.flip(0) for key, each in model.state_dict().items()}),
        lambda model: model.model.rotary_emb.inv_freq.mul_(3),
    ],
)
def test_a_change_between_calls_is_honoured(change):
    original = original_model("youtu")
    model = ferrule.accelerate(copy.deepcopy(original))
    before = generate(model)
    change(model), change(original)
    expected = generate(original)
    assert relative_error(torch.stack(expected.logits), torch.stack(before.logits)) > 1e-4
    assert_agree(generate(model), expected)


def test_a_conversation_in_the_caller_s_cache_is_recorded_once(recordings):
    def chat(model):
        name, cache, prompt = (
            cache_name(generate(original_model("llama"))),
            DynamicCache(config=model.config),
            PROMPTS[0],
        )
        for _ in range(3):
            output = generate(model, prompt, **{name: cache})
            generate(model, PROMPTS[1])
            prompt = [[*output.sequences[0].clamp(min=1).tolist(), 5]]
        return output

    original = original_model("qwen35")
    assert_agree(chat(ferrule.accelerate(copy.deepcopy(original))), chat(original))
    assert len(recordings) == 2  # The other is for the short prompt that comes again.


def test_other_surroundings_get_a_recording_of_their_own(recordings):
    model = ferrule.accelerate(original_model("llama"))
    with torch.inference_mode():
        expected = generate(model)
    assert_agree(generate(model), expected)
    with ferrule.use_backend("reference"), ferrule.trace() as calls:
        generate(model)
    assert ({call.backend for call in calls}, len(recordings)) == ({"reference"}, 3)


@pytest.mark.parametrize("end", ["del", "to", "load_state_dict", "too large"])
def test_no_graph_outlives_the_weights_that_it_reads(monkeypatch, end):
    def count():
        return sum(type(each) is ferrule.Recording for each in gc.get_objects())

    if end == "too large":
        monkeypatch.setattr(held_cache, "_KEPT_BYTES", 1000)
    model = ferrule.accelerate(original_model("gemma3"), quantize="q8_0")
    generate(ferrule.accelerate(original_model("gemma3")))
    gc.collect()
    gc.disable()
    try:
        before, alive = count(), weakref.ref(model)
        generate(model)
        assert count() == before + (end != "too large")
        if end == "del":
            del model
            assert alive() is None
        elif end == "to":
            model.to(torch.bfloat16)
        elif end == "load_state_dict":
            model.load_state_dict(model.state_dict())
        assert count() == before
    finally:
        gc.enable()
