"""A tokenizer of Transformers as a GGUF file's metadata."""

import json
import re
from typing import Any

from ferrule.gguf.tokenizer.backend import word_cutter
from ferrule.gguf.tokenizer.build import build_tokenizer
from ferrule.gguf.tokenizer.pre_tokenizers import SPLITS, WHOLE_WORD_SPLITS, patterns_of
from ferrule.gguf.tokenizer.vocabulary import BYTE, CONTROL, NORMAL, UNKNOWN, UNUSED, USER_DEFINED, Metadata

# A file names its way of cutting words, and does not describe it. These texts tell the ways apart.
_PROBES = (
    "The cat's toys weren't here; I'LL say they're 'gone', DON'T you?",
    "x = 1234567 + 89 - 1000.25, in 2026 (about 12%)",
    "def camelCase(HTTPServer):\n    return a_b/c//\n\n\tpath/to\r\n",
    "One.\n\nTwo!\n   three    four  \n five?!\n\n\n",
    "caf\u00e9 na\u00efve \u65e5\u672c\u8a9e\u3067\u3059\u3002abc\u4e2d\u6587 \ud55c\uad6d\uc5b4",
    "\U0001f642\U0001f642 $5 `q` a<b",
    "\u0939\u093f\u0928\u094d\u0926\u0940 \u043f\u0440\u0438\u0432\u0435\u0442 \u0645\u0631\u062d\u0628\u0627",
)
_NEVER_MERGED = -1e9


def _vocabulary(tokenizer: Any, has_bytes: bool, rows: int) -> Metadata:
    """The model's embedding may have more rows than there are tokens, or fewer."""
    tokens, types = [f"[PAD{index}]" for index in range(rows)], [UNUSED] * rows
    added = tokenizer.added_tokens_decoder
    for text, index in tokenizer.get_vocab().items():
        if index >= rows:
            continue
        tokens[index], types[index] = text, NORMAL
        if has_bytes and re.fullmatch(r"<0x[0-9A-F]{2}>", text):
            types[index] = BYTE
        elif index in added:
            is_unknown = has_bytes and index == tokenizer.unk_token_id
            types[index] = UNKNOWN if is_unknown else CONTROL if added[index].special else USER_DEFINED
    return {"tokens": tokens, "token_type": types}


def _roles(tokenizer: Any, ends: list[int], rows: int) -> Metadata:
    end = tokenizer.eos_token_id if tokenizer.eos_token_id is not None else next(iter(ends), None)
    ids = {
        "bos": tokenizer.bos_token_id,
        "eos": end,
        "unknown": tokenizer.unk_token_id,
        "padding": tokenizer.pad_token_id,
    }
    ids |= zip(("eot", "eom"), (each for each in ends if each != end), strict=False)
    framed, bare = (tokenizer.encode("a", add_special_tokens=each) for each in (True, False))
    return {f"{role}_token_id": index for role, index in ids.items() if index is not None and index < rows} | {
        "add_bos_token": framed[:1] != bare[:1],
        "add_eos_token": framed[-1:] != bare[-1:],
    }


def _split_like(backend: Any, whole_words: bool) -> str:
    """The one that cuts most of the probes at the same places."""
    own = [[word for word, _ in backend.pre_tokenizer.pre_tokenize_str(text)] for text in _PROBES]

    def likeness(split: str) -> tuple[int, bool]:
        cutter = word_cutter(patterns_of(split))
        words = ([word for word, _ in cutter.pre_tokenize_str(text)] for text in _PROBES)
        return sum(a == b for a, b in zip(words, own, strict=True)), (split in WHOLE_WORD_SPLITS) == whole_words

    return max(SPLITS, key=likeness)


def _scores(tokens: list[str], merges: list[list[str]]) -> list[float]:
    """SentencePiece joins into the token of the best score, so an earlier merge gives a better one."""
    ranks: dict[str, int] = {}
    for left, right in merges:
        ranks.setdefault(left + right, len(ranks))
    return [-float(ranks[token]) if token in ranks else _NEVER_MERGED for token in tokens]


def _kind(tokenizer: Any, model: dict[str, Any], tokens: list[str], architecture: str) -> Metadata:
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    listed = [" ".join(merge) for merge in merges] or ["a b c"]  # llama.cpp needs one. This can never apply.
    backend = tokenizer.backend_tokenizer
    if not model.get("byte_fallback") and backend.pre_tokenizer is not None:
        return {"model": "gpt2", "pre": _split_like(backend, model.get("ignore_merges", False)), "merges": listed}
    if architecture == "gemma4":
        return {"model": "gemma4", "merges": listed, "add_space_prefix": False}
    has_prefix = tokenizer.tokenize("a")[0].startswith("\u2581")
    return {"model": "llama", "pre": "default", "scores": _scores(tokens, merges), "add_space_prefix": has_prefix}


def _templates(templates: str | dict[str, str] | None) -> Metadata:
    named = templates if isinstance(templates, dict) else {"default": templates} if templates else {}
    others = [name for name in named if name != "default"]
    keys = {f"tokenizer.chat_template.{name}".removesuffix(".default"): text for name, text in named.items()}
    return keys | ({"tokenizer.chat_templates": others} if others else {})


def tokenizer_metadata(tokenizer: Any, architecture: str, rows: int, ends: list[int]) -> Metadata:
    """Raises `ValueError` unless the file's tokenizer would give the same ids. `ends` stop a generation."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    model = json.loads(backend.to_str())["model"] if backend is not None else {"type": type(tokenizer).__name__}
    if model["type"] != "BPE":
        raise ValueError(f"its tokenizer must be one of byte pairs or SentencePiece's BPE, got {model['type']}")
    keys = _vocabulary(tokenizer, bool(model.get("byte_fallback")), rows) | _roles(tokenizer, ends, rows)
    keys |= _kind(tokenizer, model, keys["tokens"], architecture)
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | _templates(tokenizer.chat_template)
    written = build_tokenizer(metadata)
    for text in _PROBES:
        if written.encode(text, add_special_tokens=False) != tokenizer.encode(text, add_special_tokens=False):
            raise ValueError(f"llama.cpp has no tokenizer that splits {text!a} as the model's does")
    return metadata
