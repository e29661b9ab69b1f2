"""A GGUF file of each architecture gives vLLM's model the weights that its checkpoint gives."""

import os

import pytest
import torch
from vllm.model_executor.model_loader import get_model

import ferrule
from ferrule.transformers.loading.gguf_model import build_original_model
from ferrule.vllm.layers.experts import gate_and_up
from gguf_families import FAMILIES, family_model, quantized_file
from runner import NATIVE

# Their loaders transpose, reorder, rename or join the checkpoint's matrices.
UNUSUAL = ("gemma", "gpt_neox", "phi3", "mixtral", "gpt_oss", "llama4_text", "granitemoe", "qwen3_next")
# vLLM reads these from the makers' configs, and Transformers does not write them.
_BIASED = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
MAKERS_FIELDS = {
    **dict.fromkeys(("deepseek_v3", "glm4_moe_lite"), _BIASED),
    **{name: {"head_dim": 16} for name in ("glm4_moe", "solar_open")},
    "afmoe": {"score_func": "sigmoid", "route_norm": True},
    "minimax_m2": {"rotary_dim": 8, "scoring_func": "sigmoid", "use_routing_bias": True},
    "hy_v3": {"first_k_dense_replace": 1},
    "lfm2": {"conv_dim": 64},
}
NAMES = FAMILIES if os.environ.get("FERRULE_TEST_EVERY_ARCHITECTURE") else UNUSUAL


def weights_of(model):
    """As floats, and the number of them that are held in blocks."""
    weights, blocks = dict(model.named_parameters(remove_duplicate=False)), 0
    for name, layer in model.named_modules(remove_duplicate=False):
        method = getattr(layer, "quant_method", None)
        if matrices := getattr(method, "matrices", None):
            weights[f"{name}.weight"] = torch.cat([ferrule.dequantize(*each) for each in matrices])
            blocks += weights[f"{name}.weight"].numel()
        elif stacks := getattr(method, "stacks", None):
            *firsts, weights[f"{name}.w2_weight"] = (ferrule.dequantize(each.weight, each.qtype) for each in stacks)
            weights[f"{name}.w13_weight"] = both = torch.cat(firsts, 1)
            for part, values in zip(gate_and_up(layer, both, 1), firsts, strict=True):
                part.copy_(values)
            blocks += sum(each.weight.shape.numel() for each in stacks if each.weight.qtype.block_size > 1)
    return weights, blocks


@pytest.mark.parametrize("name", NAMES)
def test_the_weights_are_the_checkpoint_s(configure, tmp_path, name):
    path = quantized_file(original := family_model(name), tmp_path, "q8_0")
    file = ferrule.read_gguf(path)
    rounded = build_original_model(file, torch.float32)
    vars(rounded.config).update(MAKERS_FIELDS.get(name, {}))
    try:
        expected, _ = weights_of(get_model(vllm_config=configure(rounded, **NATIVE)))
    except Exception as error:
        if name in UNUSUAL:
            raise
        pytest.skip(f"vLLM cannot load this checkpoint of {type(original).__name__}: {error!r:.200}")
    got, blocks = weights_of(get_model(vllm_config=configure(rounded, model=str(path), **NATIVE)))
    torch.testing.assert_close(got, expected)
    # Some models keep their embedding from quantisation, the first Mamba all its layers, and DBRX its experts.
    least = 0 if name in ("mamba", "falcon_mamba", "dbrx") else 0.75
    assert blocks >= least * sum(each.shape.numel() for each in file.tensors.values() if each.qtype.block_size > 1)
