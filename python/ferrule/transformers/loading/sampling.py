"""The sampling that a GGUF file recommends, as a `GenerationConfig`."""

import copy
import math
from typing import Any

from transformers import GenerationConfig

_PREFIX = "general.sampling."
# The field, the value that switches it off, and the largest value.
_FIELDS = {
    "top_k": ("top_k", 0, math.inf),
    "top_p": ("top_p", 1.0, 1.0),
    "min_p": ("min_p", 0.0, 1.0),
    "temp": ("temperature", 1.0, math.inf),
    "penalty_repeat": ("repetition_penalty", 1.0, math.inf),
}
# Transformers has none of these.
_OTHER_SAMPLERS = ("xtc_probability", "mirostat", "sequence")


class FileGenerationConfig(GenerationConfig):  # type: ignore[misc]
    """A file says how to sample and not whether to. The base class refuses to save such a config."""

    def validate(self, *arguments: Any, **options: Any) -> None:
        sampling = copy.copy(self)
        sampling.do_sample = True
        GenerationConfig.validate(sampling, *arguments, **options)


def sampling_fields(metadata: dict[str, Any], vocabulary: int) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, (name, neutral, largest) in _FIELDS.items():
        if (value := metadata.get(_PREFIX + key)) is None:
            continue
        if type(value) not in (int, float) or not math.isfinite(value) or value > largest:
            raise ValueError(f"{_PREFIX}{key} must be a finite number of at most {largest}, got {value!r:.60}")
        fields[name] = type(neutral)(f"{value:.7g}" if isinstance(neutral, float) else value) if value > 0 else neutral
    if any(metadata.get(_PREFIX + key, 1) <= 0 for key in ("temp", "top_p")):
        fields["top_k"] = 1  # llama.cpp then takes the best token.
    if suppressed := metadata.get("tokenizer.ggml.suppress_tokens"):
        if not isinstance(suppressed, list):
            raise ValueError("tokenizer.ggml.suppress_tokens must be a list of token ids")
        fields["suppress_tokens"] = [each for each in suppressed if type(each) is int and 0 <= each < vocabulary]
    return fields


def sampling_metadata(config: Any) -> dict[str, Any]:
    """The other way round."""
    values = {key: (getattr(config, name, None), neutral) for key, (name, neutral, _) in _FIELDS.items()}
    return {
        _PREFIX + key: type(neutral)(value) for key, (value, neutral) in values.items() if value not in (None, neutral)
    }


def ignored_sampling_keys(metadata: dict[str, Any]) -> list[str]:
    keys = [_PREFIX + key for key in _OTHER_SAMPLERS if metadata.get(_PREFIX + key)]
    # Transformers' penalty always looks at the whole text.
    if metadata.get(_PREFIX + "penalty_repeat", 1) != 1 and metadata.get(_PREFIX + "penalty_last_n", -1) != -1:
        keys.append(_PREFIX + "penalty_last_n")
    return keys
