"""The tokenizer that a GGUF file describes."""

from ferrule.gguf.tokenizer.build import build_tokenizer, end_token_ids, has_tokenizer, special_token_id

__all__ = ["build_tokenizer", "end_token_ids", "has_tokenizer", "special_token_id"]
