"""Stores a tiny model of each family in a folder. README.md says how to run it with a release."""

import sys
from pathlib import Path

import torch

import ferrule
from tiny_models import original_model, write_gguf

IDS = torch.tensor([[1, 5, 9, 33]])
SMALL = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
ONE_LAYER = {"num_hidden_layers": 1}
HYBRID = {"num_key_value_heads": 1, "linear_num_value_heads": 4}
FAMILIES = {
    "gemma3": {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 3},
    "qwen3moe": ONE_LAYER,
    "deepseek_v3": {"num_key_value_heads": 2, "n_routed_experts": 4, "n_group": 2, "topk_group": 1},
    "qwen35moe": HYBRID,
    "qwen3_next": HYBRID,
}


def store(folder, model):
    torch.save(model, folder / "model.pt")
    torch.save(model.state_dict(), folder / "state_dict.pt")
    with torch.no_grad():
        torch.save({"logits": model(IDS).logits}, folder / "expected.pt")


def store_accelerated(folder, architecture, quantize):
    folder.mkdir(parents=True)
    original = original_model(architecture, **SMALL | FAMILIES[architecture])
    original.config.save_pretrained(folder)
    store(folder, ferrule.accelerate(original, quantize=quantize))


def store_tiled(folder):
    folder.mkdir(parents=True)
    original = original_model("qwen35", **SMALL | HYBRID | {"vocab_size": 264, "tie_word_embeddings": True})
    path = write_gguf(folder / "model.gguf", original, "qwen35", ferrule.QuantType.Q8_0)
    model, _ = ferrule.load(path, device="cpu", dtype="float32")
    assert type(model.model.layers[0].linear_attn.out_proj).__name__ == "TiledLinear"
    store(folder, model)


if __name__ == "__main__":
    release = Path(sys.argv[1])
    torch.manual_seed(0)
    for architecture in FAMILIES:
        store_accelerated(release / architecture, architecture, "q8_0")
    store_accelerated(release / "qwen3moe_float", "qwen3moe", None)
    store_tiled(release / "qwen35_tiled")
