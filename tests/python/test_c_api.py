import ctypes
import random
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import ferrule
from c_api import FUNCTIONS, TYPES, CError, call, library
from ferrule.ops.elementwise import KINDS
from ferrule.runtime.library import FOLDER
from outcomes import assert_same_bits, outcome, tensors_in, with_tensors
from random_calls import FAMILIES, Dice
from tiny_models import original_model, write_gguf

RESULT_NAMES = {
    "add_rms_norm": ["out", "total"],
    "rope": ["q_out", "k_out"],
    "rope_write_cache": ["q_out"],
    "rope_cos_sin": ["cosines", "sines"],
    "sample": ["tokens"],
    "mla_indexer": ["slots"],
    "moe_route": ["weights", "ids"],
}
RENAMED = {
    "cosines": "cos",
    "sines": "sin",
    "keys": "key_cache",
    "values": "value_cache",
    "lengths": "seq_lens",
    "type": "qtype",
}
CHOICES = {
    "activation": {None: -1, "silu": 0, "sigmoid": 1},
    "kind": {kind: number for number, kind in enumerate(KINDS)},
    "per": {"tensor": 0, "token": 1, "group": 2},
    "pairs": {"halves": 0, "adjacent": 1, "adjacent_to_halves": 2},
}
WITH_ARGUMENT = {"attention": "sinks", "quantized_moe": "bias"}
OTHER_FUNCTIONS = ("gguf_", "recording_", "abi_", "last_", "check_", "describe_", "pack", "mla_plan", "quantize_with")


def in_c(op, named, results):
    """A Python call's arguments, as the C function takes them."""
    given = {name: CHOICES[name][value] if name in CHOICES else value for name, value in named.items()}
    given |= {name: given[other] for name, other in RENAMED.items() if other in given}
    if "qtype" in given:
        given["weight"] = {"data": given.get("weight"), "type": given["qtype"]}
    if "per" in given and given["scale"] is not None:
        given["per"] = 3
        results[1] = given["scale"]
    names = ["q", "scale"] if "fp8" in op else RESULT_NAMES.get(op, ["out", "lse"])
    return (
        given
        | dict(zip(names, results, strict=False))
        | {"options": given, "sequences": given | {"has_pad_slot": True}, "parts": 1, "l2norm": True}
    )


def with_workspace(op, named):
    needed = ctypes.c_size_t(0)
    call(op, context={"workspace_query": needed}, **named)
    return {"workspace": (ctypes.c_char * needed.value)(), "workspace_bytes": needed.value}


def test_every_op_gives_python_s_bits():
    seen = set()
    for seed in range(60):
        for family in FAMILIES:
            op, named = family(Dice(random.Random(seed)))
            expected = outcome(op, with_tensors(named, torch.clone))
            results = [torch.ones_like(each) for each in expected[: len(expected) - len(tensors_in(named))]]
            given = in_c(op, named, results)
            if named.get(WITH_ARGUMENT.get(op)) is not None:
                op += f"_with_{WITH_ARGUMENT[op]}"
            call(op, context=with_workspace(op, given), **given)
            assert_same_bits([*results, *tensors_in(named)], expected, (seed, op))
            seen.add(op)
    assert seen == {name for name in FUNCTIONS if not name.startswith(OTHER_FUNCTIONS)}


def test_fields_that_are_left_at_zero_are_the_defaults():
    logits, weights, ids = torch.tensor([[0.0, 0, -99]]), torch.zeros(1, 2), torch.zeros(1, 2, dtype=torch.int32)
    routed = {"weights": weights, "ids": ids, "logits": logits, "options": {}}
    call("moe_route", context=with_workspace("moe_route", routed), **routed)
    assert weights.tolist() == [[0.5, 0.5]]

    sequences = {"cu_seqlens": torch.tensor([0, 1]), "slots": torch.tensor([0])}
    named = {"out": torch.zeros(1, 8), "x": torch.ones(1, 8), "weight": torch.ones(8, 4), "state": torch.ones(1, 8, 3)}
    named |= {"parts": 1, "sequences": sequences | {"has_initial_state": torch.tensor([True])}, "activation": -1}
    call("causal_conv1d", context=with_workspace("causal_conv1d", named), **named)
    assert named["out"].tolist() == [[4] * 8]


