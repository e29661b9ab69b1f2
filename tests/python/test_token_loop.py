"""`generate` chooses its tokens in Ferrule, keeps its recordings as the cache grows, and replays short prompts."""

import copy
import signal
import sys
import time
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from transformers import DynamicCache

import ferrule
from any_model import tiny_model
from ferrule.runtime.recording import NotRecordableError
from ferrule.transformers.generation import confirmation, graph_source, held_cache, recorded_step
from ferrule.transformers.generation.confirmation import check_logits
from ferrule.transformers.generation.device_loop import DeviceLoop
from oracles import assert_same, relative_error
from tiny_models import cache_name, original_model

IDS = torch.tensor([[0, 0, 0, 9, 8, 7, 30], [5, 6, 7, 8, 11, 12, 13]])
FAMILIES = ["llama", "qwen3", "gemma3", "deepseek_v3", "qwen35", "qwen3_next"]


@pytest.fixture
def recordings(monkeypatch):
    made, record = [], recorded_step.record_forward
    monkeypatch.setattr(recorded_step, "record_forward", lambda: made.append(None) or record())
    return made


@pytest.fixture
def small_caches(monkeypatch):
    monkeypatch.setattr(graph_source, "_LEAST_STEPS", 5)
    monkeypatch.setattr(held_cache, "_CAPACITY_UNIT", 4)


def generate(model, ids=IDS, **options):
    ids = ids.to(model.device)
    torch.manual_seed(3)
    return model.generate(
        ids, **{"max_new_tokens": 20, "eos_token_id": None, "attention_mask": (ids > 0).long()} | options
    )


def both(architecture, device="cpu", **fields):
    original = original_model(architecture, **fields).to(device)
    return original, ferrule.accelerate(copy.deepcopy(original))


def cache_contents(output):
    layers = output[cache_name(output)].layers
    return torch.cat(
        [(each.values if hasattr(each, "keys") else each.recurrent_states[0])[-1].flatten() for each in layers]
    )


@pytest.mark.usefixtures("small_caches")
@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
def test_stop_tokens_penalties_and_a_least_length(device, architecture):
    original, model = both(architecture, device)
    free = generate(original)
    stops = {"eos_token_id": [int(free[0, 10]), int(free[1, 15])], "pad_token_id": 0}
    for options in (stops, stops | {"min_new_tokens": 7}, {"repetition_penalty": 9.0}):
        streamed = [[], []]
        outputs = [
            generate(each, streamer=SimpleNamespace(put=puts.append, end=list), return_dict_in_generate=True, **options)
            for each, puts in zip((model, original), streamed, strict=True)
        ]
        with ferrule.trace() as calls:
            assert_same(generate(model, **options), outputs[1].sequences)
        assert any(call.op == "append_tokens" for call in calls)
        assert [each.tolist() for each in streamed[0]] == [each.tolist() for each in streamed[1]]
        assert relative_error(*map(cache_contents, outputs)) < 2e-5


def test_a_seed_gives_the_same_text_on_every_path(device):
    _, model = both("llama", device)
    options = {
        "do_sample": True,
        "temperature": 0.8,
        "top_k": 30,
        "top_p": 0.9,
        "min_p": 0.02,
        "repetition_penalty": 1.2,
    }
    expected = generate(model, **options)
    assert_same(generate(model, logits_processor=[lambda _, scores: scores], **options), expected)
    assert_same(generate(model, stopping_criteria=[lambda ids, _: ids[:, 0] < 0], **options), expected)
    assert not torch.equal(
        model.generate(IDS.to(device), attention_mask=(IDS > 0).to(device), max_new_tokens=20, **options), expected
    )


def test_later_tokens_have_the_original_distribution(device):
    original, model = both("llama", device)
    options = {"do_sample": True, "top_k": 3, "max_new_tokens": 3, "num_return_sequences": 4000}
    texts = torch.cat([generate(each, IDS[1:, :2], **options) for each in (model, original)]).unique(
        dim=0, return_inverse=True
    )[1]
    ours, theirs = (each.bincount(minlength=27) for each in texts.chunk(2))
    assert len(ours) == 27
    assert ((ours - theirs) ** 2 / (ours + theirs)).sum() < 54  # The 0.1% point with 26 degrees of freedom.


