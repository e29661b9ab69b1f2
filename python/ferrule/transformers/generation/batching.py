"""Transformers' continuous batching, as in `generate_batch`. It accepts only some attention implementations."""

from typing import Any

from ferrule.transformers import private
from ferrule.transformers.attention.interface import AS_EAGER, AS_SDPA
from ferrule.transformers.attention.paged import PAGED_AS_EAGER, PAGED_AS_SDPA
from ferrule.transformers.modules.attention import FusedAttention
from ferrule.transformers.modules.replacement import original_class_of
from ferrule.transformers.overrides import override
from ferrule.transformers.recognise.code import code_of

_PAGED = {AS_SDPA: PAGED_AS_SDPA, AS_EAGER: PAGED_AS_EAGER}
_ORIGINAL = {AS_SDPA: "sdpa", AS_EAGER: "eager"}
_KNOWN_OPTIONS = {"dropout", "scaling", "softcap", "sliding_window", "s_aux"}


def _suits_paged_attention(model: Any) -> bool:
    """Every layer is grouped-query attention over all keys, with no option that the op lacks."""
    layers = [each for each in model.modules() if "ALL_ATTENTION_FUNCTIONS" in code_of(original_class_of(each)).names]
    for layer in layers:
        form = layer.form if isinstance(layer, FusedAttention) else None
        if form is None or form.reads_shared or (form.options | form.option_parameters).keys() - _KNOWN_OPTIONS:
            return False
    kinds = set(getattr(model.config, "layer_types", None) or ()) - {"full_attention"}
    has_window = kinds or (getattr(model.config, "sliding_window", None) and not hasattr(model.config, "layer_types"))
    return private.has_block_tables() and model.config is model.config.get_text_config() and not has_window


def init_continuous_batching(model: Any, *arguments: Any, **named: Any) -> Any:
    """Stored pickles name this function."""
    original = type(model).init_continuous_batching
    name = private.attention_implementation(model.config)
    if name not in _PAGED:
        return original(model, *arguments, **named)
    is_paged = _suits_paged_attention(model)
    private.set_attention_implementation(model.config, (_PAGED if is_paged else _ORIGINAL)[name])
    try:
        manager = original(model, *arguments, **named)
    except BaseException:
        private.set_attention_implementation(model.config, name)
        raise
    private.restore_when_stopped(manager, name)
    if is_paged:
        options = arguments[1] if len(arguments) > 1 else named.get("continuous_batching_config")
        private.use_block_tables(manager, getattr(options, "max_blocks_per_request", None))
    return manager


def install_continuous_batching(model: Any) -> None:
    override(model, "init_continuous_batching", init_continuous_batching)
