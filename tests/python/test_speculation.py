"""Drafts change the number of steps, and never the text."""

import copy
import logging
import pickle
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import DynamicCache

import ferrule
from any_model import tiny_model
from ferrule.transformers.generation import graph_source, held_cache, speculation
from ferrule.transformers.modules.mtp import mtp_block_of
from oracles import assert_same, relative_error
from tiny_models import cache_name, gguf_tensors, original_model, write_gguf

PROMPT = torch.tensor([[5, 6, 7, 8, 11, 5, 6, 7]])
TOKENS = 40
each_family = pytest.mark.parametrize(
    "architecture", ["llama", "gemma3", "qwen3moe", "deepseek_v3", "qwen35", "qwen3_next"]
)


@pytest.fixture(autouse=True)
def _small_caches(monkeypatch):
    monkeypatch.setattr(graph_source, "_LEAST_STEPS", 9)
    monkeypatch.setattr(held_cache, "_CAPACITY_UNIT", 4)


@pytest.fixture
def rounds(monkeypatch):
    """For each round, the drafts that were accepted."""
    accepted, end = [], speculation.SpeculativeStepper._end_round

    def count(self):
        accepted.extend([self._accepted] * (self._chunk is not None))
        end(self)

    monkeypatch.setattr(speculation.SpeculativeStepper, "_end_round", count)
    return accepted


def generate(model, ids=PROMPT, **options):
    torch.manual_seed(1)
    options = {"max_new_tokens": TOKENS, "eos_token_id": None, "output_logits": True} | options
    return model.generate(ids.to(model.device), return_dict_in_generate=True, **options)


def assert_agree(got, expected):
    assert_same(got.sequences, expected.sequences)
    assert relative_error(torch.stack(got.logits), torch.stack(expected.logits)) < 5e-5
    caches = [each[cache_name(each)] for each in (got, expected)]
    assert caches[0].get_seq_length() == caches[1].get_seq_length()
    for layers in zip(*(each.layers for each in caches), strict=True):
        assert (
            relative_error(*(each.values if hasattr(each, "keys") else each.recurrent_states[0] for each in layers))
            < 5e-5
        )


def disturbed(model, deviation):
    twin = copy.deepcopy(model)
    twin.model.norm.weight.data += deviation * torch.randn_like(twin.model.norm.weight)
    return ferrule.accelerate(twin)


@each_family
def test_an_assistant_whose_drafts_are_partly_right(device, rounds, architecture):
    original = original_model(architecture, tie_word_embeddings=False).to(device)
    model, assistant = disturbed(original, 0), disturbed(original, 0.2)
    expected = generate(original)
    for _ in range(2):
        assert_agree(generate(model, assistant_model=assistant), expected)
    assert len(set(rounds)) >= 2
    assert sum(rounds) + len(rounds) == 2 * (TOKENS - 1)


@each_family
@pytest.mark.parametrize("samples", [False, True])
def test_a_model_accepts_all_its_own_drafts(device, rounds, architecture, samples):
    model = ferrule.accelerate(original_model(architecture).to(device))
    options = {"do_sample": True, "temperature": 1.5, "top_p": 0.9} if samples else {}
    assert_agree(generate(model, assistant_model=model, num_assistant_tokens=5, **options), generate(model, **options))
    assert rounds == [5] * 6 + [2]


@each_family
def test_prompt_lookup(device, rounds, architecture):
    original = original_model(architecture).to(device)
    options = {"sequence_bias": [[[5], 30.0], [[6], 30.0], [[7], 30.0]]}
    expected = generate(original, **options)
    assert_agree(generate(ferrule.accelerate(original), prompt_lookup_num_tokens=6, **options), expected)
    assert 0 < len(rounds) < TOKENS - 1


def test_samples_are_those_without_drafts(device, rounds):
    original = original_model("qwen35").to(device)
    model, options = disturbed(original, 0), {"do_sample": True, "top_k": 20, "repetition_penalty": 1.3}
    assert_agree(generate(model, assistant_model=disturbed(original, 0.3), **options), generate(model, **options))
    assert {0, 3} <= set(rounds)


