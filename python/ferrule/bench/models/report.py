"""The measures of a comparison, in words and as a plot."""

import statistics
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Measure:
    title: str
    unit: str
    unit_size: float
    """In seconds or bytes."""


MEASURES = {
    "time_to_first_token": Measure("first token", "ms", 1e-3),
    "time_per_output_token": Measure("per output token", "ms", 1e-3),
    "end_to_end_time": Measure("end to end", "s", 1),
    "peak_memory": Measure("peak memory", "MiB", 2**20),
    "start_up_time": Measure("start-up", "s", 1),
}
_ACCURACIES = {
    "kl_divergence": ("KL divergence", "{:.2e}"),
    "top1_agreement": ("top-1 agreement", "{:.1%}"),
    "perplexity": ("perplexity", "{:.5g}"),
}


def summarise(answers: list[dict[str, Any]]) -> dict[str, Any]:
    """One candidate's processes as one result: each measure's median, and its spread."""
    result: dict[str, Any] = {}
    for answer in answers:
        result |= {name: answer[name] for name in ("error", "replays") if name in answer} | answer.get("accuracy", {})
    for name in (*MEASURES, "first_token_after_loading"):
        if values := [value for answer in answers for value in answer.get(name, ()) if value is not None]:
            result[name] = {"median": statistics.median(values), "min": min(values), "max": max(values)}
    return result


def _in_units(spread: dict[str, float], measure: Measure) -> list[float]:
    return [spread[name] / measure.unit_size for name in ("median", "min", "max")]


def _cell(spread: dict[str, float] | None, measure: Measure) -> str:
    if spread is None:
        return "-"
    median, least, most = (f"{value:.0f}" if value >= 100 else f"{value:#.3g}" for value in _in_units(spread, measure))
    return f"{median} ({least} to {most})"


def rows_of(results: dict[str, dict[str, Any]]) -> list[list[str]]:
    rows = [["median (range)", *results]]
    for name, measure in MEASURES.items():
        rows.append(
            [f"{measure.title}, {measure.unit}", *(_cell(result.get(name), measure) for result in results.values())]
        )
    for name, (title, form) in _ACCURACIES.items():
        rows.append(
            [title, *("-" if result.get(name) is None else form.format(result[name]) for result in results.values())]
        )
    return [row for row in rows if set(row[1:]) != {"-"}]


def draw(results: dict[str, dict[str, Any]], path: str) -> None:
    from matplotlib.figure import Figure

    shown = {name: measure for name, measure in MEASURES.items() if any(name in result for result in results.values())}
    figure = Figure(figsize=(2.6 * len(shown), 3), layout="constrained")
    for index, (name, measure) in enumerate(shown.items(), 1):
        axes = figure.add_subplot(1, len(shown), index, title=f"{measure.title}, {measure.unit}")
        for candidate, result in results.items():
            if name in result:
                median, least, most = _in_units(result[name], measure)
                axes.bar(candidate, median, yerr=[[median - least], [most - median]], capsize=3)
        axes.tick_params("x", labelrotation=20)
    figure.savefig(path)
