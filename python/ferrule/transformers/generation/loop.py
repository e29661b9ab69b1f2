"""Greedy search and sampling, with the results of Transformers' loop. No callback sees a step past the end."""

from contextlib import closing
from typing import Any

import torch
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput

from ferrule.transformers import private
from ferrule.transformers.generation.finite import not_finite_error
from ferrule.transformers.generation.stepper import Stepper


class _HostCopy:
    """On a GPU, work that is launched after the copy does not delay it."""

    def __init__(self, values: Tensor) -> None:
        self._done = None
        if values.is_cuda:
            self._values = torch.empty_like(values, device="cpu", pin_memory=True).copy_(values, non_blocking=True)
            self._done = torch.cuda.current_stream(values.device).record_event()
        else:
            self._values = values.cpu()

    def wait(self) -> Tensor:
        if self._done is not None:
            self._done.synchronize()
        return self._values


def decode(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    streamer: Any = None,
    **model_kwargs: Any,
) -> Any:
    with closing(Stepper(model, generation_config, model_kwargs)) as stepper:
        results = _loop(model, stepper, input_ids, logits_processor, stopping_criteria, generation_config, streamer)
        stepper.finish()
    if streamer is not None:
        streamer.end()
    if not generation_config.return_dict_in_generate:
        return results["sequences"]
    return GenerateDecoderOnlyOutput(**results, **{private.OUTPUT_CACHE_NAME: stepper.cache})


def _loop(
    model: Any,
    stepper: Stepper,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    config: Any,
    streamer: Any,
) -> dict[str, Any]:
    pads = any(hasattr(each, "eos_token_id") for each in stopping_criteria)
    pad = private.pad_token(config).to(input_ids.device) if pads else None
    scores: Any = () if config.return_dict_in_generate and config.output_scores else None
    all_logits: Any = () if config.return_dict_in_generate and config.output_logits else None
    unfinished = torch.ones(len(input_ids), dtype=torch.bool, device=input_ids.device)
    logits = stepper.prefill(input_ids)

    while True:
        logits = logits.to(input_ids.device, torch.float32, copy=True)
        # The largest is NaN if any is. A model may hide tokens with -inf.
        best, tokens = logits.max(-1)
        is_bad = ~best.isfinite() & unfinished
        processed = logits_processor(input_ids, logits) if logits_processor else logits
        if config.do_sample:
            probabilities = processed.softmax(-1)
            if not config.remove_invalid_values:
                probabilities.masked_fill_(is_bad[:, None], 1)
            tokens = torch.multinomial(probabilities, 1)[:, 0]
        elif logits_processor:
            tokens = processed.argmax(-1)
        scores = None if scores is None else (*scores, processed)
        all_logits = None if all_logits is None else (*all_logits, logits)
        if pad is not None:
            tokens = torch.where(unfinished, tokens, pad)
        input_ids = torch.cat([input_ids, tokens[:, None]], -1)
        unfinished = unfinished & ~stopping_criteria(input_ids, scores)

        outcome = _HostCopy(torch.stack([tokens, unfinished, is_bad]))
        stepper.launch_early(input_ids)
        new_tokens, goes_on, has_failed = outcome.wait()
        if not config.remove_invalid_values and any(has_failed.tolist()):
            raise not_finite_error(model)
        if streamer is not None:
            streamer.put(new_tokens.clone())
        if not any(goes_on.tolist()):
            return {"sequences": input_ids, "scores": scores, "logits": all_logits}
        logits = stepper.step(input_ids)
