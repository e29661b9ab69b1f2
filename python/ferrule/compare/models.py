"""Makes a contender's model. All get the same weights."""

import functools
import os
import sys
from contextlib import nullcontext
from typing import Any
from unittest.mock import patch

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, StaticCache

import ferrule
from ferrule.compare.job import STOCK, Job
from ferrule.transformers.loading import find_gguf
from ferrule.transformers.norms import GatedRMSNorm


def _random_model(job: Job, dtype: torch.dtype) -> Any:
    torch.manual_seed(0)
    with torch.device(job.device):
        # Rounded to bf16, so that a reference of another dtype has the same values.
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(job.model), dtype=torch.bfloat16)
    for parameter in model.parameters():  # Not the buffers: the rotary frequencies must stay fp32.
        parameter.data = parameter.data.to(dtype)
    model.config.dtype = dtype
    return model.eval()


def _stock_model(job: Job, dtype: torch.dtype) -> Any:
    path = find_gguf(job.model, job.gguf_file)
    if path is None:
        return AutoModelForCausalLM.from_pretrained(job.model, dtype=dtype).to(job.device)
    folder, name = os.path.split(os.path.abspath(path))
    return AutoModelForCausalLM.from_pretrained(folder, gguf_file=name, dtype=dtype).to(job.device)


def build_model(job: Job) -> Any:
    dtype = getattr(torch, job.dtype)
    if job.contender in STOCK:
        return _random_model(job, dtype) if job.random_weights else _stock_model(job, dtype)
    if job.random_weights:
        model = ferrule.accelerate(_random_model(job, dtype), quantize=job.quantize)
    else:
        model, _ = ferrule.load(
            job.model, gguf_file=job.gguf_file, quantize=job.quantize, device=job.device, dtype=dtype
        )
    if route := job.contender.partition("-")[2]:
        norms: list[Any] = [module for module in model.modules() if isinstance(module, GatedRMSNorm)]
        if not norms:
            raise ValueError("the model has no gated norm")
        for norm in norms:
            norm.route = route
    return model


def load_tokenizer(job: Job) -> Any:
    path = find_gguf(job.model, job.gguf_file)
    if path is None:
        return AutoTokenizer.from_pretrained(job.model)
    from ferrule.transformers.gguf_tokenizer import build_tokenizer, has_tokenizer

    metadata = ferrule.read_gguf(path).metadata
    if not has_tokenizer(metadata):
        raise ValueError(f"{path} has no tokenizer, so it cannot score a text")
    return build_tokenizer(metadata)


def compile_model(model: Any, job: Job) -> Any:
    """Compiles prefill and decode for their exact shapes. Returns what gives `generate` its further options."""
    eager = model.forward
    prefill = torch.compile(eager, dynamic=False)
    decode = torch.compile(eager, dynamic=False, mode="reduce-overhead" if model.device.type == "cuda" else None)
    # Traced, it builds a mask that it would otherwise leave out, and that costs SDPA its fastest kernel.
    home = sys.modules[type(model.get_decoder()).__module__]
    untraced = {name: torch.compiler.disable(each) for name, each in vars(home).items() if name == "create_causal_mask"}

    @functools.wraps(eager)
    def forward(*arguments: Any, **named: Any) -> Any:
        if not arguments and named["input_ids"].shape[1] == 1:
            return decode(**named)
        with patch.multiple(home, **untraced) if untraced else nullcontext():
            return prefill(*arguments, **named)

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
