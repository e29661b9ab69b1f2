"""`generate` replays its decode steps, and gives what the ordinary path and the original model give."""

import copy
import logging
import pickle
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from transformers import DynamicCache, Gemma3Config, Gemma3ForConditionalGeneration, LogitsProcessorList

import ferrule
from ferrule.transformers.generation import graph_source
from oracles import assert_same, relative_error
from tiny_models import CHECKPOINT_ONLY, LATENT, MODEL_TYPES, cache_name, original_model, write_gguf

each_family = pytest.mark.parametrize("architecture", [*MODEL_TYPES, *CHECKPOINT_ONLY])
IDS = torch.tensor([[0, 0, 0, 9, 8, 7, 30], [5, 6, 7, 8, 11, 12, 13]])


@pytest.fixture(autouse=True)
def _small_graphs(monkeypatch):
    monkeypatch.setattr(graph_source, "_LEAST_STEPS", 5)


def generate(model, ids=IDS, **options):
    """The output, and whether steps were replayed."""
    ids = ids.to(model.device)
    options = {"max_new_tokens": 13, "eos_token_id": None, "attention_mask": (ids > 0).long()} | options
    torch.manual_seed(1)
    with ferrule.trace() as calls:
        output = model.generate(ids, return_dict_in_generate=True, output_logits=True, **options)
    return output, any("replay" in call.kernel for call in calls)


def assert_agree(got, expected, tolerance=2e-5):
    assert_same(got.sequences, expected.sequences)
    assert relative_error(torch.stack(got.logits), torch.stack(expected.logits)) < tolerance


def last_contents(layer):
    if hasattr(layer, "values"):
        return layer.values[-1]
    return torch.cat([layer.conv_states[0][-1, :, 1:].flatten(), layer.recurrent_states[0][-1].flatten()])


@each_family
@pytest.mark.parametrize("ids", [IDS, IDS[1:, :2]], ids=["padded", "short"])
def test_replay_gives_the_original_logits_and_cache(device, architecture, ids):
    original = original_model(architecture).to(device)
    expected, _ = generate(original, ids)
    got, replayed = generate(ferrule.accelerate(original), ids)
    assert replayed
    assert_agree(got, expected)
    cache, expected_cache = got[cache_name(got)], expected[cache_name(got)]
    assert type(cache) is DynamicCache
    assert cache.get_seq_length() == expected_cache.get_seq_length()
    for layer, other in zip(cache.layers, expected_cache.layers, strict=True):
        assert relative_error(last_contents(layer), last_contents(other)) < 2e-5


