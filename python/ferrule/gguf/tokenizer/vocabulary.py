"""A GGUF file's tokens: their texts, their types and their roles, as llama.cpp reads them."""

import re
from typing import Any

from ferrule.gguf.tokenizer import token_roles
from ferrule.gguf.tokenizer.pre_tokenizers import NO_USUAL_BEGIN_SPLITS

Metadata = dict[str, Any]

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
SPACE = "\u2581"
MAX_TOKEN_LENGTH = 2048

_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = [byte for byte in range(256) if byte not in _VISIBLE]
# Byte-pair vocabularies spell each byte as a visible character.
BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {chr(0x100 + index): byte for index, byte in enumerate(_OTHERS)}
_DEFAULT_IDS = {"llama": {"unknown": 0, "bos": 1, "eos": 2}, "gpt2": {"bos": 11, "eos": 11}}


def list_of(metadata: Metadata, name: str, *kinds: type, default: list[Any] | None = None) -> list[Any]:
    """With a default, the list must be at least as long as that, and is cut to its length."""
    items = metadata.get(f"tokenizer.ggml.{name}", default)
    if not isinstance(items, list) or not set(map(type, items)) <= set(kinds):
        raise ValueError(f"tokenizer.ggml.{name} must be a list of {kinds[0].__name__}")
    if default is not None and len(items) < len(default):
        raise ValueError(f"tokenizer.ggml.{name} must have {len(default)} entries, got {len(items)}")
    return items if default is None else items[: len(default)]


def named_id(metadata: Metadata, role: str, count: int) -> int | None:
    """Files say "none" with an id outside the vocabulary."""
    for name in (token_roles.OLD_ROLE_NAMES.get(role, role), role):
        found = metadata.get(f"tokenizer.ggml.{name}_token_id")
        if type(found) is int and 0 <= found < count:
            return found
    return None


def _has_no_usual_begin(metadata: Metadata) -> bool:
    return (
        metadata.get("tokenizer.ggml.model") == "gpt2" and metadata.get("tokenizer.ggml.pre") in NO_USUAL_BEGIN_SPLITS
    )


def role_id(metadata: Metadata, role: str, count: int) -> int | None:
    """The token that the file names, or else the usual one of its kind of vocabulary."""
    found = named_id(metadata, role, count)
    if found is None and not (role == "bos" and _has_no_usual_begin(metadata)):
        found = _DEFAULT_IDS.get(str(metadata.get("tokenizer.ggml.model")), {}).get(role)
    return found if found is not None and found < count else None


def to_bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


class Vocabulary:
    def __init__(self, metadata: Metadata) -> None:
        self.is_sentencepiece = metadata.get("tokenizer.ggml.model") == "llama"
        self.spells_characters = metadata.get("tokenizer.ggml.model") in ("llama", "gemma4")
        self.has_space_prefix = self.is_sentencepiece and bool(metadata.get("tokenizer.ggml.add_space_prefix", True))
        self.texts = [text or f"[EMPTY_{index}]" for index, text in enumerate(list_of(metadata, "tokens", str))]
        longest = max(self.texts, key=len, default="")
        if len(longest) > MAX_TOKEN_LENGTH:
            raise ValueError(
                f"token {self.texts.index(longest)} has {len(longest):,} characters, "
                f"and the limit is {MAX_TOKEN_LENGTH:,}"
            )
        self.ids = {text: index for index, text in enumerate(self.texts)}
        self.types = list_of(metadata, "token_type", int, default=[NORMAL] * len(self.texts))
        self.ends = self._find_ends(metadata)

    def _retype(self, texts: tuple[str, ...], kind: int) -> list[int]:
        found = [self.ids[text] for text in texts if text in self.ids]
        for index in found:
            self.types[index] = kind
        return found

    def _find_ends(self, metadata: Metadata) -> list[int]:
        """Also corrects the types of the tokens that are known by their text."""
        roles = {role: role_id(metadata, role, len(self.texts)) for role in ("eos", *token_roles.CANDIDATES)}
        for role, candidates in token_roles.CANDIDATES.items():
            present = tuple(text for text in candidates if text in self.ids)
            if roles[role] is None and present:
                [roles[role]] = self._retype(present[:1], CONTROL)
        named = [index for role in token_roles.ENDING_ROLES if (index := roles[role]) is not None]
        ends = {self.texts[index] for index in named + self._retype(token_roles.ENDS, CONTROL)}
        self._retype(token_roles.PRINTED, USER_DEFINED)

        exempt = []
        # In these formats <|end|> closes a message, and the turn goes on.
        if ends & {"<|call|>", "<|calls|>"} and ends & {"<|return|>", "<|flush|>"}:
            exempt += self._retype(("<|end|>",), USER_DEFINED)
        # In these vocabularies </s> is the HTML tag.
        if ends & {"<|tool_response>", "<|plamo:eos|>"} or '<rfl:parameter name="' in self.ids:
            exempt += self._retype(("</s>",), NORMAL)
        found = named + sorted(self.ids[text] for text in ends)
        return [index for index in dict.fromkeys(found) if index not in exempt]

    def is_special(self, index: int) -> bool:
        """Whether the token is looked for in a text before the text is split."""
        return self.types[index] in (UNKNOWN, CONTROL, USER_DEFINED)

    def piece(self, index: int) -> bytes:
        """What the token prints."""
        text, kind = self.texts[index], self.types[index]
        if self.is_special(index):
            return to_bytes(text)
        if kind == BYTE:
            digits = re.match("[0-9A-Fa-f]*", text[3:5])
            return bytes([int((digits and digits[0]) or "0", 16)])
        if kind != NORMAL:
            return b""
        if self.spells_characters:
            return to_bytes(text.replace(SPACE, " "))
        return b"".join(
            bytes([BYTE_OF[each]]) if each in BYTE_OF else to_bytes(f"[UNK_BYTE_0x{to_bytes(each).hex()}{text}]")
            for each in text
        )
