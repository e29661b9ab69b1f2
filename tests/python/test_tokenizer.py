import copy
import json
import pickle
import time

import pytest
from transformers import AutoTokenizer

import ferrule
from ferrule.gguf.tokenizer import build_tokenizer, end_token_ids
from ferrule.gguf.tokenizer.vocabulary import BYTE_OF
from ferrule.transformers.templates.chat_templates import limit_chat_templates
from tiny_models import gguf_metadata, original_model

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
    tokenizer = build_tokenizer(gguf_metadata(original_model("llama").config, "llama"))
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
        ("youtu", ["NewYork's", " ", *"12345", " .", "com", "\n", "日本", "  "]),
        ("qwen2", ["ก", "\u0e34น", " ", "1", "2"]),
        ("qwen35", ["ก\u0e34น", " ", "1", "2"]),
    ],
)
def test_the_words_of_each_family(split, words):
    metadata = {"model": "gpt2", "pre": split, "tokens": list(BYTE_OF), "merges": []}
    cutter = build_tokenizer({f"tokenizer.ggml.{key}": value for key, value in metadata.items()}).backend_tokenizer
    text = "".join(words)
    assert [text[slice(*span)] for _, span in cutter.pre_tokenizer.pre_tokenize_str(text)] == words


def small_metadata(kind, extra=None, **settings):
    types = {"<unk>": 2, "<s>": 3, "</s>": 3}
    if kind == "llama":
        types |= {f"<0x{byte:02X}>": 6 for byte in range(256)} | dict.fromkeys([*"▁ab", "ab", "▁ab", "▁▁", "▁▁▁"], 1)
    else:
        types |= dict.fromkeys([*BYTE_OF, "ab"], 1)
        settings = {"merges": ["a b"], "pre": "llama3", "bos_token_id": 1, "eos_token_id": 2} | settings
    types |= extra or {}
    if kind == "llama":  # Llama 2's runs of spaces have equal scores too.
        settings["scores"] = [-float(index if text.strip("▁") else 999) for index, text in enumerate(types)]
    settings |= {"model": kind, "tokens": list(types), "token_type": list(types.values())}
    return {f"tokenizer.ggml.{key}": value for key, value in settings.items()}


def reloaded(tokenizer, folder):
    tokenizer.save_pretrained(folder)
    return AutoTokenizer.from_pretrained(folder)


KINDS = pytest.mark.parametrize("kind", ["llama", "gpt2"])
CHAT = [{"role": "user", "content": "ab"}]


@KINDS
def test_copies_give_the_same_ids_and_text(kind, tmp_path):
    metadata = small_metadata(kind, {"<é>": 4, "x▁y▁": 4, "<end_of_turn>": 1, "[PAD7]": 5, "void": 0, "": 1})
    metadata |= {"general.architecture": "llama", "llama.context_length": 777}
    tokenizer = limit_chat_templates(build_tokenizer(metadata))
    texts = [*TEXTS, "ab<é>ab x▁y▁<end_of_turn>       ab[PAD7]"]
    ids = tokenizer(texts)["input_ids"]
    every = [[1, index] for index in range(len(tokenizer))]
    for other in (pickle.loads(pickle.dumps(tokenizer)), copy.deepcopy(tokenizer), reloaded(tokenizer, tmp_path)):
        assert other(texts)["input_ids"] == ids
        for skips in (False, True):
            expected = tokenizer.batch_decode(ids + every, skip_special_tokens=skips)
            assert other.batch_decode(ids + every, skip_special_tokens=skips) == expected
        assert (other.model_max_length, other.bos_token_id, other.eos_token_id) == (777, 1, 2)


@KINDS
def test_padding_truncation_offsets_and_new_tokens(kind):
    tokenizer = build_tokenizer(small_metadata(kind, {"<<x": 4}))
    tokenizer.add_special_tokens({"pad_token": "<new>"})
    new = len(tokenizer) - 1
    batch = tokenizer(["ab<new>é", "ab"], padding=True, truncation=True, max_length=4, return_offsets_mapping=True)
    assert [row[2] for row in batch["input_ids"]] == [new, new]
    assert batch["attention_mask"] == [[1, 1, 1, 1], [1, 1, 0, 0]]
    assert batch["offset_mapping"][0] == [(0, 0), (0, 2), (2, 7), (7, 8)]
    assert tokenizer.decode([new, new + 1]) == "<new>"


