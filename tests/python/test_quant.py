import copy
import io
import pickle
import subprocess
import sys
from pathlib import Path

import gguf
import pytest
import torch

import ferrule
import oracles
from ferrule import QuantType, compat
from oracles import BLOCK_TYPES, FLOAT_DTYPES, assert_same, random_bytes, relative_error

ROOT = Path(__file__).parents[2]
each_block_type = pytest.mark.parametrize("qtype", BLOCK_TYPES, ids=lambda kind: kind.name)
FLOAT_TYPES = {QuantType.F32: torch.float32, QuantType.F16: torch.float16, QuantType.BF16: torch.bfloat16}


def test_types_are_ggml_s():
    known = {kind.name: (kind.value, *sizes) for kind, sizes in gguf.GGML_QUANT_SIZES.items()}
    known.setdefault("Q2_0", (42, 64, 18))
    known.setdefault("F8_E4M3", (43, 1, 1))
    for kind in QuantType:
        assert (kind.value, kind.block_size, kind.block_bytes) == known[kind.name]


def test_code_books_are_current():
    script = [sys.executable, ROOT / "scripts/generate_code_books.py"]
    assert subprocess.check_output(script, text=True) == (ROOT / "src/formats/code_books.h").read_text()


@each_block_type
@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_dequantize_equals_gguf(target, qtype, dtype):
    weight = random_bytes(qtype, 2, 35, 1280)
    expected = oracles.dequantize(weight, qtype).to(dtype)
    weight = weight.to(target)
    assert_same(ferrule.dequantize(weight, qtype, dtype), expected)
    assert_same(ferrule.dequantize(ferrule.pack(weight, qtype), qtype.name.lower(), dtype), expected)


@pytest.mark.parametrize("name", ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "F32", "F16", "BF16"])
@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_quantize_has_gguf_s_bytes(target, name, dtype):
    values = torch.randn(200, 256) * torch.logspace(-6, 3, 200).unsqueeze(1)
    values[0] = 0
    values[1] = torch.randint(-16, 17, (256,)) / 2  # Ties, and extremes of both signs.
    values[2] = 3
    values = values.to(dtype)
    assert_same(ferrule.quantize(values.to(target), name), oracles.quantize(values, QuantType[name]))


@pytest.mark.parametrize(
    ("name", "error"),
    [("Q3_K", 0.148), ("Q4_K", 0.072), ("Q5_K", 0.036), ("Q6_K", 0.0172), ("IQ4_NL", 0.076), ("IQ4_XS", 0.076)],
)
def test_gguf_reads_our_searched_blocks(target, name, error):
    values = torch.randn(16, 512)
    weight = ferrule.quantize(values.to(target), name)
    assert relative_error(oracles.dequantize(weight, QuantType[name]), values) < error


@pytest.mark.parametrize("name", ["Q4_0", "Q5_1", "Q3_K", "Q4_K", "Q6_K", "IQ4_XS"])
def test_importance_spares_its_columns(target, name):
    values, importance = torch.randn(32, 512), torch.ones(512)
    importance[::8] = 100
    plain, weighted = (
        (oracles.dequantize(ferrule.quantize(values.to(target), name, importance=each), QuantType[name]) - values)[
            :, ::8
        ]
        for each in (None, importance.to(target))
    )
    assert weighted.norm() < 0.8 * plain.norm()


@pytest.mark.parametrize("name", ["Q4_1", "Q5_0", "Q3_K", "Q5_K", "Q6_K", "IQ4_NL"])
def test_the_search_takes_any_values(target, name):
    values = torch.randn(6, 256) * torch.tensor([0, 1e-30, 1e-2, 1e3, 1, 1]).unsqueeze(1)
    values[4], values[5, 7] = -3, torch.nan
    weight = ferrule.quantize(values.to(target), name, importance=torch.zeros(256, device=target))
    got = oracles.dequantize(weight, QuantType[name])
    assert not got[:2].any()
    assert all(relative_error(got[row], values[row]) < 0.2 for row in (2, 3, 4))
    assert got[5, 7].isnan()


