"""The entry points for models. They import Transformers on first use, since the ops need only PyTorch."""

import importlib.util
import os
from collections.abc import Collection
from typing import Any, TypeVar

import torch

from ferrule.progress import Progress
from ferrule.runtime.quant_type import QuantTypeLike

Model = TypeVar("Model", bound=torch.nn.Module)


def require_transformers(function: str) -> None:
    if importlib.util.find_spec("transformers") is None:
        raise ImportError(f"{function} needs Transformers: install Ferrule with its extra, as 'ferrule[transformers]'")


def accelerate(model: Model, *, quantize: QuantTypeLike | None = None, skip: Collection[str] | str = ()) -> Model:
    """Puts Ferrule's kernels into a model, or any other module, in place. It is safe to repeat.

    Without `quantize`, the model keeps its precision and its `state_dict`. With a type or a mix such as "q4_k_m", its
    linear layers, token embeddings and experts are quantised, except those whose width fits no block. Routers, a
    decoder's image tower and PEFT's adapters stay in floating point. Unknown modules stay as they are, and so do those
    that `skip` names, such as "lm_head" or "layers.0.mlp".
    """
    require_transformers("accelerate")
    from ferrule.transformers.accelerate import accelerate

    accelerate(model, quantize, skip)
    return model


def load(
    name_or_path: str | os.PathLike[str],
    *,
    gguf_file: str | None = None,
    quantize: QuantTypeLike | None = None,
    device: torch.device | str | None = None,
    dtype: torch.dtype | str | None = None,
    cpu_experts: int | None = None,
    tokenizer: Any = None,
    mmproj: str | os.PathLike[str] | bool | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    local_files_only: bool = False,
    progress: Progress | None = None,
) -> tuple[Any, Any]:
    """An accelerated causal language model and its tokenizer, from a Hub id, a folder or a `.gguf` file.

    `gguf_file` names a file within the Hub repository or the folder. GGUF weights stay quantised. `device` defaults
    to the GPU if Ferrule can use one. `dtype`, that of the activations, defaults to float32 on the CPU and to bfloat16
    elsewhere. The experts of the first `cpu_experts` layers stay on the CPU: by default, those that the GPU has no room
    for. `tokenizer` replaces the model's own, and `mmproj` is the file that has a GGUF model's image tower.
    """
    require_transformers("load")
    from ferrule.transformers.loading.hub import Hub
    from ferrule.transformers.loading.load import choose_placement, load

    placement, hub = (
        choose_placement(quantize, device, dtype, cpu_experts),
        Hub(revision, token, cache_dir, local_files_only),
    )
    tower = os.fspath(mmproj) if isinstance(mmproj, os.PathLike) else mmproj
    return load(os.fspath(name_or_path), gguf_file, tokenizer, tower, placement, hub, progress or (lambda *_: None))


def quantization_config_class() -> Any:
    require_transformers("FerruleConfig")
    from ferrule.transformers.loading.from_pretrained import FerruleConfig

    return FerruleConfig
