"""The recurrent layers of Gated DeltaNet. One call serves prefill, decode and a mix.

Sequence i has the tokens from `cu_seqlens[i]` to `cu_seqlens[i + 1]`, and starts from and ends in `state[slots[i]]`. A
negative slot, or `pad_slot`, gives zeros and touches no state. Where `has_initial_state[i]` is false, the sequence
starts from zeros.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from ferrule.ops._arguments import number_of
from ferrule.ops._fakes import fake
from ferrule.ops._fallback import fallback, refuse_on_cpu
from ferrule.ops._gating import ACTIVATIONS
from ferrule.ops._inference import call_with_state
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
    activation_id = None if activation is None else number_of("causal_conv1d", "activation", activation, ACTIVATIONS)
    inputs = *(*parts, None, None)[:_MAX_PARTS], weight, bias, activation_id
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
    `g, beta [T, HV]` and `state [slots, HV, V, K]`. With `g [T, HV, K]` each key channel has its own decay (KDA).

    With `a_log` and `dt_bias [HV]`, `g` stands for `-exp(a_log) * softplus(g + dt_bias)`, and `beta` for its sigmoid.
    For KDA, `dt_bias` is `[HV, K]`.
    With `slots [N, 1 + draft]` a sequence starts from column `num_accepted - 1`, and token t's state goes to column t.
    """
    inputs = q, k, v, g, beta, a_log, dt_bias, scale, l2norm
    sequences = cu_seqlens, slots, pad_slot, has_initial_state, num_accepted
    return call_with_state(*_delta_rule, out, [state], *inputs, *sequences)


@fake("causal_conv1d")
def _causal_conv1d_fake(state: Tensor, x: Tensor, *others: Any) -> Tensor:
    return x.new_empty([x.shape[0], state.shape[1]])


@fake("gated_delta_rule")
def _gated_delta_rule_fake(state: Tensor, q: Tensor, k: Tensor, v: Tensor, *others: Any) -> Tensor:
    return v.new_empty(v.shape)


@dataclass
class _Sequence:
    tokens: range
    accepted: int
    has_state: bool
    slots: list[int | None]
    """Its row of them. None is padding."""


@dataclass
class _Batch:
    starts: Tensor
    slots: Tensor | None
    pad_slot: int
    has_state: Tensor | None
    accepted: Tensor | None

    def sequences(self, out: Tensor, state: Tensor, draft: int | None, slot_a_token: bool) -> list[_Sequence]:
        """Those to compute. The others' results are written here."""
        runs = list(pairwise(self.starts.tolist()))
        table = torch.arange(len(runs)) if self.slots is None else self.slots
        rows = (table if table.dim() == 2 else table[:, None]).tolist()
        counts = [1] * len(runs) if self.accepted is None else self.accepted.tolist()
        flags = [True] * len(runs) if self.has_state is None else self.has_state.tolist()
        live, bad = [], []
        for index, (begin, end) in enumerate(runs):
            slots = [None if slot < 0 or slot == self.pad_slot else slot for slot in rows[index]]
            sequence = _Sequence(range(begin, end), counts[index], flags[index], slots)
            column = sequence.accepted - 1 if slot_a_token and 1 <= sequence.accepted <= len(slots) else 0
            if not 0 <= begin <= end <= len(out) or (index == 0 and begin != 0):
                fault: str | None = f"cu_seqlens must rise from 0 to at most {len(out)}, got {begin} and {end}"
            elif begin == end or slots[column] is None:
                continue
            else:
                used = [slots[column], *slots[: end - begin if slot_a_token else 0]]
                fault = _fault_of(sequence, max(slot or 0 for slot in used), len(state), draft)
            if fault is None:
                live.append(sequence)
            else:
                refuse_on_cpu(out, f"{fault} for sequence {index}")
                bad.append(slice(max(begin, 0) if index else 0, max(end, 0)))
        out.zero_()
        for tokens in bad:
            out[tokens] = torch.nan
        return live


def _fault_of(sequence: _Sequence, last_slot: int, slots: int, draft: int | None) -> str | None:
    most = (draft or 0) + 1
    if not 1 <= sequence.accepted <= most:
        return f"num_accepted must be from 1 to {most}, got {sequence.accepted}"
    if last_slot >= slots:
        return f"slots must be below {slots}, got {last_slot}"
    if draft is not None and len(sequence.tokens) > most:
        return f"cu_seqlens must give a speculative step at most {most} tokens, got {len(sequence.tokens)}"
    return None


@fallback("causal_conv1d")
def _causal_conv1d_fallback(
    out: Tensor,
    state: Tensor,
    x: Tensor,
    second: Tensor | None,
    third: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    activation: int | None,
    *sequences: Any,
) -> None:
    batch, width = _Batch(*sequences), weight.shape[1]
    joined = torch.cat([part.flatten(1).float() for part in (x, second, third) if part is not None], 1)
    draft = None if batch.accepted is None else state.shape[2] - (width - 1)
    for each in batch.sequences(out, state, draft, False):
        tokens, own = slice(each.tokens.start, each.tokens.stop), state[each.slots[0]]
        before = own.narrow(1, each.accepted - 1, width - 1).T.float()
        history = torch.cat([before if each.has_state else torch.zeros_like(before), joined[tokens]])
        sums = torch.zeros_like(joined[tokens]) + (0 if bias is None else bias.float())
        for tap in range(width):
            sums += history[tap : tap + len(sums)] * weight[:, tap].float()
        out[tokens] = sums if activation is None else (functional.silu, torch.sigmoid)[activation](sums)
        kept = width - 1 if draft is None or width == 1 else width - 2 + len(sums)
        own[:, :kept] = history[len(history) - kept :].T


@fallback("gated_delta_rule")
def _gated_delta_rule_fallback(
    out: Tensor,
    state: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    a_log: Tensor | None,
    dt_bias: Tensor | None,
    scale: float | None,
    l2norm: bool,
    *sequences: Any,
) -> None:
    batch = _Batch(*sequences)
    q, k = (each.float().repeat_interleave(v.shape[1] // each.shape[1], 1) for each in (q, k))
    if l2norm:
        q, k = (each * torch.rsqrt(each.square().sum(-1, keepdim=True) + 1e-6) for each in (q, k))
    q = q * (q.shape[2] ** -0.5 if scale is None else scale)
    v, g, beta = (
        v.to(torch.float32, copy=True),
        g.flatten(1).unflatten(1, (v.shape[1], -1)).float(),
        beta.flatten(1).float(),
    )
    if a_log is not None and dt_bias is not None:
        g, beta = (
            -a_log.float().exp()[:, None] * functional.softplus(g + dt_bias.float().reshape(g.shape[1:])),
            beta.sigmoid(),
        )
    columns = batch.slots.shape[1] if batch.slots is not None and batch.slots.dim() == 2 else 1
    speculates = columns > 1 or batch.accepted is not None
    for each in batch.sequences(out, state, columns - 1 if speculates else None, speculates):
        memory = state[each.slots[each.accepted - 1]].float()
        memory = memory if each.has_state else torch.zeros_like(memory)
        for column, t in enumerate(each.tokens):
            memory = memory * g[t, :, None].exp()
            delta = beta[t, :, None] * (v[t] - (memory * k[t, :, None]).sum(-1))
            memory += delta[..., None] * k[t, :, None]
            out[t] = (memory * q[t, :, None]).sum(-1)
            if speculates and each.slots[column] is not None:
                state[each.slots[column]] = memory
        if not speculates:
            state[each.slots[0]] = memory
