"""Generated vocabularies and texts must give llama.cpp's ids and text."""

import random
from contextlib import ExitStack, closing
from itertools import pairwise

import pytest
import torch

from ferrule.cli.stream import Stream
from ferrule.gguf.tokenizer import build_tokenizer, end_token_ids, token_roles
from ferrule.gguf.tokenizer.pre_tokenizers import SPLITS
from ferrule.gguf.tokenizer.vocabulary import BYTE_OF
from llama_cpp_vocabulary import LlamaCppVocabulary, find_library, is_recent, write_vocabulary

SPELLING = {byte: character for character, byte in BYTE_OF.items()}
# Of different lengths: llama.cpp's order among equally long ones is that of an unstable sort.
OVERLAPPING = ["ab", "<a>", "a><b", "b▁a", " <bé>", "é<<a>>", "\n\n\n\n\n\n\n\n"]
PARTS = [*"aabbc  \n\té▁日🙂<>", "  ", "ab", "<s>", "</s>", "<|user|>", "<unk>", "<|endoftext|>", "\xa0", *OVERLAPPING]
UNICODE = [
    *"aAzZsStT'' 019.,/$+^`|_-\r\n\t\v\x00\x1c\x7f\x85\xa0\xaa\xb2\xb5\xad\xe9\u017f\u01c5\u02b0\u0301\u0394",
    *"\u0561\u0660\u0e01\u0e34\u10d0\u1680\u180e\u1c89\u2003\u200d\u2019\u2026\u2028\u20ac\u212a\u2167\u3000\u3001\u3042\u3105",
    *"\u4e00\u9fa6\ua7cb\uac00\ufb06\ufeff\uff01\uff21\U0001f642\U0001d400\U00010d4a\U00010d40\U0001fae9\U000e0080",
    *["'s", "'LL", "'Re", "  ", "12345", "\r\n", "New", "York"],
]
# Releases differ on these.
NEWER = {"<|eot|>", "[e~[", "<|ifm|im_end|>"}
NEWER_SPLITS = {"minicpm5", "mellum2", "laguna", "glm5", "ufakzeka", "domyn-edge", "tekken-num3", "cohere2moe"}
# Older releases take no combining marks into these words, have other words for Pixtral, or no whole words for GLM.
CHANGED_SPLITS = {"tekken", "pixtral", "minimax-m2", "gpt-4o", "llama4", "kanana2", "glm4"}


@pytest.fixture(scope="module")
def library():
    return find_library()


@pytest.fixture
def oracle(library, tmp_path):
    with ExitStack() as stack:
        yield lambda metadata: stack.enter_context(
            closing(LlamaCppVocabulary(library, write_vocabulary(tmp_path / "vocabulary.gguf", metadata)))
        )


def spelled(text):
    return "".join(SPELLING[byte] for byte in text.encode())


def metadata_of(types, **settings):
    settings |= {"tokens": list(types), "token_type": list(types.values())}
    return {f"tokenizer.ggml.{key}": value for key, value in settings.items()}


