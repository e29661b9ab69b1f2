import copy
import pickle

import pytest
import torch
from transformers import AutoModelForCausalLM, DynamicCache, GPT2Config, GPT2LMHeadModel

import ferrule
from oracles import assert_same, relative_error
from tiny_models import CHECKPOINT_ONLY, HYBRID, MODEL_TYPES, cache_name, logits, original_model

each_family = pytest.mark.parametrize("architecture", [*MODEL_TYPES, *CHECKPOINT_ONLY])


@each_family
def test_keeps_the_results_and_the_checkpoint(device, architecture, tmp_path):
    original = original_model(architecture).to(device)
    model = copy.deepcopy(original)
    assert ferrule.accelerate(ferrule.accelerate(model)) is model
    with ferrule.trace() as calls:
        assert relative_error(logits(model), logits(original)) < 1e-5
    assert sum("norm" in call.op for call in calls) == sum(
        "RMSNorm" in type(module).__name__ for module in original.modules()
    )
    with ferrule.trace() as calls:
        model.generate(torch.tensor([[4, 5]], device=device), max_new_tokens=2, eos_token_id=None)
    step = [call.op for call in calls if "replay: " in call.kernel and "set-up" not in call.kernel]
    assert sum("add_rms_norm" in op or "+multiply_add" in op for op in step) >= 2 * original.config.num_hidden_layers

    assert list(model.state_dict()) == list(original.state_dict())
    model.save_pretrained(tmp_path)
    assert_same(logits(AutoModelForCausalLM.from_pretrained(tmp_path).to(device)), logits(original))


@each_family
@pytest.mark.parametrize(
    "mode", [{}, {"num_beams": 3}, {"do_sample": True, "top_k": 1}], ids=["greedy", "beams", "sampling"]
)
def test_generate_keeps_its_modes(architecture, mode):
    ids = torch.tensor([[0, 0, 9, 8], [5, 6, 7, 8]])

    def generate(model):
        torch.manual_seed(1)
        return model.generate(ids, attention_mask=(ids > 0).long(), max_new_tokens=6, **mode)

    model = original_model(architecture)
    expected = generate(model)
    assert_same(generate(ferrule.accelerate(model)), expected)
    assert generate(ferrule.accelerate(model, quantize="q8_0")).shape[0] == 2


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3", "gemma3"])
def test_quantize(device, architecture):
    model = original_model(architecture, intermediate_size=100).to(device)
    expected = logits(model)
    ferrule.accelerate(ferrule.accelerate(model, quantize="q8_0"), quantize="q8_0")
    assert relative_error(logits(model), expected) < 0.06
    mlp = model.model.layers[0].mlp
    assert mlp.up_proj.weight.qtype == ferrule.QuantType.Q8_0
    assert type(mlp.down_proj) is torch.nn.Linear
    model.to("cpu").to(torch.bfloat16)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == model.config.tie_word_embeddings
    assert logits(model).dtype == torch.bfloat16


@each_family
def test_layers_keep_their_class_their_outputs_and_their_pickles(architecture):
    original = original_model(architecture)
    model = ferrule.accelerate(copy.deepcopy(original))
    layer, original_class = model.model.layers[0], type(original.model.layers[0])
    assert isinstance(layer, original_class)
    assert type(layer).__name__ == original_class.__name__
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert type(twin.model.layers[0]) is type(layer)
        assert_same(logits(twin), logits(model))
    ids = torch.tensor([[3, 4, 5]])
    got, expected = (torch.stack(each(ids, output_hidden_states=True).hidden_states) for each in (model, original))
    assert relative_error(got, expected) < 1e-5