@KINDS
def test_repeated_tokens_and_tokens_that_are_not_utf8(kind):
    metadata = small_metadata(kind, {"?": 1} | dict.fromkeys("\udcc3\udca9", 4))
    metadata["tokenizer.ggml.tokens"].append("a")
    metadata["tokenizer.ggml.token_type"].append(1)
    metadata.pop("tokenizer.ggml.scores", None)
    tokens, tokenizer = metadata["tokenizer.ggml.tokens"], build_tokenizer(metadata)
    last = len(tokens) - 1
    assert tokenizer.encode("?a")[-2:] == [tokens.index("?"), last]
    assert tokenizer.decode([tokens.index("a"), last, last - 2, last - 1, last - 1]) == "aaé\ufffd"
    assert len(tokenizer) == len(tokens)


def test_characters_without_byte_tokens_are_unknown():
    tokenizer = build_tokenizer({"tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": ["?", "<s>", "</s>", *"▁a"]})
    assert tokenizer.encode("aé日a") == [1, 3, 4, 0, 4]


@KINDS
@pytest.mark.parametrize("begin_type", [1, 3])
@pytest.mark.parametrize(
    "template",
    [
        "{{ messages[0].content }}\n",
        "{{ bos_token }}{{ messages[0].content }}",
        "<s>{{ messages[0].content }}",
        "  {% for m in messages %}\n{{ bos_token + m.content }}{% endfor %}",
        "{% if tools %}{{ bos_token }}{% endif %}{% generation %}ab{% endgeneration %}",
    ],
)
def test_a_chat_has_one_begin_token(kind, begin_type, template, tmp_path):
    metadata = small_metadata(kind, {"<s>": begin_type}) | {"tokenizer.chat_template": template}
    tokenizer = limit_chat_templates(build_tokenizer(metadata))
    for each in (tokenizer, reloaded(tokenizer, tmp_path)):
        assert each.apply_chat_template(CHAT)["input_ids"] == tokenizer.encode("ab")
        masks = each.apply_chat_template(CHAT, return_assistant_tokens_mask=True)["assistant_masks"]
        assert masks == [0, int("generation" in template)]


@KINDS
def test_a_chat_has_no_begin_token_unless_the_file_asks(kind):
    metadata = small_metadata(kind, add_bos_token=False) | {"tokenizer.chat_template": "ab"}
    assert build_tokenizer(metadata).apply_chat_template(CHAT, tokenize=False) == "ab"


def test_named_templates(tmp_path):
    templates = {"": "plain", ".tool_use": "{{ tools[0].name }}", ".rag": "sources"}
    metadata = small_metadata("gpt2") | {f"tokenizer.chat_template{name}": text for name, text in templates.items()}
    tokenizer = limit_chat_templates(build_tokenizer(metadata))
    for each in (tokenizer, reloaded(tokenizer, tmp_path)):
        requests = [{}, {"tools": [{"name": "f"}]}, {"chat_template": "rag"}]
        got = [each.apply_chat_template(CHAT, tokenize=False, **request) for request in requests]
        assert got == ["<s>plain", "<s>f", "<s>sources"]


def test_the_file_s_end_token_comes_first():
    metadata = small_metadata("llama", {"<|file_sep|>": 1, "stop": 1}, eos_token_id=267)
    assert end_token_ids(metadata, 268) == [267, 266, 2]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tokenizer.ggml.model": "t5"}, "got 't5'"),
        ({"tokenizer.ggml.pre": "novel"}, "got 'novel'"),
        (small_metadata("llama", {"a" * 10**6: 1}), "token 266 has 1,000,000 characters, and the limit is 2,048"),
    ],
)
def test_refusals(change, message):
    with pytest.raises(ValueError, match=message):
        build_tokenizer(small_metadata("gpt2") | change)


@pytest.mark.parametrize("kind_of_token", [1, 4, 5])
def test_many_long_tokens_load_quickly(kind_of_token):
    metadata = small_metadata("llama", {"▁" * length: kind_of_token for length in range(4, 2049)})
    start = time.process_time()
    tokenizer = build_tokenizer(metadata)
    assert tokenizer.decode(tokenizer.encode("ab"), skip_special_tokens=True) == "ab"
    assert time.process_time() - start < 10
