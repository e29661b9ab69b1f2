"""Builds the tokenizer that a GGUF file describes, to split text as llama.cpp does."""

from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from ferrule.gguf.pre_tokenizers import LLAMA3_SPLITS, SPLITS

Metadata = dict[str, Any]

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_SPACE = "\u2581"
# Chat models end a turn with one of these, whatever the file names as its end token.
_END_TOKENS = {"<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>", "<|end|>"}


def _list_of(metadata: Metadata, name: str, kind: type, default: list[Any] | None = None) -> list[Any]:
    """With a default, the list must be as long as that."""
    items = metadata.get(f"tokenizer.ggml.{name}", default)
    if not isinstance(items, list) or any(type(item) is not kind for item in items):
        raise ValueError(f"tokenizer.ggml.{name} must be a list of {kind.__name__}")
    if default is not None and len(items) != len(default):
        raise ValueError(f"tokenizer.ggml.{name} must have {len(default)} entries, got {len(items)}")
    return items


def _texts(metadata: Metadata, name: str) -> list[str]:
    return [item.encode("utf-8", "replace").decode() for item in _list_of(metadata, name, str)]


def special_token_id(metadata: Metadata, role: str, vocabulary: int) -> int | None:
    """None also where the file says "none" with an id outside the vocabulary."""
    found = metadata.get(f"tokenizer.ggml.{role}_token_id")
    if found is None and metadata.get("tokenizer.ggml.model") == "llama":
        found = {"unknown": 0, "bos": 1, "eos": 2}.get(role)
    return found if type(found) is int and 0 <= found < vocabulary else None


def has_tokenizer(metadata: Metadata) -> bool:
    return "tokenizer.ggml.tokens" in metadata


def end_token_ids(metadata: Metadata, vocabulary: int) -> list[int]:
    named = [special_token_id(metadata, role, vocabulary) for role in ("eos", "eot", "eom")]
    tokens = _list_of(metadata, "tokens", str) if has_tokenizer(metadata) else []
    spelled = [index for index, token in enumerate(tokens) if token in _END_TOKENS]
    return [index for index in dict.fromkeys(named + spelled) if index is not None]


def _sentencepiece(metadata: Metadata, tokens: list[str], ids: dict[str, int]) -> Tokenizer:
    # SentencePiece joins the neighbours whose union scores highest. As a list of merges, that is every way to cut
    # every token, best token first.
    scores = _list_of(metadata, "scores", float, [0.0] * len(tokens))
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(ids, key=lambda token: -scores[ids[token]])
        for cut in range(len(token) - 1, 0, -1)
        if token[:cut] in ids and token[cut:] in ids
    ]
    unknown = special_token_id(metadata, "unknown", len(tokens))
    tokenizer = Tokenizer(
        models.BPE(
            ids, merges, unk_token=None if unknown is None else tokens[unknown], byte_fallback=True, fuse_unk=True
        )
    )
    encoding: list[Any] = [normalizers.Replace(" ", _SPACE)]
    decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if metadata.get("tokenizer.ggml.add_space_prefix", True):
        encoding.append(normalizers.Prepend(_SPACE))
        decoding.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer = normalizers.Sequence(encoding)
    tokenizer.decoder = decoders.Sequence(decoding)
    return tokenizer


def _byte_pairs(metadata: Metadata, ids: dict[str, int]) -> Tokenizer:
    split = metadata.get("tokenizer.ggml.pre", "default")
    if not isinstance(split, str) or split not in SPLITS:
        raise ValueError(f"tokenizer.ggml.pre must be one of {', '.join(SPLITS)}, got {split!r:.60}")
    pairs = (merge.partition(" ")[::2] for merge in _texts(metadata, "merges"))
    merges = [(left, right) for left, right in pairs if left in ids and right in ids and left + right in ids]
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=split in (*LLAMA3_SPLITS, "youtu")))
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in SPLITS[split]]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [*cuts, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _frame(metadata: Metadata, tokens: list[str]) -> processors.TemplateProcessing:
    """Adds the begin and end tokens that the file asks for."""
    usual_bos = metadata["tokenizer.ggml.model"] == "llama" or metadata.get("tokenizer.ggml.pre") in LLAMA3_SPLITS
    added = {}
    for role, default in (("bos", usual_bos), ("eos", False)):
        index = special_token_id(metadata, role, len(tokens))
        if index is not None and metadata.get(f"tokenizer.ggml.add_{role}_token", default):
            added[role] = {"id": role, "ids": [index], "tokens": [tokens[index]]}
    single = [part for part in ("bos", "$A", "eos") if part == "$A" or part in added]
    pair = single + [part.replace("$A", "$B") for part in single]
    return processors.TemplateProcessing(single=single, pair=pair, special_tokens=list(added.values()))


def build_tokenizer(metadata: Metadata) -> Any:
    tokens = _texts(metadata, "tokens")
    ids = {token: index for index, token in enumerate(tokens)}
    kind = metadata.get("tokenizer.ggml.model")
    if kind not in ("llama", "gpt2"):
        raise ValueError(f"tokenizer.ggml.model must be 'llama' or 'gpt2', got {kind!r:.60}")
    tokenizer = _sentencepiece(metadata, tokens, ids) if kind == "llama" else _byte_pairs(metadata, ids)
    tokenizer.post_processor = _frame(metadata, tokens)

    types = _list_of(metadata, "token_type", int, [_NORMAL] * len(tokens))
    tokenizer.add_tokens(
        [
            AddedToken(token, normalized=False, special=token_type != _USER_DEFINED)
            for token, token_type in zip(tokens, types, strict=True)
            if token_type in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        ]
    )
    roles = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
    found = {name: special_token_id(metadata, role, len(tokens)) for name, role in roles.items()}
    named = {name: tokens[index] for name, index in found.items() if index is not None}
    template = metadata.get("tokenizer.chat_template")
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        chat_template=template if isinstance(template, str) else None,
        clean_up_tokenization_spaces=False,
        **named,
    )
