"""DeepSeek's lightning indexer. Its cache holds only the tokens that are no padding."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from ferrule.ops.attention import PAIRS, rope
from ferrule.ops.indexer import MAX_HEAD_SIZE, MAX_HEADS, mla_indexer
from ferrule.runtime.backends import is_recording
from ferrule.transformers.attention.probe import parameter_names
from ferrule.transformers.modules.projections import apply_linear
from ferrule.transformers.modules.replacement import Replacement, replaced_class, suits_kernels
from ferrule.transformers.recognise.probe import BlackBox, Probe, agree, require, widths_of

_PARAMETERS = ("hidden_states", "q_resid", "position_embeddings", "attention_mask", "cache")
_OPS = frozenset(
    {"add", "sub", "mul", "neg", "bmm", "relu", "topk", "constant_pad_nd", "searchsorted", "arange", "cummax", "where"}
    | {"clamp_min", "masked_fill", "scatter_add", "eq", "gt", "ge", "lt", "bitwise_not", "bitwise_or"}
)


class _Form(NamedTuple):
    pairs: str


class _CacheProbe:
    """Holds random keys, whatever it is given."""

    def __init__(self, held: Tensor) -> None:
        self._held = held

    def update_compressed_states(self, keys: Tensor, *others: Any) -> Tensor:
        self.keys, self.others = keys, others
        return self._held


class Indexer(Replacement[_Form]):
    """Its mask is `[sequences, 1 + all tokens]`: 0, and then how many tokens up to each are no padding."""

    layer_idx: int
    index_topk: int
    head_dim: int
    wq_b: nn.Module
    wk: nn.Module
    k_norm: nn.Module
    weights_proj: Any

    @classmethod
    def fits(cls, module: nn.Module) -> bool:
        return module._modules.keys() == {"wq_b", "wk", "k_norm", "weights_proj"} and not module._parameters

    @classmethod
    def find_form(cls, module: Any, original_class: Any, probe: Probe) -> _Form | None:
        require(module.n_heads <= MAX_HEADS and module.head_dim <= MAX_HEAD_SIZE and module.softmax_scale > 0)
        widths = {name: widths_of(child) or [module.head_dim] for name, child in module.named_children()}
        boxes = {name: BlackBox(probe, *each) for name, each in widths.items()}
        boxes["weights_proj"].weight = torch.empty(0)
        twin = probe.twin(module, original_class, boxes)
        twin.index_topk = 12
        require(parameter_names(twin.forward) == _PARAMETERS)
        # Padding on the left, and in the new tokens. The last sequence sees fewer keys than it may choose.
        present = torch.ones(3, 40, dtype=torch.long)
        present[0, :3] = present[1, 35] = present[2, :31] = 0
        counts, held = nn.functional.pad(present.cumsum(1), (1, 0)), probe.random(3, 40, module.head_dim)
        embeddings = tuple(probe.random(2, 3, 8, module.qk_rope_head_dim // 2).repeat(1, 1, 1, 2))
        inputs = probe.random(3, 8, widths["wk"][0]), probe.random(3, 8, widths["wq_b"][0]), embeddings, counts
        theirs, ours = _CacheProbe(held), _CacheProbe(held)
        expected = probe.run(_OPS, twin.forward, *inputs, theirs)

        twin.__class__ = replaced_class(cls, original_class)  # type: ignore[arg-type]
        for form in map(_Form, PAIRS):
            got = twin._choose(form, *inputs, ours)
            is_alike = agree(ours.keys, theirs.keys) and [*map(id, ours.others)] == [*map(id, theirs.others)]
            if is_alike and _agree_but_for_ties(got, expected, twin._scores(form, *inputs[:3], held), counts):
                return form
        return None

    def forward(self, *positional: Any, **named: Any) -> Any:
        given = dict(zip(_PARAMETERS, positional, strict=False)) | named
        inputs: list[Any] = [given.get(name) for name in _PARAMETERS]
        x, _, embeddings, counts, cache = inputs
        is_usual = type(embeddings) is tuple and (cache is None or type(cache) is DynamicCache) and x.numel() > 0
        if self.form is None or not (is_usual and suits_kernels(x)) or is_recording() or _is_packed(counts, given):
            return self.original_forward(*positional, **named)
        with torch.no_grad():
            return self._choose(self._form, *inputs)

    def _heads(self, form: _Form, x: Tensor, q_latent: Tensor, embeddings: Any) -> tuple[Tensor, Tensor, Tensor]:
        """The queries, the keys and the weights. A positive scale changes no choice, and is left out."""
        q = apply_linear(self.wq_b, q_latent).unflatten(-1, (-1, self.head_dim))
        q, k = rope(q, self.k_norm(apply_linear(self.wk, x))[:, :, None], *embeddings, pairs=form.pairs)
        return q, k[:, :, 0], apply_linear(self.weights_proj, x.to(self.weights_proj.weight.dtype))

    def _scores(self, form: _Form, x: Tensor, q_latent: Tensor, embeddings: Any, keys: Tensor) -> Tensor:
        q, _, weights = self._heads(form, x, q_latent, embeddings)
        return torch.einsum("bsh,bshk->bsk", weights, torch.einsum("bshd,bkd->bshk", q, keys).relu())

    def _choose(self, form: _Form, x: Tensor, q_latent: Tensor, embeddings: Any, counts: Tensor, cache: Any) -> Tensor:
        q, keys, weights = self._heads(form, x, q_latent, embeddings)
        sequences, queries = x.shape[:2]
        is_padding = counts[:, -queries - 1 :].diff() == 0
        order = is_padding.byte().argsort(stable=True)[..., None].expand_as(keys)
        keys = keys.masked_fill(is_padding[..., None], 0).gather(1, order)
        if cache is not None:
            keys = cache.update_compressed_states(keys, self.layer_idx, counts, queries)
        # Each query is a sequence of one page, so padding may be anywhere.
        pages = torch.arange(sequences, device=x.device).repeat_interleave(queries)[:, None]
        lengths = counts[:, -queries:].masked_fill(is_padding, 0).flatten()
        slots = mla_indexer(
            q.flatten(0, 1)[:, None], weights.flatten(0, 1)[:, None], keys, pages, lengths, self.index_topk
        )
        chosen = torch.where(slots < 0, slots, slots % keys.shape[1]).view(sequences, -1)
        return (torch.searchsorted(counts, chosen, right=True, out_int32=True) - 1).view(sequences, queries, -1)


def _agree_but_for_ties(got: Tensor, expected: Tensor, scores: Tensor, counts: Tensor) -> bool:
    def chosen_scores(positions: Tensor) -> Tensor:
        keys = counts.gather(1, positions.flatten(1).long().clamp(min=0)).view_as(positions)
        return scores.gather(2, keys).masked_fill(positions < 0, 0).sort().values

    is_alike = got.dtype == expected.dtype and torch.equal((got < 0).sum(2), (expected < 0).sum(2))
    return is_alike and agree(chosen_scores(got), chosen_scores(expected))


def _is_packed(counts: Tensor, named: dict[str, Any]) -> bool:
    """One row of the batch may be several sequences. The layers of a pass share the wait for the device."""
    if counts.dim() != 2 or named.get("cu_seq_lens_q") is not None or torch.compiler.is_compiling():
        return True
    if "ferrule_is_packed" not in vars(counts):
        vars(counts)["ferrule_is_packed"] = bool((counts.diff() > 1).any() | counts[:, 0].any())
    return vars(counts)["ferrule_is_packed"]
