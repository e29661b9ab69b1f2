"""A GGUF file's chat templates."""

import re

from ferrule.gguf.tokenizer.vocabulary import Metadata

_KEY = "tokenizer.chat_template"
_OPENS_WITH_BEGIN_TOKEN = re.compile(r"\{\{-?\s*bos_token\s*-?\}\}")
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


def with_begin_token(template: str) -> str:
    """Writes the begin token first, unless the template does. That can depend on the conversation."""
    if _OPENS_WITH_BEGIN_TOKEN.match(template):
        return template
    # Jinja drops a template's last line break, and the one after each of the tags below.
    body = re.sub(r"(\r\n|\r|\n)\Z", "", template)
    # Transformers finds the assistant's tokens by what is written so far, so such a template has to run again.
    trial, tags = _GENERATION_TAG.subn(lambda tag: tag[1] + ("endwith" if tag[2] else "with") + tag[3], body)
    return (
        f"{{% set whole_chat %}}\n{trial}{{%+ endset %}}\n"
        "{% if not whole_chat.startswith(bos_token) %}{{ bos_token }}{% endif %}\n"
        + (template if tags else "{{ whole_chat }}")
    )


def chat_templates(metadata: Metadata, adds_begin_token: bool) -> str | dict[str, str] | None:
    """As Transformers keeps them: one template, or several by name."""
    templates = {
        re.sub(r"[/\\\0]", "_", key[len(_KEY) + 1 :]) or "default": text  # save_pretrained makes a file of each name.
        for key, text in metadata.items()
        if (key == _KEY or key.startswith(f"{_KEY}.")) and isinstance(text, str) and text
    }
    if "tool_use" in templates:
        templates.setdefault("default", templates["tool_use"])
    if adds_begin_token:
        templates = {name: with_begin_token(text) for name, text in templates.items()}
    return templates if templates.keys() - {"default"} else templates.get("default")
