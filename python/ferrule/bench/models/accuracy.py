"""How far a model's predictions are from the reference's, over the same tokens."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ferrule.bench.models.job import Job
from ferrule.bench.models.models import load_tokenizer
from ferrule.bench.models.text import open_text, read_tokens

_WINDOW = 512
_ROWS_AT_ONCE = 32  # In fp64, with a large vocabulary.


def random_tokens(model: Any, *shape: int) -> Tensor:
    vocabulary = model.config.get_text_config().vocab_size
    return torch.randint(vocabulary, shape, generator=torch.Generator().manual_seed(0))


def _tokens(model: Any, job: Job) -> Tensor:
    if job.text_file is None:
        return random_tokens(model, job.scored_tokens)
    with open_text(job.text_file) as file:
        _, ids, _ = read_tokens(file, load_tokenizer(job), job.scored_tokens)
    if len(ids) < 2:
        raise ValueError(f"{job.text_file} must have at least 2 tokens, got {len(ids)}")
    return torch.tensor(ids)


def score(model: Any, job: Job) -> dict[str, float | None]:
    """Each window starts with no context. If there is no reference yet, this model becomes it."""
    window = min(_WINDOW, model.config.get_text_config().max_position_embeddings)
    totals = torch.zeros(4, dtype=torch.float64)
    for index, ids in enumerate(_tokens(model, job).split(window)):
        if len(ids) < 2:
            continue
        logits = model(ids[None].to(model.device), use_cache=False).logits[0, :-1]
        path = Path(job.folder, f"reference-{index}.pt")
        if not path.exists():
            torch.save(logits.cpu(), path)
        reference = torch.load(path, mmap=True)
        for got, expected, targets in zip(
            *(each.split(_ROWS_AT_ONCE) for each in (logits, reference, ids[1:])), strict=True
        ):
            totals += _sums(got.cpu().double().log_softmax(-1), expected.double().log_softmax(-1), targets)
    divergence, agreement, loss, _ = (totals / totals[-1]).tolist()
    return {
        "kl_divergence": divergence,
        "top1_agreement": agreement,
        "perplexity": None if job.text_file is None else math.exp(min(loss, 700)),
    }


def _sums(got: Tensor, expected: Tensor, targets: Tensor) -> Tensor:
    divergence = (expected.exp() * (expected - got)).sum()
    agreeing = (got.argmax(-1) == expected.argmax(-1)).sum()
    return torch.tensor(
        [divergence, agreeing, -got.gather(1, targets[:, None]).sum(), len(targets)], dtype=torch.float64
    )
