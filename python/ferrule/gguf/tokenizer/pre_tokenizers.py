"""How each byte-pair vocabulary cuts text into words."""

import re

_CONTRACTIONS = "'s|'t|'re|'ve|'m|'ll|'d"
# Spelled out, because a match that ignores case also takes the long s.
_ANY_CASE_CONTRACTIONS = "'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2_WORDS = rf"{_CONTRACTIONS}| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|\s+(?!\S)|\s+"


def _words_with_digits(digits: str, letters: str = r"\p{L}") -> str:
    words = rf"{_ANY_CASE_CONTRACTIONS}|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+"
    return rf"{words}|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


_KANA_AND_HANZI = r"[\x{4e00}-\x{9fa5}\x{3040}-\x{30ff}]+"
_DEEPSEEK_V2 = (
    r"[\r\n]",
    # The letters that have a case, but for those which came to Unicode later or are symbols.
    r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\x{560}-\x{588}\x{10c7}-\x{10ff}\x{1c80}-\x{1c8a}\x{2d00}-\x{2d2d}\x{a790}-\x{ab68}"
    r"\x{10570}-\x{105bc}\x{10d50}-\x{10d85}\x{16e40}-\x{1df2a}]]+",
    r"\s?[!-/:-~\x{ff01}-\x{ff0f}\x{ff1a}-\x{ff5e}\x{2018}-\x{201f}\x{3001}\x{3002}]+",
    r"\s+\z",
    r"[\x{800}-\x{9fa5}\x{ac00}-\x{d7ff}&&\S]+",
    r"\p{N}+",
)
_DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    _KANA_AND_HANZI,
    rf"[!-/:-@\[-`{{-~][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
)
_YOUTU = (
    r"[\x{ac00}-\x{d7a3}\x{3131}-\x{318e}]+|[\x{ff01}\x{2026}\x{201c}\x{201d}\x{2018}\x{2019}\x{2014}\x{ff1a}\x{ff1b}"
    rf"\x{{ff0c}}\x{{3001}}-\x{{303f}}\x{{fe30}}-\x{{fe4f}}]+|[\x{{3105}}-\x{{312f}}]+|{_KANA_AND_HANZI}",
    # The model's own pattern also cuts where the case changes. llama.cpp has one class for all letters.
    rf"[^\r\n\p{{L}}\p{{N}}]?[\p{{L}}\p{{M}}]+(?:{_ANY_CASE_CONTRACTIONS})?"
    rf"|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",
)
LLAMA3_SPLITS = ("llama3", "llama-v3", "llama-bpe", "falcon3")
# For each value of tokenizer.ggml.pre, the patterns that cut text into words, in turn.
SPLITS = {
    "default": (r"[\p{P}\$\+<=>\^~\|]+", _GPT2_WORDS, r"\p{N}+", "[0-9][0-9][0-9]"),
    "gpt-2": (_GPT2_WORDS,),
    "deepseek-llm": _DEEPSEEK_V2,
    "deepseek-v3": _DEEPSEEK_V3,
    "youtu": _YOUTU,
    "qwen35": (_words_with_digits(r"\p{N}", r"\p{L}\p{M}"),),
    **dict.fromkeys(("smollm", "starcoder", "refact"), (r"\p{N}", _GPT2_WORDS)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), (_words_with_digits(r"\p{N}"),)),
    **dict.fromkeys((*LLAMA3_SPLITS, "smaug-bpe"), (_words_with_digits(r"\p{N}{1,3}"),)),
}

# llama.cpp's tables are those of Unicode 15.1, where these characters are in no class.
_SINCE_UNICODE_16 = (
    "897 1b4e-1b4f 1b7f 1c89-1c8a 2427-2429 31e4-31e5 a7cb-a7cd a7da-a7dc 105c0-105f3 10d40-10d8f 10ec2-10efc "
    "11380-113e2 116d0-116e3 11bc0-11bf9 11f5a 13460-143fa 16100-16139 16d40-16d79 18cff 1cc00-1ceb3 1e5d0-1e5ff "
    "1f8b2-1f8c1 1fa89-1fa8f 1fabe 1fac6 1fadc-1fadf 1fae9 1fbcb-1fbef"
)


def patterns_of(split: str) -> list[str]:
    newer = re.sub(r"(\w+) ?", r"\\x{\1}", _SINCE_UNICODE_16)
    return [re.sub(r"\\p\{.\}", lambda found: f"[{found[0]}&&[^{newer}]]", pattern) for pattern in SPLITS[split]]