@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
def test_a_stop_within_a_round_leaves_the_caller_s_cache_right(architecture):
    original = original_model(architecture)
    model, free = disturbed(original, 0), generate(original)
    outputs, streamed = [], [[], []]
    for each, options, puts in zip((model, original), ({"assistant_model": model}, {}), streamed, strict=True):
        options[cache_name(free)] = DynamicCache(config=each.config)
        streamer = SimpleNamespace(put=lambda ids, puts=puts: puts.append(ids.tolist()), end=list)
        first = generate(each, eos_token_id=int(free.sequences[0, 14]), streamer=streamer, **options)
        longer = torch.cat([first.sequences, PROMPT], 1)
        outputs.append(generate(each, longer, attention_mask=torch.ones_like(longer), **options))
    assert_agree(*outputs)
    assert streamed[0] == streamed[1]


@pytest.mark.parametrize(
    ("name", "ids", "reason"),
    [
        ("JambaForCausalLM", PROMPT, "cannot be replayed"),
        ("LlamaForCausalLM", PROMPT.repeat(2, 1), "several sequences"),
        ("GPT2LMHeadModel", PROMPT.repeat(1, 11), "last position"),
    ],
)
def test_a_call_goes_on_without_drafts_where_they_cannot_be_checked(caplog, name, ids, reason):
    original = tiny_model(name)
    expected = generate(original, ids)
    with caplog.at_level(logging.WARNING, "ferrule"):
        assert_same(
            generate(ferrule.accelerate(original), ids, prompt_lookup_num_tokens=4).sequences, expected.sequences
        )
    assert reason in caplog.text


def test_an_assistant_that_is_not_accelerated_gets_transformers_loop(rounds):
    original = original_model("llama")
    assert_same(generate(disturbed(original, 0), assistant_model=original).sequences, generate(original).sequences)
    assert rounds == []
    with pytest.raises(ValueError, match="prompt_lookup_num_tokens must be"):
        generate(disturbed(original, 0), prompt_lookup_num_tokens=0)


def with_mtp_layer(architecture):
    """A model, and the same with the MTP block's layer after its own."""
    kinds = ["linear_attention", "full_attention", "full_attention"]
    fields = [{"layer_types": kinds[:count]} if architecture == "qwen35" else {} for count in (2, 3)]
    model, longer = (
        original_model(architecture, **fields[0]),
        original_model(architecture, num_hidden_layers=3, **fields[1]),
    )
    own = {
        "enorm": torch.rand(64),
        "hnorm": torch.rand(64),
        "eh_proj": torch.randn(64, 128) / 11,
        "norm": torch.rand(64),
    }
    return model, longer, own


def saved_with_mtp(folder, architecture, is_gguf):
    model, longer, own = with_mtp_layer(architecture)
    name, is_qwen = "deepseek2" if architecture == "deepseek_v3" else architecture, architecture == "qwen35"

    def add_block(metadata, tensors):
        metadata |= {f"{name}.block_count": 3, f"{name}.nextn_predict_layers": 1}
        tensors |= {
            key: each for key, each in gguf_tensors(longer, name, ferrule.QuantType.F32, ()).items() if "blk.2." in key
        }
        for key, values in own.items():
            stored = values + (is_qwen and "norm" in key)
            tensors[f"blk.2.nextn.{'shared_head_norm' if key == 'norm' else key}.weight"] = (
                stored,
                ferrule.QuantType.F32,
            )

    path = write_gguf(folder / "m.gguf", model, architecture, edit=add_block)
    if not is_gguf:
        ferrule.load(path, device="cpu")[1].save_pretrained(path := folder / "checkpoint")
        model.save_pretrained(path)
        longer.save_pretrained(folder / "longer")
        layer = {
            key: each for key, each in load_file(folder / "longer/model.safetensors").items() if ".layers.2." in key
        }
        names = {
            key: f"model.layers.2.{key.replace('norm', 'shared_head.norm') if key == 'norm' else key}" for key in own
        }
        if is_qwen:
            layer = {f"mtp.layers.0.{key.partition('.layers.2.')[2]}": each for key, each in layer.items()}
            names = {
                "enorm": "mtp.pre_fc_norm_embedding",
                "hnorm": "mtp.pre_fc_norm_hidden",
                "eh_proj": "mtp.fc",
                "norm": "mtp.norm",
            }
        tensors = (
            load_file(path / "model.safetensors") | layer | {f"{names[key]}.weight": each for key, each in own.items()}
        )
        save_file(tensors, path / "model.safetensors", {"format": "pt"})
    return path, model, longer, own


