"""The build against this environment's PyTorch: conda-forge's, whose headers lie outside the package."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def configure(build, **variables):
    options = [
        "-DFERRULE_TORCH=ON",
        "-DFERRULE_CUDA=OFF",
        "-DFERRULE_SYCL=OFF",
        f"-DPython_EXECUTABLE={sys.executable}",
    ]
    # The environment's own g++ would find the headers unasked.
    options.append(f"-DCMAKE_CXX_COMPILER={shutil.which('g++', path=os.defpath)}")
    command = ["cmake", "-S", ROOT, "-B", build, "-G", "Ninja", *options]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def test_a_binding_compiles(tmp_path):
    result = configure(tmp_path)
    assert result.returncode == 0, result.stderr
    # Ninja's name for the object file of a source.
    subprocess.run(["ninja", "-C", tmp_path, f"{ROOT}/bindings/torch/define.cpp^"], check=True)


def test_a_pytorch_without_the_header_is_refused_at_once(tmp_path):
    package = tmp_path / "torch"
    (package / "utils").mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "utils/cpp_extension.py").write_text(f"include_paths = library_paths = lambda: [{str(package)!r}]")
    result = configure(tmp_path / "build", PYTHONPATH=str(tmp_path))
    assert result.returncode != 0
    assert "has no torch/csrc/stable/library.h" in " ".join(result.stderr.split())