def test_a_plan_and_a_packed_weight():
    lengths = torch.tensor([5, 900])
    plan = torch.zeros(library.ferrule_mla_plan_size(ctypes.c_int64(2)), dtype=torch.long)
    call("mla_plan", plan=plan, seq_lens=lengths)
    assert torch.equal(plan, ferrule.mla_plan(lengths))

    floats, importance, blocks = torch.randn(4, 64), torch.rand(64), torch.empty(4, 36, dtype=torch.uint8)
    call("quantize_with_importance", out=blocks, values=floats, type=2, importance=importance)
    assert torch.equal(blocks, ferrule.quantize(floats, 2, importance=importance))

    weight, layout = {"data": ferrule.quantize(torch.randn(32, 64), "q4_0"), "type": 2}, ctypes.c_int32()
    call("packed_layout", weight=weight, layout=layout)
    packed, values = {"data": torch.empty_like(weight["data"]), "type": 2, "layout": layout.value}, torch.empty(32, 64)
    call("pack", out=packed["data"], layout=layout.value, weight=weight)
    call("dequantize", out=values, weight=packed)
    assert layout.value == 1
    assert torch.equal(values, ferrule.dequantize(weight["data"], 2))


def test_the_caller_s_threads_and_a_recording():
    asked = []

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int32, ctypes.CFUNCTYPE(None, ctypes.c_void_p), ctypes.c_void_p)
    def run(pool, workers, worker, state):
        asked.append((pool, workers))
        worker(state)

    x, out, recording = torch.zeros(2048, 1024), torch.zeros(2048, 1024), ctypes.c_void_p()
    call("recording_create", recording=recording)
    call("rms_norm", context={"recording": recording.value}, out=out, x=x)
    x.fill_(-2)
    threads = {"count": 3, "run": ctypes.cast(run, ctypes.c_void_p).value, "pool": 77}
    call("recording_replay", context={"threads": threads}, recording=recording.value)
    library.ferrule_recording_destroy(recording)
    assert asked == [(77, 3)]
    assert (out == -1).all()


ONE = torch.ones(4)
SHAPE = (ctypes.c_int64 * 3)(2**40, 2**40, 4)


@pytest.mark.parametrize(
    ("function", "named", "message"),
    [
        ("rms_norm", {"x": ONE}, "1, rms_norm: out must not be NULL"),
        ("rms_norm", {"x": ONE, "out": ONE, "weight": ONE[:3]}, "1, rms_norm: weight must have shape [4], got [3]"),
        ("rms_norm", {"out": ONE, "x": {"dtype": 256}}, "1, rms_norm: x has the unknown dtype 256"),
        ("rms_norm", {"out": ONE, "x": {"rank": -1}}, "x must have 0 to 64 dimensions, got -1"),
        ("rms_norm", {"out": ONE, "x": {"rank": 1}}, "x must have a shape, got NULL"),
        ("rms_norm", {"out": ONE, "x": {"rank": 3, "shape": SHAPE}}, "x has too many elements"),
        ("rms_norm", {"out": ONE, "x": {"device_type": 256}}, "x has the unknown device type 256"),
        ("rms_norm", {"out": ONE, "x": ONE, "context": {"threads": {}}}, "threads must have a count of at least 1"),
        ("rms_norm", {"out": ONE, "x": ONE, "context": {"workspace_bytes": 8}}, "workspace must not be NULL"),
        ("rms_norm", {"out": ONE, "x": torch.ones(8)[::2]}, "workspace must have"),
        ("gated_rms_norm", {"out": ONE, "x": ONE, "activation": 256}, "activation must be from 0 to 1, got 256"),
        ("causal_conv1d", {"x": ONE, "parts": 4}, "x must have 1 to 3 parts, got 4"),
        ("rms_norm", {"out": ONE, "x": ONE, "context": {"next": TYPES["ferrule_option"](name=9)}}, "unknown option 9"),
        ("packed_layout", {"weight": {"data": ONE, "type": 999}}, "type must be a supported GGUF type, got 999"),
        ("describe_quant_type", {"type": 4}, "type must be a GGUF type, got 4"),
        ("check_backend", {"name": b"tpu"}, "2, tpu cannot run: there is no such back end"),
        ("gguf_open", {"path": b"/nowhere.gguf", "file": ctypes.c_void_p()}, "4, "),
        ("gguf_open", {"path": __file__.encode(), "file": ctypes.c_void_p()}, "5, "),
    ],
)
def test_a_failure_is_a_code_and_a_message_for_its_thread(function, named, message):
    with pytest.raises(CError, match=re.escape(message)):
        call(function, **named)
    with ThreadPoolExecutor(1) as other:
        assert other.submit(library.ferrule_last_error).result() == b""


