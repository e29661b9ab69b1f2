"""Gated DeltaNet layers. Between their projections run three kernels, which read all their inputs where they lie."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from ferrule.ops.deltanet import MAX_CONV_WIDTH, MAX_KEY_SIZE, causal_conv1d, gated_delta_rule
from ferrule.transformers.extension import is_watched, suits_kernels
from ferrule.transformers.modules.delta_states import States, layer_in
from ferrule.transformers.modules.norms import GatedRMSNorm
from ferrule.transformers.modules.projections import Projecting, apply_linear
from ferrule.transformers.modules.quantized import TiledLinear

_CACHE_NAMES = ("cache", "cache_params")
# With these, one row of the batch is several sequences.
_PACKING_ARGUMENTS = ("cu_seq_lens_q", "seq_idx")


class _Projected(NamedTuple):
    """Each is `[tokens, ...]`."""

    qkv: Tensor | tuple[Tensor, ...]
    z: Tensor
    b: Tensor
    a: Tensor


class FusedDeltaNet(Projecting):
    """Qwen3.5's. In a recorded step, its `forward` gets `States` as the cache."""

    projection_names: tuple[str, ...] = ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")
    num_k_heads: int
    num_v_heads: int
    head_k_dim: int
    head_v_dim: int
    conv_kernel_size: int
    activation: str
    conv1d: Any
    A_log: nn.Parameter
    dt_bias: nn.Parameter
    norm: nn.Module
    out_proj: nn.Module

    def can_fuse(self) -> bool:
        conv = self.conv1d
        is_plain = type(conv) is nn.Conv1d and type(conv.weight) is nn.Parameter and not is_watched(conv)
        fits = self.head_k_dim <= MAX_KEY_SIZE and self.conv_kernel_size <= MAX_CONV_WIDTH
        return is_plain and fits and self.activation in ("silu", "swish")

    def forward(self, hidden_states: Tensor, *rest: Any, **named: Any) -> Tensor:
        cache = rest[0] if rest else next((named[name] for name in _CACHE_NAMES if name in named), None)
        if isinstance(cache, States):
            return self._mix(hidden_states, cache)
        is_packed = any(named.get(name) is not None for name in _PACKING_ARGUMENTS)
        is_usual = hidden_states.dim() == 3 and hidden_states.numel() > 0 and not is_packed
        layer = layer_in(cache, self, len(hidden_states))
        if not (is_usual and (cache is None or layer is not None) and self.can_fuse() and suits_kernels(hidden_states)):
            return self.stock_class.forward(self, hidden_states, *rest, **named)
        mask = rest[1] if len(rest) > 1 else named.get("attention_mask")
        x = hidden_states if mask is None else hidden_states * mask[:, :, None].to(hidden_states.dtype)
        return self._mix(x, States.zeros(self, x) if layer is None else States.advanced_in(layer, self, x))

    def _projected(self, x: Tensor) -> _Projected:
        return _Projected(*(part.flatten(0, 1) for part in self.project(x)))

    def _mix(self, x: Tensor, states: States) -> Tensor:
        qkv, z, b, a = self._projected(x)
        weight, bias = self.conv1d.weight[:, 0], self.conv1d.bias
        mixed = causal_conv1d(qkv, weight, states.conv[..., 1:], states.starts, bias=bias)
        q, k, v = mixed.split([self.num_k_heads * self.head_k_dim] * 2 + [self.num_v_heads * self.head_v_dim], 1)
        result = gated_delta_rule(
            q.unflatten(1, (-1, self.head_k_dim)),
            k.unflatten(1, (-1, self.head_k_dim)),
            v.unflatten(1, (-1, self.head_v_dim)),
            a,
            b,
            states.recurrent.mT,
            states.starts,
            a_log=self.A_log,
            dt_bias=self.dt_bias,
        )
        by_key_head = *x.shape[:2], self.num_k_heads, -1, self.head_v_dim
        return self._output(result.view(by_key_head), z.reshape(by_key_head))

    def _output(self, x: Tensor, gate: Tensor) -> Tensor:
        norm, out_proj, flat = self.norm, self.out_proj, (*x.shape[:2], -1)
        is_ours = type(norm) is GatedRMSNorm and not is_watched(norm)
        if is_ours and type(out_proj) is TiledLinear and not is_watched(out_proj):
            tiles = x.new_empty(x.transpose(2, 3).shape)
            norm(x, gate, out=tiles.transpose(2, 3))
            return out_proj.of_tiles(tiles.view(flat))
        if not is_ours or gate.is_contiguous():  # As the stock layer calls it.
            x, gate = x.view(-1, self.head_v_dim), gate.reshape(-1, self.head_v_dim)
        return apply_linear(out_proj, norm(x, gate).reshape(flat))


class InterleavedDeltaNet(FusedDeltaNet):
    """Qwen3-Next's, whose projections give all that belongs to one key head together."""

    projection_names = ("in_proj_qkvz", "in_proj_ba")

    def _projected(self, x: Tensor) -> _Projected:
        qkvz, ba = (part.flatten(0, 1).unflatten(1, (self.num_k_heads, -1)) for part in self.project(x))
        values = self.num_v_heads // self.num_k_heads * self.head_v_dim
        q, k, v, z = qkvz.split([self.head_k_dim, self.head_k_dim, values, values], 2)
        return _Projected((q, k, v), z, *ba.chunk(2, 2))
