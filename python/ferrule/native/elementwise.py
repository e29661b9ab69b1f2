import math

from torch import Tensor

from ferrule.native.fallback import fallback
from ferrule.native.norm import activated
from ferrule.ops.norm import ACTIVATIONS

_GLU = "Tensor(a!) out, Tensor gate, Tensor up"


@fallback("swiglu", _GLU)
def swiglu(out: Tensor, gate: Tensor, up: Tensor) -> None:
    out.copy_(activated(gate, ACTIVATIONS.index("silu")) * up.float())


@fallback("geglu", _GLU)
def geglu(out: Tensor, gate: Tensor, up: Tensor) -> None:
    x = gate.float()
    sigmoid = activated(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3), ACTIVATIONS.index("sigmoid"))
    out.copy_(sigmoid * x * up.float())


@fallback("sigmoid_glu", _GLU)
def sigmoid_glu(out: Tensor, gate: Tensor, up: Tensor) -> None:
    out.copy_(activated(gate, ACTIVATIONS.index("sigmoid")) * up.float())


@fallback("multiply_add", "Tensor(a!) out, Tensor x, Tensor? factor, Tensor? addend")
def multiply_add(out: Tensor, x: Tensor, factor: Tensor | None, addend: Tensor | None) -> None:
    product = x.float() if factor is None else x.float() * factor.float()
    out.copy_(product if addend is None else product + addend.float())