@pytest.mark.parametrize("qtype", [kind for kind in QuantType if kind.can_quantize], ids=lambda kind: kind.name)
@pytest.mark.parametrize("shape", [(512,), (2, 3, 512), (40, 512)])
def test_matmul(target, qtype, shape):
    weight = ferrule.quantize(torch.randn(70, 512, device=target), qtype)
    x = torch.randn(shape, device=target).bfloat16()
    y = ferrule.quantized_matmul(x, weight, int(qtype))
    assert y.dtype == x.dtype
    assert relative_error(y, x.double().cpu() @ oracles.dequantize(weight, qtype).double().T) < 0.01
    out = torch.empty(y.shape[::-1], dtype=y.dtype, device=target).permute(*reversed(range(y.dim())))
    assert ferrule.quantized_matmul(x, ferrule.pack(weight, qtype), qtype, out=out) is out
    assert_same(out, y)


@each_block_type
def test_matmul_on_random_blocks(target, qtype):
    weight = oracles.usual_bytes(qtype, 70, 768)
    values = oracles.dequantize(weight, qtype).double()
    for tokens in (1, 12, 40):
        x = torch.randn(tokens, 768).half()
        assert (
            relative_error(ferrule.quantized_matmul(x.to(target), weight.to(target), qtype), x.double() @ values.T)
            < 0.012
        )


@pytest.mark.parametrize("qtype", ["q4_k", "q6_k"])
@pytest.mark.parametrize(
    ("tokens", "rows", "width"),
    [(9, 4100, 4352), (33, 14336, 1024), (100, 1000, 8192), (300, 4096, 2304), (1500, 4099, 768), (4000, 4000, 32768)],
)
def test_every_tiling_of_a_gpu(cuda, qtype, tokens, rows, width):
    """The last size takes two chunks of both operands through the workspace."""
    weight = ferrule.quantize(torch.randn(rows, width, device=cuda), qtype)
    x = torch.randn(tokens, width, device=cuda).bfloat16()
    expected = x.float() @ ferrule.dequantize(weight, qtype).T
    with ferrule.trace() as calls:
        y = ferrule.quantized_matmul(x, weight, qtype)
    is_rotated = "rotated" in calls[0].kernel
    assert not is_rotated or (qtype == "q4_k" and tokens >= 768)
    assert (y - expected).norm() / expected.norm() < (0.015 if is_rotated else 0.006)
    for axis in (0, 1):  # A wrong tile would hide in the whole norm.
        assert ((y - expected).norm(dim=axis) / expected.norm(dim=axis)).max() < 0.025
    assert torch.equal(y, ferrule.quantized_matmul(x, weight, qtype))


def test_parts_of_a_fused_layer_differ_in_type(target):
    parts = {"q8_0": 1, "q4_0": 2, "q6_k": 3, "f16": 4}
    out = torch.empty(5, 128, device=target)
    for (qtype, value), columns in zip(parts.items(), out.split(32, -1), strict=True):
        weight = ferrule.quantize(torch.full((32, 256), float(value), device=target), qtype)
        ferrule.quantized_matmul(torch.ones(5, 256, device=target), weight, qtype, out=columns)
    torch.testing.assert_close(
        out.cpu(), torch.tensor([256.0, 512, 768, 1024]).repeat_interleave(32).expand(5, -1), rtol=0.01, atol=0
    )


def test_a_cut_along_rows_must_respect_blocks(target):
    weight = ferrule.quantize(torch.ones(8, 768, device=target), "q4_k")
    x = torch.ones(20, 768, device=target)
    parts = [
        ferrule.quantized_matmul(a, b, "q4_k") for a, b in zip(x.split(512, -1), weight.split(288, -1), strict=True)
    ]
    torch.testing.assert_close(sum(parts).cpu(), torch.full((20, 8), 768.0), rtol=0.01, atol=0)
    with pytest.raises((ValueError, RuntimeError), match="whole Q4_K blocks"):
        ferrule.quantized_matmul(x[:, :384], weight[:, :216], "q4_k")


