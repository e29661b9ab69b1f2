"""`ferrule.sample` keeps the tokens that Transformers' processors keep, and draws them in their proportions."""

import pytest
import torch
import transformers

import ferrule
from oracles import assert_same

DRAWS = 3000


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.6, "top_k": 9},
        {"top_p": 0.7},
        {"repetition_penalty": 1.8, "temperature": 1.4, "top_k": 20, "top_p": 0.9, "min_p": 0.1},
    ],
    ids=str,
)
def test_the_distribution_is_that_of_transformers(target, options):
    logits, earlier = 2 * torch.randn(1, 45), torch.arange(0, 45, 3)[None]
    kinds = {
        "repetition_penalty": transformers.RepetitionPenaltyLogitsProcessor,
        "temperature": transformers.TemperatureLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
    }
    processors = transformers.LogitsProcessorList(kinds[name](value) for name, value in options.items())
    expected = processors(earlier, logits).softmax(-1)[0]
    seen = torch.zeros(1, 45, dtype=torch.bool).scatter(1, earlier, True)
    rows, flags = (each.to(target).expand(DRAWS, -1) for each in (logits, seen))
    tokens = ferrule.sample(rows, torch.arange(DRAWS, device=target), seen=flags, **options)
    shares = tokens.cpu().bincount(minlength=45) / DRAWS
    assert ((shares - expected).abs() <= 4.5 * (expected / DRAWS).sqrt() + (expected > 0) / DRAWS).all()


def test_a_seed_gives_the_same_token_everywhere(target):
    logits, seeds = torch.randn(2, 9, 700), torch.randint(-(2**63), 2**63 - 1, (2, 9))
    logits[0, 0, 5], logits[0, 1], logits[0, 2, 7] = torch.nan, -torch.inf, torch.inf
    with ferrule.use_backend("reference"):
        expected = ferrule.sample(logits, seeds, top_k=300, top_p=0.95)
    assert expected[0, :3].tolist() == [-1] * 3
    assert_same(ferrule.sample(logits.to(target), seeds.to(target), top_k=300, top_p=0.95).cpu(), expected)
    assert_same(ferrule.sample(logits[1].to(target)).cpu(), logits[1].argmax(-1))


def test_consecutive_seeds_draw_independently():
    tokens = ferrule.sample(torch.zeros(1, 8).expand(64001, -1), torch.arange(64001))
    counts = (8 * tokens[1:] + tokens[:-1]).bincount()
    assert ((counts - 1000) ** 2 / 1000).sum() < 104  # The 0.1% point of chi-squared with 63 degrees of freedom.
