"""The tensors of the GGUF file for a model: their names, shapes and types, and then their bytes."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ferrule.gguf.bindings import bind
from ferrule.gguf.writer import Write
from ferrule.runtime.quant_type import QuantType, row_bytes_of
from ferrule.transformers.export.description import choose_architecture, config_for
from ferrule.transformers.loading.skeleton import shapes_of, tensors_of
from ferrule.transformers.quantize.encode import encode
from ferrule.transformers.quantize.mixes import Mix, type_for_width
from ferrule.transformers.quantize.plan import plan_types
from ferrule.transformers.quantize.targets import find_targets

# llama.cpp has these in floats: they are no products' weights there, or too small to matter.
_SMALL = ("ffn_gate_inp", "altup", "laurel", "per_layer_model_proj", "ssm_dt", "ssm_x")


def _text_keys(model: Any) -> tuple[str, ...]:
    """The prefixes of the text model's tensors, in a model that may have towers too."""
    if model.config.get_text_config() is model.config:
        return ("",)
    own = model.get_decoder(), model.get_output_embeddings()
    return tuple(f"{path}." for path, module in model.named_modules() if module in own)


class FileTensors:
    def __init__(self, model: Any, mix: Mix) -> None:
        """The model may be on the meta device."""
        prefixes, text = _text_keys(model), model.config.get_text_config()
        targets = find_targets(model)
        self.parts = {key: part for key, part in tensors_of(model, targets).items() if key.startswith(prefixes)}
        self.architecture = choose_architecture(text.model_type, any(each.packed_class for each in targets))
        config = config_for(text, self.architecture)
        self._bindings = bind(self.architecture, config, shapes_of(model, self.parts))
        planned = {each.key(name): (each, name) for each in plan_types(model, mix) for name in each.parts}
        self._tables = {key for key, (target, _) in planned.items() if target.is_table}
        matrices = {each.key(name) for each in targets for name in each.parts}
        stacked = Counter(name for each in self._bindings.values() for name in each.stored_shapes())
        self.forms: dict[str, tuple[torch.Size, QuantType]] = {}
        for key, binding in self._bindings.items():
            for name, shape in binding.stored_shapes().items():
                qtype = QuantType.F32
                if key in matrices and not binding.name.kind.startswith(_SMALL):
                    wanted = planned[key][0].types[planned[key][1]] if key in planned else QuantType.F16
                    qtype = QuantType.F16 if (fitting := type_for_width(wanted, shape[-1])) is None else fitting
                self.forms[name] = shape if binding.name.index is None else torch.Size([stacked[name], *shape]), qtype
        spare = self.architecture.spare(config).items()
        self.zeros = {name: self.forms[like] for name, like in spare if like in self.forms and name not in self.forms}
        """llama.cpp asks for these tensors, and does not use them."""

    def write(self, key: str, parameter: Tensor, importance: Mapping[str, Tensor], write: Write) -> None:
        binding, weights = self._bindings[key], importance.get(key)
        values = self.parts[key].view(parameter)
        if not all(each.isfinite() for each in values.aminmax()):
            raise ValueError(f"tensor {key} holds values that are not finite")
        if weights is not None and binding.layout.columns is not None:
            weights = weights[binding.layout.columns(len(weights), binding.config)]
        for name, matrix in binding.stored(values).items():
            qtype = self.forms[name][1]
            # A matrix that is stored transposed has other columns.
            own = weights.to(matrix.device) if weights is not None and binding.layout.join is None else None
            data = encode(matrix.contiguous(), qtype, is_embedding=key in self._tables, importance=own)
            write(name, (binding.name.index or 0) * row_bytes_of(matrix.numel(), qtype), data)
