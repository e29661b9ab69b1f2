"""Makes a candidate's model. All get the same weights."""

from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import ferrule
from ferrule.bench.models.job import BASELINES, Job
from ferrule.transformers.loading.gguf_model import build_original_model
from ferrule.transformers.loading.precision import cast_parameters
from ferrule.transformers.loading.sources import find_gguf
from ferrule.transformers.modules.norms import GatedRMSNorm


def _random_model(job: Job, dtype: torch.dtype) -> Any:
    torch.manual_seed(0)
    with torch.device(job.device):
        # Rounded to bf16, so that a reference of another dtype has the same values.
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(job.model), dtype=torch.bfloat16)
    cast_parameters(model, dtype)
    return model.eval()


def _original_model(job: Job, dtype: torch.dtype) -> Any:
    path = find_gguf(job.model, job.gguf_file)
    if path is None:
        return AutoModelForCausalLM.from_pretrained(job.model, dtype=dtype).to(job.device)
    return build_original_model(ferrule.read_gguf(path), dtype).to(job.device)


def build_model(job: Job) -> Any:
    dtype = getattr(torch, job.dtype)
    if job.candidate in BASELINES:
        return _random_model(job, dtype) if job.random_weights else _original_model(job, dtype)
    if job.random_weights:
        model = ferrule.accelerate(_random_model(job, dtype), quantize=job.quantize)
    else:
        model, _ = ferrule.load(
            job.model, gguf_file=job.gguf_file, quantize=job.quantize, device=job.device, dtype=dtype
        )
    if route := job.candidate.partition("-")[2]:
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
    from ferrule.gguf.tokenizer import build_tokenizer, has_tokenizer

    metadata = ferrule.read_gguf(path).metadata
    if not has_tokenizer(metadata):
        raise ValueError(f"{path} has no tokenizer, so it cannot score a text")
    return build_tokenizer(metadata)
