import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

import ferrule
from ferrule.runtime.backends import backend_infos


def python(code, **environment):
    return subprocess.run([sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True)


def test_trace_names_the_op_and_the_back_end(device):
    x = torch.ones(2, 32, device=device)
    with ferrule.trace() as outer:
        ferrule.rms_norm(x, None, out=x)
        with ferrule.trace() as inner:
            ferrule.add_rms_norm_(x, x.clone(), None)
        ferrule.quantized_matmul(x, ferrule.pack(ferrule.quantize(x, 8), 8), 8)
    ferrule.rms_norm(x, None)
    assert [call.op for call in outer] == ["rms_norm", "add_rms_norm_", "quantize", "pack", "quantized_matmul"]
    assert inner == outer[1:2]
    assert {call.backend for call in outer} == {device}


def test_the_best_instruction_set_is_the_default():
    variants = next(info.variants for info in backend_infos() if info.name == "cpu")
    if torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        assert "avx2" in variants
    with ferrule.trace() as calls:
        ferrule.rms_norm(torch.ones(4), None)
    assert calls[0].kernel == f"norm ({variants[0]})"


def backend_in_use():
    with ferrule.trace() as calls:
        ferrule.rms_norm(torch.ones(4), None)
    return calls[0].backend


def test_use_backend_nests_and_holds_for_one_thread():
    seen = []
    with ferrule.use_backend("reference"):
        with ferrule.use_backend("cpu"):
            seen.append(backend_in_use())
        seen.append(backend_in_use())
        thread = threading.Thread(target=lambda: seen.append(backend_in_use()))
        thread.start()
        thread.join()
    assert [*seen, backend_in_use()] == ["cpu", "reference", "cpu", "cpu"]


@pytest.mark.parametrize("name", ["abacus", "", "cpu:mmx", "cpu:"])
def test_unknown_back_end(name):
    with pytest.raises(ValueError, match=r"use_backend: .* must be one of"), ferrule.use_backend(name):
        pass


FALLBACK = """
import os, torch, ferrule
with ferrule.use_backend("native"), ferrule.trace() as calls:
    ferrule.rms_norm(torch.ones(4), None)
    ferrule.quantize(torch.ones(32), "q8_0")
    print(*[call.backend for call in calls])
    os.environ["FERRULE_STRICT"] = "1"
    ferrule.rms_norm(torch.ones(4), None)
"""


def test_the_fallback_warns_once_or_is_an_error():
    result = python(FALLBACK, PYTHONWARNINGS="always")
    assert result.stdout == "native native\n"
    assert result.stderr.count("UserWarning: Ferrule runs") == 1
    assert "RuntimeError: rms_norm: no kernel for cpu tensors" in result.stderr


def test_the_ops_need_only_torch():
    code = """
import sys, torch, ferrule
with ferrule.trace() as calls:
    ferrule.dequantize(ferrule.quantize(torch.ones(32), 2), 2)
print(calls[-1].kernel, {"gguf", "transformers"} & set(sys.modules))
"""
    assert python(code, FERRULE_CPU_ISA="portable").stdout == "decode (portable) set()\n"


# An editable install has a finder that would pass over the copy of the package.
INFO = """
import sys
sys.meta_path[:] = [finder for finder in sys.meta_path if "ScikitBuild" not in type(finder).__name__]
import torch, ferrule.cli
ferrule.cli.main(["info", "--json"])
assert ferrule.rms_norm(torch.full((4,), 2.0), None, 0).tolist() == [1] * 4
"""
FALLS_BACK = """
if torch.cuda.is_available():
    with ferrule.trace() as calls:
        assert ferrule.rms_norm(torch.full((4,), 2.0, device="cuda"), None, 0).tolist() == [1] * 4
    assert calls[0].backend == "native"
"""
needs_sycl = pytest.mark.skipif("sycl" not in ferrule.backends(), reason="needs the SYCL module and a device")


def problems(code=INFO, **environment):
    result = python(code, **environment)
    assert result.returncode == 0, result.stderr
    return {backend["name"]: backend["problem"] for backend in json.loads(result.stdout)["backends"]}


def library(path, source="", *options):
    subprocess.run(
        ["g++", "-shared", "-fPIC", "-xc++", "-", "-xnone", *options, "-o", path], input=source, text=True, check=True
    )
    return path


@pytest.fixture
def modules(tmp_path):
    """The library folder of a copy of the package, with no GPU module."""
    ignored = shutil.ignore_patterns("libferrule_cuda.so", "libferrule_sycl.so")
    return shutil.copytree(Path(ferrule.__file__).parent, tmp_path / "ferrule", ignore=ignored) / "lib"


def test_a_missing_module_or_runtime_is_explained(tmp_path, modules):
    runtime = library(tmp_path / "runtime.so", "", "-Wl,-soname,libsycl.so.99")
    library(modules / "libferrule_sycl.so", "", "-Wl,--no-as-needed", runtime)
    found = problems(INFO + FALLS_BACK, PYTHONPATH=str(tmp_path))
    assert "was not built" in found["cuda"]
    assert "needs the runtime library libsycl.so.99" in found["sycl"]


def test_a_broken_or_foreign_module_is_explained(tmp_path, modules):
    (modules / "libferrule_cuda.so").write_bytes(b"junk")
    library(modules / "libferrule_sycl.so", 'int version = 999; extern "C" int* ferrule_module() { return &version; }')
    found = problems(INFO + FALLS_BACK, PYTHONPATH=str(tmp_path))
    assert "does not load" in found["cuda"]
    assert "has module version 999" in found["sycl"]


@needs_sycl
def test_another_sycl_runtime_in_the_process_is_explained(tmp_path):
    foreign = library(tmp_path / "libsycl.so.99")
    assert "uses the SYCL runtime libsycl.so.99" in problems(LD_PRELOAD=str(foreign))["sycl"]


@needs_sycl
def test_no_sycl_device_is_explained():
    assert "finds no device" in problems(ONEAPI_DEVICE_SELECTOR="!*:*")["sycl"]


def test_the_back_ends_that_ci_requires_are_present():
    present = {f"{info.name}:{variant}" for info in backend_infos() for variant in info.variants}
    assert set(os.environ.get("FERRULE_REQUIRED_BACKENDS", "cpu:portable").split()) <= present
