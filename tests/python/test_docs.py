import re
import shlex

import pytest

from ferrule.cli import _parser
from ferrule.gguf.architectures import ARCHITECTURES
from manual import PAGES, ROOT, examples

EXAMPLES = [
    pytest.param(code, id=page, marks=[pytest.mark.hub] if "HuggingFaceTB" in code else [])
    for page, code in examples("python")
]
# `make release-tests` runs these. Here they are only read, which takes no time.
COMMANDS = [shlex.split(line, comments=True) for _, code in examples("sh") for line in code.splitlines()]


@pytest.mark.parametrize("code", EXAMPLES)
def test_example_runs_and_prints_what_it_says(capsys, code):
    exec(code, {})
    promised = re.findall(r"^print\(.*\)  # (.*)$", code, re.MULTILINE)
    assert promised
    assert capsys.readouterr().out.splitlines() == promised


@pytest.mark.parametrize("words", [words for words in COMMANDS if words[0] == "ferrule"], ids=" ".join)
def test_command_has_flags_that_exist(words):
    assert _parser().parse_args(words[1:]).command == words[1]


def test_commands_name_targets_and_files_that_exist():
    targets = " ".join(re.findall(r"^\.PHONY: (.*)", (ROOT / "Makefile").read_text(), re.MULTILINE)).split()
    named = {target for page in PAGES for target in re.findall(r"(?m)(?:^|`)make ([a-z-]+)", page.read_text())}
    assert {"run", "test"} <= named <= set(targets)
    files = [word for words in COMMANDS for word in words if word.startswith("examples/")]
    assert files
    assert [file for file in files if not (ROOT / file).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, heading in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists()
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def test_the_table_of_gguf_architectures_is_whole():
    table = (ROOT / "docs/gguf.md").read_text().split("\n\n")[2].partition("|---|---|")[2]
    names = {each.name for each in ARCHITECTURES}
    assert set(re.findall(r"`(.*?)`", table)) == names
    assert f"of {len(names)} architectures" in (ROOT / "README.md").read_text()
