"""Tensors that a file stores with a factor, or in parts of several types."""

import pytest
import torch

import ferrule
import oracles
from ferrule import QuantType
from ferrule.transformers.modules.joined import JoinedLinear
from gguf_families import IDS, family_model, logits_of, quantized_file
from oracles import relative_error
from tiny_models import logits, original_model, write_gguf


@pytest.mark.parametrize("rows", [False, True], ids=["one factor", "a factor for each row"])
def test_fp8_is_read_with_its_factor(tmp_path, rows):
    original = original_model("qwen2")
    weight = original.model.layers[0].mlp.up_proj.weight.data
    scale = 2.0 ** -(torch.arange(len(weight) if rows else 1) % 3 + 6)
    codes = (weight / scale[:, None]).to(torch.float8_e4m3fn)
    weight.copy_(codes.float() * scale[:, None])

    def edit(_, tensors):
        tensors["blk.0.ffn_up.weight"] = codes.view(torch.int8), QuantType.I8
        tensors["blk.0.ffn_up.scale"] = oracles.quantize(scale, QuantType.F32), QuantType.F32

    path = write_gguf(tmp_path / "m.gguf", original, "qwen2", edit=edit)
    # The package `gguf` may not know the type yet.
    data = bytearray(path.read_bytes())
    data[data.index(b"blk.0.ffn_up.weight") + len("blk.0.ffn_up.weight") + 4 + 16] = QuantType.F8_E4M3
    path.write_bytes(data)
    stored = ferrule.read_gguf(path).tensors["blk.0.ffn_up.weight"]
    assert stored.qtype == QuantType.F8_E4M3
    assert torch.equal(stored.read().float(), codes.float())
    assert relative_error(logits(ferrule.load(path, device="cpu")[0]), logits(original)) < 1e-5


def test_parts_of_one_matrix_keep_their_own_types(device, tmp_path):
    """Transformers has DeltaNet's projections as one matrix, and llama.cpp as two."""
    from ferrule.gguf.writer import write_gguf
    from ferrule.transformers.loading.gguf_model import build_original_model

    file = ferrule.read_gguf(quantized_file(family_model("qwen3_next"), tmp_path, "f32"))
    types = {name: QuantType.Q4_0 if "attn_gate" in name else each.qtype for name, each in file.tensors.items()}
    path = tmp_path / "mixed.gguf"
    with write_gguf(
        path, file.metadata, {name: (each.shape, types[name]) for name, each in file.tensors.items()}
    ) as write:
        for name, each in file.tensors.items():
            write(name, 0, ferrule.quantize(each.read(), types[name]))
    model, _ = ferrule.load(path, device=device, dtype="float32")
    original = build_original_model(ferrule.read_gguf(path), torch.float32)
    joined = model.model.layers[0].linear_attn.in_proj_qkvz
    assert isinstance(joined, JoinedLinear)
    assert torch.equal(joined.weight.cpu(), original.model.layers[0].linear_attn.in_proj_qkvz.weight)
    x = torch.randn(3, 64)
    assert (
        relative_error(joined(x.to(device)).cpu(), original.model.layers[0].linear_attn.in_proj_qkvz(x).detach()) < 0.01
    )
    assert sorted(map(relative_error, logits_of(model), logits_of(original)))[10] < 0.15
    ids = model.generate(torch.tensor([IDS], device=device), min_new_tokens=6, max_new_tokens=6)
    with torch.no_grad():
        last = model(ids[:, :-1]).logits[0, -1]
    assert last[ids[0, -1]] > last.max() - 0.1

    model.save_pretrained(tmp_path / "saved")
    with pytest.warns(UserWarning, match="has no tokenizer"):
        again, _ = ferrule.load(tmp_path / "saved", device=device, dtype="float32")
    assert torch.equal(logits_of(again), logits_of(model))
