"""DeepSeek's sparse attention, as in V3.2 and GLM-5: latent attention to the keys that an indexer has chosen."""

from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ferrule.ops.mla import mla_sparse
from ferrule.runtime.backends import is_recording
from ferrule.transformers.attention.probe import named_arguments
from ferrule.transformers.modules.latent_attention import ATTENTION_OPS, Form, LatentAttention, absorbing, appended
from ferrule.transformers.modules.projections import apply_linear
from ferrule.transformers.modules.replacement import replaced_class
from ferrule.transformers.recognise.probe import Probe, require

_MASK_OPS = ("scatter", "where", "full", "lt", "ge", "bitwise_and")
_EARLIER_CHOICE = "prev_topk_indices"


@dataclass(frozen=True)
class _SparseForm(Form):
    returns_choice: bool
    """For later layers, which have no indexer of their own."""


class _IndexerBox(nn.Module):
    def __init__(self, choice: Tensor) -> None:
        super().__init__()
        self._choice = choice

    def forward(self, **named: Any) -> Tensor:
        self.named = named
        return self._choice


def _indexer_arguments(x: Tensor, q_latent: Any, embeddings: Any, mask: Any, cache: Any) -> dict[str, Any]:
    return {
        "hidden_states": x,
        "q_resid": q_latent,
        "position_embeddings": embeddings,
        "attention_mask": mask,
        "cache": cache,
    }


class SparseLatentAttention(LatentAttention):
    indexer: nn.Module | None

    @classmethod
    def fits(cls, module: Any) -> bool:
        return hasattr(module, "indexer") and super().fits(module)

    @classmethod
    def find_form(cls, module: Any, original_class: Any, probe: Probe) -> Form | None:
        choice = torch.tensor([[[4, 0], [-1, 2], [1, -1]], [[3, 1], [0, 4], [2, 3]]], dtype=torch.int32)
        others = {} if module.indexer is None else {"indexer": _IndexerBox(choice)}
        twin, spy, x, embeddings = cls._trial(module, original_class, probe, False, **others)
        spy.go_beside_mask()
        earlier = {_EARLIER_CHOICE: choice.flip(1) if others else choice}
        parameters = spy.run((*ATTENTION_OPS, *_MASK_OPS), twin, x, embeddings, **earlier)[1]
        mask, chosen = spy.options.pop("mask")[:, 0], (choice[..., None] == torch.arange(5)).any(2)
        require(
            torch.equal(mask, chosen) if mask.dtype == torch.bool else torch.equal(mask, ~chosen * torch.finfo().min)
        )
        require(spy.options.pop("indices", choice) is choice and [*map(id, spy.returned[2:])] in ([], [id(choice)]))

        twin.__class__ = replaced_class(cls, original_class)  # type: ignore[arg-type]
        if others:
            wanted = _indexer_arguments(x, twin.q_b_proj.inputs[0], embeddings, spy, spy) | spy.passed_on
            given = others["indexer"].named
            require(given.keys() == wanted.keys() and all(given[name] is each for name, each in wanted.items()))
        form = twin._confirmed(spy, x, embeddings, parameters)
        return None if form is None else _SparseForm(**asdict(form), returns_choice=len(spy.returned) == 3)

    def forward(self, *positional: Any, **named: Any) -> Any:
        form: Any = self.form
        if form is None:
            return self.original_forward(*positional, **named)
        x, embeddings, mask, cache, rest = named_arguments(form.parameters, positional, named)
        choice = rest.pop(_EARLIER_CHOICE, None)
        rest.pop("position_ids", None)
        has_choice = self.indexer is not None or choice is not None
        serves = has_choice and not is_recording() and type(embeddings) is tuple and self._serves(form, x, cache, rest)
        if not serves or (matrices := self._matrices(x.dtype)) is None:
            return self.original_forward(*positional, **named)

        heads = self._heads(x)
        q_rope, k_rope = form.rotated(heads, embeddings)
        rows = appended(cache, self.layer_idx, heads.latent, k_rope[:, :, 0]).to(x.dtype)
        if self.indexer is not None:
            choice = self.indexer(**_indexer_arguments(x, heads.q_latent, embeddings, mask, cache), **rest)
        firsts = torch.arange(len(rows), device=x.device, dtype=choice.dtype)[:, None, None] * rows.shape[1]
        slots = torch.where(choice < 0, choice, choice + firsts).flatten(0, 1)

        def attend(q: Tensor) -> Tensor:
            result, _ = mla_sparse(q.flatten(0, 1), rows, slots, form.scale, latent_dim=self.kv_lora_rank)
            return result.unflatten(0, q.shape[:2])

        result = apply_linear(self.o_proj, absorbing(matrices, heads.q_nope, q_rope, attend).flatten(2))
        return (result, None, choice) if form.returns_choice else (result, None)
