"""Qwen's models for images, from a GGUF file and the mmproj file beside it."""

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoModelForImageTextToText

import ferrule
from any_model import tiny_config
from gguf_families import IDS, llama_cpp_logits, logits_of, randomize
from oracles import relative_error

pytestmark = pytest.mark.filterwarnings("ignore:.*has no tokenizer", "error:.*has settings that Ferrule ignores")
TOWER = {"depth": 4, "num_heads": 2, "hidden_size": 32, "out_hidden_size": 64, "intermediate_size": 96, "patch_size": 4}
DEEPSTACK = TOWER | {"num_position_embeddings": 16, "deepstack_visual_indexes": [1, 3]}
TOWERS = {
    "qwen2_vl": {"depth": 4, "num_heads": 2, "embed_dim": 32, "hidden_size": 64, "mlp_ratio": 4, "patch_size": 4},
    "qwen2_5_vl": TOWER | {"fullatt_block_indexes": [1, 3]},
    "qwen3_vl": DEEPSTACK,
    "qwen3_vl_moe": DEEPSTACK,
}
IMAGE = 250


def image_model(kind):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    text = tiny_config(CONFIG_MAPPING[kind].sub_configs["text_config"], rope_parameters=rope).to_dict()
    config = CONFIG_MAPPING[kind](text_config=text, vision_config=dict(TOWERS[kind]), image_token_id=IMAGE)
    return randomize(AutoModelForImageTextToText.from_config(config, dtype=torch.float32))


def image_logits(model):
    torch.manual_seed(1)
    ids = torch.tensor([[*IDS[:3], *[IMAGE] * 6, *IDS[3:8]]])
    image = {"pixel_values": torch.randn(24, 3 * 2 * 4 * 4), "image_grid_thw": torch.tensor([[1, 4, 6]])}
    model.config.image_token_id = IMAGE  # The tiny file has no tokenizer to take it from.
    with torch.no_grad():
        return model(ids, mm_token_type_ids=(ids == IMAGE).int(), **image).logits


@pytest.mark.parametrize("kind", TOWERS)
def test_the_tower_beside_a_file_is_loaded(converter, tmp_path, kind):
    original = image_model(kind)
    path = converter.convert(original, tmp_path)
    text_alone, _ = ferrule.load(path, device="cpu")
    assert relative_error(logits_of(text_alone), logits_of(original)) < 1e-3
    if (theirs := llama_cpp_logits(path)) is not None:
        assert relative_error(theirs, logits_of(original)[-1]) < 3e-2
    with pytest.raises(ValueError, match="has no mmproj file beside it"):
        ferrule.load(path, mmproj=True)

    converter.convert(original, tmp_path, "mmproj-F32.gguf", is_tower=True)
    model, _ = ferrule.load(path, device="cpu")
    assert type(model).__name__ == type(original).__name__
    assert relative_error(image_logits(model), image_logits(original)) < 1e-3
    assert not hasattr(ferrule.load(path, device="cpu", mmproj=False)[0].model, "visual")

    quantized, _ = ferrule.load(path, device="cpu", quantize="q8_0")
    quantized.save_pretrained(tmp_path / "saved")
    assert torch.equal(image_logits(ferrule.load(tmp_path / "saved", device="cpu")[0]), image_logits(quantized))


def test_the_tower_of_another_model_is_refused(converter, tmp_path):
    path = converter.convert(image_model("qwen3_vl"), tmp_path)
    tower = converter.convert(image_model("qwen2_vl"), tmp_path, "mmproj.gguf", is_tower=True)
    with pytest.raises(ValueError, match="projector_type must be qwen3vl_merger"):
        ferrule.load(path, mmproj=tower)
    with pytest.warns(UserWarning, match="loaded for text alone"):
        ferrule.load(path, device="cpu")
