"""Installs each kind of package outside the checkout."""

import os
import subprocess
import sys

import pytest

OLDEST, NEWEST = "torch==2.10.*", "torch"
OP_TESTS = ["norm", "gated_norm", "fp8", "quant", "moe", "decode_ops", "mla", "deltanet", "recording", "torch"]


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """Gives the `bin` of an environment with that PyTorch."""
    made = {}

    def bin_of(torch):
        if torch not in made:
            folder = tmp_path_factory.mktemp("venv")
            subprocess.check_call([sys.executable, "-m", "venv", folder])
            made[torch] = folder / "bin"
            install(made[torch], torch, "pytest", "hypothesis", "gguf")
        return made[torch]

    return bin_of


def install(folder, *requirements):
    subprocess.check_call([folder / "pip", "uninstall", "--quiet", "--yes", "ferrule"])
    subprocess.check_call([folder / "pip", "install", "--quiet", *requirements])


@pytest.fixture(scope="module")
def wheel(clone, tmp_path_factory):
    """By way of the source package, each in an isolated build."""
    folder = tmp_path_factory.mktemp("dist")
    subprocess.check_call([sys.executable, "-m", "build", "--outdir", folder, clone])
    (path,) = folder.glob("*.whl")
    return path


def assert_generates(folder, gguf_file):
    """The same text as the checkout's build."""
    arguments = ["generate", gguf_file, "--prompt", "Once", "--max-new-tokens", "8", "--device", "cpu"]
    got = subprocess.check_output(
        [folder / "ferrule", *arguments], cwd=folder, env=os.environ | {"FERRULE_STRICT": "1"}
    )
    assert got.strip() != b"Once"
    assert got == subprocess.check_output([sys.executable, "-m", "ferrule", *arguments])


@pytest.mark.parametrize("torch", [OLDEST, NEWEST])
def test_the_wheel(environment, wheel, clone, gguf_file, torch):
    folder = environment(torch)
    install(folder, f"{wheel}[transformers]")
    assert_generates(folder, gguf_file)
    subprocess.check_call(
        [folder / "pytest", "-q", *(clone / f"tests/python/test_{name}.py" for name in OP_TESTS)], cwd=folder
    )


def test_a_git_url(environment, clone, gguf_file):
    folder = environment(NEWEST)
    # Older releases of pip refuse a URL with no host.
    install(folder, f"ferrule[transformers] @ git+file://localhost{clone}")
    assert_generates(folder, gguf_file)