@pytest.mark.filterwarnings("ignore:Ferrule runs")
@pytest.mark.parametrize("architecture", ["qwen3moe", "qwen3_next", "qwen35moe", "deepseek_v2", "deepseek_v3"])
def test_experts_are_quantised(device, architecture):
    original = original_model(architecture).to(device)
    model = ferrule.accelerate(copy.deepcopy(original), quantize="q8_0")
    for name, parameter in original.named_parameters():
        if parameter.dim() >= 2 and parameter.shape[-1] % 32 == 0 and not name.endswith(".gate.weight"):
            parameter.data = ferrule.dequantize(ferrule.quantize(parameter.data, "q8_0"), "q8_0")
    # The formulas round no activation, which in a random model could change the choice of experts.
    with ferrule.trace() as calls, ferrule.use_backend("native"):
        assert relative_error(logits(model), logits(original)) < 1e-4
    assert "quantized_moe" in {call.op for call in calls}
    other = ferrule.accelerate(original_model(architecture).to(device), quantize="q8_0")
    other.load_state_dict(model.state_dict())
    assert_same(logits(other), logits(model))


def test_a_hook_on_the_norm_after_the_sum_sees_the_sum():
    def seen_by_hook(model):
        seen = []
        model.model.layers[1].post_attention_layernorm.register_forward_hook(lambda _, x, y: seen.extend((*x, y)))
        logits(model)
        return torch.stack(seen)

    original = original_model("llama")
    model = ferrule.accelerate(copy.deepcopy(original))
    assert relative_error(seen_by_hook(model), seen_by_hook(original)) < 1e-5


def test_autocast_keeps_the_residual_in_fp32():
    original = original_model("qwen35")
    with torch.autocast("cpu"):
        assert relative_error(logits(ferrule.accelerate(copy.deepcopy(original))), logits(original)) < 0.03


def test_a_quantised_model_is_stored_as_gguf_bytes(tmp_path):
    model = original_model("qwen2")
    expected_bytes = ferrule.quantize(model.lm_head.weight, "q8_0")  # Its width fits no block of Q6_K.
    ferrule.accelerate(model, quantize="q4_0")
    assert_same(model.state_dict()["lm_head.weight"], expected_bytes)

    other = ferrule.accelerate(original_model("qwen2"), quantize="q4_0")
    other.load_state_dict(model.state_dict())
    for twin in (other, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same(logits(twin), logits(model))
    with pytest.raises(RuntimeError, match=r"lm_head\.weight must be Q8_0 bytes"):
        other.load_state_dict(original_model("qwen2").state_dict())
    with pytest.raises(RuntimeError, match="only a whole causal language model"):
        model.model.save_pretrained(tmp_path)


def test_hooks_survive_and_gradients_may_be_on():
    model = original_model("llama")
    seen = []
    model.model.norm.register_forward_hook(lambda *arguments: seen.append(arguments[-1].shape))
    ferrule.accelerate(model, quantize="q8_0")(torch.tensor([[3, 4]]))
    assert seen == [(1, 2, 64)]


def test_a_quantised_model_compiles():
    model = ferrule.accelerate(original_model("qwen3"), quantize="q4_0")
    assert relative_error(logits(torch.compile(model, backend="aot_eager", fullgraph=True)), logits(model)) < 1e-5


@pytest.mark.parametrize("architecture", ["deepseek_v3", "youtu", *HYBRID])
def test_prefill_and_a_step_compile_as_whole_graphs(architecture):
    original, ids = original_model(architecture), torch.randint(3, 200, (2, 9))
    with torch.no_grad():
        expected = original(ids)
        model = torch.compile(ferrule.accelerate(original), fullgraph=True, backend="aot_eager")
        cache = {cache_name(expected): DynamicCache(config=original.config)}
        got = torch.cat([model(part, **cache).logits for part in ids.split(8, 1)], 1)
    assert relative_error(got, expected.logits) < 2e-5


def test_widths_that_fit_no_block_stay():
    model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=20, n_head=2, vocab_size=64))
    before = list(model.modules())
    with pytest.warns(UserWarning, match="quantised nothing"):
        ferrule.accelerate(model, quantize="q8_0")
    assert list(model.modules()) == before


@pytest.mark.parametrize("quantize", ["int4", "f16", "iq2_xxs"])
def test_a_bad_type_changes_nothing(quantize):
    model = original_model("llama")
    before = list(model.modules())
    with pytest.raises(ValueError, match="accelerate: quantize must be one of q4_0"):
        ferrule.accelerate(model, quantize=quantize)
    assert list(model.modules()) == before