def mtp_drafts(model, longer, own, ids, count):
    """By the formula of DeepSeek V3's report, with no cache, and with the block's own state for later drafts."""

    def norm(name, x):
        return torch.func.functional_call(model.model.norm, {"weight": own[name]}, x)

    hidden, tokens, decoder = model.model(ids[:, :-1]).last_hidden_state, ids[:, 1:], longer.model
    for _ in range(count):
        x = torch.cat([norm("enorm", model.model.embed_tokens(tokens)), norm("hnorm", hidden)], -1) @ own["eh_proj"].T
        positions = torch.arange(x.shape[1])[None]
        angles = decoder.rotary_emb(x, positions.expand(3, 1, -1) if "qwen" in model.config.model_type else positions)
        state = norm("norm", decoder.layers[2](x, position_embeddings=angles))[:, -1:]
        hidden, tokens = torch.cat([hidden, state], 1), torch.cat([tokens, model.lm_head(state).argmax(-1)], 1)
    return tokens[0, -count:].tolist()


@pytest.mark.parametrize("architecture", ["deepseek_v3", "qwen35"])
@pytest.mark.parametrize("is_gguf", [False, True])
def test_load_keeps_the_mtp_block(device, tmp_path, monkeypatch, rounds, architecture, is_gguf):
    path, original, longer, own = saved_with_mtp(tmp_path, architecture, is_gguf)
    model = ferrule.load(path, device="cpu")[0].to(device)
    assert not any("enorm" in key for key in model.state_dict())
    drafted, draft = [], speculation.SpeculativeStepper._start_round
    monkeypatch.setattr(
        speculation.SpeculativeStepper,
        "_start_round",
        lambda self, ids: draft(self, ids) or drafted.append((ids.cpu(), self._drafts)),
    )
    # With few tokens to choose from, some drafts are right.
    options = {"sequence_bias": [[[5], 30.0], [[6], 30.0]], "max_new_tokens": 24}
    for each in (model, pickle.loads(pickle.dumps(model))):
        assert_agree(generate(each, use_mtp=True, **options), generate(model, **options))
    assert len(rounds) == len(drafted) > 10
    with torch.no_grad():
        assert [drafts for _, drafts in drafted] == [mtp_drafts(original, longer, own, ids, 3) for ids, _ in drafted]


def test_a_quantised_mtp_block_and_one_that_is_not_whole(tmp_path, rounds):
    path, original, *_ = saved_with_mtp(tmp_path, "deepseek_v3", False)
    model, _ = ferrule.load(path, quantize="q8_0", device="cpu")
    assert mtp_block_of(model).eh_proj.weight.qtype == ferrule.QuantType.Q8_0
    assert len(generate(model, use_mtp=True).logits) == sum(rounds) + len(rounds) + 1
    model.save_pretrained(tmp_path / "saved")
    saved, _ = ferrule.load(tmp_path / "saved", device="cpu", tokenizer=path)
    torch.testing.assert_close(mtp_block_of(saved).state_dict(), mtp_block_of(model).state_dict(), rtol=0, atol=0)
    tensors = {
        key: each for key, each in load_file(path / "model.safetensors").items() if "2.self_attn.o_proj" not in key
    }
    save_file(tensors, path / "model.safetensors", {"format": "pt"})
    model, _ = ferrule.load(path, device="cpu")
    assert mtp_block_of(model) is None
    assert_agree(generate(model), generate(original))
