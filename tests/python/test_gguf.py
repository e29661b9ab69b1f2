import gc
import math
import struct

import gguf
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import ferrule
from ferrule import QuantType
from oracles import assert_same, random_bytes
from tiny_models import finish

METADATA = {
    "text": 'a "quoted"\\ \n\0 naïve 🙂',
    "flag": True,
    "count": 7,
    "whole_float": 2.0,
    "words": ["a", "", "c"],
    "nested": [[1, 2], [3]],
}


def write(path, alignment=None, **options):
    writer = gguf.GGUFWriter(path, "test", **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    for key, value in METADATA.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    writer.add_uint64("largest", 2**64 - 1)
    writer.add_int8("negative", -3)
    writer.add_float64("infinite", -math.inf)
    blocks = random_bytes(QuantType.Q6_K, 2, 3, 256)
    writer.add_tensor("blocks", blocks.numpy(), raw_dtype=gguf.GGMLQuantizationType.Q6_K)
    writer.add_tensor("bf16", np.tile(np.uint8([0x80, 0x3F]), (2, 4)), raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.add_tensor("ints", np.arange(8, dtype=np.int32))
    finish(writer)
    return blocks


@pytest.fixture
def path(tmp_path):
    write(tmp_path / "a.gguf")
    return tmp_path / "a.gguf"


@pytest.mark.parametrize("alignment", [None, 1, 8, 4096])
def test_reads_what_gguf_wrote(tmp_path, alignment):
    blocks = write(tmp_path / "modèle 1.gguf", alignment)
    file = ferrule.read_gguf(tmp_path / "modèle 1.gguf")
    expected = METADATA | {"largest": 2**64 - 1, "negative": -3, "infinite": -math.inf}
    assert repr({key: file.metadata[key] for key in expected}) == repr(expected)
    assert (file.tensors["blocks"].qtype, file.tensors["blocks"].shape) == (QuantType.Q6_K, (2, 3, 256))
    assert_same(file.tensors["blocks"].data, blocks)
    assert_same(file.tensors["bf16"].data, torch.ones(2, 4, dtype=torch.bfloat16))
    assert_same(file.tensors["ints"].data, torch.arange(8, dtype=torch.int32))


def test_data_outlives_the_file_object_and_never_changes_the_file(path):
    before = path.read_bytes()
    data = ferrule.read_gguf(path).tensors["ints"].data
    gc.collect()
    assert data.add_(1).tolist() == list(range(1, 9))
    assert path.read_bytes() == before


def test_split_model_from_any_shard(tmp_path):
    write(tmp_path / "m.gguf", split_max_tensors=2, small_first_shard=True)
    shards = sorted(tmp_path.iterdir())
    assert len(shards) == 3
    for shard in shards:
        file = ferrule.read_gguf(shard)
        assert (list(file.tensors), file.metadata["count"]) == (["blocks", "bf16", "ints"], 7)
        assert file.tensors["ints"].data.tolist() == list(range(8))
    renamed = shards[1].rename(tmp_path / "other.gguf")
    with pytest.raises(OSError, match=shards[1].name):
        ferrule.read_gguf(shards[0])
    with pytest.raises(ValueError, match="name must end in -00002-of-00003"):
        ferrule.read_gguf(renamed)
    shards[1].write_bytes(shards[2].read_bytes())
    with pytest.raises(ValueError, match="is not shard 2 of 3"):
        ferrule.read_gguf(shards[0])


def header(version=3, tensors=0, keys=0):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


def named(name):
    return struct.pack("<Q", len(name)) + name


def one_tensor(dims, type_id, offset=0):
    return named(b"t") + struct.pack(f"<I{len(dims)}QIQ", len(dims), *dims, type_id, offset)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "is empty"),
        (b"GG", "truncated"),
        (b"PK\x03\x04" + bytes(40), "not a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (header(version=1), "version 1"),
        (header(version=3 << 24), "big-endian"),
        (header(tensors=2**60), "lists 1152921504606846976 tensors"),
        (header(keys=2**40), "metadata keys"),
        (header(keys=1) + named(b"k") + struct.pack("<IIQ", 9, 0, 2**40), "array elements"),
        (header(keys=1) + named(b"k") + struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 99, "nests arrays"),
        (header(keys=1) + named(b"\x1b[2J") + struct.pack("<IB", 77, 0), r"unknown value type 77 at key '\?\[2J'"),
        (header(keys=2) + (named(b"k") + struct.pack("<IB", 0, 0)) * 2, "key 'k' twice"),
        (header(keys=1) + named(b"general.alignment") + struct.pack("<II", 4, 0), "alignment 0"),
        (header(tensors=1) + one_tensor([32], 99), "unknown type 99"),
        (header(tensors=1) + one_tensor([33], 2), "not whole Q4_0 blocks"),
        (header(tensors=1) + one_tensor([2**32, 2**32], 0), "impossibly large"),
        (header(tensors=1) + one_tensor([1], 0, 2**64 - 2) + bytes(64), "truncated"),
        (header(tensors=2) + one_tensor([0], 0) * 2, "repeats the tensor name 't'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_the_cause(tmp_path, contents, message):
    (tmp_path / "bad.gguf").write_bytes(contents)
    with pytest.raises(ValueError, match=f"read_gguf: .*bad.gguf .*{message}"):
        ferrule.read_gguf(tmp_path / "bad.gguf")


def one_key(value_type, value):
    return header(keys=1) + named(b"k") + struct.pack("<I", value_type) + value


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (header(tensors=2**18 + 1), "262145 tensors; the limit is 262144"),
        (header(keys=2**16 + 1), "65537 metadata keys; the limit is 65536"),
        (header(keys=1) + struct.pack("<Q", 2**16), "name of 65536 bytes"),
        (header(tensors=1) + struct.pack("<Q", 2**16), "name of 65536 bytes"),
        (one_key(8, struct.pack("<Q", 2**31)), "more than 64 MiB of text"),
        (one_key(9, struct.pack("<IQ", 0, 2**31)), "more than 4194304 metadata values"),
        (header(keys=1) + named(b"split.count") + struct.pack("<II", 4, 10**6), "shards; the limit is 99999"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_large_enough_to_pass_a_limit(tmp_path, start, message):
    with (tmp_path / "huge.gguf").open("wb") as file:
        file.write(start)
        file.truncate(2**32)
    with pytest.raises(ValueError, match=message):
        ferrule.read_gguf(tmp_path / "huge.gguf")


def test_a_large_vocabulary(tmp_path):
    tokens = [f"Ġtoken{index}" for index in range(250_000)]
    strings = struct.pack("<IQ", 8, len(tokens)) + b"".join(named(token.encode()) for token in tokens)
    (tmp_path / "a.gguf").write_bytes(one_key(9, strings))
    assert ferrule.read_gguf(tmp_path / "a.gguf").metadata == {"k": tokens}


def test_version_2_and_bytes_that_are_not_utf8(tmp_path):
    (tmp_path / "a.gguf").write_bytes(header(version=2, keys=1) + named(b"k") + struct.pack("<I", 8) + named(b"\xff"))
    assert ferrule.read_gguf(tmp_path / "a.gguf").metadata["k"].encode("utf-8", "surrogateescape") == b"\xff"


def test_files_that_cannot_be_opened(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"none\.gguf"):
        ferrule.read_gguf(tmp_path / "none.gguf")
    with pytest.raises(OSError, match="is a directory"):
        ferrule.read_gguf(tmp_path)


def test_every_cut_is_refused(path):
    whole = path.read_bytes()
    for size in range(1, len(whole)):
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match="truncated"):
            ferrule.read_gguf(path)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=300)
@given(changes=st.dictionaries(st.integers(4, 560), st.integers(0, 255), min_size=1, max_size=3))
def test_a_damaged_header_is_refused_or_stays_inside_the_file(path, changes):
    contents = bytearray(path.read_bytes())
    for place, byte in changes.items():
        contents[place] = byte
    damaged = path.with_name("damaged.gguf")
    damaged.write_bytes(contents)
    try:
        file = ferrule.read_gguf(damaged)
    except ValueError:
        return
    for tensor in file.tensors.values():
        assert bytes(tensor.data.flatten().view(torch.uint8).tolist()) in contents


@pytest.mark.parametrize("name", ["stories260K", "dummy", "test-le-v3"])
def test_public_files_as_gguf_reads_them(public_files, name):
    file, oracle = ferrule.read_gguf(public_files / f"{name}.gguf"), gguf.GGUFReader(public_files / f"{name}.gguf")
    assert file.metadata == {
        key: field.contents() for key, field in oracle.fields.items() if not key.startswith("GGUF.")
    }
    assert {key: tensor.data.numpy().tobytes() for key, tensor in file.tensors.items()} == {
        tensor.name: tensor.data.tobytes() for tensor in oracle.tensors
    }


def test_unusual_public_files(public_files):
    assert len(ferrule.read_gguf(public_files / "dummy-00001-of-00002.gguf").tensors) == 10
    assert len(ferrule.read_gguf(public_files / "empty.gguf").metadata) == 1
    with pytest.raises(ValueError, match="big-endian"):
        ferrule.read_gguf(public_files / "test-be-v3.gguf")
