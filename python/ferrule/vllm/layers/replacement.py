"""What the replacements of vLLM's layers share."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import get_cached_compilation_config
from vllm.logger import init_logger

from ferrule.runtime.backends import has_kernels
from ferrule.runtime.quant_type import FLOAT_TYPES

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


def replace(original: Any, ours: Any) -> None:
    original.register_oot(ours)
    ours.name = original.name  # Users' settings name the op by this, and registering has changed it.


class Replacement:
    """Comes before a `CustomOp` among a class's bases. `unsupported_reason` and `run` take `forward`'s arguments."""

    name: str
    unsupported_reason: Any
    run: Any
    forward_native: Any
    _enforce_enable: bool

    @classmethod
    def enabled(cls) -> bool:
        """Under Inductor too, where vLLM's default is off."""
        return f"-{cls.name}" not in get_cached_compilation_config().custom_ops

    def dispatch_forward(self, *arguments: Any, **named: Any) -> Any:
        # Where the original layer is off, vLLM's fusion passes trace it and count on its formula.
        self._is_original_on = self._enforce_enable or super().enabled()  # type: ignore[misc]
        return super().dispatch_forward(*arguments, **named)  # type: ignore[misc]

    def _forward(self, original: Any, *arguments: Any, **named: Any) -> Any:
        if (reason := self.unsupported_reason(*arguments, **named)) is None:
            return self.run(*arguments, **named)
        say_why(self.name, reason)
        return (original if self._is_original_on else self.forward_native)(*arguments, **named)

    def forward_cpu(self, *arguments: Any, **named: Any) -> Any:
        return self._forward(super().forward_cpu, *arguments, **named)  # type: ignore[misc]

    def forward_cuda(self, *arguments: Any, **named: Any) -> Any:
        return self._forward(super().forward_cuda, *arguments, **named)  # type: ignore[misc]

    def forward_xpu(self, *arguments: Any, **named: Any) -> Any:
        return self._forward(super().forward_xpu, *arguments, **named)  # type: ignore[misc]
