"""An `npu` device whose memory is the CPU's, and a `torch_npu` that enforces the documented signatures and limits.

A process can set such a device up only once, and for good, so these tests have a process of their own.
"""

import sys
import types

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
_libraries = []


def _wrap(held):
    tensor = torch._C._acc.create_empty_tensor(held.shape, held.dtype)
    tensor.held = held
    return tensor


def _forward(op, *arguments, **options):
    """Runs an op on the CPU tensors that npu tensors hold."""
    tensors = [leaf for leaf in tree_leaves((arguments, options)) if isinstance(leaf, torch.Tensor)]
    strays = [tensor for tensor in tensors if tensor.device.type != "npu" and tensor.dim() > 0]
    if strays and op not in (aten.copy_.default, aten._to_copy.default):
        raise RuntimeError(f"{op} got tensors on two devices")
    owners = {id(getattr(tensor, "held", tensor)): tensor for tensor in tensors}
    leaves_device = torch.device(options.get("device") or "npu").type != "npu"
    if "device" in options:
        options["device"] = "cpu"
    arguments, options = tree_map_only(
        torch.Tensor, lambda t: t.held if t.device.type == "npu" else t, (arguments, options)
    )
    result = op(*arguments, **options)
    if leaves_device:
        return result
    return tree_map_only(torch.Tensor, lambda held: owners[id(held)] if id(held) in owners else _wrap(held), result)


def _register_ops():
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    names = """
        empty.memory_format empty_strided _to_copy copy_ clone fill_.Scalar view _unsafe_view _reshape_alias t
        transpose.int slice.Tensor cat add.Tensor add_.Tensor mul.Tensor mul_.Tensor div.Tensor neg abs exp rsqrt
        pow.Tensor_Scalar mean.dim amax silu sigmoid where.self lt.Scalar isnan clamp nan_to_num
    """
    for name in names.split():
        packet, _, overload = name.partition(".")
        op = getattr(getattr(aten, packet), overload or "default")
        library.impl(name, lambda *arguments, op=op, **options: _forward(op, *arguments, **options), "PrivateUse1")


def _check(x, gamma, epsilon):
    assert x.device.type == gamma.device.type == "npu"
    assert x.dtype in (torch.float32, torch.float16, torch.bfloat16)
    assert gamma.dtype == x.dtype
    assert 1 <= x.dim() <= 8
    assert gamma.shape == x.shape[-1:]
    assert x.numel() > 0
    assert isinstance(epsilon, float)


def _norm(x, gain, epsilon):
    rstd = torch.rsqrt(x.float().square().mean(-1, keepdim=True) + epsilon)
    return _wrap((x.float() * rstd * gain).to(x.dtype)), _wrap(rstd)


def npu_rms_norm(x, gamma, epsilon=1e-6):
    _check(x, gamma, epsilon)
    return _norm(x.held, gamma.held.float(), epsilon)


def npu_gemma_rms_norm(x, gamma, epsilon=1e-6):
    _check(x, gamma, epsilon)
    return _norm(x.held, 1 + gamma.held.float(), epsilon)


def npu_add_rms_norm(x1, x2, gamma, epsilon=1e-6):
    _check(x1, gamma, epsilon)
    assert (x2.shape, x2.dtype, x2.device) == (x1.shape, x1.dtype, x1.device)
    total = x1.held + x2.held
    return *_norm(total, gamma.held.float(), epsilon), _wrap(total)


def install():
    _setup_privateuseone_for_python_backend("npu")
    _register_ops()
    module = sys.modules["torch_npu"] = types.ModuleType("torch_npu")
    vars(module).update({op.__name__: op for op in (npu_rms_norm, npu_gemma_rms_norm, npu_add_rms_norm)})
