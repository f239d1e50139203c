"""The figures of a single run."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from numpy.typing import ArrayLike

from jaxformer.reports import style

_MOST_COUNTED = 25  # Beyond this many labels, a count no longer fits in its cell.
_MOST_NAMED = 150  # Beyond this many, the axes number the labels instead of naming them.


def loss_curve(rows: Iterable[Mapping[str, Any]]) -> Figure:
    """Losses above the learning rate and the gradient norm, from the rows of metrics.jsonl."""
    # A training row may carry a null valid_loss only to say that there was no evaluation.
    rows = [
        {key: value for key, value in row.items() if key != "valid_loss" or value is not None}
        for row in rows
    ]
    figure = style.new_figure(8, 5.4)
    panels = figure.subplot_mosaic("LL;RG", height_ratios=[2.3, 1])
    style.style_axes(panels["L"], title="Loss (nats)")
    style.style_axes(panels["R"], title="Learning rate", x="Step")
    style.style_axes(panels["G"], title="Gradient norm", x="Step")

    def draw(panel: str, key: str, **look: Any) -> None:
        logged = [row for row in rows if key in row]
        # A null becomes NaN, which leaves a gap in the line where the step was not finite.
        values = np.array([row[key] for row in logged], dtype=float)
        finite = np.pad(np.isfinite(values), 1)
        if finite.any():
            # A point with no neighbour makes no line, so it needs a marker to be seen.
            alone = finite[1:-1] & ~finite[:-2] & ~finite[2:]
            look = {"marker": "o", "markevery": alone, "markersize": 4, "linewidth": 1.4} | look
            panels[panel].plot([row["step"] for row in logged], values, **look)
        panels[panel].xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))

    draw("L", "loss", color=style.PALETTE[0], label="training")
    draw("L", "valid_loss", color=style.PALETTE[1], label="validation", markevery=1)
    draw("R", "learning_rate", color=style.MUTED)
    draw("G", "gradient_norm", color=style.MUTED)
    if panels["L"].lines:
        panels["L"].legend(frameon=False, fontsize=9, labelcolor=style.INK, loc="upper right")
    return figure


def confusion_plot(matrix: ArrayLike, labels: Sequence[str]) -> Figure:
    """Counts of shape [true, predicted], each shaded by its share of its row."""
    counts, size = np.asarray(matrix), len(labels)
    if counts.shape != (size, size):
        raise ValueError(f"{size} labels need a matrix of {(size, size)}, not {counts.shape}.")
    # Shares rather than counts, so that a rare label's errors show as clearly as a common one's.
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)

    named, counted = size <= _MOST_NAMED, size <= _MOST_COUNTED
    names = [style.wrap(label) if counted else label for label in labels] if named else [""]
    longest = max(len(line) for name in names for line in name.split("\n"))
    font = 9 if counted else 7
    side = max(2.6, 0.42 * size) if counted else max(8.0, 0.135 * min(size, _MOST_NAMED))
    room = longest * font / 120
    upright = named and room > side / size
    figure = style.new_figure(side + room + 1.7, side + (room if upright else 0.2) + 1.0)
    figure.set_layout_engine("compressed")
    axes = figure.subplots()
    title = f"{np.trace(counts):,.0f} of {counts.sum():,.0f} correct"
    style.style_axes(axes, title=title, x="Predicted label", y="True label")
    # A square-root scale keeps a confusion of a few per cent visible beside the diagonal.
    image = axes.imshow(shares, cmap="Blues", norm=PowerNorm(0.5, 0, 1), interpolation="nearest")
    axes.grid(False)
    axes.spines[:].set_visible(False)
    if named:
        look = {"fontsize": font, "color": style.INK, **style.LITERAL}
        axes.set_xticks(range(size), names, rotation=90 if upright else 0, **look)
        axes.set_yticks(range(size), names, **look)
        axes.tick_params(length=0)
        edges = np.arange(size + 1) - 0.5
        axes.hlines(edges, edges[0], edges[-1], color=style.GRID, linewidth=0.5)
        axes.vlines(edges, edges[0], edges[-1], color=style.GRID, linewidth=0.5)
    if counted:
        for (true, predicted), count in np.ndenumerate(counts):
            colour = "white" if shares[true, predicted] > 0.4 else style.INK
            text = f"{count:,.0f}" if count else ""
            fit = min(10, 105 * side / size / max(len(text), 1))
            axes.text(predicted, true, text, ha="center", va="center", color=colour, fontsize=fit)

    bar = figure.colorbar(
        image, shrink=min(1, 3 / side), ticks=[0, 0.05, 0.25, 0.5, 1], format=PercentFormatter(1)
    )
    bar.set_label("Share of the true label", color=style.MUTED, fontsize=9.5)
    bar.ax.tick_params(color=style.RULE, labelcolor=style.MUTED, labelsize=9)
    bar.ax.spines[:].set_visible(False)
    return figure
