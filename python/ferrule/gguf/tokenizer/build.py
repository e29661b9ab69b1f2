"""Builds the tokenizer that a GGUF file describes, to split text as llama.cpp does."""

from typing import Any

from tokenizers import AddedToken, Tokenizer, models, processors

from ferrule.gguf.tokenizer import backend
from ferrule.gguf.tokenizer.exact_tokenizer import ExactTokenizer
from ferrule.gguf.tokenizer.merging import BytePairs, CharacterPairs, Merger, SentencePiece
from ferrule.gguf.tokenizer.pre_tokenizers import BEGINNING_SPLITS, SPLITS, WHOLE_WORD_SPLITS, patterns_of
from ferrule.gguf.tokenizer.special_tokens import can_overlap
from ferrule.gguf.tokenizer.templates import chat_templates
from ferrule.gguf.tokenizer.token_roles import ENDING_ROLES
from ferrule.gguf.tokenizer.vocabulary import BYTE_OF, USER_DEFINED, Metadata, Vocabulary, list_of, named_id, role_id

_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}


def has_tokenizer(metadata: Metadata) -> bool:
    return "tokenizer.ggml.tokens" in metadata


def special_token_id(metadata: Metadata, role: str, vocabulary: int) -> int | None:
    return role_id(metadata, role, vocabulary)


def end_token_ids(metadata: Metadata, vocabulary: int) -> list[int]:
    """Every token that ends a generation, the file's own end token first."""
    if has_tokenizer(metadata):
        return [index for index in Vocabulary(metadata).ends if index < vocabulary]
    named = (role_id(metadata, role, vocabulary) for role in ENDING_ROLES)
    return [index for index in dict.fromkeys(named) if index is not None]


def _sentencepiece(metadata: Metadata, vocabulary: Vocabulary, names: list[str]) -> tuple[Any, SentencePiece]:
    scores = list_of(metadata, "scores", float, int, default=[0.0] * len(names))
    unknown = role_id(metadata, "unknown", len(names))
    return backend.sentencepiece(vocabulary, names, scores, unknown), SentencePiece(vocabulary, scores, unknown)


def _merges(metadata: Metadata, known: set[str]) -> tuple[list[tuple[str, str]], list[tuple[str, str]]]:
    """All, and those that the library takes, which are of tokens and give one."""
    # Of a repeated merge the first counts. One with another space can never apply: words spell spaces otherwise.
    halves = (merge.split(" ") for merge in dict.fromkeys(list_of(metadata, "merges", str)))
    merges = [(pair[0], pair[1]) for pair in halves if len(pair) == 2 and all(pair)]
    return merges, [
        (left, right) for left, right in merges if left in known and right in known and left + right in known
    ]


def _character_pairs(metadata: Metadata, vocabulary: Vocabulary, names: list[str]) -> tuple[Any, CharacterPairs]:
    merges, usual = _merges(metadata, set(names))
    return backend.of_characters(vocabulary, names, usual, None), CharacterPairs(vocabulary, merges)


def _byte_pairs(
    metadata: Metadata, vocabulary: Vocabulary, names: list[str], is_plain: bool
) -> tuple[Any, BytePairs | None]:
    """`is_plain` says that the library finds the special tokens as llama.cpp does."""
    split = metadata.get("tokenizer.ggml.pre") or "default"
    if not isinstance(split, str) or split not in SPLITS:
        raise ValueError(f"tokenizer.ggml.pre must be one of {', '.join(SPLITS)}, got {split!r:.60}")
    whole_words = split in WHOLE_WORD_SPLITS
    known = set(names)
    merges, usual = _merges(metadata, known)
    missing = "".join(each for each in BYTE_OF if each not in known)
    library = backend.byte_pairs(
        vocabulary, names, usual, backend.word_cutter(patterns_of(split), missing), whole_words
    )
    if is_plain and len(usual) == len(merges) and not (missing and whole_words):
        return library, None
    return library, BytePairs(vocabulary, merges, backend.word_cutter(patterns_of(split)), whole_words)


