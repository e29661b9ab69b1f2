"""Speed against batch size, with a panel for each op."""

import math
from collections import defaultdict
from typing import Any

_PANELS_ACROSS = 4


def draw(results: list[dict[str, Any]], path: str) -> None:
    """`results` are those of matmul, as `ferrule bench --json` gives them."""
    from matplotlib.figure import Figure

    panels: dict[str, dict[str, list[tuple[int, float]]]] = defaultdict(lambda: defaultdict(list))
    for result in results:
        batch, rows, width = map(int, result["shape"].split(" x "))
        for name, seconds in ({"Ferrule": result["seconds"]} | result["peer_seconds"]).items():
            panels[f"{result['op'].partition(' ')[2]}, {rows} x {width}"][name].append((batch, batch / seconds))

    across = min(len(panels), _PANELS_ACROSS)
    down = math.ceil(len(panels) / across)
    figure = Figure(figsize=(3.2 * across, 2.8 * down), layout="constrained")
    for index, (title, lines) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(down, across, index, title=title)
        for name, points in lines.items():
            axes.loglog(*zip(*sorted(points), strict=True), marker=".", label=name)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:.0f}")
        axes.grid(alpha=0.3)
    figure.axes[0].legend()
    figure.supxlabel("tokens in a call")
    figure.supylabel("tokens per second")
    figure.savefig(path)
