"""ggml as a peer, through the libraries that the `llama-cpp-python` package builds on this machine."""

import ctypes
import importlib.util
import weakref
from collections.abc import Sequence
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ferrule.bench.kernels.timing import Plan, Timer, wall_timer
from ferrule.runtime.quant_type import QuantType

_CONTEXT_BYTES = 16 << 20
_GPU_GRAPH_CALLS = 60
_LOG_CALLBACK = ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)
_SILENCE = _LOG_CALLBACK(lambda level, text, data: None)


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class _Handle(c_void_p):
    """ctypes leaves a subclass as a pointer, where it would turn `c_void_p` into an int."""


class Ggml:
    def __init__(self, folder: Path, plan: Plan) -> None:
        device = self._device = plan.device
        self._note = plan.note
        self._base = ctypes.CDLL(str(folder / "libggml-base.so"), ctypes.RTLD_GLOBAL)
        self._base.ggml_log_set(_SILENCE, None)
        self._kernels = ctypes.CDLL(str(folder / f"libggml-{device.type}.so"))
        if device.type == "cpu":
            if torch.backends.cpu.get_cpu_capability().startswith("AVX") and not self._kernels.ggml_cpu_has_avx2():
                raise OSError("it was built without AVX2, which would make it look slow")
            self._backend = self._call("backend_cpu_init")
            self._call("backend_cpu_set_n_threads", self._backend, torch.get_num_threads())
        else:
            self._backend = self._call("backend_cuda_init", device.index or 0)

    def _call(self, name: str, *arguments: object, returns: Any = _Handle) -> Any:
        function = getattr(self._kernels, f"ggml_{name}")
        function.restype = returns
        return function(*arguments)

    def _buffer_types(self) -> dict[str, _Handle]:
        """Each is a route: on the CPU, a weight in an extra buffer type is repacked."""
        routes = {"ggml": self._call("backend_get_default_buffer_type", self._backend)}
        device = self._call("backend_get_device", self._backend)
        registry = self._call("backend_dev_backend_reg", device)
        address = self._call("backend_reg_get_proc_address", registry, b"ggml_backend_dev_get_extra_bufts")
        if address:
            for extra in ctypes.CFUNCTYPE(ctypes.POINTER(_Handle), _Handle)(address.value)(device):
                if not extra:
                    break
                name = self._call("backend_buft_name", extra, returns=c_char_p).decode()
                routes[f"ggml {name.removeprefix('CPU_').lower()}"] = extra
        return routes

    def matmul_timers(
        self,
        x: Tensor,
        weight: Tensor,
        qtype: QuantType,
        copies: int,
        expected: Tensor,
        routings: Sequence[Tensor] = (),
    ) -> dict[str, Timer]:
        """With `routings`, `weight` holds experts, and `expected` is the result of the first."""
        matmuls = {
            name: _Matmul(self, route, x, weight, qtype, copies, routings)
            for name, route in self._buffer_types().items()
        }
        timers: dict[str, Timer] = {}
        for name, matmul in matmuls.items():
            if matmul.is_supported and matmul.gives(expected):
                timers[name] = matmul
            elif matmul.is_supported:
                self._note(f"{name} is left out for {qtype.name}: its result differs from ours")
        return timers


class _Matmul:
    """One route's copies of a weight, and the graphs that multiply by them. Calling it times a round."""

    def __init__(
        self,
        ggml: Ggml,
        route: _Handle,
        x: Tensor,
        weight: Tensor,
        qtype: QuantType,
        copies: int,
        routings: Sequence[Tensor],
    ) -> None:
        self._call, self._backend = ggml._call, ggml._backend
        batch, width = x.shape
        weight_context, context = self._context(), self._context()
        weights = [self._tensor(weight_context, qtype, *weight.shape[:-1], width) for _ in range(copies)]
        tokens = self._tensor(context, QuantType.F32, *((batch, 1, width) if routings else x.shape))
        ids = [self._tensor(context, QuantType.I32, *routing.shape) for routing in routings]
        # A GPU gets many matmuls in one graph, which hides its launches as the others' graphs do.
        self._graph_calls = 1 if ggml._device.type == "cpu" else _GPU_GRAPH_CALLS
        count = max(copies, len(ids)) if ggml._device.type == "cpu" else self._graph_calls
        self._results = [
            self._call("mul_mat_id", context, weights[i % copies], tokens, ids[i % len(ids)])
            if ids
            else self._call("mul_mat", context, weights[i % copies], tokens)
            for i in range(count)
        ]
        self._own("backend_buffer_free", self._call("backend_alloc_ctx_tensors_from_buft", weight_context, route))
        self._own("backend_buffer_free", self._call("backend_alloc_ctx_tensors", context, self._backend))

        self.is_supported = self._call("backend_supports_op", self._backend, self._results[0], returns=c_bool)
        if not self.is_supported:
            return
        self._upload([tokens], x.float().cpu())
        self._upload(weights, weight.cpu())
        for handle, routing in zip(ids, routings, strict=True):
            self._upload([handle], routing.cpu())
        self._graphs = [self._call("new_graph", context) for _ in range(count // self._graph_calls)]
        for index, result in enumerate(self._results):
            self._call("build_forward_expand", self._graphs[index // self._graph_calls], result)
        call, backend, graphs = self._call, self._backend, self._graphs  # With no cycle, memory is freed at once.
        self._round = wall_timer(lambda i: call("backend_graph_compute", backend, graphs[i]), len(graphs))

    def _own(self, free: str, handle: _Handle) -> _Handle:
        if not handle:
            raise MemoryError("ggml is out of memory")
        weakref.finalize(self, self._call, free, handle)
        return handle

    def _context(self) -> _Handle:
        return self._own("free", self._call("init", _InitParams(_CONTEXT_BYTES, None, True)))

    def _tensor(self, context: _Handle, qtype: QuantType, *shape: int) -> _Handle:
        return self._call("new_tensor", context, int(qtype), len(shape), (c_int64 * len(shape))(*reversed(shape)))

    def _upload(self, tensors: list[_Handle], data: Tensor) -> None:
        for tensor in tensors:
            self._call("backend_tensor_set", tensor, c_void_p(data.data_ptr()), c_size_t(0), c_size_t(data.nbytes))

    def gives(self, expected: Tensor) -> bool:
        """A time means nothing unless both sides compute the same result."""
        self._call("backend_graph_compute", self._backend, self._graphs[0])
        got = torch.empty(expected.shape)
        self._call("backend_tensor_get", self._results[0], c_void_p(got.data_ptr()), c_size_t(0), c_size_t(got.nbytes))
        return bool((got - expected.float().cpu()).norm() <= 0.05 * got.norm())

    def __call__(self) -> float:
        return self._round() / self._graph_calls


def find_ggml(plan: Plan) -> Ggml | None:
    if plan.ggml_folder is not None:
        return Ggml(Path(plan.ggml_folder).absolute(), plan)
    package = importlib.util.find_spec("llama_cpp")
    try:
        if plan.device.type not in ("cpu", "cuda"):
            raise OSError("it is timed on the CPU and on CUDA only")
        if package is None or package.origin is None:
            raise OSError("llama-cpp-python is not installed")
        return Ggml(Path(package.origin).parent / "lib", plan)
    except OSError as error:
        plan.note(f"ggml is left out: {error}")
        return None
