"""Gated DeltaNet in Qwen3.5's sizes and KDA in Kimi Linear's, beside a copy of as many bytes as each op moves."""

import inspect
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

import ferrule
from ferrule.bench.kernels.rows import copy_timer
from ferrule.bench.kernels.timing import Case, Plan, Timer, copies_for, timer

_KEY_HEADS, _SIZE, _WIDTH = 16, 128, 4
# Each is the sequences and their tokens.
_GPU_BATCHES = [(1, 8192), (8, 1024), (1, 1), (64, 1)]
_CPU_BATCHES = [(1, 2048), (8, 256), (1, 1), (8, 1)]


def _original(plan: Plan, name: str, model: str = "qwen3_5") -> Any:
    """Transformers' function. Its wrapper might choose a GPU package's kernel on the CPU."""
    try:
        return inspect.unwrap(getattr(import_module(f"transformers.models.{model}.modeling_{model}"), name))
    except ImportError:
        plan.note("Transformers is left out: it is not installed.")
        return None


def _fla(plan: Plan, name: str, is_prefill: bool) -> Any:
    try:
        return getattr(import_module(f"fla.ops.{name}"), f"{'chunk' if is_prefill else 'fused_recurrent'}_{name}")
    except ImportError:
        plan.note("fla is left out: the package flash-linear-attention is not installed.")
        return None


def _rule_peers(plan: Plan, inputs: list[Tensor], states: list[Tensor]) -> dict[str, Timer]:
    """Transformers gets each key head repeated, and fp32, before the clock starts."""
    q, k, v, g, beta = (each.unflatten(0, (len(states[0]), -1)) for each in inputs)
    is_prefill, is_kda = q.shape[1] > 1, g.dim() == 4
    if plan.device.type == "cpu":
        q, k = (each.repeat_interleave(v.shape[2] // q.shape[2], 2) for each in (q, k))
        q, k, v, beta = (each.float() for each in (q, k, v, beta))
        form = "chunk" if is_prefill else "recurrent"
        names = (f"{form}_kimi_delta_attention", "kimi_linear") if is_kda else (f"torch_{form}_gated_delta_rule",)
        name, rule = "Transformers", _original(plan, *names)
    else:
        name, rule = "fla", _fla(plan, "kda" if is_kda else "gated_delta_rule", is_prefill)
    if rule is None:
        return {}
    call = partial(rule, q, k, v, g=g, beta=beta, output_final_state=True, use_qk_l2norm_in_kernel=True)
    return {name: timer(lambda i: call(initial_state=states[i]), len(states), plan.device)}


def _shape(sequences: int, tokens: int, heads: int) -> str:
    return f"{sequences} x {tokens} x {heads}"


def _rule(plan: Plan, sequences: int, tokens: int, heads: int, form: str = "") -> Case:
    """The `form` is "fp16", or "KDA", which has a key head for each value head."""
    dtype, key_heads = torch.float16 if form == "fp16" else torch.bfloat16, heads if form == "KDA" else _KEY_HEADS
    random = partial(torch.randn, sequences * tokens, device=plan.device)
    q, k, v = (random(count, _SIZE).to(dtype) for count in (key_heads, key_heads, heads))
    g, beta = -random(heads, *[_SIZE] * (form == "KDA")).abs() / 8, random(heads).sigmoid().to(dtype)
    inputs = [q, k, v, g, beta]
    state, out = torch.randn(sequences, heads, _SIZE, _SIZE, device=plan.device), torch.empty_like(v)
    moved = sum(each.nbytes for each in (*inputs, out, state, state))
    states = [state.clone() for _ in range(copies_for(moved))]
    starts = torch.arange(sequences + 1, device=plan.device) * tokens
    ours = timer(
        lambda i: ferrule.gated_delta_rule(q, k, v, g, beta, states[i], starts, out=out), len(states), plan.device
    )
    peers = _rule_peers(plan, inputs, states) if plan.with_peers and form != "fp16" else {}
    return Case(
        f"gated_delta_rule {form}".strip(), _shape(sequences, tokens, heads), ours, copy_timer(plan, moved), peers
    )


def _conv_peers(plan: Plan, xs: list[Tensor], weight: Tensor, sequences: int) -> dict[str, Timer]:
    is_prefill = len(xs[0]) > sequences
    conv = _original(plan, "causal_conv1d_fn" if is_prefill else "causal_conv1d_update")

    def timed(dtype: torch.dtype) -> Timer:
        inputs, taps = [x.to(dtype).unflatten(0, (sequences, -1)).mT for x in xs], weight.to(dtype)
        states = [[] if is_prefill else [taps.repeat(sequences, 1, 1)] for _ in xs]
        return timer(lambda i: conv(inputs[i], *states[i], taps, activation="silu"), len(xs), plan.device)

    if conv is None:
        return {}
    return {"Transformers": timed(torch.float32), "Transformers, bf16": timed(torch.bfloat16)}


def _conv(plan: Plan, sequences: int, tokens: int, heads: int) -> Case:
    channels = (2 * _KEY_HEADS + heads) * _SIZE
    random = partial(torch.randn, device=plan.device, dtype=torch.bfloat16)
    weight = random(channels, _WIDTH)
    moved = 2 * sequences * (tokens + _WIDTH - 1) * channels * weight.itemsize + weight.nbytes
    xs = [random(sequences * tokens, channels) for _ in range(copies_for(moved))]
    outs, states = [x.clone() for x in xs], [random(sequences, _WIDTH - 1, channels).mT for _ in xs]
    starts = torch.arange(sequences + 1, device=plan.device) * tokens
    ours = timer(lambda i: ferrule.causal_conv1d(xs[i], weight, states[i], starts, out=outs[i]), len(xs), plan.device)
    peers = _conv_peers(plan, xs, weight, sequences) if plan.with_peers else {}
    return Case("causal_conv1d", _shape(sequences, tokens, heads), ours, copy_timer(plan, moved), peers)


def cases(plan: Plan) -> list[Callable[[], Case]]:
    """A shape is tokens by value heads."""
    batches = _CPU_BATCHES if plan.device.type == "cpu" else _GPU_BATCHES
    sizes = [(*batch, heads) for batch in batches for heads in (16, 32)]
    if plan.shapes or plan.batches:
        sizes = [(batch, *shape) for shape in plan.shapes or [(1, 16), (1, 32)] for batch in plan.batches or [1]]
    if odd := [heads for *_, heads in sizes if heads % _KEY_HEADS != 0]:
        raise ValueError(f"--shape for deltanet must have a multiple of {_KEY_HEADS} value heads, got {odd[0]}")
    return [
        *(partial(_rule, plan, *size) for size in sizes),
        *(partial(_rule, plan, *size, form) for form in ("fp16", "KDA") for size in sizes if size[2] == sizes[-1][2]),
        *(partial(_conv, plan, *size) for size in sizes),
    ]
