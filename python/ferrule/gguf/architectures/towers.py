"""The image towers of mmproj files."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

from ferrule.gguf.architectures.architecture import Architecture
from ferrule.gguf.architectures.layouts import Layout, cut_evenly
from ferrule.gguf.architectures.settings import Config, Settings
from ferrule.gguf.reader import GgufFile


@dataclass(frozen=True)
class Tower:
    model_types: Mapping[str, str]
    """The whole model's, by the architecture of the file that has the text model."""
    config: Callable[[Settings, Config], Config]
    """It is given the fields that all towers have."""
    names: Callable[[Config], dict[str, str]]

    def architecture(self, config: Config) -> Architecture:
        return Architecture("clip", (), names=self.names(config) | _NAMES, layouts=_LAYOUTS)


_NAMES = {
    r"visual\.patch_embed\.proj": "v.patch_embd",
    r"visual\.merger\.(ln_q|norm)": "v.post_ln",
    r"visual\.merger\.mlp\.(\d)": r"mm.\1",
    r"visual\.merger\.linear_fc1": "mm.0",
    r"visual\.merger\.linear_fc2": "mm.2",
    r"attn\.qkv": "attn_qkv",
}
_LAYOUTS = {
    "attn_qkv": cut_evenly("attn_q", "attn_k", "attn_v"),
    # A file has a kernel for each of two frames.
    "v.patch_embd.weight": Layout(
        cut=lambda values, _: dict(
            zip(("v.patch_embd.weight", "v.patch_embd.weight.1"), values.unbind(2), strict=True)
        ),
        join=lambda frames: torch.stack(frames, 2),
    ),
}


def _inner_width(settings: Settings) -> int:
    """Older files have another number under the key."""
    tensor = settings.file.tensors.get("v.blk.0.ffn_up.weight")
    if tensor is None or len(tensor.shape) != 2:
        raise ValueError("it lacks the matrix v.blk.0.ffn_up.weight")
    return max(tensor.shape)


def _qwen2(settings: Settings, config: Config) -> Config:
    width, out = config.pop("hidden_size"), config.pop("out_hidden_size")
    return config | {"embed_dim": width, "hidden_size": out, "mlp_ratio": config.pop("intermediate_size") // width}


def _qwen2_5(settings: Settings, config: Config) -> Config:
    period = settings.count("vision.n_wa_pattern")
    return config | {"fullatt_block_indexes": list(range(period - 1, config["depth"], period))}


def _qwen3(settings: Settings, config: Config) -> Config:
    side = settings.count("vision.image_size") // config["patch_size"]
    stacked = [index for index in range(config["depth"]) if settings.has_tensor(f"v.deepstack.{index}.norm.weight")]
    return config | {"num_position_embeddings": side * side, "deepstack_visual_indexes": stacked}


def _deepstack_names(config: Config) -> dict[str, str]:
    """A file numbers them by the block that each follows."""
    return {
        rf"visual\.deepstack_merger_list\.{index}\.(?:linear_)?(\w+)": rf"v.deepstack.{block}.\1"
        for index, block in enumerate(config["deepstack_visual_indexes"])
    }


# By `clip.projector_type`.
TOWERS = {
    "qwen2vl_merger": Tower({"qwen2vl": "qwen2_vl"}, _qwen2, lambda _: {}),
    "qwen2.5vl_merger": Tower({"qwen2vl": "qwen2_5_vl"}, _qwen2_5, lambda _: {}),
    "qwen3vl_merger": Tower(
        {"qwen3vl": "qwen3_vl", "qwen3vlmoe": "qwen3_vl_moe", "qwen35": "qwen3_5", "qwen35moe": "qwen3_5_moe"},
        _qwen3,
        _deepstack_names,
    ),
}


def tower_of(mmproj: GgufFile, text: GgufFile) -> Tower:
    """Raises `ValueError` unless the two files fit each other."""
    name, kind = text.metadata.get("general.architecture"), mmproj.metadata.get("clip.projector_type")
    if not (fitting := [each for each, tower in TOWERS.items() if name in tower.model_types]):
        raise ValueError(f"Ferrule reads no image tower for the architecture {name}")
    if mmproj.metadata.get("general.architecture") != "clip" or kind not in fitting:
        raise ValueError(f"clip.projector_type must be {' or '.join(fitting)} for a {name} model, got {kind!r:.60}")
    if mmproj.metadata.get("clip.vision.projection_dim") != (width := text.metadata.get(f"{name}.embedding_length")):
        raise Settings(mmproj).refusal("vision.projection_dim", f"the model's width, {width}")
    return TOWERS[kind]


def tower_config(tower: Tower, mmproj: GgufFile) -> Config:
    settings = Settings(mmproj)
    if (depth := settings.count("vision.block_count")) > len(mmproj.tensors):
        raise settings.refusal("vision.block_count", f"at most its {len(mmproj.tensors)} tensors")
    shared = {
        "depth": depth,
        "hidden_size": settings.count("vision.embedding_length"),
        "intermediate_size": _inner_width(settings),
        "out_hidden_size": settings.count("vision.projection_dim"),
        "num_heads": settings.count("vision.attention.head_count"),
        "patch_size": settings.count("vision.patch_size"),
        "spatial_merge_size": settings.count("vision.spatial_merge_size", 2),
    }
    return tower.config(settings, shared)
