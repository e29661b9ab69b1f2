"""Multi-head latent attention. Few queries attend to the cache as it is, and many to its expansion."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import DynamicCache, StaticCache
from transformers.cache_utils import DynamicLayer

from ferrule.ops.attention import PAIRS, rope
from ferrule.ops.elementwise import multiply_add
from ferrule.ops.mla import mla_decode, mla_prefill, mla_write_cache
from ferrule.ops.quant import dequantize, quantized_moe
from ferrule.runtime.quant_type import FLOAT_TYPES
from ferrule.transformers.attention.attend import may_skip_eager
from ferrule.transformers.attention.interface import AS_EAGER, AS_SDPA, ATTENTION_FUNCTIONS
from ferrule.transformers.attention.probe import AttentionProbe, named_arguments
from ferrule.transformers.attention.step_cache import StepLayer
from ferrule.transformers.modules.latent_keys import SeenKeys, keys_under
from ferrule.transformers.modules.projections import Projecting, apply_linear, project
from ferrule.transformers.modules.quantized import QuantizedLinear
from ferrule.transformers.modules.replacement import Replacement, is_watched, replaced_class, suits_kernels
from ferrule.transformers.private import attention_implementation
from ferrule.transformers.recognise.probe import BlackBox, Probe, agree, require, widths_of

ATTENTION_OPS = ("add", "mul", "neg", "sub")
_MAX_WIDTH = 1280
# Absorbed, a query costs over three times as much for each key. Up to here, expanding the keys costs more.
_FEW_QUERIES = 64


class Heads(NamedTuple):
    q_nope: Tensor
    q_rope: Tensor
    latent: Tensor
    k_rope: Tensor
    """The part of the keys that all heads share."""
    q_latent: Tensor | None
    """What the queries were expanded from."""


@dataclass(frozen=True)
class Form:
    parameters: tuple[str, ...]
    pairs: str | None
    """None in a layer that has no rotary embedding."""
    is_complex: bool
    """The rotary embedding comes as one complex tensor."""
    scale: float

    def rotated(self, heads: Heads, embeddings: Any) -> tuple[Tensor, Tensor]:
        if self.pairs is None:
            return heads.q_rope, heads.k_rope
        return rope(heads.q_rope, heads.k_rope, *_cos_and_sin(embeddings), pairs=self.pairs)


def _cos_and_sin(embeddings: Any) -> tuple[Tensor, Tensor]:
    if not isinstance(embeddings, Tensor):
        return embeddings
    cos, sin = torch.view_as_real(embeddings).movedim(-1, 0).repeat(1, 1, 1, 2)
    return cos, sin


class LatentAttention(Projecting, Replacement[Form]):
    config: Any
    layer_idx: int
    num_heads: int
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int
    q_lora_rank: int | None
    q_a_layernorm: nn.Module
    q_b_proj: nn.Module
    kv_a_layernorm: nn.Module
    kv_b_proj: nn.Module
    o_proj: nn.Module

    @classmethod
    def fits(cls, module: Any) -> bool:
        if "kv_b_proj" not in module._modules or attention_implementation(module.config) not in ATTENTION_FUNCTIONS:
            return False
        widest = max(module.kv_lora_rank, module.qk_nope_head_dim) + module.qk_rope_head_dim
        return max(widest, module.v_head_dim) <= _MAX_WIDTH and module.qk_rope_head_dim > 0

    @classmethod
    def find_form(cls, module: Any, original_class: Any, probe: Probe) -> Form | None:
        try:
            return cls._find_form(module, original_class, probe, is_complex=False)
        except AttributeError:  # It took the pair for a tensor.
            return cls._find_form(module, original_class, probe, is_complex=True)

    @classmethod
    def _find_form(cls, module: Any, original_class: Any, probe: Probe, is_complex: bool) -> Form | None:
        twin, spy, x, embeddings = cls._trial(module, original_class, probe, is_complex)
        parameters = spy.run(ATTENTION_OPS, twin, x, embeddings)[1]
        require(len(spy.returned) == 2)
        twin.__class__ = replaced_class(cls, original_class)  # type: ignore[arg-type]
        return twin._confirmed(spy, x, embeddings, parameters)

    @staticmethod
    def _trial(module: Any, kind: Any, probe: Probe, is_complex: bool, **others: nn.Module) -> tuple[Any, ...]:
        """A twin with black boxes for all children but the `others`, its spy, and its two inputs."""
        ranks = {"q_a_layernorm": module.q_lora_rank, "kv_a_layernorm": module.kv_lora_rank}
        children = {name: child for name, child in module.named_children() if name not in others}
        boxes = {name: BlackBox(probe, *widths_of(child) or [ranks[name]]) for name, child in children.items()}
        x, halves = probe.random(2, 3, module.config.hidden_size), probe.random(2, 2, 3, module.qk_rope_head_dim // 2)
        embeddings = torch.complex(*halves) if is_complex else tuple(halves.repeat(1, 1, 1, 2))
        return probe.twin(module, kind, boxes | others), AttentionProbe(probe, module.layer_idx), x, embeddings

    def _confirmed(self, spy: AttentionProbe, x: Tensor, embeddings: Any, parameters: tuple[str, ...]) -> Form | None:
        """The form in which this twin computes what the original code has shown to the spy."""
        scale, boxes = spy.options.pop("scaling"), [each for each in self.children() if isinstance(each, BlackBox)]
        require(not any(spy.options.values()) and all(len(box.inputs) == 1 for box in boxes))
        heads = self._heads(x)
        k, v = self._expanded(torch.cat(spy.held, -1)[:, 0])
        require(agree(heads.latent, spy.new[0][:, 0]) and agree(self.o_proj(spy.result.flatten(2)), spy.returned[0]))
        require(agree(k.transpose(1, 2), spy.heads[1]) and agree(v.transpose(1, 2), spy.heads[2]))
        for pairs in PAIRS if "position_embeddings" in parameters else (None,):
            form = Form(parameters, pairs, isinstance(embeddings, Tensor) and pairs is not None, scale)
            q, key = form.rotated(heads, embeddings)
            if agree(torch.cat([heads.q_nope, q], -1).transpose(1, 2), spy.heads[0]) and agree(
                key.transpose(1, 2), spy.new[1]
            ):
                return form
        return None

    @property
    def projection_names(self) -> Sequence[str]:
        return "q_proj" if self.q_lora_rank is None else "q_a_proj", "kv_a_proj_with_mqa"

    def _serves(self, form: Form, x: Tensor, cache: Any, rest: dict[str, Any]) -> bool:
        implementation = attention_implementation(self.config)
        if implementation != AS_SDPA and not (
            implementation == AS_EAGER and may_skip_eager(self, (self.num_heads,) * 2, rest | {"scaling": form.scale})
        ):
            return False
        is_causal = getattr(self, "is_causal", True) if rest.get("is_causal") is None else rest["is_causal"]
        knows_cache = cache is None or type(cache) in (DynamicCache, StaticCache)
        return is_causal and knows_cache and x.dim() == 3 and x.numel() > 0 and suits_kernels(x)

    def forward(self, *positional: Any, **named: Any) -> Any:
        if (form := self.form) is None:
            return self.original_forward(*positional, **named)
        x, embeddings, mask, cache, rest = named_arguments(form.parameters, positional, named)
        if isinstance(embeddings, Tensor) != form.is_complex or not self._serves(form, x, cache, rest):
            return self.original_forward(*positional, **named)
        sequences, queries = x.shape[:2]
        seen = None if mask is None else keys_under(mask, sequences, queries)
        layer = cache.layers[self.layer_idx] if cache is not None and self.layer_idx < len(cache.layers) else None
        if isinstance(layer, StepLayer):
            if seen is not None and layer.keys.dtype == x.dtype and (matrices := self._matrices(x.dtype)):
                return apply_linear(self.o_proj, self._step(form, x, embeddings, layer, seen, matrices)), None
            return self.original_forward(*positional, **named)
        if mask is not None and seen is None:
            return self.original_forward(*positional, **named)

        heads = self._heads(x)
        q_rope, k_rope = form.rotated(heads, embeddings)
        rows = appended(cache, self.layer_idx, heads.latent, k_rope[:, :, 0]).to(x.dtype)
        if seen is None:
            if queries > 1:  # With no mask they are the first tokens, even in a cache of fixed size.
                rows = rows[:, :queries]
            seen = SeenKeys.of_all(torch.full([sequences], rows.shape[1], device=x.device))
        is_few = queries == 1 or queries <= min(_FEW_QUERIES, rows.shape[1] - 1)
        matrices = self._matrices(x.dtype) if is_few else None
        if matrices is None:
            result = self._attend_expanded(torch.cat([heads.q_nope, q_rope], -1), rows, seen, form.scale)
        else:
            result = absorbing(
                matrices, heads.q_nope, q_rope, lambda q: self._attend_absorbed(q, rows, seen, form.scale)
            )
        return apply_linear(self.o_proj, result.flatten(2)), None

    def _heads(self, x: Tensor) -> Heads:
        q, joined = project(self, self.projection_names, x)
        q_latent = None if self.q_lora_rank is None else self.q_a_layernorm(q)
        if q_latent is not None:
            q = apply_linear(self.q_b_proj, q_latent)
        q_nope, q_rope = q.unflatten(-1, (self.num_heads, -1)).split([self.qk_nope_head_dim, self.qk_rope_head_dim], -1)
        latent, k_rope = joined.split([self.kv_lora_rank, self.qk_rope_head_dim], -1)
        return Heads(q_nope, q_rope, self.kv_a_layernorm(latent), k_rope[:, :, None], q_latent)

    def _expanded(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Keys and values, `[..., heads, size]`."""
        latent, k_rope = rows.split([self.kv_lora_rank, self.qk_rope_head_dim], -1)
        expanded = apply_linear(self.kv_b_proj, latent).unflatten(-1, (self.num_heads, -1))
        k_nope, v = expanded.split([self.qk_nope_head_dim, self.v_head_dim], -1)
        return torch.cat([k_nope, k_rope.unsqueeze(-2).expand(*k_nope.shape[:-1], -1)], -1), v

    def _matrices(self, dtype: torch.dtype) -> tuple[Tensor, ...] | None:
        """Each head's rows for its key and for its value. None if the layer may do more than multiply by them."""
        layer: Any = self.kv_b_proj
        if type(layer) not in (nn.Linear, QuantizedLinear) or is_watched(layer) or layer.bias is not None:
            return None
        is_float = type(layer) is nn.Linear
        if is_float and type(layer.weight) is not nn.Parameter:
            return None
        weight = layer.weight.to(dtype) if is_float else dequantize(layer.shared.packed, layer.type_id, dtype)
        return weight.unflatten(0, (self.num_heads, -1)).split([self.qk_nope_head_dim, self.v_head_dim], 1)

    def _attend_absorbed(self, q: Tensor, rows: Tensor, seen: SeenKeys, scale: float) -> Tensor:
        pages = seen.pages(rows)
        return mla_decode(q, pages, seen.table, seen.lengths, scale, latent_dim=self.kv_lora_rank, plan=seen.plan())[0]

    def _attend_expanded(self, q: Tensor, rows: Tensor, seen: SeenKeys, scale: float) -> Tensor:
        sequences, queries = q.shape[:2]
        k, v = self._expanded(seen.packed(rows))
        q_starts = torch.arange(sequences + 1, device=q.device) * queries
        k_starts = nn.functional.pad(seen.lengths.cumsum(0), (1, 0))
        return mla_prefill(q.flatten(0, 1), k, v, q_starts, k_starts, scale)[0].unflatten(0, (sequences, -1))

    def _step(
        self, form: Form, x: Tensor, embeddings: Any, layer: StepLayer, seen: SeenKeys, matrices: tuple[Tensor, ...]
    ) -> Tensor:
        """In a recording, whose passes move the work on the weights out of the step."""
        q_nope, q_rope, latent, k_rope, _ = self._heads(x)
        keys, rank, qtype = layer.keys, self.kv_lora_rank, FLOAT_TYPES[x.dtype]
        rows = keys.as_strided((*keys.shape[:3], rank + self.qk_rope_head_dim), keys.stride())[:, 0]
        head_ids = torch.arange(self.num_heads, device=x.device).repeat(x.shape[:2].numel(), 1)
        absorbed = x.new_empty(*q_nope.shape[:3], rows.shape[-1])
        by_token = absorbed.flatten(0, 1)[..., :rank]
        quantized_moe(q_nope.flatten(0, 1), matrices[0].mT.contiguous(), qtype, head_ids, out=by_token)
        if form.pairs is None:
            multiply_add(q_rope, out=absorbed[..., rank:])
        else:
            if seen.angles is None or seen.angles[0] is not embeddings:
                seen.angles = embeddings, _cos_and_sin(embeddings)
            k_rope = rope(
                q_rope,
                k_rope,
                *seen.angles[1],
                pairs=form.pairs,
                out=(absorbed[..., rank:], k_rope.new_empty(k_rope.shape)),
            )[1]
        mla_write_cache(latent.flatten(0, 1), k_rope.flatten(0, 2), rows, layer.claim().rows)
        result = self._attend_absorbed(absorbed, rows, seen, form.scale)
        return quantized_moe(result.flatten(0, 1), matrices[1], qtype, head_ids).view(*x.shape[:2], -1)


