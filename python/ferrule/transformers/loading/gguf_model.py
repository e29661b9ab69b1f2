"""Builds a Transformers model from a GGUF file, with its matrices still quantised."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

from ferrule.gguf.reader import GgufFile, GgufTensor
from ferrule.gguf.tokenizer import end_token_ids, special_token_id
from ferrule.ops.packed import PackedWeight, pack
from ferrule.ops.quant import dequantize
from ferrule.progress import Progress
from ferrule.runtime.quant_type import QuantType
from ferrule.transformers.accelerate import replace_norms_and_layers
from ferrule.transformers.families import FAMILIES
from ferrule.transformers.families.family import MODEL_MODULES, Family, GgufForm
from ferrule.transformers.gguf_merged import split_merged
from ferrule.transformers.loading.placement import Placement
from ferrule.transformers.loading.precision import dtype_of_tensor
from ferrule.transformers.loading.sampling import FileGenerationConfig, ignored_sampling_keys, sampling_fields
from ferrule.transformers.modules.experts import ExpertMatrices, Experts, is_stock_experts
from ferrule.transformers.modules.norms import RMSNorm
from ferrule.transformers.modules.quantized import QuantizedMatrix, SharedWeight, quantize_matrix, stand_in
from ferrule.transformers.packed_methods import is_quantized
from ferrule.transformers.rope_settings import ROPE_DIVISORS
from ferrule.transformers.settings import Settings


def family_of(file: GgufFile) -> tuple[Family, GgufForm]:
    architecture = file.metadata.get("general.architecture")
    if file.metadata.get("general.type") == "adapter" or "adapter.type" in file.metadata:
        raise ValueError("it is a LoRA adapter, and holds no model")
    if any(key.startswith("prism.hadamard.") for key in file.metadata):
        raise ValueError("its weights are rotated (prism.hadamard), which Ferrule cannot undo")
    forms = [(family, family.gguf) for family in FAMILIES if family.gguf]
    for family, form in forms:
        if form.architecture == architecture and form.claims(Settings(file)):
            return family, form
    names = ", ".join(dict.fromkeys(form.architecture for _, form in forms))
    raise ValueError(f"its architecture must be one of {names}, got {architecture!r:.60}")


def empty_model(file: GgufFile, family: Family, form: GgufForm, dtype: torch.dtype) -> Any:
    settings = Settings(file)
    form.claims(settings)
    fields = form.config(settings)
    if ignored := settings.unread() + ignored_sampling_keys(file.metadata):
        warnings.warn(f"{file.paths[0]} has settings that Ferrule ignores: {ignored!r:.400}", stacklevel=2)
    vocabulary = fields["vocab_size"]
    token_ids: dict[str, Any] = {
        "bos_token_id": special_token_id(file.metadata, "bos", vocabulary),
        "eos_token_id": special_token_id(file.metadata, "eos", vocabulary),
        "pad_token_id": special_token_id(file.metadata, "padding", vocabulary),
    }
    try:
        config = AutoConfig.for_model(family.model_types[0], **fields, **token_ids)
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    except Exception as error:  # Transformers has error classes of its own.
        raise ValueError(f"Transformers refuses its hyperparameters: {error}") from error
    token_ids["eos_token_id"] = end_token_ids(file.metadata, vocabulary) or None
    model.generation_config = FileGenerationConfig(**token_ids, **sampling_fields(file.metadata, vocabulary))
    replace_norms_and_layers(model)
    for path, module in list(model.named_modules()):
        if is_stock_experts(module):
            model.set_submodule(path, Experts(module))
    return model


def match_parameters(file: GgufFile, form: GgufForm, model: Any) -> dict[str, GgufTensor]:
    """The tensor for each of the model's parameters. Any that is missing, left over or misshapen is an error."""
    layers = model.config.num_hidden_layers

    def in_layers(names: Mapping[str, str]) -> dict[str, str]:
        return {f"model.layers.{i}.{path}": f"blk.{i}.{name}" for i in range(layers) for name, path in names.items()}

    modules = {path: name for name, path in MODEL_MODULES.items()} | in_layers(form.layer_modules)
    others = in_layers(form.layer_tensors)
    # Blocks after the model's own draft tokens for speculative decoding.
    drafts = tuple(f"blk.{i}." for i in range(layers, Settings(file).count("block_count")))
    left = form.rearrange(
        {name: tensor for name, tensor in file.tensors.items() if name != ROPE_DIVISORS and not name.startswith(drafts)}
    )
    parameters = dict([*model.named_parameters(), *(each for each in model.named_buffers() if each[0] in others)])
    places = {key: key.rpartition(".")[::2] for key in parameters}
    names = {key: others.get(key) or f"{modules[path]}.{kind}" for key, (path, kind) in places.items()}
    left = split_merged(left, {names[key]: parameter.shape for key, parameter in parameters.items()})
    matches = {}
    for key, parameter in parameters.items():
        name, (path, kind) = names[key], places[key]
        if name not in left:
            if kind == "bias":  # One flag gives all of a block's projections a bias.
                model.get_submodule(path).bias = None
            elif path != "lm_head":
                raise ValueError(f"it lacks the tensor {name}")
            continue
        tensor = matches[key] = left.pop(name)
        if tensor.shape != parameter.shape:
            raise ValueError(f"tensor {name} must have shape {list(parameter.shape)}, got {list(tensor.shape)}")
        if not tensor.qtype.can_dequantize:
            raise ValueError(f"tensor {name} has the type {tensor.qtype.name}, for which there is no kernel")
    if left:
        raise ValueError(f"it has the tensor {next(iter(left))!r:.80}, which is no part of a {form.architecture} model")
    return matches


