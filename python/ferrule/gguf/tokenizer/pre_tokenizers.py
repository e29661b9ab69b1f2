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
_LINES = r"[^\n]+|\n+"
_PUNCTUATION = r"\p{P}\$\+<=>\^~\|"
_THREE_DIGITS = "[0-9][0-9][0-9]"
_BLOOM_WORDS = r" ?[^(\s|.,!?\x{2026}\x{3002}\x{ff0c}\x{3001}\x{964}\x{6d4}\x{60c})]+"
_HANGUL_AND_HANZI = r"[\x{800}-\x{9fa5}\x{ac00}-\x{d7ff}&&\S]+"
_ASIAN_SCRIPTS = (
    r"[\x{4e00}-\x{9fff}\x{3400}-\x{4dbf}\x{8c48}-\x{faff}\x{3040}-\x{30ff}\x{ff65}-\x{ff9f}\x{2f00}-\x{2fdf}"
    r"\x{e40}-\x{eff}\x{1780}-\x{17ff}\x{1000}-\x{109f}\x{1100}-\x{11ff}]+"
)
_LEAD = r"[^\r\n\p{L}\p{N}]?"


def _cased_words(ending: str, digits: str) -> str:
    """To llama.cpp, only the letters of ASCII have a case."""
    upper, lower = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
    words = rf"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


# Groups of three digits, counted from the right. Only the first of a number looks ahead.
_THOUSANDS = r"\G\p{N}{3}(?<=\p{N}{4})|\p{N}{1,3}(?=(?>(?:\p{N}{3})*)(?!\p{N}))"
# llama.cpp leaves the text before a number with its first group.
_UP_TO_THOUSANDS = _THOUSANDS.replace("|", r"|[^\p{N}]*+") + r"|[^\p{N}]+"
_LLAMA3 = _words_with_digits(r"\p{N}{1,3}")
_QWEN2 = _words_with_digits(r"\p{N}")
_JAIS2_SPACES = "|".join(rf"\s{{{count}}}(?!\S)" for count in (512, 256, 128, 64, 32, 16, 8, 4, "1,2"))
_LLAMA3_SPLITS = "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2"
_PATTERNS = {
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling gigachat a.x-4.0 mellum exaone4": (_GPT2_WORDS,),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": (r"\p{N}", _GPT2_WORDS),
    f"{_LLAMA3_SPLITS} dbrx smaug-bpe glm4 chatglm-bpe glm5": (_LLAMA3,),
    "qwen2 deepseek-r1-qwen stablelm2 hunyuan solar-open kormo megrez grok-2 domyn-edge": (_QWEN2,),
    "qwen35": (_words_with_digits(r"\p{N}", r"\p{L}\p{M}"),),
    "tekken pixtral": (_cased_words("", r"\p{N}"),),
    "tekken-num3": (_cased_words("", _THOUSANDS),),
    "gpt-4o llama4 kanana2 minimax-m2": (_cased_words(f"(?:{_ANY_CASE_CONTRACTIONS})?", r"\p{N}{1,3}"),),
    "tiny_aya cohere2moe": (_UP_TO_THOUSANDS, _YOUTU[1].replace(r"|\p{N}|", r"|\p{N}{1,3}|")),
    "deepseek-llm": _DEEPSEEK_V2,
    "deepseek-coder": (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _HANGUL_AND_HANZI, r"\p{N}"),
    "deepseek-v3 hunyuan-dense joyai-llm": _DEEPSEEK_V3,
    "afmoe": (_UP_TO_THOUSANDS, _ASIAN_SCRIPTS, _DEEPSEEK_V3[-1]),
    "youtu": _YOUTU,
    "falcon": (f"[{_PUNCTUATION}`]+", _GPT2_WORDS, _THREE_DIGITS),
    "bloom poro-chat gpt3-finnish": (_BLOOM_WORDS,),
    "viking": (_BLOOM_WORDS, r"\p{N}"),
    "jais-2": (_LLAMA3.replace(r"\s+(?!\S)|\s+", rf"{_JAIS2_SPACES}|\s"),),
    "minicpm5": (r"\p{N}{1,3}", _words_with_digits(r"\p{N}+")),
    "seed-coder": (_QWEN2.replace(r"]+[\r\n]*|", "]+|"),),
    "bailingmoe bailingmoe2 llada-moe": (_QWEN2.replace(r"\s*[\r\n]+", r"\s*[\r\n]"),),
    "exaone-moe": (
        rf"{_ANY_CASE_CONTRACTIONS}|{_LEAD}\p{{L}}(?: ?\p{{L}}|\p{{M}})*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]?"
        r"|\s*[\r\n]|\s+(?!\S)|\s+",
    ),
    "laguna": (_LINES, _QWEN2),
    "ufakzeka": (_QWEN2.removeprefix(f"{_ANY_CASE_CONTRACTIONS}|"),),
    "default": (f"[{_PUNCTUATION}]+", _GPT2_WORDS, r"\p{N}+", _THREE_DIGITS),
}
# For each value of tokenizer.ggml.pre, the patterns that cut text into words, in turn. Of equal ones, a file that
# Ferrule writes names the first.
SPLITS = {name: patterns for names, patterns in _PATTERNS.items() for name in names.split()}
# These start a text with the begin token, unless the file says otherwise.
BEGINNING_SPLITS = (*_LLAMA3_SPLITS.split(), "tekken", "pixtral", "tekken-num3")
# For these, a word that is a token is taken whole, whatever the merges would make of it.
WHOLE_WORD_SPLITS = (*BEGINNING_SPLITS, "youtu", "glm4", "glm5", "minicpm5")
NO_USUAL_BEGIN_SPLITS = ("glm4", "glm5", "chatglm-bpe")

# llama.cpp's tables are those of Unicode 15.1, where these characters are in no class.
_SINCE_UNICODE_16 = (
    "897 1b4e-1b4f 1b7f 1c89-1c8a 2427-2429 31e4-31e5 a7cb-a7cd a7da-a7dc 105c0-105f3 10d40-10d8f 10ec2-10efc "
    "11380-113e2 116d0-116e3 11bc0-11bf9 11f5a 13460-143fa 16100-16139 16d40-16d79 18cff 1cc00-1ceb3 1e5d0-1e5ff "
    "1f8b2-1f8c1 1fa89-1fa8f 1fabe 1fac6 1fadc-1fadf 1fae9 1fbcb-1fbef"
)


def patterns_of(split: str) -> list[str]:
    newer = re.sub(r"(\w+) ?", r"\\x{\1}", _SINCE_UNICODE_16)
    return [re.sub(r"\\p\{.\}", lambda found: f"[{found[0]}&&[^{newer}]]", pattern) for pattern in SPLITS[split]]
