"""The examples in C and C++, built against an installed copy that has been moved."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import ferrule
from oracles import gated_norm, relative_error
from tiny_models import original_model, write_gguf

ROOT = Path(__file__).parents[2]
BUILD = ROOT / "build/dev"


def run(*command, **variables):
    return subprocess.check_output(command, text=True, env=os.environ | variables)


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    if not BUILD.exists():
        pytest.skip("needs `make build`")
    folder = tmp_path_factory.mktemp("install")
    run("cmake", "--install", BUILD, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


def test_it_needs_no_python(prefix):
    (library,) = prefix.glob("lib*/libferrule.so")
    assert not [path for path in prefix.rglob("*") if "torch" in path.name or path.suffix == ".py"]
    assert "torch" not in run("ldd", library)


@pytest.mark.skipif(not shutil.which("pkg-config"), reason="pkg-config is not on PATH")
def test_c_with_pkg_config(prefix, tmp_path):
    (folder,) = prefix.glob("lib*/pkgconfig")
    flags = shlex.split(run("pkg-config", "--cflags", "--libs", "ferrule", PKG_CONFIG_PATH=str(folder)))
    run("gcc", "-std=c99", "-pedantic", "-Wall", "-Werror", ROOT / "examples/c/norm.c", *flags, "-o", tmp_path / "norm")
    assert (
        run(tmp_path / "norm", LD_LIBRARY_PATH=str(folder.parent))
        == "1.000 2.000 3.000 4.000\n0.000 0.000 0.000 -8.000\n"
    )
    assert run("pkg-config", "--modversion", "ferrule", PKG_CONFIG_PATH=str(folder)).strip() == ferrule.__version__


def test_cpp_with_find_package(prefix, tmp_path):
    run("cmake", "-S", ROOT / "examples/cpp", "-B", tmp_path, "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", tmp_path)
    original = original_model("qwen35", linear_num_value_heads=2)
    path = write_gguf(tmp_path / "m.gguf", original, "qwen35", ferrule.QuantType.Q8_0)
    got = torch.tensor([[float(word) for word in line.split()] for line in run(tmp_path / "layer", path).splitlines()])
    net, places = original.model.layers[0].linear_attn, torch.arange(32.0).view(2, 16)
    normed = gated_norm(torch.stack([places, 2 * places]).sin(), places.cos(), net.norm.weight.detach())
    assert relative_error(got, net.out_proj(normed.flatten(1).float())[:, :8].detach()) < 0.02
