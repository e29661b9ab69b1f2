"""Types the manual's shell examples into a fresh clone, as they stand. Later ones use what the README's set up."""

import os
import subprocess
from pathlib import Path

import pytest
import torch

from manual import examples

# The servers are started by the last of these, `make vllm`.
BLOCKS = [(page, code) for page, code in examples("sh") if "vllm serve" not in code]
# A command, and what its output must hold.
OUTPUTS = {
    "make run": "tokens/s",
    "make test": " passed",
    "ferrule generate": "tokens/s",
    "ferrule bench matmul": "ggml",
    "ferrule compare": "ferrule",
    "ferrule verify": " 0 failed",
    "examples/score.py": "exact_match",
    "./norm": "1.000 2.000 3.000 4.000",
    "make vllm": " passed",
}


@pytest.fixture(scope="module")
def variables(clone, gguf_file, tmp_path_factory):
    (clone / "model.gguf").symlink_to(gguf_file)
    home = tmp_path_factory.mktemp("home")
    (home / ".cache").symlink_to(Path.home() / ".cache")
    inherited = {name: value for name, value in os.environ.items() if name not in ("VENV", "MAKEFLAGS")}
    return inherited | {
        "HOME": str(home),
        "PATH": f"{clone}/.venv/bin:{os.environ['PATH']}",
        "CCACHE_BASEDIR": str(clone),
        "HF_DATASETS_OFFLINE": "1",
    }


@pytest.mark.parametrize(
    "code", [pytest.param(code, id=f"{page} {' '.join(code.split()[:2])}") for page, code in BLOCKS]
)
def test_example(clone, variables, code):
    if "--device xpu" in code and not torch.xpu.is_available():
        pytest.skip("needs an Intel GPU")
    process = subprocess.run(
        ["bash", "-euc", code], cwd=clone, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    print(process.stdout)
    assert process.returncode == 0
    expected = [output for command, output in OUTPUTS.items() if command in code]
    assert expected
    assert [output for output in expected if output not in process.stdout] == []
