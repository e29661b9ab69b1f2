"""What PyTorch offers the original model. Each function returns what gives `generate` its further options."""

import functools
import importlib.util
import sys
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import StaticCache

from ferrule.bench.models.job import Job

Options = Callable[[], dict[str, Any]]


def _with_forwards(model: Any, job: Job, prefill: Callable[..., Any], decode: Callable[..., Any]) -> Options:
    @functools.wraps(model.forward)
    def forward(*arguments: Any, **named: Any) -> Any:
        is_step = not arguments and named["input_ids"].shape[1] == 1
        return decode(**named) if is_step else prefill(*arguments, **named)

    if job.new_tokens == 1:  # Prefill alone is faster without a cache of fixed size.
        model.forward = forward
        return dict

    cache = StaticCache(config=model.config, max_cache_len=job.prompt_tokens + job.new_tokens)
    # An eager call allocates the cache, at addresses that a CUDA graph may keep.
    model(input_ids=torch.zeros(job.batch, 1, dtype=torch.long, device=model.device), past_key_values=cache)
    model.forward = forward

    def options() -> dict[str, Any]:
        cache.reset()
        return {"past_key_values": cache, "disable_compile": True}

    return options


@torch.library.custom_op("ferrule_compare::fla_chunks", mutates_args=())
def _fla_chunks(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    return chunk_gated_delta_rule(
        q, k, v, g, beta, initial_state=state, output_final_state=True, use_qk_l2norm_in_kernel=True
    )


@_fla_chunks.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return v.new_empty(v.shape), v.new_empty(len(v), v.shape[2], k.shape[3], v.shape[3], dtype=torch.float32)


def _fla_in_the_graph(q: Tensor, k: Tensor, v: Tensor, **named: Any) -> tuple[Tensor, Tensor]:
    return _fla_chunks(
        q.contiguous(), k.contiguous(), v.contiguous(), named["g"], named["beta"], named["initial_state"]
    )


def _aids(home: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """Replacements for functions of the model's module, with which it compiles to faster code."""
    # Traced, it builds a mask that it would otherwise leave out, and that costs SDPA its fastest kernel.
    aids = {name: torch.compiler.disable(each) for name, each in home.items() if name == "create_causal_mask"}
    # fla's own function breaks the graph in every layer, and the later layers then stay eager.
    if "torch_chunk_gated_delta_rule" in home and device.type == "cuda" and importlib.util.find_spec("fla"):
        aids["torch_chunk_gated_delta_rule"] = _fla_in_the_graph
    return aids


def _compile(model: Any, job: Job) -> Options:
    """Prefill and decode, for their exact shapes."""
    compiled = torch.compile(model.forward, dynamic=False)
    home = sys.modules[type(model.get_decoder()).__module__]
    aids = _aids(vars(home), model.device)

    def prefill(*arguments: Any, **named: Any) -> Any:
        with patch.multiple(home, **aids) if aids else nullcontext():
            return compiled(*arguments, **named)

    mode = "reduce-overhead" if model.device.type == "cuda" else None
    return _with_forwards(model, job, prefill, torch.compile(model.forward, dynamic=False, mode=mode))


def _tensors_in(arguments: dict[str, Any]) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor)]


class _GraphedStep:
    """The first call loads the kernels, and the second is captured."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        self._forward = forward
        self._graph: torch.cuda.CUDAGraph | None = None
        self._inputs: list[Tensor] = []
        self._result: Any = None

    def __call__(self, **named: Any) -> Any:
        inputs = _tensors_in(named)
        with torch.cuda.device(inputs[0].device):
            if self._result is None:
                self._result = self._forward(**named)
                return self._result
            if self._graph is None:
                named = tree_map_only(Tensor, Tensor.clone, named)
                self._graph, self._inputs = torch.cuda.CUDAGraph(), _tensors_in(named)
                with torch.cuda.graph(self._graph):
                    self._result = self._forward(**named)
            for kept, given in zip(self._inputs, inputs, strict=True):
                kept.copy_(given)
            self._graph.replay()
        return self._result


def _graph(model: Any, job: Job) -> Options:
    """The eager model, with its decode step as a CUDA graph."""
    if model.device.type != "cuda":
        raise ValueError(f"the candidate graph needs a CUDA device, got {model.device}")
    if any(StaticCache(config=model.config, max_cache_len=2**20).is_sliding):
        raise ValueError("the candidate graph cannot follow a sliding window, whose place the host keeps")
    return _with_forwards(model, job, model.forward, _GraphedStep(model.forward))


SPEEDUPS = {"compile": _compile, "graph": _graph}