def _special_tokens(metadata: Metadata, vocabulary: Vocabulary, names: list[str]) -> list[Any]:
    # Phi-3's special tokens take the white space after them. Only the model's name says so.
    model = str(metadata.get("general.name", "")).lower()
    is_phi3 = "phi-3" in model or "phi3" in model
    return [
        AddedToken(
            name,
            normalized=False,
            special=vocabulary.types[index] != USER_DEFINED,
            rstrip=is_phi3 and name not in ("<unk>", "<s>", "<|endoftext|>"),
        )
        for index, name in enumerate(names)
        if vocabulary.is_special(index)
    ]


def _framing_ids(metadata: Metadata, count: int) -> dict[str, int]:
    """The begin and end tokens that the file wants around a text."""
    kind = metadata["tokenizer.ggml.model"]
    usual_bos = kind == "llama" or metadata.get("tokenizer.ggml.pre") in BEGINNING_SPLITS
    if kind == "gemma4":  # Its first files said otherwise, by mistake.
        metadata = metadata | {"tokenizer.ggml.add_bos_token": True}
    return {
        role: index
        for role, default in (("bos", usual_bos), ("eos", False))
        if (index := role_id(metadata, role, count)) is not None
        and metadata.get(f"tokenizer.ggml.add_{role}_token", default)
    }


def _frame(framing: dict[str, int], names: list[str]) -> Any:
    single = [part for part in ("bos", "$A", "eos") if part == "$A" or part in framing]
    pair = single + [part.replace("$A", "$B") for part in single]
    tokens = [{"id": role, "ids": [index], "tokens": [names[index]]} for role, index in framing.items()]
    return processors.TemplateProcessing(single=single, pair=pair, special_tokens=tokens)


def build_tokenizer(metadata: Metadata) -> Any:
    kind = metadata.get("tokenizer.ggml.model")
    if kind not in ("llama", "gpt2", "gemma4"):
        raise ValueError(f"tokenizer.ggml.model must be 'llama', 'gpt2' or 'gemma4', got {kind!r:.60}")
    vocabulary = Vocabulary(metadata)
    names = backend.token_names(vocabulary)
    specials = _special_tokens(metadata, vocabulary, names)
    framing = _framing_ids(metadata, len(names))
    begin = framing.get("bos")
    ordinary_begin = None if begin is None or vocabulary.is_special(begin) else begin

    merger: Merger | None
    if vocabulary.is_sentencepiece:
        library, merger = _sentencepiece(metadata, vocabulary, names)
    elif vocabulary.spells_characters:
        library, merger = _character_pairs(metadata, vocabulary, names)
    else:
        is_plain = not (can_overlap([each.content for each in specials]) or any(each.rstrip for each in specials))
        library, merger = _byte_pairs(metadata, vocabulary, names, is_plain and ordinary_begin is None)
    library.post_processor = _frame(framing, names)
    library.add_tokens(specials)

    context = metadata.get(f"{metadata.get('general.architecture')}.context_length")
    tokenizer = ExactTokenizer(
        tokenizer_object=Tokenizer(models.BPE()),  # The constructor would copy the real one, through JSON.
        chat_template=chat_templates(metadata, adds_begin_token=begin is not None),
        clean_up_tokenization_spaces=False,
        model_max_length=context if type(context) is int and context > 0 else None,
    )
    tokenizer.follow(library, vocabulary, merger, ordinary_begin)
    # Given to the constructor, an ordinary token would become a special one.
    for attribute, role in _ROLES.items():
        index = role_id(metadata, role, len(names))
        is_meant = role in framing or named_id(metadata, role, len(names)) is not None
        if index is not None and (is_meant or vocabulary.is_sentencepiece or vocabulary.is_special(index)):
            setattr(tokenizer, attribute, names[index])
    return tokenizer
