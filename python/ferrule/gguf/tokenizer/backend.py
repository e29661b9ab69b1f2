"""A vocabulary as a tokenizer of the `tokenizers` library: as much of it as tokenizer.json can express."""

import re
from collections.abc import Iterable
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from ferrule.gguf.tokenizer.vocabulary import BYTE, BYTE_OF, NORMAL, SPACE, Vocabulary

_LONGEST_MERGED = 64  # A token has as many merges as characters. SentencePiece's own tokens have up to 16.
_MOST_RESPELLED = 256  # Each is a step in the decoding of every token.
_SPELLING = {byte: character for character, byte in BYTE_OF.items()}
_NOT_UTF8 = re.compile("[\ud800-\udfff]")


def token_names(vocabulary: Vocabulary) -> list[str]:
    """The library needs a different, valid text for each id."""
    names = list(vocabulary.texts)
    for index, text in enumerate(names):
        if vocabulary.ids[text] != index or (not text.isascii() and _NOT_UTF8.search(text)):
            names[index] = f"[TOKEN_{index}]"
            while names[index] in vocabulary.ids:
                names[index] += "_"
    return names


def _escaped(text: str) -> str:
    return "".join(each if each.isalnum() else f"\\x{{{ord(each):x}}}" for each in text)


def _one_of(texts: Iterable[str]) -> str:
    return f"(?:{'|'.join(map(_escaped, texts))})\\z"


def _corrections(vocabulary: Vocabulary, names: list[str], misread: list[int]) -> list[Any]:
    """Decoders for the tokens that print nothing, and for those that the usual decoder would misread."""
    silent = [
        name
        for index, (name, kind) in enumerate(zip(names, vocabulary.types, strict=True))
        if kind not in (NORMAL, BYTE) and not vocabulary.is_special(index)
    ]
    steps = [decoders.Replace(Regex(rf"\A{_one_of(silent)}"), "")] if silent else []
    renamed = [index for index, name in enumerate(names) if name != vocabulary.texts[index]]
    for index in (misread + renamed)[:_MOST_RESPELLED]:
        piece = vocabulary.piece(index)
        text = (
            piece.decode(errors="replace")
            if vocabulary.spells_characters
            else "".join(map(_SPELLING.__getitem__, piece))
        )
        steps.append(decoders.Replace(Regex(rf"\A{_one_of([names[index]])}"), text))
    return steps


def sentencepiece(vocabulary: Vocabulary, names: list[str], scores: list[float], unknown: int | None) -> Any:
    ids = {name: index for index, name in enumerate(names)}
    # As a list of merges, SentencePiece is every way to cut every token, best token first. Of equal scores the
    # leftmost wins, which a list cannot say. The longest left side comes nearest, and is right for runs of spaces.
    cuts = sorted(
        (-scores[index], -cut, index)
        for index, name in enumerate(names)
        if len(name) <= _LONGEST_MERGED
        for cut in range(1, len(name))
        if name[:cut] in ids and name[cut:] in ids
    )
    merges = [(names[index][:-cut], names[index][-cut:]) for _, cut, index in cuts]
    return of_characters(vocabulary, names, merges, unknown)


def of_characters(vocabulary: Vocabulary, names: list[str], merges: list[tuple[str, str]], unknown: int | None) -> Any:
    """Its tokens are text, with a sign for the space. A character that it lacks is spelled in bytes."""
    ids = {name: index for index, name in enumerate(names)}
    unknown_name = None if unknown is None else names[unknown]
    backend = Tokenizer(models.BPE(ids, merges, unk_token=unknown_name, byte_fallback=True, fuse_unk=True))

    # Special tokens print as they are spelled. For the others, each match goes on from the last to the next space.
    verbatim = [name for index, name in enumerate(names) if vocabulary.is_special(index) and SPACE in name]
    space = Regex(rf"\G(?!\A{_one_of(verbatim)})[^{SPACE}]*\K{SPACE}") if verbatim else SPACE
    encoding: list[Any] = [normalizers.Replace(" ", SPACE)]
    decoding = [*_corrections(vocabulary, names, []), decoders.Replace(space, " ")]
    decoding += [decoders.ByteFallback(), decoders.Fuse()]
    if vocabulary.has_space_prefix:
        encoding.append(normalizers.Prepend(SPACE))
        decoding.append(decoders.Replace(Regex(r"\A "), ""))
    backend.normalizer = normalizers.Sequence(encoding)
    backend.decoder = decoders.Sequence(decoding)
    return backend


def word_cutter(patterns: Iterable[str], missing_bytes: str = "") -> Any:
    steps: list[Any] = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False))
    if missing_bytes:  # The library drops them before it merges, and would join their neighbours.
        steps.append(pre_tokenizers.Split(Regex(f"[{_escaped(missing_bytes)}]"), "isolated"))
    return pre_tokenizers.Sequence(steps)


def byte_pairs(
    vocabulary: Vocabulary, names: list[str], merges: list[tuple[str, str]], cutter: Any, whole_words: bool
) -> Any:
    ids = {name: index for index, name in enumerate(names)}
    backend = Tokenizer(models.BPE(ids, merges, ignore_merges=whole_words))
    backend.pre_tokenizer = cutter
    misread = [
        index
        for index, (name, kind) in enumerate(zip(names, vocabulary.types, strict=True))
        if kind == BYTE or (not name.isascii() and vocabulary.is_special(index) and BYTE_OF.keys() >= set(name))
    ]
    corrections = _corrections(vocabulary, names, misread)
    backend.decoder = decoders.Sequence([*corrections, decoders.ByteLevel()]) if corrections else decoders.ByteLevel()
    return backend
