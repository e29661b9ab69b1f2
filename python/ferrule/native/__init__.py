"""The ops in plain PyTorch, for devices that have no kernel.

The compiled op checks the arguments, allocates the outputs, and then calls `ferrule_native::<op>`.
"""

from ferrule.native import (  # noqa: F401 - they register their ops
    deltanet,
    dense,
    elementwise,
    fp8,
    grouped_attention,
    mla,
    moe,
    norm,
    quant,
)
