"""Gated DeltaNet layers. Between their projections run three kernels, which read all their inputs where they lie."""

import inspect
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from transformers import DynamicCache
from transformers.cache_utils import LinearAttentionLayer

from ferrule.ops.deltanet import MAX_CONV_WIDTH, MAX_KEY_SIZE, causal_conv1d, gated_delta_rule
from ferrule.transformers.modules.delta_states import States, layer_in
from ferrule.transformers.modules.norms import GatedRMSNorm
from ferrule.transformers.modules.projections import Projecting, apply_linear, project
from ferrule.transformers.modules.quantized import TiledLinear
from ferrule.transformers.modules.replacement import Replacement, is_watched, replaced_class, suits_kernels
from ferrule.transformers.recognise.probe import BlackBox, MismatchError, Probe, require, widths_of
from ferrule.transformers.recognise.structure import is_patched, outline_of
from ferrule.transformers.recognise.trials import reference_forward

_CACHE_NAMES = ("cache", "cache_params")
_MASK_NAME = "attention_mask"
# With these, one row of the batch is several sequences.
_PACKING_ARGUMENTS = ("cu_seq_lens_q", "seq_idx")
_OPS = frozenset(
    {"add", "sub", "mul", "div", "neg", "exp", "rsqrt", "sum", "cumsum", "sigmoid", "silu", "softplus", "bmm"}
    | {"convolution", "constant_pad_nd", "linalg_solve_triangular", "masked_fill", "tril", "triu", "eye", "zero"}
    | {"sqrt"}
)


class Projected(NamedTuple):
    """Each is `[tokens, ...]`."""

    qkv: Tensor | tuple[Tensor, ...]
    z: Tensor
    b: Tensor
    a: Tensor


class _Form(NamedTuple):
    unknown_arguments: tuple[str, ...]
    """Those that the original code takes and the probe has not tried."""


class _GatedBox(nn.Module):
    """Takes the gated norm's place."""

    def __init__(self, probe: Probe) -> None:
        super().__init__()
        self._probe = probe

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        self.inputs = x.clone(), gate.clone()
        return self._probe.unchecked(lambda: x + gate.sin())


class _FirstLayer:
    """An index that serves only to find the cache layer, so that one probe speaks for all layers."""

    def __index__(self) -> int:
        return 0

    def __lt__(self, length: int) -> bool:
        return length > 0

    def __ge__(self, length: int) -> bool:
        return length <= 0

    def __eq__(self, other: object) -> bool:
        raise MismatchError

    __hash__ = None  # type: ignore[assignment]


def _new_cache() -> DynamicCache:
    cache = DynamicCache()
    cache.layers = [LinearAttentionLayer()]  # type: ignore[list-item]
    return cache


def _near(got: Tensor, expected: Tensor) -> bool:
    """Single rows may be what is left of a cancellation, so the whole tensor sets the scale."""
    return got.shape == expected.shape and bool((got - expected).abs().max() <= 1e-4 * expected.abs().max())


