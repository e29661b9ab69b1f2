"""The cost of a speculative step. Random drafts are nearly always wrong, so each such step gives one token."""

import functools
import random
from typing import Any

from torch import Tensor

from ferrule.transformers.generation.choice import TokenChoice
from ferrule.transformers.generation.loop import decode


class _RandomDrafts:
    most, needs_hidden = 3, False

    def __init__(self, vocabulary: int) -> None:
        self._tokens, self._random = range(vocabulary), random.Random(0)

    def draft(self, ids: Tensor, hidden: Tensor | None, choice: TokenChoice) -> list[int]:
        return self._random.choices(self._tokens, k=self.most)

    def finish(self) -> None:
        pass


def with_random_drafts(model: Any, streamer: Any) -> dict[str, Any]:
    """Options for `generate`."""
    drafter = _RandomDrafts(model.config.get_text_config().vocab_size)
    return {"custom_generate": functools.partial(decode, streamer=streamer, drafter=drafter)}
