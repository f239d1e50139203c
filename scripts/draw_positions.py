"""Draws the results.json of position_study.py: the losses by length, above the probes."""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxformer.reports import style

TITLES = {"char": "Characters", "bpe": "BPE tokens"}


def draw_seeds(axes: Axes, x: Any, values: Any, label: str, index: int) -> None:
    """`values` [points, seeds] as their mean, shaded from the lowest seed to the highest."""
    values, look = np.array(values), style.line_style(index)
    axes.plot(x, values.mean(1), marker="o", markersize=3.5, label=label, **look)
    axes.fill_between(x, values.min(1), values.max(1), color=look["color"], alpha=0.18, linewidth=0)
    axes.set_xticks(x)


def draw(results: dict[str, Any]) -> Figure:
    """A column for each setting."""
    figure = style.new_figure(3 + 2.2 * len(results), 5.6)
    panels = figure.subplots(2, len(results), sharey="row", squeeze=False)
    for (name, found), (losses, probes) in zip(results.items(), panels.T, strict=True):
        tokens, context = name.split("-")
        style.style_axes(
            losses, title=f"{TITLES[tokens]}, trained at {context}", x="Evaluation length"
        )
        style.style_axes(probes, x="After this many layers")
        for index, (variant, by_length) in enumerate(found["lengths"].items()):
            draw_seeds(losses, list(map(int, by_length)), list(by_length.values()), variant, index)
        for index, (condition, seeds) in zip((0, 4, 5, 6), found["probes"].items(), strict=True):
            draw_seeds(probes, range(len(seeds[0])), np.transpose(seeds), condition, index)
    for row, label in zip(
        panels, ("Bits per character", "R² of position, no-positions"), strict=True
    ):
        row[0].set_ylabel(label, color=style.MUTED, fontsize=9.5)
        row[-1].legend(frameon=False, fontsize=9, loc="center left", bbox_to_anchor=(1, 0.5))
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("png", type=Path)
    options = parser.parse_args()
    options.png.write_bytes(style.png_bytes(draw(json.loads(options.results.read_bytes()))))
