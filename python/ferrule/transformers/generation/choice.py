"""How one call of `generate` chooses its tokens: in `ferrule.sample`, with the processors that it can stand in for."""

from typing import Any

import torch
from torch import Tensor
from transformers import (
    MinLengthLogitsProcessor,
    MinNewTokensLengthLogitsProcessor,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from ferrule.ops.elementwise import multiply_add
from ferrule.ops.sample import sample, sample_in_pytorch
from ferrule.runtime.backends import chosen_backend, has_kernels

# In the order in which the op applies them, each with the op's name for its setting and with its own.
_OPTIONS: dict[type, tuple[str, str]] = {
    RepetitionPenaltyLogitsProcessor: ("repetition_penalty", "penalty"),
    TemperatureLogitsWarper: ("temperature", "temperature"),
    TopKLogitsWarper: ("top_k", "top_k"),
    TopPLogitsWarper: ("top_p", "top_p"),
    MinPLogitsWarper: ("min_p", "min_p"),
}
_USUAL_SETTINGS = {"filter_value": -torch.inf, "min_tokens_to_keep": 1}
_ORDER = [RepetitionPenaltyLogitsProcessor, MinLengthLogitsProcessor, MinNewTokensLengthLogitsProcessor]
_ORDER += [*_OPTIONS][1:]


def _is_usual(processor: Any) -> bool:
    settings = all(getattr(processor, name, value) == value for name, value in _USUAL_SETTINGS.items())
    return type(processor) in _ORDER and settings


class TokenChoice:
    """A sequence's seed rises by 1 with each token, so a draft and the model draw with the same noise."""

    def __init__(self, processors: Any, samples: bool, wants_scores: bool, input_ids: Tensor, logits: Tensor) -> None:
        usual = [each for each in processors if _is_usual(each)]
        places = [_ORDER.index(type(each)) for each in usual]
        self.is_in_op = not wants_scores and len(usual) == len(processors) and places == sorted(set(places))
        """Otherwise the caller runs the processors, and only drafts use the options."""
        self._options: dict[str, Any] = {}
        self.least_length = 0
        """A shorter sequence cannot take a stop token."""
        self._penalties: Tensor | None = None
        self.seen: Tensor | None = None
        self.seeds = torch.randint(2**62, (len(logits),), device=logits.device) if samples else None
        for processor in usual:
            self._add(processor, input_ids, logits)

    def _add(self, processor: Any, input_ids: Tensor, logits: Tensor) -> None:
        if type(processor) in _OPTIONS:
            option, attribute = _OPTIONS[type(processor)]
            self._options[option] = getattr(processor, attribute)
            if option == "repetition_penalty":
                self._note_prompt(input_ids.to(logits.device, torch.long), processor.prompt_ignore_length, logits)
            return
        length = getattr(processor, "min_length", None)
        length = processor.prompt_length_to_skip + processor.min_new_tokens if length is None else length
        stops = [each for each in processor.eos_token_id.flatten().tolist() if 0 <= each < logits.shape[1]]
        self.is_in_op &= self._penalties is None or stops == self._stops
        self._penalties = logits.new_zeros(logits.shape[1], dtype=torch.float32)
        self._penalties[stops] = -torch.inf
        self._stops: Any = stops
        self.least_length = max(self.least_length, length)

    def _note_prompt(self, ids: Tensor, ignored: int | Tensor | None, logits: Tensor) -> None:
        """The penalty spares the first `ignored` tokens, such as each sequence's padding."""
        first = torch.as_tensor(0 if ignored is None else ignored, device=ids.device).reshape(-1, 1)
        sequences, vocabulary = logits.shape
        self.is_in_op &= len(first) in (1, sequences) and bool((first <= ids.shape[1]).all())
        if self.is_in_op:
            ids = ids.masked_fill(torch.arange(ids.shape[1], device=ids.device) < first, vocabulary)
        # A spare column takes those, and tokens that have no logit, as an image's may.
        seen = logits.new_zeros(sequences, vocabulary + 1, dtype=torch.bool)
        self.seen = seen.scatter_(1, ids.clamp(max=vocabulary), True)[:, :-1].contiguous()

    def choose(self, logits: Tensor, length: int, ahead: int = 0) -> Tensor:
        """The token after `length` others, or a draft for one that is `ahead` of that. -1 if logits are not finite."""
        if length + ahead < self.least_length:
            add = multiply_add if _has_kernel(logits) else lambda x, addend: x + addend
            logits = add(logits, addend=self._penalties)
        seeds = self.seeds if self.seeds is None or ahead == 0 else self.seeds + ahead
        return (sample if _has_kernel(logits) else sample_in_pytorch)(logits, seeds, seen=self.seen, **self._options)

    def choose_processed(self, scores: Tensor) -> Tensor:
        if self.seeds is None:
            return scores.argmax(-1)
        return (sample if _has_kernel(scores) else sample_in_pytorch)(scores, self.seeds.to(scores.device))

    def note(self, tokens: Tensor) -> None:
        if self.seeds is not None:
            self.seeds += 1
        if self.seen is not None:
            self.seen.scatter_(1, tokens.to(self.seen.device).clamp(max=self.seen.shape[1] - 1)[:, None], True)


def _has_kernel(logits: Tensor) -> bool:
    return has_kernels(logits.device.type) and chosen_backend() != "native" and logits.dtype != torch.float64