class FusedDeltaNet(Replacement[_Form], Projecting):
    """With one projection for q, k and v, and one each for z, b and a, as in Qwen3.5."""

    _projections: ClassVar[tuple[str, ...]] = ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")
    _norm_name: ClassVar[str] = "norm"
    num_k_heads: int
    num_v_heads: int
    head_k_dim: int
    head_v_dim: int
    conv1d: Any
    A_log: nn.Parameter
    dt_bias: nn.Parameter
    norm: nn.Module
    out_proj: nn.Module

    @staticmethod
    def outline(module: nn.Module, kind: type) -> Hashable | None:
        own, conv = outline_of(module, kind, "layer_idx"), outline_of(module.get_submodule("conv1d"), nn.Conv1d)
        return None if own is None or conv is None else (own, conv)

    @classmethod
    def fits(cls, module: nn.Module) -> bool:
        return "A_log" in module._parameters and module._modules.keys() == {
            *cls._projections,
            "conv1d",
            "norm",
            "out_proj",
        }

    @classmethod
    def find_form(cls, module: Any, original_class: Any, probe: Probe) -> _Form | None:
        require(not is_patched(original_class) and type(module.conv1d) is nn.Conv1d)
        forward = reference_forward(original_class)
        parameters = list(inspect.signature(forward).parameters.values())
        require(parameters[2].name in _CACHE_NAMES and parameters[3].name == _MASK_NAME)
        widths: Any = {name: sizes for name, child in module.named_children() if (sizes := widths_of(child))}
        children: dict[str, Any] = {name: BlackBox(probe, *sizes) for name, sizes in widths.items()}
        norm = _GatedBox(probe)
        children |= {"conv1d": probe.twin(module.conv1d, nn.Conv1d), cls._norm_name: norm} | cls._other_boxes(
            module, probe
        )
        twin = probe.twin(module, replaced_class(cls, original_class), children)  # type: ignore[arg-type]
        require(twin.head_k_dim <= MAX_KEY_SIZE and module.conv_kernel_size <= MAX_CONV_WIDTH)
        twin.layer_idx = _FirstLayer()
        theirs, ours = _new_cache(), _new_cache()
        # A prompt with padding, and then a step.
        for mask in (torch.tensor([[0, 1, 1, 1, 1]]), None):
            x = probe.random(1, 1 if mask is None else mask.shape[1], widths[cls._projections[0]][0])
            expected = [probe.run(_OPS, forward, twin, x, theirs, mask), *norm.inputs]
            got = [twin._fused(x, layer_in(ours, twin, 1), mask), *norm.inputs]
            for results, layer in ((expected, theirs.layers[0]), (got, ours.layers[0])):
                results += [layer.conv_states[0][..., 1:], layer.recurrent_states[0]]
            require(all(map(_near, got, expected)))
        unknown = [each.name for each in parameters[4:] if each.kind is not each.VAR_KEYWORD]
        return _Form((*_PACKING_ARGUMENTS, *unknown))

    @classmethod
    def _other_boxes(cls, module: Any, probe: Probe) -> dict[str, nn.Module]:
        """For the children that are no linear layer, convolution or norm."""
        return {}

    @property
    def projection_names(self) -> Sequence[str]:
        return () if self.form is None else self._projections

    def can_fuse(self) -> bool:
        """The convolution is not called, so nobody may be waiting for that."""
        conv = self.conv1d
        is_plain = type(conv) is nn.Conv1d and type(conv.weight) is nn.Parameter and not is_watched(conv)
        return is_plain and self.form is not None

    def forward(self, *arguments: Any, **named: Any) -> Any:
        x = arguments[0] if arguments else named.get("hidden_states")
        is_usual = isinstance(x, Tensor) and x.dim() == 3 and x.numel() > 0 and len(arguments) <= 3
        if x is None or not (is_usual and self.can_fuse() and suits_kernels(x)):
            return self.original_forward(*arguments, **named)
        cache = arguments[1] if len(arguments) > 1 else next((named[n] for n in _CACHE_NAMES if n in named), None)
        mask = arguments[2] if len(arguments) > 2 else named.get(_MASK_NAME)
        layer = layer_in(cache, self, len(x))
        is_known = (cache is None or layer is not None) and (mask is None or mask.dim() == 2)
        if not is_known or any(named.get(name) is not None for name in self._form.unknown_arguments):
            return self.original_forward(*arguments, **named)
        return self._fused(x, layer, mask)

    def _fused(self, x: Tensor, layer: Any, mask: Tensor | None) -> Tensor:
        x = x if mask is None else x * mask[:, :, None].to(x.dtype)
        return self._mix(x, States.zeros(self, x) if layer is None else States.advanced_in(layer, self, x))

    def _projected(self, x: Tensor) -> Projected:
        return Projected(*(part.flatten(0, 1) for part in project(self, self._projections, x)))

    def _mix(self, x: Tensor, states: States) -> Tensor:
        qkv, z, b, a = self._projected(x)
        if states.chunk is not None:
            states.chunk.updates.append(partial(self._recur, qkv, a, b, states))
            states.chunk.inputs += a, b, *(qkv if isinstance(qkv, tuple) else [qkv])
        by_key_head = *x.shape[:2], self.num_k_heads, -1, self.head_v_dim
        return self._output(self._recur(qkv, a, b, states).view(by_key_head), z.reshape(by_key_head))

    def _recur(self, qkv: Tensor | tuple[Tensor, ...], a: Tensor, b: Tensor, states: States) -> Tensor:
        weight, bias = self.conv1d.weight[:, 0], self.conv1d.bias
        mixed = causal_conv1d(qkv, weight, states.conv[..., 1:], states.starts, bias=bias)
        q, k, v = mixed.split([self.num_k_heads * self.head_k_dim] * 2 + [self.num_v_heads * self.head_v_dim], 1)
        return gated_delta_rule(
            q.unflatten(1, (-1, self.head_k_dim)),
            k.unflatten(1, (-1, self.head_k_dim)),
            v.unflatten(1, (-1, self.head_v_dim)),
            a,
            b,
            states.recurrent.mT,
            states.starts,
            **self._gate_parameters(),
        )

    def _gate_parameters(self) -> dict[str, Any]:
        return {"a_log": self.A_log, "dt_bias": self.dt_bias}

    def _output(self, x: Tensor, gate: Tensor) -> Tensor:
        norm, out_proj, flat = self.norm, self.out_proj, (*x.shape[:2], -1)
        is_ours = isinstance(norm, GatedRMSNorm) and not is_watched(norm) and norm.serves(x, gate)
        if is_ours and type(out_proj) is TiledLinear and not is_watched(out_proj):
            tiles = x.new_empty(x.transpose(2, 3).shape)
            norm(x, gate, out=tiles.transpose(2, 3))
            return out_proj.of_tiles(tiles.view(flat))
        if not is_ours or gate.is_contiguous():  # As the original layer calls it.
            x, gate = x.view(-1, self.head_v_dim), gate.reshape(-1, self.head_v_dim)
        return apply_linear(out_proj, norm(x, gate).reshape(flat))


class InterleavedDeltaNet(FusedDeltaNet):
    """Its projections give all that belongs to one key head together, as in Qwen3-Next."""

    _projections = ("in_proj_qkvz", "in_proj_ba")

    def _projected(self, x: Tensor) -> Projected:
        parts = project(self, self._projections, x)
        qkvz, ba = (part.flatten(0, 1).unflatten(1, (self.num_k_heads, -1)) for part in parts)
        values = self.num_v_heads // self.num_k_heads * self.head_v_dim
        q, k, v, z = qkvz.split([self.head_k_dim, self.head_k_dim, values, values], 2)
        return Projected((q, k, v), z, *ba.chunk(2, 2))