def random_vocabulary(rng, kind):
    types = {"<unk>": 2, "<s>": rng.choice([1, 3]), "</s>": 3, "<|endoftext|>": 1, "<|user|>": 3, "": 1}
    settings = {"model": kind, "add_bos_token": rng.random() < 0.5, "add_eos_token": rng.random() < 0.3}
    is_odd = rng.random() < 0.7
    if kind != "gpt2":
        types |= {f"<0x{byte:02X}>": 6 for byte in range(256)}
        symbols = [*"abc▁▁é日\n"]
        types |= {each: 1 for each in symbols if not is_odd or rng.random() < 0.8}
    else:
        symbols = [*spelled("aabbc  é\n")]
        types |= {each: 1 for each in BYTE_OF if not is_odd or rng.random() < 0.9} | {"<0x41>": 6, "a b日": 1}
    merges = ["a b c", " a", "ab"]
    for _ in range(80):
        left, right = (rng.choice(symbols[: rng.choice([8, 200])]) for _ in range(2))
        merges.append(f"{left} {right}")
        symbols.append(left + right)
        if not is_odd or rng.random() < 0.9:
            types.setdefault(left + right, rng.choice([1] * 10 + [0, 5]))
    types |= {text: rng.choice([2, 3, 4, 4]) for text in OVERLAPPING if is_odd and rng.random() < 0.7}
    if kind == "llama":
        number = rng.choice([int, float])
        settings["scores"] = [number(-rng.randrange(rng.choice([2, 1000]))) for _ in types]
        settings["add_space_prefix"] = rng.random() < 0.7
    else:
        settings |= {
            "merges": merges,
            "pre": rng.choice([each for each in SPLITS if each not in NEWER_SPLITS | CHANGED_SPLITS]),
        }
    for role in ("bos", "eos", "padding"):
        if rng.random() < 0.5:
            settings[f"{role}_token_id"] = rng.randrange(len(types) + 50)
    if kind == "gemma4":
        settings |= {"bos_token_id": 1, "eos_token_id": 2}  # It has no defaults.
    return metadata_of(types, **settings) | {"general.name": rng.choice(["A", "B", "Phi-3 mini"])}


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma4"])
def test_ids_and_text(oracle, kind, seed):
    rng = random.Random(seed)
    metadata = random_vocabulary(rng, kind)
    tokenizer, expected = build_tokenizer(metadata), oracle(metadata)
    texts = ["".join(rng.choices(PARTS[: rng.choice([7, 99])], k=rng.randrange(20))) for _ in range(60)]
    assert tokenizer(texts)["input_ids"] == [expected.encode(text) for text in texts]
    for text in texts:
        got = tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)
        assert got == expected.encode(text, add_special=False, parse_special=False)

    count = len(metadata["tokenizer.ggml.tokens"])
    assert len(tokenizer) == count
    assert sorted(end_token_ids(metadata, count)) == [index for index in range(count) if expected.is_end(index)]
    first = expected.encode("x<|user|>", add_special=False)[-1:] + expected.encode("xyz", add_special=False)
    for _ in range(20):
        ids = rng.choices(range(count), k=20) + expected.encode(rng.choice(texts))
        for special in (True, False):
            whole = b"".join(expected.piece(index, special) for index in ids).decode(errors="replace")
            before = tokenizer.decode(first, skip_special_tokens=not special)
            assert tokenizer.decode(first + ids, skip_special_tokens=not special) == before + whole
        with ExitStack() as tracing:
            stream = Stream(tokenizer, [], tracing, prints=False)
            for step in [first, *ids]:
                stream.put(torch.tensor(step))
            stream.end()
        assert stream.text == whole


@pytest.mark.parametrize("split", SPLITS)
def test_words(library, oracle, split):
    if split in NEWER_SPLITS | {"pixtral"} and not is_recent(library):
        pytest.skip(f"this release of llama.cpp does not know {split}")
    rng, is_old = random.Random(0), split in CHANGED_SPLITS and not is_recent(library)
    parts = [each for each in UNICODE if not (is_old and each in ("\u0301", "\u0e34"))]
    texts = ["".join(rng.choices(parts, k=12)) for _ in range(400)]
    if split != next(name for name, patterns in SPLITS.items() if patterns == SPLITS[split]):
        texts = texts[:30]
    # With a merge for the bytes on either side of every gap, a cut in another place changes the ids.
    pairs = sorted({pair for text in map(spelled, texts) for pair in pairwise(text)})
    rng.shuffle(pairs)
    types = dict.fromkeys([*BYTE_OF, *map("".join, pairs)], 1)
    metadata = metadata_of(types, model="gpt2", pre=split, merges=list(map(" ".join, pairs)), add_bos_token=False)
    tokenizer, expected = build_tokenizer(metadata), oracle(metadata)
    assert [ascii(text) for text in texts if tokenizer.encode(text) != expected.encode(text)] == []


@pytest.mark.parametrize("seed", range(30))
def test_tokens_known_by_their_text(oracle, seed):
    rng = random.Random(seed)
    texts = [text for text in token_roles.ENDS + token_roles.PRINTED if text not in NEWER and rng.random() < 0.6]
    for role, candidates in token_roles.CANDIDATES.items():
        known = [text for text in candidates if "plamo" not in text]
        texts += [known[seed % len(known)]] if role.startswith("fim") else []
    types = dict.fromkeys([f"<0x{byte:02X}>" for byte in range(256)], 6)
    types |= {text: rng.choice([1, 1, 3, 4, 5]) for text in texts}
    roles = rng.sample([*token_roles.CANDIDATES, *token_roles.OLD_ROLE_NAMES.values()], 2)
    metadata = metadata_of(
        types, model="llama", add_space_prefix=False, **{f"{role}_token_id": rng.randrange(256) for role in roles}
    )
    tokenizer, expected = build_tokenizer(metadata), oracle(metadata)
    ids = range(len(types))
    assert sorted(end_token_ids(metadata, len(types))) == [index for index in ids if expected.is_end(index)]
    for index, text in enumerate(texts, start=256):
        assert tokenizer.encode(f"a{text}b") == expected.encode(f"a{text}b"), text
        assert tokenizer.decode([index], skip_special_tokens=True) == expected.piece(index, False).decode(), text
