"""The entry points for models. They import Transformers on first use, since the ops need only PyTorch."""

import importlib.util
import os
from typing import Any, TypeVar

import torch

from ferrule.progress import Progress
from ferrule.runtime.quant_type import QuantTypeLike

Model = TypeVar("Model", bound=torch.nn.Module)


def require_transformers(function: str) -> None:
    if importlib.util.find_spec("transformers") is None:
        raise ImportError(f"{function} needs Transformers: install Ferrule with its extra, as 'ferrule[transformers]'")


def accelerate(model: Model, *, quantize: QuantTypeLike | None = None) -> Model:
    """Puts Ferrule's kernels into a model, or any other module, in place. It is safe to repeat.

    Without `quantize`, the model keeps its precision and its `state_dict`. With a type such as "q8_0" or "q4_0", its
    linear layers, token embeddings and experts are quantised, except those whose width fits no block. Routers, a
    decoder's image tower and PEFT's adapters stay in floating point. Unknown modules stay as they are.
    """
    require_transformers("accelerate")
    from ferrule.transformers.accelerate import accelerate

    accelerate(model, quantize)
    return model


def load(
    name_or_path: str | os.PathLike[str],
    *,
    gguf_file: str | None = None,
    quantize: QuantTypeLike | None = None,
    device: torch.device | str | None = None,
    dtype: torch.dtype | str | None = None,
    cpu_experts: int | None = None,
    progress: Progress | None = None,
) -> tuple[Any, Any]:
    """An accelerated causal language model and its tokenizer, from a Hub id, a folder or a `.gguf` file.

    `gguf_file` names a file within the Hub repository or the folder. GGUF weights stay quantised. `device` defaults
    to the GPU if Ferrule can use one. `dtype`, that of the activations, defaults to float32 on the CPU and to bfloat16
    elsewhere. The experts of the first `cpu_experts` layers stay on the CPU: by default, those that the GPU has no room
    for.
    """
    require_transformers("load")
    from ferrule.transformers.loading.load import load

    return load(os.fspath(name_or_path), gguf_file, quantize, device, dtype, cpu_experts, progress or (lambda *_: None))
