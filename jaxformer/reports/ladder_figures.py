"""A ladder's figure: loss against compute, beside each variant's multiplier against size."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from jaxformer.reports import study_text, style
from jaxformer.reports.study_text import Results

# Beyond this factor either way, a multiplier is an arrow at the edge and does not set the scale.
_FARTHEST = 20.0


def scaling_plot(results: Results) -> Figure:
    """Both panels, for the sizes that have ended."""
    ended = [size for size in results["sizes"] if not size["missing_runs"]]
    figure = style.new_figure(10.5, 4.4)
    losses, gains = figure.subplots(1, 2)
    name = study_text.metric_name(results)
    style.style_axes(
        losses,
        title="Score against compute",
        x="Training FLOPs",
        y=f"{name[0].upper()}{name[1:]} ({study_text.direction(results)})",
    )
    style.style_axes(gains, title="Compute multiplier (above 1 is a gain)", x="Size")
    looks = [{"color": style.INK}, *map(style.line_style, range(len(results["scaling"])))]
    handles = [_draw_scores(losses, ended, i, look) for i, look in enumerate(looks)]
    _scale_scores(losses, ended, results["higher_is_better"])
    _draw_multipliers(gains, results["scaling"], ended, looks[1:])
    style.add_legend(figure, handles, [row["name"] for row in results["variants"]])
    figure.supxlabel(
        "Left: small dots are single seeds. Right: bars are 95% intervals over seeds, hollow "
        "points are extrapolated, and triangles are off the scale.",
        color=style.MUTED,
        fontsize=9,
    )
    return figure


def _draw_scores(axes: Axes, sizes: list[Results], index: int, look: dict[str, Any]) -> Any:
    rows = [row for size in sizes if (row := size["variants"][index])["mean"] is not None]
    for row in rows:
        flops = [row["train_flops"]] * len(row["values"])
        axes.plot(flops, row["values"], ".", markersize=3, color=look["color"], alpha=0.5)
    flops, means = ([row[key] for row in rows] for key in ("train_flops", "mean"))
    return axes.plot(flops, means, marker="o", markersize=4, linewidth=1.5, **look)[0]


def _scale_scores(axes: Axes, sizes: list[Results], higher_is_better: bool) -> None:
    axes.set_xscale("log")
    axes.xaxis.set_minor_formatter(NullFormatter())
    scores = [v for size in sizes for row in size["variants"] for v in row["values"] if v]
    if scores and min(scores) > 0 and not higher_is_better:
        axes.set_yscale("log")
        narrow = max(scores) < 10 * min(scores)
        axes.yaxis.set_major_locator(MaxNLocator(7) if narrow else LogLocator(subs=(1, 2, 5)))
        _plain_labels(axes)


def _draw_multipliers(
    axes: Axes, gains: list[dict[str, Any]], sizes: list[Results], looks: list[dict[str, Any]]
) -> None:
    flops = np.log([size["variants"][0]["train_flops"] or 1 for size in sizes])
    ends = [
        end
        for gain in gains
        for size in gain["sizes"]
        if 1 / _FARTHEST <= (size["multiplier"] or 0) <= _FARTHEST
        for end in size["interval"] or [size["multiplier"]]
    ]
    low = max(min([1, *ends]), 1 / _FARTHEST) / 1.15
    high = min(max([1, *ends]), _FARTHEST) * 1.15
    axes.set(yscale="log", ylim=(low, high))
    axes.axhline(1, color=style.INK, linewidth=0.9)
    for index, (gain, look) in enumerate(zip(gains, looks, strict=True)):
        # Side by side, so that one variant's bars do not hide another's.
        x = flops + np.ptp(flops) * 0.08 * ((index + 0.5) / len(gains) - 0.5)
        values = np.array([size["multiplier"] for size in gain["sizes"]], float)
        axes.plot(x, values, linewidth=1.3, **look)
        for at, value, size in zip(x, values, gain["sizes"], strict=True):
            if size["interval"]:
                axes.plot([at, at], size["interval"], color=look["color"], linewidth=1.3)
            axes.plot(
                at,
                np.clip(value, low, high),
                marker="v" if value < low else "^" if value > high else "o",
                markersize=5.5,
                color=look["color"],
                markerfacecolor="white" if size["extrapolated"] else look["color"],
                clip_on=False,
            )
    axes.set_xticks(flops, [style.wrap(size["name"], 12) for size in sizes], **style.LITERAL)
    axes.yaxis.set_major_locator(MaxNLocator(6) if high < 4 * low else LogLocator(subs=(1, 2, 5)))
    _plain_labels(axes)


def _plain_labels(axes: Axes) -> None:
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.tick_params(axis="y", which="minor", length=0)