@pytest.mark.parametrize("architecture", MODEL_TYPES)
@pytest.mark.parametrize(
    ("quantize", "dtype"), [(None, torch.bfloat16), ("q4_0", torch.float32), ("q8_0", torch.float16)]
)
def test_a_hook_gets_the_ordinary_path_and_the_same_bits(device, architecture, quantize, dtype):
    model = ferrule.accelerate(original_model(architecture).to(dtype), quantize=quantize).to(device)
    samples = architecture not in LATENT  # Its two paths differ by rounding, which a sample would magnify.
    expected, replayed = generate(model, do_sample=samples)
    assert replayed
    seen = []
    hook = model.model.layers[1].mlp.register_forward_hook(lambda *_: seen.append(1))
    got, replayed = generate(model, do_sample=samples)
    assert (replayed, len(seen)) == (False, 13)
    # On the ordinary path, a head in floating point is PyTorch's, and so are the products with each head's matrix.
    # So is the sigmoid of a shared expert's gate.
    exact = 1e-6 if architecture == "qwen35moe" else 1e-30
    assert_agree(got, expected, 2e-2 if architecture in LATENT else exact if quantize else 1e-3)
    hook.remove()
    assert generate(model)[1]


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "deepseek_v3", "qwen35"])
@pytest.mark.parametrize(
    ("options", "replays"),
    [
        ({"output_hidden_states": True}, False),
        ({"num_beams": 2}, False),
        ({"use_cache": False}, False),
        ({"cache_implementation": "static", "disable_compile": True}, False),
        ({"do_sample": True, "top_k": 1, "num_return_sequences": 2, "repetition_penalty": 1.3}, True),
        ({"prefill_chunk_size": 3}, True),
        ({"attention_mask": torch.tensor([[1, 0, 1, 1, 0, 1, 1], [1, 1, 1, 1, 1, 0, 1]])}, True),
        ({"position_ids": torch.arange(100, 107)[None]}, True),
        ({"guidance_scale": 1.5}, True),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_modes(architecture, options, replays):
    original = original_model(architecture)
    expected, _ = generate(original, **options)
    got, replayed = generate(ferrule.accelerate(original), **options)
    assert_agree(got, expected)
    assert replayed == replays
    assert generate(original)[1]


@pytest.mark.parametrize(
    ("architecture", "fields", "replays"),
    [
        (
            "llama",
            {
                "rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4},
                "max_position_embeddings": 8,
            },
            False,
        ),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}}, True),
        (
            "deepseek_v2",
            {"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2, "q_lora_rank": 32},
            True,
        ),
        ("deepseek_v3", {"rope_interleave": False, "norm_topk_prob": False, "attention_bias": True}, True),
        ("qwen35", {"layer_types": ["full_attention", "linear_attention"], "linear_conv_kernel_dim": 2}, True),
        ("qwen35", {"hidden_act": "relu"}, True),
        ("qwen35moe", {"attn_implementation": "eager", "attention_bias": True, "linear_value_head_dim": 24}, True),
        ("qwen3_next", {"mlp_only_layers": [0], "norm_topk_prob": False, "linear_num_value_heads": 2}, True),
        ("youtu", {"attn_implementation": "eager"}, True),
        ("llama", {"hidden_act": "relu"}, True),
        ("llama", {"attention_bias": True, "mlp_bias": True, "attn_implementation": "eager"}, True),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}, True),
        ("qwen3moe", {"norm_topk_prob": False, "mlp_only_layers": [0]}, True),
        (
            "gemma2",
            {"attn_logit_softcapping": 0.05, "final_logit_softcapping": 2.0, "attn_implementation": "eager"},
            True,
        ),
    ],
)
def test_configs(architecture, fields, replays, caplog):
    original = original_model(architecture, **fields)
    model = ferrule.accelerate(copy.deepcopy(original))
    with caplog.at_level(logging.INFO, "ferrule"):
        got, replayed = generate(model)
    assert_agree(got, generate(original)[0])
    assert replayed == replays == ("does not replay" not in caplog.text)


def test_the_text_of_a_multimodal_gemma():
    vision = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "image_size": 28,
        "patch_size": 14,
    }
    config = Gemma3Config(
        text_config=original_model("gemma3").config.to_dict(), vision_config=vision, mm_tokens_per_image=4
    )
    original = Gemma3ForConditionalGeneration(config).eval()
    expected, _ = generate(original, token_type_ids=IDS * 0)
    got, replayed = generate(ferrule.accelerate(original), token_type_ids=IDS * 0)
    assert replayed
    assert_agree(got, expected)


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "deepseek_v2", "qwen35", "qwen3_next"])
def test_a_conversation_goes_on_from_the_callers_cache(architecture):
    def two_turns(model):
        cache = DynamicCache(config=model.config)
        name = cache_name(generate(model, max_new_tokens=1)[0])
        first, _ = generate(model, IDS[1:], **{name: cache})
        longer = torch.cat([first.sequences, IDS[1:]], 1)
        return generate(model, longer, attention_mask=torch.ones_like(longer), **{name: copy.deepcopy(cache)})

    original = original_model(architecture)
    expected, _ = two_turns(original)
    got, replayed = two_turns(ferrule.accelerate(original))
    assert replayed
    assert_agree(got, expected)


@pytest.mark.parametrize("part", ["keys", "values"])
def test_a_cache_that_is_changed_between_steps(part):
    def run(model):
        cache = DynamicCache()

        def meddle(ids, scores):
            if ids.shape[1] == 10:
                setattr(cache.layers[1], part, getattr(cache.layers[1], part) * 0)
            return scores

        name = cache_name(generate(model, max_new_tokens=1)[0])
        return generate(model, logits_processor=LogitsProcessorList([meddle]), **{name: cache})[0]

    original = original_model("llama")
    expected = run(original)
    assert_agree(run(ferrule.accelerate(original)), expected)