def _packed(data: Tensor, qtype: QuantType, placement: Placement) -> PackedWeight | None:
    """None for a matrix that PyTorch can hold as it is, at no greater size."""
    if data.is_floating_point():
        if placement.quantize and (packed := quantize_matrix(data, placement.quantize, placement.device)):
            return packed
        if placement.dtype.itemsize <= data.dtype.itemsize:
            return None
    return pack(data.to(placement.device), qtype)


def _fill(model: Any, key: str, data: Tensor, qtype: QuantType, placement: Placement) -> None:
    path, _, kind = key.rpartition(".")
    module = model.get_submodule(path)
    if data.dim() == 3 and not isinstance(module, nn.Conv1d):
        matrices = _packed(data, qtype, placement) or pack(data.to(placement.device), qtype)
        model.set_submodule(path, ExpertMatrices(SharedWeight(matrices)))
        return
    if isinstance(module, nn.Linear | nn.Embedding) and data.dim() == 2 and (packed := _packed(data, qtype, placement)):
        model.set_submodule(path, stand_in(module, SharedWeight(packed), placement.dtype))
        return
    if isinstance(module, RMSNorm):
        data, qtype = dequantize(data, qtype) - module.weight_offset, QuantType.F32
    empty = getattr(module, kind)
    dtype = torch.float32 if empty.dtype == torch.float32 else dtype_of_tensor(model, key, placement.dtype)
    values = dequantize(data, qtype, dtype).to(placement.device)
    setattr(module, kind, nn.Parameter(values, requires_grad=False) if isinstance(empty, nn.Parameter) else values)


def _tie_output(model: Any, dtype: torch.dtype) -> None:
    embedding = model.model.embed_tokens
    if isinstance(embedding, QuantizedMatrix):
        model.lm_head = stand_in(model.lm_head, embedding.shared, dtype)
    else:
        model.lm_head.weight = embedding.weight


def _rebuild_buffers(model: Any) -> None:
    decoder = model.model
    decoder.rotary_emb = type(decoder.rotary_emb)(model.config)
    if hasattr(decoder.embed_tokens, "embed_scale"):
        decoder.embed_tokens.embed_scale = torch.tensor(decoder.embed_tokens.scalar_embed_scale)


def _add_zero_biases(model: Any, paths: list[str]) -> None:
    """A checkpoint that is saved from the model must have each bias that its config asks for."""
    for layer in map(model.get_submodule, paths):
        if layer.bias is None:
            layer.bias = nn.Parameter(layer.weight.new_zeros(layer.out_features), requires_grad=False)


def build_model(file: GgufFile, placement: Placement, progress: Progress) -> Any:
    family, form = family_of(file)
    model = empty_model(file, family, form, placement.dtype)
    biased = [name for name, module in model.named_modules() if getattr(module, "bias", None) is not None]
    matches = match_parameters(file, form, model)
    total = sum(tensor.data.nbytes for tensor in matches.values())
    done = 0
    # A tensor is in memory twice while it is packed, so the largest go first, while there is room.
    for key, tensor in sorted(matches.items(), key=lambda match: -match[1].data.nbytes):
        _fill(model, key, form.reorder(tensor, model.config), tensor.qtype, placement)
        done += tensor.data.nbytes
        progress("loading", done, total)
    if model.config.tie_word_embeddings:
        _tie_output(model, placement.dtype)
    _rebuild_buffers(model)
    form.finish(file.tensors, model)
    if not is_quantized(model):
        _add_zero_biases(model, biased)
    return model.to(placement.device).eval()


def build_original_model(file: GgufFile, dtype: torch.dtype) -> Any:
    """Transformers' own modules, with the file's weights dequantised."""
    family, form = family_of(file)
    skeleton = empty_model(file, family, form, dtype)
    state = {}
    for key, stored in match_parameters(file, form, skeleton).items():
        floats = GgufTensor(stored.name, QuantType.F32, stored.shape, dequantize(stored.read(), stored.qtype))
        module = skeleton.get_submodule(key.rpartition(".")[0])
        values = form.reorder(floats, skeleton.config) - getattr(module, "weight_offset", 0)
        state[key] = values.to(dtype_of_tensor(skeleton, key, dtype))
    for stem in [key.removesuffix("up_proj.weight") for key in state if key.endswith(".experts.up_proj.weight")]:
        gate, up, down = (state.pop(f"{stem}{part}_proj.weight") for part in ("gate", "up", "down"))
        state |= {f"{stem}gate_up_proj": torch.cat([gate, up], 1), f"{stem}down_proj": down}
    return type(skeleton).from_pretrained(None, config=skeleton.config, state_dict=state, dtype=dtype)