def test_no_python_runs_between_steps():
    _, model = both("llama")

    def calls(tokens):
        seen = []
        sys.setprofile(lambda _, event, __: seen.append(event))
        try:
            generate(model, IDS[1:], max_new_tokens=tokens, do_sample=True, top_p=0.9)
        finally:
            sys.setprofile(None)
        return seen.count("call")

    *_, few, many = (calls(tokens) for tokens in (200, 200, 200, 200, 20, 200))
    assert many - few < 180


def test_ctrl_c_ends_a_long_call():
    _, model = both("llama", max_position_embeddings=10**6)
    expected = generate(model)
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    start = time.monotonic()
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        with pytest.raises(KeyboardInterrupt):
            generate(model, max_new_tokens=10**6)
    finally:
        signal.signal(signal.SIGALRM, before)
    assert time.monotonic() - start < 30
    assert_same(generate(model), expected)


def test_logits_that_turn_bad_in_a_later_step_are_refused(device):
    original, model = both("llama", device)
    model.model.embed_tokens.weight.data[generate(original)[1, 11]] = torch.nan
    with pytest.raises(RuntimeError, match="weight holds NaN"):
        generate(model)


@pytest.mark.usefixtures("small_caches")
@pytest.mark.parametrize(
    ("architecture", "ids"), [*((each, IDS[1:].repeat(2, 1)) for each in FAMILIES), ("llama", IDS), ("qwen35", IDS)]
)
def test_one_recording_serves_as_the_cache_grows(device, recordings, architecture, ids):
    original, model = both(architecture, device)
    for options in ({}, {"output_logits": True, "max_new_tokens": 40}):
        got, expected = (generate(each, ids, return_dict_in_generate=True, **options) for each in (model, original))
        assert_same(got.sequences, expected.sequences)
        assert relative_error(cache_contents(got), cache_contents(expected)) < 2e-5
    assert len(recordings) == 1


@pytest.mark.usefixtures("small_caches")
def test_a_large_cache_is_freed_and_its_recording_kept(recordings, monkeypatch):
    monkeypatch.setattr(held_cache, "_KEPT_BYTES", 10_000)
    original, model = both("llama")
    for _ in range(2):
        assert_same(generate(model), generate(original))
        assert graph_source.kept_graphs._kept[model].graph.cache.buffers[0].shape[2] == 4
    assert len(recordings) == 1


@pytest.mark.usefixtures("small_caches")
@pytest.mark.parametrize("architecture", FAMILIES)
def test_short_prompts_are_replayed(device, architecture):
    original, model = both(architecture, device)
    for turn, length in enumerate([5, 6, 8, 1, 7, 5, 1, 8]):
        ids = torch.randint(3, 200, (1, length))
        options = {
            "return_dict_in_generate": True,
            "output_logits": turn % 2 == 0,
            "max_new_tokens": 1 + 3 * (turn - 4) ** 2,
        }
        with ferrule.trace() as calls:
            got = generate(model, ids, **options)
        expected = generate(original, ids, **options)
        assert_same(got.sequences, expected.sequences)
        assert relative_error(cache_contents(got), cache_contents(expected)) < 2e-5
        assert got[cache_name(got)].get_seq_length() == expected[cache_name(got)].get_seq_length()
        if turn == 7:
            assert {call.op for call in calls if "replay: " not in call.kernel} == {"sample"}


