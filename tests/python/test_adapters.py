"""PEFT's adapters on quantised models."""

import copy

import pytest
import torch

import ferrule
from ferrule.transformers.modules.quantized import QuantizedMatrix
from oracles import assert_same, relative_error
from test_quantize_any_module import HEADS, IDS, SMALL, decoder, logits

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

ADAPTERS = {
    "linear": ("llama", {"target_modules": "all-linear"}),
    "ends": ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
    "scaled": ("gemma2", {"target_modules": ["embed_tokens", "q_proj"]}),
    "dora": ("llama", {"target_modules": ["v_proj", "down_proj", "embed_tokens"], "use_dora": True}),
    "conv1d": ("gpt2", {"target_modules": ["c_attn", "c_fc"], "fan_in_fan_out": True}),
    "copied": ("llama", {"target_modules": ["v_proj"], "modules_to_save": ["lm_head"]}),
}


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def base_and_adapted(name):
    model_type, options = ADAPTERS[name]
    base = decoder(model_type, **SMALL, **HEADS)
    adapted = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(r=32, lora_alpha=32, **options)).eval()
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.add_(torch.randn_like(parameter), alpha=0.05)
    assert relative_error(logits(adapted), logits(base)) > 0.2
    return base, adapted


def quantized(model):
    return ferrule.accelerate(copy.deepcopy(model), quantize="q8_0")


@pytest.mark.parametrize("route", ["from_pretrained", "load_adapter", "accelerate"])
@pytest.mark.parametrize("name", ADAPTERS)
def test_the_adapter_counts(tmp_path, name, route):
    base, adapted = base_and_adapted(name)
    adapted.save_pretrained(tmp_path)
    model = quantized(adapted if route == "accelerate" else base)
    if route == "from_pretrained":
        model = peft.PeftModel.from_pretrained(model, tmp_path)
    elif route == "load_adapter":
        base_in_floats = copy.deepcopy(base)
        base_in_floats.load_adapter(str(tmp_path))
        if relative_error(logits(base_in_floats), logits(adapted)) > 1e-4:  # Transformers cannot load this kind.
            with pytest.raises(RuntimeError, match=r"use peft\.PeftModel"):
                model.load_adapter(str(tmp_path))
            return
        model.load_adapter(str(tmp_path))
    assert relative_error(logits(model), logits(adapted)) < 0.05
    packed = [name for name, module in model.named_modules() if isinstance(module, QuantizedMatrix)]
    assert any(name.endswith("base_layer") for name in packed)
    assert not any("lora_" in name or "modules_to_save" in name for name in packed)
    if route == "load_adapter":
        model.disable_adapters()
    else:
        model.base_model.disable_adapter_layers()
    assert relative_error(logits(model), logits(base)) < 0.05


@pytest.mark.parametrize("name", ADAPTERS)
def test_a_new_adapter_changes_nothing(name):
    model_type, options = ADAPTERS[name]
    base = quantized(decoder(model_type, **SMALL, **HEADS))
    added = copy.deepcopy(base)
    added.add_adapter(peft.LoraConfig(**options))
    for model in (added, peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(**options))):
        assert relative_error(logits(model.eval()), logits(base)) < 0.02


@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize("name", ["linear", "ends", "dora", "conv1d"])
def test_merging_is_refused(name, safe_merge):
    model = quantized(base_and_adapted(name)[1])
    before = logits(model)
    with pytest.raises(RuntimeError, match="merge the adapter into it, before quantising"):
        model.merge_and_unload(safe_merge=safe_merge)
    assert_same(logits(model), before)


@pytest.mark.parametrize("name", ["linear", "ends"])
def test_decoding_is_replayed_with_the_adapter_and_without(tmp_path, name):
    base, adapted = base_and_adapted(name)
    adapted.save_pretrained(tmp_path)
    model = peft.PeftModel.from_pretrained(quantized(base), tmp_path)

    def assert_replayed_like(reference):
        with ferrule.trace() as calls:
            got = model.generate(
                IDS, max_new_tokens=6, min_new_tokens=6, output_logits=True, return_dict_in_generate=True
            )
        assert any("replay: " in call.kernel for call in calls)
        assert relative_error(got.logits[-1], reference(got.sequences[:, :-1]).logits[:, -1]) < 0.05

    assert_replayed_like(adapted)
    with model.disable_adapter():
        assert_replayed_like(base)
    assert_replayed_like(adapted)
