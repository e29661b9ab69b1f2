"""Grouped-query attention, with one product for q, k and v, and the rotary embedding joined to the cache's write."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from ferrule.ops.attention import rope, rope_write_cache
from ferrule.ops.elementwise import sigmoid_glu
from ferrule.transformers.attention.interface import ATTENTION_FUNCTIONS
from ferrule.transformers.attention.probe import SHARED_HEADS, AttentionProbe, named_arguments
from ferrule.transformers.attention.step_cache import StepLayer
from ferrule.transformers.modules.projections import Projecting, apply_linear, project
from ferrule.transformers.modules.replacement import Replacement, replaced_class, suits_kernels
from ferrule.transformers.modules.rotary import HalfAngles
from ferrule.transformers.private import attention_implementation
from ferrule.transformers.recognise.probe import BlackBox, Probe, agree, require, widths_of

_OPS = ("add", "mul", "neg", "sub", "sigmoid")
# From here on, it pays to write a prompt's keys and values as the cache wants them, and spare its copy.
_MANY_TOKENS = 1024

_Heads = tuple[Tensor, Tensor, Tensor]
"""Each is `[sequences, tokens, heads, size]`."""


@dataclass(frozen=True)
class _Form:
    parameters: tuple[str, ...]
    projections: tuple[str, ...]
    """q's, k's and v's, or one for all. With two, k's gives the values too."""
    output: str
    widths: tuple[int, ...]
    head_size: int
    norms: tuple[str, ...]
    """Those of q, k and v, as far as there are any."""
    norm_layout: str
    """What they see: "tokens" or "heads" first, or the "flat" projections."""
    is_gated: bool
    """Each query head is followed by a gate for its result."""
    rotated: int
    """The channels of a head that the rotary embedding changes, in halves. 0 in a layer that has none."""
    shares_angles: bool
    """It is given the angles of one half, as in gpt-oss."""
    options: dict[str, Any]
    """For the attention function."""
    option_parameters: dict[str, str]
    """Those that are parameters of the module."""
    reads_shared: str | None
    """The name under which an earlier layer has left its keys and values. This layer then has none of its own."""
    writes_shared: str | None

    @property
    def angle_count(self) -> int:
        return self.rotated // 2 if self.shares_angles else self.rotated

    def whole_angles(self, embeddings: Any) -> Any:
        if self.angle_count == self.rotated:
            return embeddings
        return (
            embeddings.whole if type(embeddings) is HalfAngles else [torch.cat([each] * 2, -1) for each in embeddings]
        )


class _NormBox(BlackBox):
    """Takes the width of whatever it is given."""

    def forward(self, x: Tensor) -> Tensor:
        if not self.inputs:
            self._probe.unchecked(super().__init__, self._probe, x.shape[-1])
        return super().forward(x)


def rotated_size(config: Any, head_size: int) -> int:
    rope_parameters = getattr(config, "rope_parameters", None) or {}
    return int(head_size * rope_parameters.get("partial_rotary_factor", 1.0))


class FusedAttention(Projecting, Replacement[_Form]):
    config: Any
    layer_idx: int

    @classmethod
    def fits(cls, module: nn.Module) -> bool:
        linears = sum(widths_of(child) is not None for child in module.children())
        is_ours = attention_implementation(vars(module).get("config")) in ATTENTION_FUNCTIONS
        return is_ours and 2 <= linears <= 4 and type(vars(module).get("head_dim")) is int

    @classmethod
    def find_form(cls, module: Any, original_class: Any, probe: Probe) -> _Form | None:
        try:
            return cls._find_form(module, original_class, probe, shares_angles=False)
        except RuntimeError:  # The angles do not fit the heads.
            return cls._find_form(module, original_class, probe, shares_angles=True)

    @classmethod
    def _find_form(cls, module: Any, original_class: Any, probe: Probe, shares_angles: bool) -> _Form | None:
        sizes = {name: widths_of(child) for name, child in module.named_children()}
        boxes = {name: BlackBox(probe, *size) if size else _NormBox(probe, 1) for name, size in sizes.items()}
        twin, spy = probe.twin(module, original_class, boxes), AttentionProbe(probe, module.layer_idx)
        rotated = rotated_size(module.config, module.head_dim)
        x = probe.random(2, 3, module.config.hidden_size)
        embeddings = tuple(probe.random(2, 3, rotated // 2 if shares_angles else rotated) for _ in range(2))
        expected, parameters = spy.run(_OPS, twin, x, embeddings, **{SHARED_HEADS: spy.shared})
        require(len(spy.returned) == 2)
        require(all(map(torch.equal, spy.heads[1:], spy.held)) and not spy.options.get("dropout"))
        require(spy.shared.written is None or all(map(torch.equal, spy.shared.heads, spy.held)))
        # A child that is not called may be there for another input.
        require(all(len(box.inputs) == 1 for box in boxes.values()))

        projections = [name for name, box in boxes.items() if box.inputs[0] is x]
        (output,) = (name for name in boxes if sizes[name] and name not in projections)
        norms = [name for name in boxes if not sizes[name]]
        require(len(norms) in ((0, 2, 3) if spy.new else (0, 1)))
        layout = "tokens"
        if norms:
            shape = boxes[norms[0]].inputs[0].shape
            layout = "flat" if len(shape) == 3 else "tokens" if shape[1] == x.shape[1] else "heads"
        owned = {id(each): name for name, each in twin._parameters.items() if each is not None}
        options = {name: value for name, value in spy.options.items() if id(value) not in owned}
        require(not any(isinstance(value, Tensor | AttentionProbe) for value in options.values()))
        from_parameters = {name: owned[id(value)] for name, value in spy.options.items() if id(value) in owned}
        wanted = [each.transpose(1, 2) for each in (spy.heads[0], *spy.new)]
        widths = tuple(each[0, 0].numel() for each in wanted)
        is_gated = sum(size[1] for name, size in sizes.items() if size and name in projections) > sum(widths)

        twin.__class__ = replaced_class(cls, original_class)  # type: ignore[arg-type]
        first = _Form(
            parameters,
            (),
            output,
            widths,
            module.head_dim,
            (),
            layout,
            is_gated,
            rotated,
            shares_angles,
            options,
            from_parameters,
            spy.shared.read,
            spy.shared.written,
        )
        orders = itertools.permutations(projections), itertools.permutations(norms), (rotated, 0)
        for order, norm_order, size in itertools.product(*orders):
            form = replace(first, projections=order, norms=norm_order, rotated=size)
            try:
                (q, k, v), gate = twin._heads(form, x)
                heads = (*rope(q, k, *form.whole_angles(embeddings)), v) if size else (q, k, v)
            except (RuntimeError, ValueError):  # The widths do not fit this order.
                continue
            if all(map(agree, heads, wanted)) and agree(twin._output(form, spy.result, gate), expected):
                return form
        return None

    @property
    def projection_names(self) -> Sequence[str]:
        return () if self.form is None else self.form.projections

    def forward(self, *positional: Any, **named: Any) -> Any:
        if (form := self.form) is None:
            return self.original_forward(*positional, **named)
        x, embeddings, mask, cache, rest = named_arguments(form.parameters, positional, named)
        attend = ATTENTION_FUNCTIONS.get(attention_implementation(self.config) or "")
        has_angles = not form.rotated or (
            isinstance(embeddings, tuple) and embeddings[0].shape[2:] == (form.angle_count,)
        )
        shared = rest.pop(SHARED_HEADS, None)
        has_shared = shared is not None or (form.reads_shared is None and form.writes_shared is None)
        if attend is None or x.dim() != 3 or not (has_angles and has_shared and suits_kernels(x)):
            return self.original_forward(*positional, **named)
        embeddings = form.whole_angles(embeddings)  # Before the product, so that the rotation can join that.
        heads, gate = self._heads(form, x)
        if form.reads_shared is None:
            q, keys, values = self._rotated_and_cached(form, heads, embeddings, cache)
        else:
            q = rope(*heads[:2], *embeddings)[0] if form.rotated else heads[0]
            keys, values = (each.to(q.device) for each in shared[form.reads_shared])
        if form.writes_shared is not None:
            shared[form.writes_shared] = keys, values
        options = form.options | {name: self._parameters[own] for name, own in form.option_parameters.items()}
        result, probabilities = attend(self, q.transpose(1, 2), keys, values, mask, **rest | options)
        return self._output(form, result, gate), probabilities

    def _heads(self, form: _Form, x: Tensor) -> tuple[_Heads, Tensor | None]:
        """A layer with no keys of its own gives empty ones."""
        parts = project(self, form.projections, x)
        if len(parts) == 1 and form.reads_shared is None:
            parts = list(parts[0].split_with_sizes(form.widths, -1))
        elif len(parts) < 3:
            parts += [parts[0][..., :0]] * 2 if form.reads_shared is not None else parts[1:]
        norms: list[Any] = [self._modules[name] for name in form.norms]
        if form.norm_layout == "flat":
            parts[: len(norms)] = [norm(part) for norm, part in zip(norms, parts, strict=False)]
        heads = [part.unflatten(-1, (part.shape[-1] // form.head_size, form.head_size)) for part in parts]
        gate = None
        if form.is_gated:
            heads[0], gate = heads[0][:, :, ::2], heads[0][:, :, 1::2]
        for i, norm in enumerate(norms if form.norm_layout != "flat" else ()):
            heads[i] = (
                norm(heads[i]) if form.norm_layout == "tokens" else norm(heads[i].transpose(1, 2)).transpose(1, 2)
            )
        return (heads[0], heads[1], heads[2]), gate

    def _output(self, form: _Form, result: Tensor, gate: Tensor | None) -> Tensor:
        gated = result if gate is None else sigmoid_glu(gate, result)
        return apply_linear(self._modules[form.output], gated.flatten(2))

    def _rotated_and_cached(self, form: _Form, heads: _Heads, embeddings: Any, cache: Any) -> _Heads:
        """The queries, and all keys and values with their heads first."""
        q, k, v = heads
        index = self.layer_idx
        layer: Any = cache.layers[index] if type(cache) is DynamicCache and index < len(cache.layers) else None
        if form.rotated and isinstance(layer, StepLayer) and layer.keys.dtype == k.dtype:
            cos, sin = embeddings
            return (
                rope_write_cache(q, k, v, cos, sin, layer.keys, layer.values, layer.claim().slots),
                layer.keys,
                layer.values,
            )
        sequences, tokens, count, size = k.shape
        if form.rotated and tokens >= _MANY_TOKENS and not torch.is_grad_enabled():
            keys, values = (k.new_empty(sequences, count, tokens, size) for _ in range(2))
            slots = torch.arange(tokens, device=k.device).expand(sequences, tokens)
            cos, sin = embeddings
            q = rope_write_cache(q, k, v, cos, sin, keys, values, slots)
            if type(layer) is DynamicLayer and not cache.get_seq_length(index) and not cache.offloading:
                cache.update(keys[:, :, :1], values[:, :, :1], index)
                layer.keys, layer.values = keys, values
                return q, keys, values
        else:
            q, k = rope(q, k, *embeddings) if form.rotated else (q, k)
            keys, values = k.transpose(1, 2), v.transpose(1, 2)
        if cache is not None:
            keys, values = cache.update(keys, values, index)
        return q, keys, values