def absorbing(
    matrices: tuple[Tensor, ...], q_nope: Tensor, q_rope: Tensor, attend: Callable[[Tensor], Tensor]
) -> Tensor:
    """The keys' matrices go into the queries, and those of the values onto the result."""
    absorbed = torch.cat([torch.einsum("bshn,hnl->bshl", q_nope, matrices[0]), q_rope], -1)
    return torch.einsum("bshl,hvl->bshv", attend(absorbed), matrices[1])


def appended(cache: Any, index: int, latent: Tensor, k_rope: Tensor) -> Tensor:
    """All rows, `[sequences, tokens, width]`. The cache holds their two halves as its keys and values."""
    layer: Any = cache.layers[index] if cache is not None and index < len(cache.layers) else None
    grows = (
        getattr(type(layer), "update", None) is DynamicLayer.update
        and cache.get_seq_length(index) > 0
        and not cache.offloading
    )
    if not grows or torch.compiler.is_compiling() or layer.keys.dtype != latent.dtype:
        halves = latent[:, None], k_rope[:, None]
        return torch.cat(halves if cache is None else cache.update(*halves, index), -1)[:, 0]
    # One copy of the history, where the cache's own update and a join would make two.
    held, width = layer.keys.shape[2], latent.shape[-1]
    rows = latent.new_empty(len(latent), 1, held + latent.shape[1], width + k_rope.shape[-1])
    rows[:, :, :held, :width], rows[:, :, :held, width:] = layer.keys, layer.values
    rows[:, 0, held:, :width], rows[:, 0, held:, width:] = latent, k_rope
    layer.keys, layer.values = rows[..., :width], rows[..., width:]
    return rows[:, 0]
