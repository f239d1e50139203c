"""Draws the results.json of position_study.py: the scores, above the probes."""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxformer.reports import style


def draw_seeds(axes: Axes, x: Any, values: Any, label: str, index: int) -> None:
    """`values` [points, seeds] as their mean, shaded from the lowest seed to the highest."""
    values, look = np.array(values), style.line_style(index)
    axes.plot(x, values.mean(1), marker="o", markersize=3.5, label=label, **look)
    axes.fill_between(x, values.min(1), values.max(1), color=look["color"], alpha=0.18, linewidth=0)
    axes.set_xticks(x)


def draw_scores(axes: Axes, results: dict[str, Any]) -> None:
    """Every seed's score, in a group for each setting."""
    style.style_axes(axes, title="At the training length", y="Bits per character")
    for group, found in enumerate(results.values()):
        for index, variant in enumerate(found["study"]["variants"]):
            x = [group + 0.12 * (index - 1)] * len(variant["values"])
            axes.plot(
                x, variant["values"], "o", markersize=4, color=style.PALETTE[index], alpha=0.8
            )
    axes.set_xticks(range(len(results)), list(results))


def draw(results: dict[str, Any]) -> Figure:
    """Scores and longer rows above, and a probe for each setting below."""
    figure = style.new_figure(10.5, 6.2)
    top, bottom = figure.subfigures(2, 1)
    scores, longer = top.subplots(1, 2)
    draw_scores(scores, results)
    if (found := results.get("char-64")) is None:
        raise SystemExit("These results lack char-64. Run position_study.py without --only.")
    style.style_axes(longer, title="Past it, for char-64", x="Evaluation length")
    for index, variant in enumerate(found["study"]["variants"]):
        if by_length := found["lengths"].get(variant["name"]):
            lengths = list(map(int, by_length))
            draw_seeds(longer, lengths, list(by_length.values()), variant["name"], index)
        else:
            longer.plot(
                [], [], "o", markersize=4, color=style.PALETTE[index], label=variant["name"]
            )

    panels = bottom.subplots(1, len(results), sharey=True, squeeze=False)[0]
    for axes, (name, found) in zip(panels, results.items(), strict=True):
        label = "R² of position, in no-positions" if axes is panels[0] else ""
        style.style_axes(axes, title=f"Probe, {name}", x="After this many layers", y=label)
        for index, (condition, seeds) in zip((0, 5, 6, 8), found["probes"].items(), strict=True):
            draw_seeds(axes, range(len(seeds[0])), np.transpose(seeds), condition, index)
    for axes in (longer, panels[-1]):
        axes.legend(frameon=False, fontsize=9, loc="center left", bbox_to_anchor=(1, 0.5))
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("png", type=Path)
    options = parser.parse_args()
    options.png.write_bytes(style.png_bytes(draw(json.loads(options.results.read_bytes()))))
