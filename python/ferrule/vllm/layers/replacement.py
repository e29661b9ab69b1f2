"""What the replacements of vLLM's layers share."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import get_cached_compilation_config
from vllm.logger import init_logger

from ferrule.runtime.backends import has_kernels
from ferrule.runtime.quant_type import FLOAT_TYPES
from ferrule.vllm.hooks import check_signature, hook, replace

_log = init_logger("vllm.ferrule")


def say_why(what: str, reason: str) -> None:
    if not torch.compiler.is_compiling():  # The compiler cannot trace a logger.
        _log.info_once("Ferrule leaves %s to vLLM: %s.", what, reason)


def missing_kernels(device_type: str) -> str | None:
    return None if has_kernels(device_type) else f"it has no kernels for {device_type} here"


def unsupported_input(x: Tensor, *alike: Tensor | None) -> str | None:
    if reason := missing_kernels(x.device.type):
        return reason
    if x.dtype not in FLOAT_TYPES:
        return f"the input is {x.dtype}"
    if any(each is not None and (each.dtype != x.dtype or each.shape != x.shape) for each in alike):
        return "the inputs differ in dtype or shape"
    return None


class Replacement:
    """Comes before a `CustomOp` among a class's bases. `unsupported_reason` and `run` take `forward`'s arguments."""

    name: str
    unsupported_reason: Any
    run: Any

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self._is_switched_off = f"-{self.name}" in get_cached_compilation_config().custom_ops

    def forward(self, *arguments: Any, **named: Any) -> Any:
        # In compiled code, vLLM's passes and Inductor fuse its own op with the neighbours, which is faster still.
        if not (torch.compiler.is_compiling() or self._is_switched_off):
            if (reason := self.unsupported_reason(*arguments, **named)) is None:
                return self.run(*arguments, **named)
            say_why(self.name, reason)
        return super().forward(*arguments, **named)  # type: ignore[misc]

    @classmethod
    def install(cls) -> None:
        check_signature(hook(cls.__bases__[-1], "forward_native"), cls.run)
        replace(cls, "forward")
