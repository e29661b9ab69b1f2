"""The parts of a model that stay in floating point, whatever their modules are."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from ferrule.transformers.modules.quantized import QuantizedMatrix

# Plain tables of more rows hold no positions.
_MAX_POSITIONS = 1 << 16


def _expert_counts(name: str, module: nn.Module) -> set[int]:
    """Empty if it is no table or list of experts."""
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        return {len(module)} if "expert" in name else set()
    packed = [each.shared.packed for each in (module, *module.children()) if isinstance(each, QuantizedMatrix)]
    shapes = [each.shape for each in packed] + [each.shape for each in module.parameters(recurse=False)]
    if not hasattr(module, "kernel_size") and (counts := {each[0] for each in shapes if len(each) == 3} - {1}):
        return counts
    count = getattr(module, "num_experts", None)
    return {count} if "expert" in name and isinstance(count, int) else set()


def _routers(block: nn.Module) -> Iterator[nn.Module]:
    """Their choices would change with their rounding."""
    counts = {name: _expert_counts(name, child) for name, child in block.named_children()}
    widths = set().union(*counts.values())
    for name, child in block.named_children():
        is_named = name == "gate" or "router" in name
        if widths and not counts[name] and (is_named or getattr(child, "out_features", None) in widths):
            yield child


def _image_towers(model: nn.Module) -> Iterator[nn.Module]:
    """Of decoders. A tower runs once for each image, so packing would cost accuracy and gain no speed."""
    config: Any = vars(model).get("config")
    vision = getattr(config, "vision_config", None)
    if vision is not None and hasattr(config, "get_text_config") and hasattr(config.get_text_config(), "use_cache"):
        yield from (each for each in model.modules() if type(vars(each).get("config")) is type(vision))


def _adapters(module: nn.Module) -> Iterator[nn.Module]:
    """PEFT's own weights, and the tables that it adapts by reading them as parameters."""
    attributes = vars(module)
    names = [*getattr(type(module), "adapter_layer_names", ()), *getattr(type(module), "other_param_names", ())]
    names += ["base_layer"] * ("parameter_name" in attributes) + ["prompt_encoder"] * ("peft_type" in attributes)
    yield from (child for name, child in module.named_children() if name in names)


def _other_tables(model: Any) -> Iterator[nn.Module]:
    """Embeddings of positions, segments and so on, which are small. Only a config tells them from those of tokens."""
    configs = [vars(each).get("config") for each in model.modules()]
    sizes = {
        value
        for config in {id(each): each for each in configs}.values()
        for name, value in getattr(config, "__dict__", {}).items()
        if "vocab_size" in name and name != "type_vocab_size" and isinstance(value, int)
    }
    inputs = [_input_embeddings(each) for each in model.modules()]
    for module in model.modules() if sizes else ():
        if isinstance(module, nn.Embedding) and module.num_embeddings <= _MAX_POSITIONS:
            is_input = any(module in each.modules() for each in inputs if isinstance(each, nn.Module))
            if not is_input and module.num_embeddings not in sizes:
                yield module


def _input_embeddings(model: Any) -> Any:
    try:
        return model.get_input_embeddings() if hasattr(type(model), "get_input_embeddings") else None
    except (AttributeError, NotImplementedError):
        return None


def kept_in_floats(model: nn.Module) -> set[nn.Module]:
    roots = [root for each in model.modules() for find in (_routers, _image_towers, _adapters) for root in find(each)]
    return {module for root in (*roots, *_other_tables(model)) for module in root.modules()}