@pytest.mark.parametrize(("qtype", "dtype"), FLOAT_TYPES.items())
def test_float_types_as_numbers_or_bytes(target, qtype, dtype):
    values = torch.randn(9, 21, device=target).to(dtype)
    x = torch.randn(2, 21, device=target)
    ids = torch.tensor([8, 0], device=target)
    odd_address = torch.cat([values.new_zeros(1, dtype=torch.uint8), values.view(torch.uint8).flatten()])[1:].view(
        9, -1
    )
    for weight in (values, values.view(torch.uint8), odd_address, ferrule.pack(values, qtype)):
        assert_same(ferrule.dequantize(weight, qtype), values.float())
        assert_same(ferrule.quantized_embedding(ids, weight, qtype, dtype), values[ids])
        assert relative_error(ferrule.quantized_matmul(x, weight, qtype), x.double() @ values.double().T) < 1e-5


@each_block_type
def test_embedding(target, qtype):
    weight = random_bytes(qtype, 40, 256)
    table = oracles.dequantize(weight, qtype)
    for ids in (torch.tensor(7), torch.randint(40, (3, 5), dtype=torch.int32).T, torch.zeros(0, 2, dtype=torch.int64)):
        for stored in (weight.to(target), ferrule.pack(weight.to(target), qtype)):
            assert_same(ferrule.quantized_embedding(ids.to(target), stored, qtype), table[ids])


def test_an_id_past_the_table(target):
    weight = ferrule.quantize(torch.ones(4, 32, device=target), "q4_0")
    ids = torch.tensor([0, 4], device=target)
    with ferrule.trace() as calls:
        ferrule.dequantize(weight, "q4_0")
    if target == "cpu" and calls[0].backend != "sycl":
        with pytest.raises(RuntimeError, match=r"quantized_embedding: ids must be in \[0, 4\), got 4"):
            ferrule.quantized_embedding(ids, weight, "q4_0")
    else:
        assert_same(ferrule.quantized_embedding(ids, weight, "q4_0")[:, 0], torch.tensor([1, torch.nan]))


@each_block_type
def test_packed_weight(device, qtype):
    weight = random_bytes(qtype, 37, 512)
    packed = ferrule.pack(weight, qtype).to(device)
    assert (packed.qtype, packed.shape, packed.device.type, packed.nbytes) == (qtype, (37, 512), device, weight.nbytes)

    saved = io.BytesIO()
    torch.save(packed, saved)
    assert weight.numpy().tobytes() in saved.getvalue()
    loaded = torch.load(io.BytesIO(saved.getvalue()), weights_only=True)
    for other in (packed, packed.to("cpu"), loaded, pickle.loads(pickle.dumps(packed)), copy.deepcopy(packed)):
        assert_same(other.unpack(), weight)


def test_pack_copies():
    weight = random_bytes(QuantType.Q8_0, 3, 32)
    packed = ferrule.pack(weight, "q8_0")
    before = weight.clone()
    weight.zero_()
    packed.unpack().zero_()
    assert_same(packed.unpack(), before)


@pytest.mark.filterwarnings("ignore:Ferrule runs")
@pytest.mark.parametrize("backend", ["reference", "native", "cpu:portable"])
def test_a_packed_weight_serves_every_back_end(backend):
    weight = ferrule.quantize(torch.randn(48, 64), "q5_0")
    packed, x = ferrule.pack(weight, "q5_0"), torch.randn(3, 64)
    with ferrule.use_backend(backend):
        assert_same(ferrule.quantized_matmul(x, packed, "q5_0"), ferrule.quantized_matmul(x, weight, "q5_0"))
        assert_same(packed.unpack(), weight)


