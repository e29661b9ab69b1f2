"""ggml's own decoders as an oracle, through the library that comes with llama.cpp."""

import ctypes
import os
import shutil
from pathlib import Path

import pytest
import torch

import ferrule
from oracles import BLOCK_TYPES, assert_same, random_bytes


@pytest.fixture(scope="module")
def ggml():
    program = shutil.which("llama-simple")
    folder = os.environ.get("FERRULE_TEST_GGML_DIR") or (program and Path(program).parents[1] / "lib")
    if not folder or not (Path(folder) / "libggml-base.so").exists():
        pytest.skip("needs llama.cpp on PATH, or libggml-base.so in FERRULE_TEST_GGML_DIR")
    return ctypes.CDLL(str(Path(folder) / "libggml-base.so"))


@pytest.mark.parametrize("qtype", BLOCK_TYPES, ids=lambda kind: kind.name)
def test_dequantize_has_ggml_s_bits(ggml, device, qtype):
    decode = getattr(ggml, "dequantize_row_" + qtype.name.lower().replace("_k", "_K"), None)
    if decode is None:
        pytest.skip(f"this release of ggml has no {qtype.name}")
    weight, expected = random_bytes(qtype, 1024, 1024), torch.empty(1024, 1024)
    decode(ctypes.c_void_p(weight.data_ptr()), ctypes.c_void_p(expected.data_ptr()), ctypes.c_int64(expected.numel()))
    got = ferrule.dequantize(weight.to(device), qtype).cpu()
    assert_same(got, expected)
    assert_same(got.signbit() | got.isnan(), expected.signbit() | expected.isnan())
