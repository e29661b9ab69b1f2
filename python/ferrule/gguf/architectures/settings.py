"""The hyperparameters in a GGUF file's metadata."""

import math
from typing import Any

from ferrule.gguf.reader import GgufFile

Config = dict[str, Any]
"""The fields of a Transformers config."""
Keys = dict[str, Any]
"""A file's hyperparameters, without the architecture's name before each. A tensor among them is stored as one."""


class Settings:
    """The keys under the file's architecture, each checked as it is read."""

    def __init__(self, file: GgufFile) -> None:
        self.file = file
        self.architecture = file.metadata["general.architecture"]
        self.defaults: Keys = {}
        self._seen: set[str] = set()

    def skip(self, *names: str) -> None:
        """Notes keys that have no bearing on the model's results."""
        self._seen.update(names)

    def skip_if(self, name: str, value: Any) -> None:
        """For a key that llama.cpp ignores. With another value than the one that it assumes, the user is told."""
        if self.file.metadata.get(f"{self.architecture}.{name}", value) == value:
            self.skip(name)

    def unread(self) -> list[str]:
        prefix = f"{self.architecture}."
        return [key for key in self.file.metadata if key.startswith(prefix) and key[len(prefix) :] not in self._seen]

    def get(self, name: str, default: Any = None) -> Any:
        self._seen.add(name)
        return self.file.metadata.get(f"{self.architecture}.{name}", self.defaults.get(name, default))

    def count(self, name: str, default: int | None = None, least: int = 1) -> int:
        value = self.get(name, default)
        if type(value) is not int or not least <= value < 2**31:
            raise self.refusal(name, "a positive whole number" if least else "a whole number")
        return value

    def counts(self, name: str, layers: int, default: int | None = None) -> list[int]:
        """One for each layer, where a file may have one for all."""
        values = self.get(name, default)
        values = values[:layers] if isinstance(values, list) else [values] * layers
        if len(values) < layers or any(type(each) is not int or not 0 <= each < 2**31 for each in values):
            raise self.refusal(name, f"a whole number, or one for each of the {layers} layers")
        return values

    def number(self, name: str, default: float | None = None) -> float:
        value = self.get(name, default)
        if type(value) not in (int, float) or not 0 <= value < math.inf:
            raise self.refusal(name, "a finite number of at least 0")
        return float(value)

    def flag(self, name: str, default: bool) -> bool:
        if (value := self.get(name, default)) not in (0, 1):
            raise self.refusal(name, "true or false")
        return bool(value)

    def flags(self, name: str, layers: int) -> list[bool]:
        values = self.get(name)
        if not isinstance(values, list) or len(values) < layers or any(each not in (0, 1) for each in values):
            raise self.refusal(name, f"a bool for each of the {layers} layers")
        return [bool(each) for each in values[:layers]]

    def refusal(self, name: str, expected: str) -> ValueError:
        found = "it is missing" if self.get(name) is None else f"got {self.get(name)!r:.60}"
        return ValueError(f"{self.architecture}.{name} must be {expected}, but {found}")

    def has_tensor(self, name: str) -> bool:
        return name in self.file.tensors

    def has_in_a_block(self, *names: str) -> bool:
        endings = tuple(f".{name}" for name in names)
        return any(name.endswith(endings) for name in self.file.tensors)
