"""Which of a model's tensors stay in fp32, as `from_pretrained` decides it."""

import re
from typing import Any

import torch


def dtype_of_tensor(model: Any, name: str, dtype: torch.dtype) -> torch.dtype:
    patterns = [*(getattr(model, "_keep_in_fp32_modules_strict", None) or ())]
    if dtype == torch.float16:
        patterns += getattr(model, "_keep_in_fp32_modules", None) or ()
    return torch.float32 if any(re.search(each.replace("*", ".*"), name) for each in patterns) else dtype


def cast_parameters(model: Any, dtype: torch.dtype) -> None:
    """Not the buffers: the rotary frequencies must stay fp32."""
    for name, parameter in model.named_parameters():
        parameter.data = parameter.data.to(dtype_of_tensor(model, name, dtype))
    model.config.dtype = dtype
