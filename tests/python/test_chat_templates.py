import pickle
import time

import pytest
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from ferrule.transformers.templates.chat_templates import limit_chat_templates

CHAT = [{"role": "user", "content": "hi"}]
BIG = "{% set big = 'a' * 100000 %}{% set ns = namespace(x='ab') %}"


def original_tokenizer():
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()))


def render(tokenizer, template, chat=CHAT, **options):
    return tokenizer.apply_chat_template(chat, chat_template=template, tokenize=False, **options)


def repeated(statement, times=60):
    return f"{{% for _ in range({times}) %}}{{% set ns.x = {statement} %}}{{% endfor %}}"


EXPRESSIONS = [
    "'a' * 60000000",
    "[big] * 600",
    "9 ** 999999999",
    "'a' | center(10 ** 11)",
    "'a'.ljust(10 ** 11)",
    "('\\n' * 99999) | indent(width=big, blank=true)",
    "('\\t' * 99999).expandtabs(999999)",
    "big | replace(new=big, old='a')",
    "big.replace('', big)",
    "big.translate({97: big})",
    "big.join(big)",
    "range(99999) | map('string') | join(big)",
    "range(99999) | map('center', 999999) | list",
    "'%99999999999d' | format(1)",
    "'%*d' % (10 ** 11, 1)",
    "'{:>99999999999}'.format(1)",
    "'{:>{}}'.format(1, 10 ** 11)",
    "('{0}' * 99999).format(big)",
    "range(99999) | list | tojson(indent=999999)",
    "[1] | batch(10 ** 11, 0) | list",
    "big | wordwrap(1, wrapstring=big)",
    "1 | round(-999999999)",
    "strftime_now('%999999Y' * 99999)",
]
TEMPLATES = [
    *(f"{{{{ {expression} }}}}" for expression in EXPRESSIONS),
    *map(repeated, ["ns.x ~ ns.x", "ns.x + ns.x", "[ns.x, ns.x]", "namespace(a=ns.x, b=ns.x)", "ns.x | tojson"]),
    "{% set ns.x = 9 %}" + repeated("ns.x * ns.x"),
    "{% for a in range(100000) %}{% for b in range(100000) %}{% endfor %}{% endfor %}",
    "{% for a in range(100000) %}{% for b in range(100000) if false %}{% endfor %}{% endfor %}",
    "{% for a in range(600) %}{{ big }}{% endfor %}",
    "{% set x %}{% for a in range(100000) %}" + "a" * 600 + "{% endfor %}{% endset %}",
    "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
    "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
    "{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}",
    "a" * 200001,
    "{{ a ~ b }}" * 11000,
]


@pytest.mark.parametrize("template", TEMPLATES, ids=lambda template: template[:70])
def test_a_runaway_template_is_refused_quickly(template):
    start = time.process_time()
    with pytest.raises(ValueError, match=r"the chat template .* limit"):
        render(limit_chat_templates(original_tokenizer()), BIG + template)
    assert time.process_time() - start < 5


@pytest.mark.parametrize(("turns", "length"), [(5000, 10), (3, 3_000_000)])
def test_a_long_conversation_renders_as_in_transformers(turns, length):
    template = (
        "{% macro turn(m) %}{{ '<%s>' % m.role ~ m.content | trim | replace('b', 'cc') }}{% endmacro %}"
        "{% for m in messages %}{{ turn(m) }}{{ '{}/{:>5}'.format(loop.index, messages | length) }}{% endfor %}"
        "{{ tools | tojson(indent=2) }}"
    )
    chat, tools = [{"role": "user", "content": "ab" * (length // 2)}] * turns, [{"name": "é", "of": [1, {"a": None}]}]
    got = render(limit_chat_templates(original_tokenizer()), template, chat, tools=tools)
    assert got == render(original_tokenizer(), template, chat, tools=tools)


def test_the_limits_belong_to_one_tokenizer_and_its_copies():
    limited = limit_chat_templates(limit_chat_templates(original_tokenizer()))
    with pytest.raises(ValueError, match="limit"):
        render(pickle.loads(pickle.dumps(limited)), "{{ 'a' * 3000000 }}")
    assert len(render(original_tokenizer(), "{{ 'a' * 3000000 }}")) == 3000000
