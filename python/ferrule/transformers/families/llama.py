from typing import Any

from torch import Tensor

from ferrule.gguf.reader import GgufTensor
from ferrule.transformers.families.family import Family, GgufForm, decoder_config
from ferrule.transformers.settings import Settings


def _config(settings: Settings) -> dict[str, Any]:
    return decoder_config(settings) | {"mlp_bias": settings.has_tensor("blk.0.ffn_up.bias")}


def with_heads_in_halves(data: Tensor, head_size: int) -> Tensor:
    """The file pairs row i of a q or k head with row i + 1, where Transformers pairs it with i + half."""
    return data.unflatten(0, (-1, head_size // 2, 2)).transpose(1, 2).flatten(0, 2)


def _reordered(tensor: GgufTensor, config: Any) -> Tensor:
    is_paired = tensor.name.split(".")[-2] in ("attn_q", "attn_k")
    data = tensor.read()
    return with_heads_in_halves(data, config.head_dim) if is_paired else data


LLAMA = Family("llama", ("llama",), "Llama", gguf=GgufForm("llama", _config, reorder=_reordered))