def test_an_option_in_the_chain_makes_a_product_batch_invariant():
    x, weight, out = torch.randn(64, 500), torch.randn(20, 500), torch.empty(64, 20)
    workspace, option = torch.empty(1 << 20, dtype=torch.uint8), TYPES["ferrule_option"](name=1, value=1)
    context = {"workspace": workspace.data_ptr(), "workspace_bytes": len(workspace)}
    for more, is_alike in (({}, False), ({"next": option}, True)):
        call("linear", context=context | more, out=out, x=x, weight=weight)
        assert torch.equal(out[:1], ferrule.linear(x[:1], weight)) == is_alike


@pytest.mark.parametrize(
    "function", [name for name in FUNCTIONS if not re.search("count|size|destroy|close|abi|last", name)]
)
def test_null_for_everything_is_refused(function):
    with pytest.raises(CError, match=f"^1, {function.split('_with_')[0]}: "):
        call(function)


def text_of(text):
    return ctypes.string_at(text.data, text.size).decode()


def plain(value):
    if value.kind < 5:
        return [value.as_bool, value.as_int, value.as_uint, value.as_float, text_of(value.as_string)][value.kind]
    elements = [TYPES["ferrule_gguf_value"]() for _ in range(value.array_size)]
    for index, element in enumerate(elements):
        call("gguf_element_at", array=value.as_array, index=index, value=element)
    return [plain(element) for element in elements]


def test_the_reader(tmp_path):
    def edit(metadata, tensors):
        metadata.update({"a.flag": True, "a.list": [-1, 2]})

    path = write_gguf(tmp_path / "m.gguf", original_model("llama"), "llama", ferrule.QuantType.Q8_0, edit)
    expected, file = ferrule.read_gguf(path), ctypes.c_void_p()
    key, value, tensor, kind = (
        TYPES[f"ferrule_{name}"]() for name in ("text", "gguf_value", "gguf_tensor", "quant_type")
    )
    call("gguf_open", path=bytes(path), file=file)
    metadata, shapes = {}, {}
    for index in range(library.ferrule_gguf_entry_count(file)):
        call("gguf_entry_at", file=file.value, index=index, key=key, value=value)
        metadata[text_of(key)] = plain(value)
    for index in range(library.ferrule_gguf_tensor_count(file)):
        call("gguf_tensor_at", file=file.value, index=index, tensor=tensor)
        shapes[text_of(tensor.name)] = tuple((ctypes.c_int64 * tensor.rank).from_address(tensor.shape))
    assert metadata == expected.metadata
    assert shapes == {name: each.shape for name, each in expected.tensors.items()}

    call("gguf_find_value", file=file.value, key=b"llama.block_count", value=value)
    call("gguf_find_tensor", file=file.value, name=b"output.weight", tensor=tensor)
    call("describe_quant_type", type=tensor.weight.type, description=kind)
    call("dequantize", out=(out := torch.empty(shapes["output.weight"])), weight=tensor.weight)
    assert (plain(value), ctypes.string_at(kind.name), kind.block_size, kind.block_bytes) == (2, b"Q8_0", 32, 34)
    assert torch.equal(out, ferrule.dequantize(expected.tensors["output.weight"].data, "q8_0"))
    with pytest.raises(CError, match="the file has no tensor other"):
        call("gguf_find_tensor", file=file.value, name=b"other", tensor=tensor)
    with pytest.raises(CError, match=f"index must be below {len(shapes)}"):
        call("gguf_tensor_at", file=file.value, index=len(shapes), tensor=tensor)
    library.ferrule_gguf_close(file)


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.so")), ids=lambda path: path.name)
def test_only_the_public_symbols_are_exported(path):
    listing = subprocess.check_output(["nm", "-DC", "--defined-only", "--without-symbol-versions", path], text=True)
    names = {line.split(" ", 2)[2] for line in listing.splitlines()} - {"FERRULE_1"}
    if path.name != "libferrule.so":
        assert all(re.fullmatch(r"ferrule_(module|py_\w+)", name) for name in names)
        return
    assert {name for name in names if "::" not in name} == {f"ferrule_{name}" for name in FUNCTIONS}
    assert all(re.match(r"([\w ]+ for )?ferrule::(?![a-z]+::)", name) for name in names if "::" in name)
