"""Walks every causal language model of the installed Transformers. docs/supported-models.md comes from this test.

To write that page anew, run it with FERRULE_UPDATE_DOCS=1.
"""

import copy
import logging
import os
import re
import tempfile
from dataclasses import dataclass, field

import pytest
import torch
import transformers

import ferrule
from any_model import CAUSAL_LMS, tiny_model
from ferrule.transformers.generation import graph_source, held_cache
from manual import ROOT
from oracles import relative_error

PAGE = ROOT / "docs/supported-models.md"
# Past the windows of six tokens, and through a growth of the cache.
PADDED = torch.tensor([[0, 0, 9, 8, 7], [5, 6, 7, 8, 11]])
NEW_TOKENS, STEPS_IN_A_GRAPH = 8, 4
COLUMNS = {
    "Norms": r".*norm",
    "MLP": r"swiglu|geglu|glu|activation",
    "Experts": r"moe_combine",
    "Attention": r"attention|mla_decode|mla_sparse|gated_delta_rule",
}


@dataclass
class Outcome:
    faults: list[str] = field(default_factory=list)
    ops: set[str] = field(default_factory=set)
    reason: str | None = None
    """Why it is not replayed."""


def generate(model, ids, tokens=NEW_TOKENS):
    options = {"max_new_tokens": tokens, "eos_token_id": None, "forced_eos_token_id": None, "do_sample": False}
    ids = ids.to(model.device)
    torch.manual_seed(0)
    return model.generate(
        ids, attention_mask=(ids > 0).long(), return_dict_in_generate=True, output_logits=True, **options
    )


def logits_error(got, expected):
    got, expected = (torch.stack(each.logits).clamp(min=-1e4) for each in (got, expected))
    return relative_error(got * (expected > -1e4), expected * (expected > -1e4))


def originals(name, device):
    """The model and its answers. Some can take no batch, and some cannot be built this small."""
    answers = []
    try:
        torch.manual_seed(0)
        model = tiny_model(name).to(device)
        for ids in (PADDED[1:], PADDED):
            answers.append((ids, generate(copy.deepcopy(model), ids)))
    except Exception:
        return (model, answers) if answers else None
    return model, answers


def examine(model, answers, caplog):
    outcome = Outcome()
    accelerated = ferrule.accelerate(copy.deepcopy(model))
    for ids, expected in answers:
        caplog.clear()
        with ferrule.trace() as calls:
            got = generate(accelerated, ids)
        if not torch.equal(got.sequences, expected.sequences) or not logits_error(got, expected) < 2e-4:
            outcome.faults.append(f"{len(ids)} sequences: the logits are off by {logits_error(got, expected):.2g}")
        outcome.ops |= {op for call in calls for op in call.op.split("+")}
        reasons = re.findall(r"does not replay its steps: (.*)", caplog.text)
        if reasons or not any("replay: " in call.kernel for call in calls):
            outcome.reason = reasons[0] if reasons else "it has a `generate` of its own"

    quantized, (ids, expected) = ferrule.accelerate(model, quantize="q8_0"), answers[0]
    with ferrule.use_backend("native"):  # The kernels round activations, which can change a choice of experts.
        error = relative_error(
            *(each.clamp(min=-1e4) for each in (generate(quantized, ids, 1).logits[0], expected.logits[0]))
        )
    if not error < 2e-4:
        outcome.faults.append(f"in Q8_0 the logits are off by {error:.2g}")
    with ferrule.trace() as calls:
        generate(quantized, ids, 3)
    if not any(call.op == "quantized_matmul" for call in calls):
        outcome.faults.append("nothing is packed")
    if outcome.reason is None and not any("replay: " in call.kernel for call in calls):
        outcome.faults.append("in Q8_0 it is not replayed")
    with tempfile.TemporaryDirectory() as folder:
        quantized.save_pretrained(folder)
        saved, _ = ferrule.load(folder, device=quantized.device, dtype="float32")
    torch.testing.assert_close(saved.state_dict(), quantized.state_dict(), rtol=0, atol=0)
    with ferrule.use_backend("native"):
        error = relative_error(*(generate(each, ids, 1).logits[0].clamp(min=-1e4) for each in (saved, quantized)))
    if not error < 2e-4:
        outcome.faults.append(f"saved and loaded, the logits are off by {error:.2g}")
    return outcome


def table(outcomes, left_out):
    rows = [["Class", *COLUMNS, "Replayed"], ["---"] * (len(COLUMNS) + 2)]
    for name, outcome in sorted(outcomes.items()):
        marks = ["yes" if any(re.fullmatch(ops, op) for op in outcome.ops) else "" for ops in COLUMNS.values()]
        reason = re.sub(r" by \S+ of their size|^record: ", "", outcome.reason or "")
        rows.append([name, *marks, f"no: {reason}" if reason else "yes"])
    replayed = sum(each.reason is None for each in outcomes.values())
    return (
        f"With Transformers {transformers.__version__}, "
        f"{len(outcomes)} classes were checked, and {replayed} are replayed.\n\n"
        + "".join(f"| {' | '.join(row)} |\n" for row in rows)
        + "\nThese were not checked, since Transformers does not run them with the test's tiny configs:\n"
        + f"{', '.join(left_out)}.\n"
    )


@pytest.mark.filterwarnings("ignore")
def test_every_causal_lm_gives_the_original_s_results(device, caplog, monkeypatch):
    monkeypatch.setattr(graph_source, "_LEAST_STEPS", STEPS_IN_A_GRAPH)
    monkeypatch.setattr(held_cache, "_CAPACITY_UNIT", 2)
    caplog.set_level(logging.INFO, "ferrule")
    outcomes, left_out = {}, []
    for name in sorted(CAUSAL_LMS):
        if (found := originals(name, device)) is None:
            left_out.append(name)
            continue
        try:
            outcomes[name] = examine(*found, caplog)
        except Exception as error:
            outcomes[name] = Outcome([repr(error)])
    assert {name: each.faults for name, each in outcomes.items() if each.faults} == {}
    assert len(outcomes) >= 0.9 * len(CAUSAL_LMS)
    not_replayed = {name: each.reason for name, each in outcomes.items() if each.reason}
    assert len(not_replayed) <= 0.15 * len(outcomes), not_replayed

    introduction, _, listed = PAGE.read_text().partition("With Transformers ")
    if device == "cpu" and os.environ.get("FERRULE_UPDATE_DOCS") == "1":
        PAGE.write_text(introduction + table(outcomes, left_out))
    elif device == "cpu" and listed.startswith(f"{transformers.__version__},"):
        # Optional packages decide whether some classes can be built.
        named = [f"| {name} |" for name in outcomes if f"| {name} |" in listed]
        rows = [row for row in table(outcomes, left_out).splitlines() if row.startswith(tuple(named))]
        assert len(rows) >= 0.9 * len(outcomes)
        assert [row for row in rows if row not in listed] == []
