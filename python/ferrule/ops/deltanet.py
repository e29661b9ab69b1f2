"""The recurrent layers of Gated DeltaNet. One call serves prefill, decode and a mix.

Sequence i has the tokens from `cu_seqlens[i]` to `cu_seqlens[i + 1]`, and starts from and ends in `state[slots[i]]`. A
negative slot, or `pad_slot`, gives zeros and touches no state. Where `has_initial_state[i]` is false, the sequence
starts from zeros.
"""

from collections.abc import Sequence
from typing import Literal

from torch import Tensor

from ferrule.ops._arguments import number_of
from ferrule.ops._inference import call_with_state
from ferrule.ops.norm import ACTIVATIONS
from ferrule.runtime.library import ops

_conv = ops.causal_conv1d.default, ops.causal_conv1d_into.default
_delta_rule = ops.gated_delta_rule.default, ops.gated_delta_rule_into.default
_MAX_PARTS = 3
MAX_KEY_SIZE = 512
MAX_CONV_WIDTH = 32


def causal_conv1d(
    x: Tensor | Sequence[Tensor],
    weight: Tensor,
    state: Tensor,
    cu_seqlens: Tensor,
    slots: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    activation: Literal["silu", "sigmoid"] | None = "silu",
    pad_slot: int = -1,
    has_initial_state: Tensor | None = None,
    num_accepted: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Each channel of `x [T, C]` with its row of `weight [C, W]`. `state [slots, C, W - 1]` has the oldest token first.

    `x` may be up to three parts `[T, ...]`, whose channels count as joined. With `num_accepted` the state is
    `W - 1 + draft` long, and is read from `num_accepted - 1` on.
    """
    parts = x if isinstance(x, tuple | list) else (x,)
    if not 1 <= len(parts) <= _MAX_PARTS:
        raise ValueError(f"causal_conv1d: x must have 1 to {_MAX_PARTS} parts, got {len(parts)}")
    curve = None if activation is None else number_of("causal_conv1d", "activation", activation, ACTIVATIONS)
    inputs = *(*parts, None, None)[:_MAX_PARTS], weight, bias, curve
    sequences = cu_seqlens, slots, pad_slot, has_initial_state, num_accepted
    return call_with_state(*_conv, out, [state], *inputs, *sequences)


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    cu_seqlens: Tensor,
    slots: Tensor | None = None,
    *,
    scale: float | None = None,
    l2norm: bool = True,
    pad_slot: int = -1,
    has_initial_state: Tensor | None = None,
    num_accepted: Tensor | None = None,
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`S = exp(g) S;  S += beta (v - S k) k^T;  o = S q * scale` for `q, k [T, H, K]`, `v [T, HV, V]`,
    `g, beta [T, HV]` and `state [slots, HV, V, K]`.

    With `a_log` and `dt_bias [HV]`, `g` stands for `-exp(a_log) * softplus(g + dt_bias)`, and `beta` for its sigmoid.
    With `slots [N, 1 + draft]` a sequence starts from column `num_accepted - 1`, and token t's state goes to column t.
    """
    inputs = q, k, v, g, beta, a_log, dt_bias, scale, l2norm
    sequences = cu_seqlens, slots, pad_slot, has_initial_state, num_accepted
    return call_with_state(*_delta_rule, out, [state], *inputs, *sequences)
