"""Rotary embeddings: the cos and sin of all positions in one kernel."""

import contextlib
import copy
import functools
import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ferrule.ops import attention
from ferrule.ops._inference import needs_grad
from ferrule.runtime.backends import is_recording
from ferrule.transformers.modules.replacement import Replacement, suits_kernels
from ferrule.transformers.recognise.probe import Probe, on_clean_thread, require
from ferrule.transformers.recognise.structure import is_patched
from ferrule.transformers.recognise.trials import holds

# Frequencies that change with the length need the largest position, and `max` is not among these.
_OPS = frozenset({"mul", "bmm", "mm", "cos", "sin", "polar", "repeat_interleave"})
_FREQUENCIES = "inv_freq"
_SCALE = "attention_scaling"
_AXES = 3


class _Table(NamedTuple):
    """What the module gives for one layer type."""

    frequencies: str
    scale: str | None
    layout: str
    """Each frequency comes in both "halves", twice in "pairs", "once", or once as a "complex" number."""
    dtype: torch.dtype | None
    """None if it is the input's."""
    takes_one_axis: bool
    axes: dict[torch.device, Tensor]
    """For M-RoPE, the axis of the positions that each frequency follows. Otherwise empty."""


class _Form(NamedTuple):
    tables: dict[str | None, _Table]
    names: tuple[str, ...]
    """Of the arguments."""
    rope_type: Any


class HalfAngles(tuple[Tensor, ...]):
    """Cos and sin with each frequency once. They are views of `whole`, which has the layout that `rope` takes."""

    whole: tuple[Tensor, Tensor]


def _laid_out(angles: Tensor, layout: str, scale: float) -> Tensor:
    if layout == "complex":
        return torch.polar(torch.full_like(angles, scale), angles)
    if layout != "once":
        angles = torch.cat([angles, angles], -1) if layout == "halves" else angles.repeat_interleave(2, -1)
    return torch.stack([angles.cos(), angles.sin()]) * scale


def _has_one_table(config: Any, layer_type: str | None) -> bool:
    """LongRoPE's frequencies for short and long sequences are the same."""
    parameters = config.rope_parameters if layer_type is None else config.rope_parameters[layer_type]
    return list(parameters["short_factor"]) == list(parameters["long_factor"])


