import json

import pytest
from transformers import AutoTokenizer

import ferrule
from ferrule.gguf.tokenizer import build_tokenizer
from tiny_models import gguf_metadata, stock_model

TEXTS = [
    "Hello, world! It's 2026.",
    "  two  spaces\n\nand\tlines ",
    "naïve 🙂 日本語",
    "<|im_start|>user\nhi<|im_end|>",
    "",
]


@pytest.mark.parametrize(
    ("text", "pieces"),
    [("ab", ["▁ab"]), ("bab a", ["▁", "b", "ab", "▁", "a"]), ("é", ["▁", "<0xC3>", "<0xA9>"]), ("", [])],
)
def test_sentencepiece(text, pieces):
    tokenizer = build_tokenizer(gguf_metadata(stock_model("llama").config, "llama"))
    ids = tokenizer(text)["input_ids"]
    assert tokenizer.convert_ids_to_tokens(ids) == ["<s>", *pieces]
    assert tokenizer.decode(ids, skip_special_tokens=True) == text


def test_llama_2_vocabulary(public_files):
    tokenizer = build_tokenizer(ferrule.read_gguf(public_files / "ggml-vocab-llama-spm.gguf").metadata)
    assert tokenizer("Hello world")["input_ids"] == [1, 15043, 3186]
    for text in TEXTS:
        assert tokenizer.decode(tokenizer(text)["input_ids"], skip_special_tokens=True) == text


@pytest.mark.hub
def test_byte_pairs_split_as_the_model_s_own_tokenizer():
    original = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    model = json.loads(original.backend_tokenizer.to_str())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    tokenizer = build_tokenizer(
        {
            "tokenizer.ggml.model": "gpt2",
            "tokenizer.ggml.pre": "smollm",
            "tokenizer.ggml.tokens": tokens,
            "tokenizer.ggml.merges": [" ".join(pair) for pair in model["merges"]],
            "tokenizer.ggml.token_type": [3 if i in original.added_tokens_decoder else 1 for i in range(len(tokens))],
        }
    )
    assert tokenizer(TEXTS)["input_ids"] == original(TEXTS)["input_ids"]


@pytest.mark.parametrize(
    ("split", "words"),
    [
        ("deepseek-llm", ["NewYork", "'", "s", " ", "12345", " .", "com", "\n", "日本", "  "]),
        ("deepseek-v3", ["NewYork", "'s", " ", "123", "45", " .", "com", "\n", "日本", "  "]),
        ("youtu", ["New", "York's", " ", *"12345", " .", "com", "\n", "日本", "  "]),
        ("qwen2", ["ก", "\u0e34น", " ", "1", "2"]),
        ("qwen35", ["ก\u0e34น", " ", "1", "2"]),
    ],
)
def test_the_words_of_each_family(split, words):
    metadata = {"model": "gpt2", "pre": split, "tokens": ["a"], "merges": []}
    cutter = build_tokenizer({f"tokenizer.ggml.{key}": value for key, value in metadata.items()}).backend_tokenizer
    text = "".join(words)
    assert [text[slice(*span)] for _, span in cutter.pre_tokenizer.pre_tokenize_str(text)] == words
