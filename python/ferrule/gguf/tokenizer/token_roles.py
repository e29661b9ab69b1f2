"""The tokens that llama.cpp knows by their text, whatever type a file gives them."""


def _texts(words: str) -> tuple[str, ...]:
    # DeepSeek's tokens have a full-width bar, written here as "!".
    return tuple(words.replace("!", "\uff5c").split())


_TURN_ENDS = _texts(
    "<|eot_id|> <|im_end|> <|end|> <end_of_turn> <|endoftext|> <|end_of_text|> <EOT> _<EOT> [EOT] "
    "<!end▁of▁sentence!> <end_of_utterance>"
)
# Control tokens that end a generation.
ENDS = _TURN_ENDS + _texts(
    "<|eom_id|> <|eot|> <|return|> <|call|> <|calls|> <|flush|> </s> [EOS] <eos> <turn|> <|tool_response> [e~[ "
    "<|ifm|im_end|>"
)
# Where a file names no token for a role, one of these takes it and becomes a control token.
CANDIDATES = {
    "eot": _TURN_ENDS,
    "eom": ("<|eom_id|>",),
    "fim_pre": _texts(
        "<|fim_prefix|> <fim-prefix> <fim_prefix> <!fim▁begin!> <PRE> ▁<PRE> <|code_prefix|> <|prefix|> "
        "<|plamo:fim_prefix|>"
    ),
    "fim_suf": _texts(
        "<|fim_suffix|> <fim-suffix> <fim_suffix> <!fim▁hole!> <SUF> ▁<SUF> <|code_suffix|> <|suffix|> "
        "<|plamo:fim_suffix|>"
    ),
    "fim_mid": _texts(
        "<|fim_middle|> <fim-middle> <fim_middle> <!fim▁end!> <MID> ▁<MID> <|code_middle|> <|middle|> "
        "<|plamo:fim_middle|>"
    ),
    "fim_pad": _texts("<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]"),
    "fim_rep": _texts("<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>"),
    "fim_sep": _texts("<|file_sep|> <|plamo:file_separator|>"),
}
ENDING_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
OLD_ROLE_NAMES = {"fim_pre": "prefix", "fim_suf": "suffix", "fim_mid": "middle"}
# The Harmony format's markers are printed, so that a reader can tell its channels apart.
PRINTED = _texts("<|channel|> <|message|> <|start|> <|constrain|>")