def _table(module: Any, kind: type, probe: Probe, layer_type: str | None) -> _Table:
    prefix = "" if layer_type is None else f"{layer_type}_"
    (count,) = module._buffers[prefix + _FREQUENCIES].shape
    frequencies = torch.linspace(0.11, 0.5, count)
    twin = probe.twin(module, kind, None, **{prefix + _FREQUENCIES: frequencies})
    rope_type = getattr(module, "rope_type", None)
    rope_type = rope_type[layer_type] if isinstance(rope_type, dict) else rope_type
    if rope_type == "longrope" and _has_one_table(module.config, layer_type):
        twin.rope_type = "default" if layer_type is None else {layer_type: "default"}
    scale_name = prefix + _SCALE if type(vars(module).get(prefix + _SCALE)) in (int, float) else None
    scale = 1.25 if scale_name else 1.0
    if scale_name:
        setattr(twin, scale_name, scale)

    def run(positions: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        rest = () if layer_type is None else (layer_type,)
        result = probe.run(_OPS, twin.forward, torch.zeros(2, 3, 8, dtype=dtype), positions, *rest)
        require(result.is_complex() if isinstance(result, Tensor) else type(result) is tuple)
        return result if isinstance(result, Tensor) else torch.stack(result)

    def gives(positions: Tensor, angles: Tensor, layout: str) -> bool:
        got, expected = run(positions), _laid_out(angles, layout, scale)
        return got.shape == expected.shape and torch.allclose(got, expected, rtol=0, atol=1e-5)

    positions = torch.tensor([[0, 1, 70_000], [5, 2, 900]])
    on_axes = torch.stack([positions + 7 * axis for axis in range(_AXES)])
    angles = positions[..., None] * frequencies
    takes_one_axis = holds(lambda: run(positions).shape[-3:-1] == positions.shape)
    alike = positions if takes_one_axis else positions.expand(_AXES, -1, -1)
    layout = next(each for each in ("halves", "once", "pairs", "complex") if gives(alike, angles, each))
    axes = {}
    if layout != "complex" and holds(lambda: run(on_axes).shape[1:3] == positions.shape):
        # At the first position the three axes have the angles 0, 7 f and 14 f.
        first = run(on_axes)[:, 0, 0]
        first = first[:, ::2] if layout == "pairs" else first[:, :count]
        errors = [(_laid_out(7 * axis * frequencies, "once", scale) - first).abs().sum(0) for axis in range(_AXES)]
        found = torch.stack(errors).argmin(0)
        require(gives(on_axes, on_axes[found].permute(1, 2, 0) * frequencies, layout))
        axes = {device: found.to(device) for device in (found.device, module._buffers[prefix + _FREQUENCIES].device)}
    require(takes_one_axis or axes)
    dtype = run(alike, torch.bfloat16).dtype
    require(dtype in (torch.bfloat16, torch.float32, torch.complex64))
    fixed = None if dtype == torch.bfloat16 else torch.float32
    return _Table(prefix + _FREQUENCIES, scale_name, layout, fixed, takes_one_axis, axes)


def _axes_on(table: _Table, device: torch.device) -> Tensor:
    if device not in table.axes:
        on_cpu = table.axes[torch.device("cpu")]
        if torch.compiler.is_compiling():
            return on_cpu.to(device)
        # The caller's thread may be recording.
        table.axes[device] = on_clean_thread(functools.partial(on_cpu.to, device))
    return table.axes[device]


class RotaryEmbedding(Replacement[_Form]):
    @classmethod
    def fits(cls, module: nn.Module) -> bool:
        has_frequencies = bool(module._buffers) and any(name.endswith(_FREQUENCIES) for name in module._buffers)
        return has_frequencies and not (module._modules or module._parameters)

    @classmethod
    def find_form(cls, module: Any, original_class: Any, probe: Probe) -> _Form | None:
        require(not is_patched(original_class))
        tables = {}
        for name in module._buffers:
            if name.endswith(_FREQUENCIES) and not name.endswith(f"original_{_FREQUENCIES}"):
                layer_type = name.removesuffix(_FREQUENCIES).removesuffix("_") or None
                with contextlib.suppress(Exception):  # The other layer types may still be served.
                    tables[layer_type] = _table(module, original_class, probe, layer_type)
        names = tuple(inspect.signature(original_class.forward).parameters)[1:4]
        return _Form(tables, names, copy.copy(getattr(module, "rope_type", None))) if tables else None

    def forward(self, *arguments: Any, **named: Any) -> Any:
        form = self.form
        # The decorator that reads `rope_type` is no part of the code whose attributes are watched.
        if form is not None and getattr(self, "rope_type", None) == form.rope_type:
            given = [*arguments, *(named[name] for name in form.names[len(arguments) :] if name in named)]
            if len(given) == len(arguments) + len(named) and len(given) in (2, 3):
                layer_type = given[2] if len(given) == 3 else None
                table = form.tables.get(layer_type) if layer_type is None or type(layer_type) is str else None
                if table is not None and self._serves(table, given[0], given[1]):
                    return self._cos_sin(table, given[0], given[1])
        return self.original_forward(*arguments, **named)

    def _serves(self, table: _Table, x: Any, positions: Any) -> bool:
        if not (isinstance(x, Tensor) and isinstance(positions, Tensor) and suits_kernels(x)):
            return False
        frequencies = getattr(self, table.frequencies)
        if positions.dtype != torch.int64 or not positions.device == frequencies.device == x.device:
            return False
        has_axes = positions.dim() == 3 and len(positions) == _AXES and len(table.axes) > 0
        return (has_axes or (positions.dim() == 2 and table.takes_one_axis)) and not needs_grad(frequencies)

    def _cos_sin(self, table: _Table, x: Tensor, positions: Tensor) -> Any:
        frequencies = getattr(self, table.frequencies)
        axes = _axes_on(table, x.device) if positions.dim() == 3 else None
        if table.layout == "pairs":
            frequencies = torch.stack([frequencies, frequencies], -1).flatten()
            axes = None if axes is None else torch.stack([axes, axes], -1).flatten()
        scale = 1.0 if table.scale is None else getattr(self, table.scale)
        cos, sin = attention.rope_cos_sin(positions, frequencies, axes=axes, scale=scale, dtype=table.dtype or x.dtype)
        if table.layout == "halves":
            return cos, sin
        halves = cos[..., : len(frequencies)], sin[..., : len(frequencies)]
        if table.layout == "complex":
            return torch.view_as_complex(torch.stack(halves, -1))
        if not is_recording():  # Only there is a copy in each layer worth a tuple that other code does not know.
            return halves
        angles = HalfAngles(halves)
        angles.whole = cos, sin
        return angles