def test_prompts_that_a_replay_would_get_wrong_are_read_by_the_model():
    original, model = both("llama")
    ids, name = IDS[1:, :4], cache_name(generate(original, return_dict_in_generate=True))
    for _ in range(4):
        generate(model, ids)
    hook = original.model.norm.register_forward_hook(lambda *given: -given[2])
    changed = generate(original, ids)
    hook.remove()
    for options in (
        lambda: {"attention_mask": torch.tensor([[1, 0, 1, 1]])},
        lambda: {"position_ids": torch.tensor([[0, 9, 10, 30]])},
        lambda: {"position_ids": torch.tensor([[50, 51, 52, 53]])},
        lambda: {name: DynamicCache(config=model.config)},
        lambda: {"inputs_embeds": torch.ones(1, 4, 64)},
    ):
        assert_same(generate(model, ids, **options()), generate(original, ids, **options()))
    model.model.norm.register_forward_hook(lambda *given: -given[2])
    assert_same(generate(model, ids), changed)


@pytest.mark.parametrize("name", ["Jamba", "GPT2LMHeadModel", "Phi3", "GptOss", "Bloom"])
def test_repeated_prompts_of_other_models(name):
    original = tiny_model(name if name.startswith("GPT2") else f"{name}ForCausalLM")
    model = ferrule.accelerate(copy.deepcopy(original))
    for length in (7, 6, 5, 7, 1, 1, 8):
        ids = torch.randint(3, 200, (1, length))
        assert_same(generate(model, ids), generate(original, ids))


def test_a_model_with_long_rope_leaves_the_device_loop_only_to_switch(monkeypatch):
    loops, run = [], DeviceLoop.run
    monkeypatch.setattr(DeviceLoop, "run", lambda self, *arguments: loops.append(None) or run(self, *arguments))
    original, model = both("phi3", original_max_position_embeddings=16)
    for length, new, stays in ((4, 12, True), (4, 20, False), (16, 5, False), (17, 5, True), (4, 12, True)):
        ids = torch.arange(3, 3 + length)[None]
        loops.clear()
        assert_same(generate(model, ids, max_new_tokens=new), generate(original, ids, max_new_tokens=new))
        assert bool(loops) == stays


@pytest.mark.usefixtures("small_caches")
@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
def test_the_loop_of_gpus_runs_on_the_cpu_too(monkeypatch, architecture):
    """It queues a step before it has seen the token of the last."""
    ahead, run = [], DeviceLoop.run
    monkeypatch.setattr(DeviceLoop, "run", lambda self, *arguments: ahead.append(arguments[1]) or run(self, *arguments))
    monkeypatch.setattr(DeviceLoop, "_on_cpu", lambda self, _: self._on_gpu(ahead[-1]))
    original, model = both(architecture)
    free = generate(original)
    stops = {"eos_token_id": [int(free[0, 10]), int(free[1, 15])], "pad_token_id": 0}
    for options in ({}, stops, stops):
        assert_same(generate(model, **options), generate(original, **options))
    outputs = [generate(each, return_dict_in_generate=True, **stops) for each in (model, original)]
    assert relative_error(*map(cache_contents, outputs)) < 2e-5
    assert ahead


@pytest.mark.parametrize(
    ("gain", "error", "is_accepted"), [(1, 0.04, True), (1, 0.1, False), (30, 0.1, True), (900, 0.4, False)]
)
def test_a_recording_may_differ_only_as_much_as_rounding_moves_the_model(gain, error, is_accepted):
    model, ids = torch.nn.Sequential(torch.nn.Embedding(9, 256)).requires_grad_(False), torch.tensor([3])
    expected = model(ids)

    def step():
        return (expected + gain * (model(ids) - expected)).bfloat16()

    with nullcontext() if is_accepted else pytest.raises(NotRecordableError, match="logits differ"):
        check_logits(model, expected * (1 + error), step(), step)
    assert not model[0]._forward_hooks


def test_drafts_go_on_where_the_model_magnifies_rounding(monkeypatch, caplog):
    monkeypatch.setattr(confirmation, "_ROUNDED_TOLERANCE", -1)
    model = ferrule.accelerate(original_model("llama").bfloat16(), quantize="q8_0")
    ids = torch.tensor([[5, 6, 7, 5, 6, 7, 5, 6]])
    assert_same(generate(model, ids, prompt_lookup_num_tokens=3)[:, :12], generate(model, ids)[:, :12])
    assert "without drafts" not in caplog.text
