import subprocess

import pytest

from ferrule import QuantType
from manual import ROOT
from tiny_models import original_model, write_gguf


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """What is committed, and nothing that has been built."""
    folder = tmp_path_factory.mktemp("clone")
    subprocess.check_call(["git", "clone", "--quiet", ROOT, folder])
    return folder


@pytest.fixture(scope="session")
def gguf_file(tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("model") / "model.gguf", original_model("llama"), "llama", QuantType.Q8_0)
