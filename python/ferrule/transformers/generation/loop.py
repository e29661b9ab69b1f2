"""Greedy search and sampling, as in Transformers' loop. No callback sees a step past the end."""

from contextlib import closing
from typing import Any

import torch
from torch import Tensor
from transformers import EosTokenCriteria, MaxLengthCriteria
from transformers.generation import GenerateDecoderOnlyOutput

from ferrule.transformers import private
from ferrule.transformers.generation.choice import TokenChoice
from ferrule.transformers.generation.device_loop import DeviceLoop
from ferrule.transformers.generation.drafters import Drafter
from ferrule.transformers.generation.finite import not_finite_error
from ferrule.transformers.generation.host_copy import HostCopy
from ferrule.transformers.generation.speculation import SpeculativeStepper
from ferrule.transformers.generation.stepper import Stepper


def decode(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    streamer: Any = None,
    drafter: Drafter | None = None,
    **model_kwargs: Any,
) -> Any:
    arguments = model, generation_config, model_kwargs, input_ids.shape[1]
    with closing(Stepper(*arguments) if drafter is None else SpeculativeStepper(*arguments, drafter)) as stepper:
        loop = _Loop(model, stepper, input_ids, logits_processor, stopping_criteria, generation_config, streamer)
        loop.run()
        stepper.finish()
    if streamer is not None:
        streamer.end()
    if not generation_config.return_dict_in_generate:
        return loop.ids
    cache = {private.OUTPUT_CACHE_NAME: stepper.cache}
    return GenerateDecoderOnlyOutput(sequences=loop.ids, scores=loop.scores, logits=loop.logits, **cache)


class _Loop:
    def __init__(
        self, model: Any, stepper: Stepper, ids: Tensor, processors: Any, criteria: Any, config: Any, streamer: Any
    ) -> None:
        self._model, self._stepper, self._config, self._streamer = model, stepper, config, streamer
        self._processors, self._criteria = processors, criteria
        self._has_plain_criteria = all(type(each) in (EosTokenCriteria, MaxLengthCriteria) for each in criteria)
        self.ids = ids
        self.scores: Any = () if config.return_dict_in_generate and config.output_scores else None
        self.logits: Any = () if config.return_dict_in_generate and config.output_logits else None
        pads = any(hasattr(each, "eos_token_id") for each in criteria)
        self._pad = private.pad_token(config).to(ids.device) if pads else None
        self._unfinished = torch.ones(len(ids), dtype=torch.bool, device=ids.device)

    def run(self) -> None:
        logits = self._stepper.prefill(self.ids)
        self._choice = TokenChoice(self._processors, self._config.do_sample, self.scores is not None, self.ids, logits)
        self._stepper.choice = self._choice
        is_plain = self._choice.is_in_op and self.logits is None and self.ids.dtype == torch.long
        is_plain &= self._has_plain_criteria
        # A streamer may look at the caller's cache.
        is_plain &= self._streamer is None or not private.is_callers_cache(self._stepper.cache)
        is_plain &= self.ids.device == logits.device and self._criteria.max_length is not None
        while self._append(logits, launches_early=not is_plain):
            if is_plain and not self._run_on_device():
                return
            logits = self._stepper.step(self.ids)

    def _choose(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens, and for each whether the model's logits are at fault. -1 is no token."""
        if self.logits is not None or not self._choice.is_in_op:
            copy = logits.to(self.ids.device, torch.float32, copy=True)
            self.logits = None if self.logits is None else (*self.logits, copy)
        if self._choice.is_in_op:
            tokens = self._choice.choose(logits, self.ids.shape[1]).to(self.ids.device)
            return tokens, tokens < 0
        # The largest is NaN if any is. A model may hide tokens with -inf.
        is_bad = ~copy.amax(-1).isfinite()
        scores = self._processors(self.ids, copy)
        self.scores = None if self.scores is None else (*self.scores, scores)
        return self._choice.choose_processed(scores), is_bad

    def _append(self, logits: Tensor, launches_early: bool) -> bool:
        """Says whether any sequence goes on."""
        chosen, is_bad = self._choose(logits)
        tokens, were_open = chosen.clamp(min=0), self._unfinished
        if self._pad is not None:
            tokens = torch.where(were_open, tokens, self._pad)
        self._choice.note(tokens)
        self.ids = torch.cat([self.ids, tokens[:, None]], -1)
        outcome = HostCopy(torch.stack([tokens, chosen, is_bad, were_open]))
        # The caller's criteria may ask the streamer, which Transformers tells first.
        shows_first = self._streamer is not None and not self._has_plain_criteria
        if shows_first:
            self._show(outcome.wait())
        self._unfinished = were_open & ~self._criteria(self.ids, self.scores)
        still_open = HostCopy(self._unfinished)
        if launches_early:
            self._stepper.launch_early(self.ids)
        if not shows_first:
            self._show(outcome.wait())
        return any(still_open.wait().tolist())

    def _show(self, outcome: Tensor) -> None:
        for _, token, has_fault, is_open in outcome.T.tolist():
            if is_open and has_fault and not self._config.remove_invalid_values:
                raise not_finite_error(self._model)
            if is_open and token < 0:
                raise RuntimeError("generate: the logits processors gave NaN or +inf, or left no token to draw")
        if self._streamer is not None:
            self._streamer.put(outcome[0].clone())

    def _run_on_device(self) -> bool:
        """Takes all the steps that it can, and says whether any sequence goes on."""
        while (length := self.ids.shape[1]) < self._criteria.max_length:
            graph = self._stepper.graph_for_device_loop(self.ids)
            if graph is None:
                return True
            least, most = self._choice.least_length, self._criteria.max_length
            steps = min(graph.steps_left, (min(least, most) if length < least else most) - length)
            stops = [each.eos_token_id.flatten() for each in self._criteria if type(each) is EosTokenCriteria]
            stop_tokens = torch.cat([self.ids.new_empty(0), *(each.to(self.ids) for each in stops)])
            pad = 0 if self._pad is None else int(self._pad)
            loop = DeviceLoop(graph, self._choice, self.ids, steps, self._unfinished, stop_tokens, pad)
            try:
                loop.run(self._streamer, self._stepper.may_run_ahead)
            finally:
                self._stepper.count(loop.done)
            if loop.has_failed:
                raise not_finite_error(self._model)
            self.ids = torch.cat([self.ids, loop.history[: loop.done].T], -1)
            if loop.has_ended:
                break
        return False
