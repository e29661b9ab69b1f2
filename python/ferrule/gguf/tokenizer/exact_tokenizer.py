"""A Transformers tokenizer that also does what the `tokenizers` library cannot express."""

import copy
from collections.abc import Iterator
from typing import Any

from tokenizers import Token, Tokenizer, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from ferrule.gguf.tokenizer.merging import Merger
from ferrule.gguf.tokenizer.special_tokens import SpecialTokens
from ferrule.gguf.tokenizer.vocabulary import Vocabulary


class _Encoder:
    """A pre-tokenizer that chooses the tokens itself. Padding, truncation and offsets stay with the library."""

    def __init__(self, tokenizer: "ExactTokenizer", with_control: bool) -> None:
        self._tokenizer, self._with_control = tokenizer, with_control

    def pre_tokenize(self, text: Any) -> None:
        name_of = self._tokenizer.backend_tokenizer.id_to_token
        text.tokenize(lambda whole: [Token(index, name_of(index), span) for index, span in self._spans(whole.encode())])

    def _spans(self, text: bytes) -> Iterator[tuple[int, tuple[int, int]]]:
        done, begin = 0, self._tokenizer._opening
        if begin is not None and text.startswith(spelling := self._tokenizer.bos_token.encode()):
            done = len(spelling)
            yield begin, (0, done)
        skipped = done
        for start, end, index in self._tokenizer._special_tokens().find(text[skipped:], self._with_control):
            yield from self._plain_spans(text, done, skipped + start)
            yield index, (skipped + start, skipped + end)
            done = skipped + end
        yield from self._plain_spans(text, done, len(text))

    def _plain_spans(self, text: bytes, start: int, end: int) -> Iterator[tuple[int, tuple[int, int]]]:
        for index, length in self._tokenizer._merger.pieces(text[start:end].decode()) if start < end else ():
            if index is not None:
                # A prefix space, or a character's first bytes, point at the character that follows.
                yield index, (start, start + max(length, 1))
            start += length


class ExactTokenizer(PreTrainedTokenizerFast):  # type: ignore[misc]
    """Its `backend_tokenizer` is an ordinary one, which can be saved."""

    _vocabulary: Vocabulary | None = None  # None where `from_pretrained` made the object.
    _merger: Merger
    _backend_is_exact = True
    _specials: SpecialTokens | None = None
    _ordinary_begin: int | None = None
    _opening: int | None = None

    def follow(self, backend: Any, vocabulary: Vocabulary, merger: Merger | None, ordinary_begin: int | None) -> None:
        """`merger` is None if the backend gives the right ids. `ordinary_begin` opens chats but is not special."""
        self._tokenizer, self._specials = backend, None
        self._vocabulary, self._ordinary_begin = vocabulary, ordinary_begin
        if merger is not None:
            self._merger, self._backend_is_exact = merger, False

    def _special_tokens(self) -> SpecialTokens:
        if self._specials is None:
            self._specials = SpecialTokens(self.added_tokens_decoder)
        return self._specials

    def _add_tokens(self, *args: Any, **kwargs: Any) -> int:
        self._specials = None
        return super()._add_tokens(*args, **kwargs)

    def _encode_plus(self, *args: Any, **kwargs: Any) -> Any:
        if self._backend_is_exact or kwargs.get("sanitize_control_tokens"):
            return super()._encode_plus(*args, **kwargs)
        splits = kwargs.get("split_special_tokens")
        encoder = _Encoder(self, with_control=not (self.split_special_tokens if splits is None else splits))
        backend = Tokenizer(self._tokenizer.model)
        backend.pre_tokenizer = pre_tokenizers.PreTokenizer.custom(encoder)
        backend.post_processor = self._tokenizer.post_processor
        # A backend with Python code in it cannot be saved or pickled, so only this call sees it.
        view = copy.copy(self)
        view._tokenizer = backend
        view._convert_token_to_id_with_added_voc = self._convert_token_to_id_with_added_voc
        return PreTrainedTokenizerFast._encode_plus(view, *args, **kwargs)

    def _encode_without_added_tokens(self, text: str) -> list[int]:
        if self._backend_is_exact:
            return super()._encode_without_added_tokens(text)
        return [index for index, _ in self._merger.pieces(text) if index is not None] if text else []

    def apply_chat_template(self, *args: Any, **kwargs: Any) -> Any:
        view = self
        if self._ordinary_begin is not None:
            view = copy.copy(self)
            view._opening = self._ordinary_begin
        return super(ExactTokenizer, view).apply_chat_template(*args, **kwargs)

    def _decode(
        self,
        token_ids: Any,
        skip_special_tokens: bool = False,
        clean_up_tokenization_spaces: bool | None = None,
        **kwargs: Any,
    ) -> str:
        if (vocabulary := self._vocabulary) is None:
            return super()._decode(token_ids, skip_special_tokens, clean_up_tokenization_spaces, **kwargs)
        if isinstance(token_ids, dict):
            token_ids = token_ids["input_ids"]
        added = self._special_tokens().added
        pieces, has_prefix = [], vocabulary.has_space_prefix
        for index in [token_ids] if isinstance(token_ids, int) else token_ids:
            if index < 0:
                raise OverflowError(f"a token id must be at least 0, got {index}")
            if index in added and skip_special_tokens and added[index].special:
                continue
            if index < len(vocabulary.texts):
                piece = vocabulary.piece(index)
            else:  # Added later, or one of the rows that pad a model's embedding.
                piece = added[index].content.encode() if index in added else b""
            if piece:
                pieces.append(piece.removeprefix(b" ") if has_prefix and index not in added else piece)
                has_prefix = False
        return b"".join(pieces).decode(errors="replace")

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        ids = [self._tokenizer.token_to_id(token) for token in tokens]
        return super().convert_tokens_to_string(tokens) if None in ids else self._decode(ids)


# save_pretrained writes this name, and AutoTokenizer must know it.
ExactTokenizer.__name__ = PreTrainedTokenizerFast.__name__
