"""Gives each matrix of a model its type. It reads no values, so the model may be on the meta device."""

import fnmatch
import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from torch import nn

from ferrule.transformers.quantize.mixes import Mix, Place, role_of, type_for_width
from ferrule.transformers.quantize.targets import Target, find_targets, output_layers

_LAYER = re.compile(r"(.*?)\b(\d+)\.")


def modules_named(model: nn.Module, names: Collection[str] | str) -> set[nn.Module]:
    """With all that is in them. A name is a module's path or the end of one, and may have wildcards."""
    found: set[nn.Module] = set()
    for name in [names] if isinstance(names, str) else names:
        if not isinstance(name, str):
            raise TypeError(f"accelerate: skip must hold the names of modules, got {type(name).__name__}")
        modules = model.named_modules(remove_duplicate=False)
        named = [module for path, module in modules if fnmatch.fnmatchcase(f".{path}", f"*.{name}")]
        if not named:
            raise ValueError(f"accelerate: skip names {name!r}, but the model has no such module")
        found.update(each for module in named for each in module.modules())
    return found


def _heads(model: Any, targets: list[Target]) -> set[str]:
    """The keys of the output layers' weights, and of those tied to them."""
    outputs = output_layers(model)
    keys = {each.key("") for each in targets if each.module in outputs}
    weights = {id(each.module.weight) for each in targets if each.module in outputs}
    ties = getattr(model, "all_tied_weights_keys", None) or {}  # While it is loaded, the model is not tied yet.
    keys |= {name for pair in ties.items() if not keys.isdisjoint(pair) for name in pair}
    return keys | {each.key("") for each in targets if id(each.parameters()[0]) in weights}


def _heads_per_key_head(model: Any) -> int:
    config = vars(model).get("config")
    config = config.get_text_config() if hasattr(config, "get_text_config") else config  # type: ignore[union-attr]
    heads, key_heads = (getattr(config, "__dict__", {}).get(f"num_{each}_heads") for each in ("attention", "key_value"))
    return heads // key_heads if isinstance(heads, int) and isinstance(key_heads, int) and key_heads else 1


def plan_types(model: nn.Module, mix: Mix, skipped: Collection[nn.Module] = ()) -> list[Target]:
    """The targets whose widths fit the blocks, with their `types`."""
    targets = find_targets(model, skipped)
    heads, group = _heads(model, targets), _heads_per_key_head(model)
    depths: dict[str, int] = {}
    for found in filter(None, (_LAYER.match(each.path) for each in targets)):
        depths[found[1]] = max(depths.get(found[1], 0), int(found[2]) + 1)

    planned = []
    for target in targets:
        layer = _LAYER.match(target.path)
        where = (int(layer[2]), depths[layer[1]], group) if layer else ()
        types = {}
        for name, shape in target.shapes().items():
            key = target.key(name)
            place = Place("head" if key in heads else role_of(key.removesuffix(".weight")), *where)
            if shape.numel() and (qtype := mix.type_at(place, shape[-1])) is not None:
                types[name] = qtype
        if types.keys() == target.parts.keys():
            usual = type_for_width(mix.usual, shape[-1]) if key in heads else None
            planned.append(replace(target, types=types, earlier_type=usual))
    return planned
