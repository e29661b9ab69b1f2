from torch import Tensor

from ferrule.gguf.architectures.architecture import Architecture, Config, Shapes
from ferrule.gguf.architectures.decoder import LAYER_MODULES, attention_shapes, decoder_config, mlp_shapes, norm_shapes
from ferrule.gguf.architectures.settings import Settings
from ferrule.gguf.reader import GgufTensor


def _config(settings: Settings) -> Config:
    return decoder_config(settings) | {"mlp_bias": settings.has_tensor("blk.0.ffn_up.bias")}


def with_heads_in_halves(data: Tensor, head_size: int) -> Tensor:
    """The file pairs row i of a q or k head with row i + 1, where Transformers pairs it with i + half."""
    return data.unflatten(0, (-1, head_size // 2, 2)).transpose(1, 2).flatten(0, 2)


def _reordered(tensor: GgufTensor, config: Config) -> Tensor:
    is_paired = tensor.name.split(".")[-2] in ("attn_q", "attn_k")
    data = tensor.read()
    return with_heads_in_halves(data, config["head_dim"]) if is_paired else data


def _shapes(config: Config, layer: int) -> Shapes:
    return attention_shapes(config) | mlp_shapes(config) | norm_shapes(config, "attn_norm", "ffn_norm")


LLAMA = Architecture("llama", ("llama",), _config, _shapes, LAYER_MODULES, reorder=_reordered)
