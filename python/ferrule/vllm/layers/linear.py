"""vLLM's products with float weights on the CPU."""

from typing import Any

from vllm.model_executor.layers import utils, vocab_parallel_embedding

from ferrule.ops.linear import linear
from ferrule.runtime.quant_type import FLOAT_TYPES
from ferrule.vllm.hooks import check_uses, wrap

_HOOK = "dispatch_cpu_unquantized_gemm"


def _choose_gemm(original: Any, layer: Any, *arguments: Any, **named: Any) -> None:
    if layer.weight.dim() == 2 and layer.weight.dtype in FLOAT_TYPES:
        layer.cpu_linear = linear  # It reads the weight as it is, so a tied embedding needs no second copy.
    else:
        original(layer, *arguments, **named)


def install(part: str) -> None:
    check_uses(utils.cpu_unquantized_gemm, "cpu_linear")
    wrap(utils, _HOOK, _choose_gemm)
    if hasattr(vocab_parallel_embedding, _HOOK):  # It has imported the original already.
        setattr(vocab_parallel_embedding, _HOOK, getattr(utils, _HOOK))