@pytest.mark.parametrize(
    ("qtype", "dtype", "kernel"),
    [
        ("q8_0", torch.bfloat16, "cublas"),
        ("bf16", torch.bfloat16, "cublas"),
        ("q8_0", torch.float16, ("wgmma", "fused")),
        ("f16", torch.float16, ("wgmma", "tensor_core")),
    ],
)
def test_operands_larger_than_the_workspace(cuda, qtype, dtype, kernel):
    weight = ferrule.quantize(torch.randn(9000, 16384, device=cuda), qtype)
    x = torch.randn(6000, 16384, device=cuda).to(dtype)
    out = x.new_empty(6000, 9000)
    graph = torch.cuda.CUDAGraph()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with ferrule.trace() as calls, torch.cuda.graph(graph):
        ferrule.quantized_matmul(x, weight, qtype, out=out)
    assert torch.cuda.max_memory_allocated() - before <= 256 << 20
    assert calls[0].kernel.startswith(kernel)
    graph.replay()
    assert relative_error(out, x.float() @ ferrule.dequantize(weight, qtype).T) < 0.005


def test_vllm_spellings(device):
    weight = ferrule.quantize(torch.randn(6, 64, device=device), "q8_0")
    values = oracles.dequantize(weight, QuantType.Q8_0)
    assert_same(compat.ggml_dequantize(weight, 8, 64, 6, None), values.half().view(64, 6))
    assert_same(compat.ggml_dequantize(weight.view(-1, 12), 8, 6, 64, torch.float32), values)
    x = torch.randn(3, 64, device=device).half()
    for multiply in (compat.ggml_mul_mat_vec_a8, compat.ggml_mul_mat_a8):
        assert_same(multiply(weight, x, 8, 6), ferrule.quantized_matmul(x, weight, 8))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda w: ferrule.dequantize(w, "q9_9"), "dequantize: qtype must be a GGUF type.*'q9_9'"),
        (lambda w: ferrule.dequantize(w, 4), "qtype must be a GGUF type.* 4"),
        (lambda w: ferrule.dequantize(w, 8.0), "qtype must be a QuantType, a name or an id, got float"),
        (lambda w: ferrule.dequantize(w, "i32"), "qtype must be one of .*Q8_0.*, got I32"),
        (lambda w: ferrule.dequantize(w, "q4_0"), "whole Q4_0 blocks"),
        (lambda w: ferrule.dequantize(w, 8, torch.int32), "dtype must be float32, float16 or bfloat16"),
        (lambda w: ferrule.dequantize(w, 8, torch.half, out=w.float()), "out must have the dtype that was asked for"),
        (lambda w: ferrule.dequantize(w[0, 0], 8), "weight must have at least 1 dimension"),
        (lambda w: ferrule.dequantize(None, 8), "weight must be a tensor or a PackedWeight, got NoneType"),
        (lambda w: ferrule.dequantize(ferrule.pack(w, 8), 2), "packed weight's Q8_0, got Q4_0"),
        (lambda w: ferrule.quantize(w.float(), 8), "values must have rows of whole Q8_0 blocks"),
        (lambda w: ferrule.quantized_matmul(w.float(), w, 8), "x must have rows of 32 values"),
        (lambda w: ferrule.quantized_matmul(w.float(), w[None], 8), "weight must have 2 dimensions"),
        (lambda w: ferrule.quantized_embedding(w, w, 8), "ids must be int32 or int64, got uint8"),
        (lambda w: ferrule.pack(w.float(), 8), "pack: weight must be uint8, got float32"),
        (lambda w: compat.ggml_dequantize(w, 8, 2, 33, None), r"m \* n must be the weight's 64 values"),
        (lambda w: compat.ggml_mul_mat_a8(w, w.float(), 8, 3), "row_count must be the weight's 2 rows, got 3"),
    ],
)
def test_bad_arguments(device, call, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        call(torch.zeros(2, 34, dtype=torch.uint8, device=device))