def test_a_loop_that_can_undo_its_last_step():
    def run(model):
        cache = DynamicCache(config=model.config)

        def crop(ids, scores):
            cache.activate_past_recording()
            if ids.shape[1] < 19:
                cache.crop(0)
            return scores

        name = cache_name(generate(model, max_new_tokens=1)[0])
        with ferrule.trace() as calls:
            output, _ = generate(model, logits_processor=LogitsProcessorList([crop]), **{name: cache})
        cache.crop(-1)
        return output, cache.layers[0].keys, sum(call.op.endswith("rope_write_cache") for call in calls)

    original = original_model("gemma3")
    expected, expected_keys, _ = run(original)
    got, keys, writes = run(ferrule.accelerate(original))
    assert_agree(got, expected)
    assert relative_error(keys, expected_keys) < 2e-5
    assert writes == 12 * original.config.num_hidden_layers


@pytest.mark.parametrize("quantize", [None, "q8_0"])
def test_new_weights_copies_and_threads(device, quantize):
    model, other = (ferrule.accelerate(original_model("qwen2").to(device), quantize=quantize) for _ in range(2))
    generate(model)
    model.load_state_dict(other.state_dict())
    expected, _ = generate(other)
    with ThreadPoolExecutor(4) as pool:
        for got, replayed in pool.map(
            generate, [model, model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
        ):
            assert replayed
            assert_agree(got, expected)


def test_q_k_and_v_are_one_product_and_so_are_gate_and_up(device):
    model = ferrule.accelerate(original_model("llama"), quantize="q4_0").to(device)
    with ferrule.trace() as calls:
        model(IDS.to(device))
    assert sum(call.op == "quantized_matmul" for call in calls) == 4 * model.config.num_hidden_layers + 1


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "qwen35"])
@pytest.mark.parametrize("samples", [False, True])
def test_nothing_sees_a_step_past_the_end(device, architecture, samples):
    def run(model):
        seen, streamed = [], []

        def allowed(_, ids):
            seen.append(len(ids))
            return [] if ids[-1] == 2 else [2] if len(ids) == 12 else [20, 21, 22][: 1 if samples else 3]

        streamer = SimpleNamespace(put=lambda ids: streamed.append(ids.tolist()), end=lambda: streamed.append("end"))
        options = {"prefix_allowed_tokens_fn": allowed, "streamer": streamer, "do_sample": samples, "eos_token_id": 2}
        output, _ = generate(model, IDS[1:], **options)
        cache = output[cache_name(output)]
        plain = (output.sequences.tolist(), seen, streamed, cache.get_seq_length())
        return plain, torch.cat([last_contents(layer).flatten() for layer in cache.layers])

    original = original_model(architecture).to(device)
    expected, got = run(original), run(ferrule.accelerate(original))
    assert got[0] == expected[0]
    assert relative_error(got[1], expected[1]) < 2e-5


def test_stop_strings_and_rows_that_end_apart(tmp_path):
    original = original_model("llama")
    model, tokenizer = ferrule.load(write_gguf(tmp_path / "m.gguf", original, "llama"), device="cpu")
    free, _ = generate(original)
    end = int(free.sequences[0, 9])
    for options in (
        {"eos_token_id": end, "pad_token_id": 0},
        {"stop_strings": "ab", "tokenizer": tokenizer, "sequence_bias": [[[262], 3.0]]},
    ):
        expected, (got, replayed) = generate(original, **options)[0], generate(model, **options)
        assert not torch.equal(expected.sequences, free.sequences)
        assert_agree(got, expected)
        assert replayed or len(got.logits) == 1


def test_a_model_that_writes_a_cache_layer_twice_is_not_replayed():
    original = original_model("llama", num_hidden_layers=3)
    original.model.layers[2].self_attn.layer_idx = 1
    expected, _ = generate(original, IDS[1:, :1])
    got, replayed = generate(ferrule.accelerate(original), IDS[1:, :1])
    assert_agree(got, expected)
    assert not replayed


def test_the_user_is_warned_once_when_steps_are_not_replayed(caplog):
    model = ferrule.accelerate(original_model("llama"))
    model.model.norm.register_forward_hook(lambda *_: None)
    with caplog.at_level(logging.WARNING, "ferrule"):
        generate(model)
        generate(model)
    assert caplog.messages == ["generate does not replay its steps: model.norm has a hook or a patch"]
