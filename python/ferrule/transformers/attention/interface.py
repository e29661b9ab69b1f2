"""Registers Ferrule's attention and masks with Transformers, and chooses them for a model."""

from collections import defaultdict
from typing import Any

from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from ferrule.transformers.attention.attend import attend_as_eager, attend_as_sdpa
from ferrule.transformers.attention.eager import eager_function
from ferrule.transformers.attention.masks import create_eager_mask, create_sdpa_mask
from ferrule.transformers.modules.replacement import original_class_of
from ferrule.transformers.private import attention_implementation, set_attention_implementation
from ferrule.transformers.recognise.code import code_of

AS_SDPA, AS_EAGER = "ferrule", "ferrule_eager"
ATTENTION_FUNCTIONS = {AS_SDPA: attend_as_sdpa, AS_EAGER: attend_as_eager}

AttentionInterface.register(AS_SDPA, attend_as_sdpa)
AttentionInterface.register(AS_EAGER, attend_as_eager)
AttentionMaskInterface.register(AS_SDPA, create_sdpa_mask)
AttentionMaskInterface.register(AS_EAGER, create_eager_mask)


def _replacing_name(config: Any, modules: list[nn.Module]) -> str | None:
    name = attention_implementation(config)
    codes = {module: code_of(original_class_of(module)) for module in modules}
    attending = [module for module, code in codes.items() if "ALL_ATTENTION_FUNCTIONS" in code.names]
    is_known = name in ("sdpa", "eager") or str(name).startswith("flash_attention_")
    if not attending or not is_known or config.output_attentions:
        return None
    # Code that asks for an implementation by name would take another path.
    named = {each for code in codes.values() for each in code.strings}
    if name == "sdpa" and name not in named:
        return AS_SDPA
    # The others differ from eager attention in leaving masks out, and they too apply caps and sinks.
    return AS_EAGER if "eager" not in named and all(map(eager_function, attending)) else None


def use_ferrule_attention(model: nn.Module) -> None:
    users: dict[int, list[nn.Module]] = defaultdict(list)
    for module in model.modules():
        if isinstance(config := vars(module).get("config"), PreTrainedConfig):
            users[id(config)].append(module)
    for modules in users.values():
        if name := _replacing_name(modules[0].config, modules):
            set_attention_implementation(modules[0].config, name)
