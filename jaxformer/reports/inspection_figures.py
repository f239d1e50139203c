"""An inspection's figures, as matplotlib objects."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import LinearSegmentedColormap, PowerNorm
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import LogLocator, MaxNLocator

from jaxformer.analysis.heads import Attention
from jaxformer.reports import style
from jaxformer.reports.inspection_text import TITLES, depth_name, visible

_BLUES = LinearSegmentedColormap.from_list("weights", ["#ffffff", "#4ba3d9", "#08306b"])
_COLOURS = dict(zip(("attention", "ffn", "cross_attention"), style.PALETTE, strict=False))
_FLAGS = {"uniform": style.PALETTE[2], "stuck": style.PALETTE[1], "absent": style.GRID}
_MOST_TICKS = 128


def attention_figure(name: str, attention: Attention, layer: int, head: int) -> Figure:
    """One head's weights, with a row for each query."""
    width, height = (
        np.clip(0.2 * len(tokens), 3, 16) for tokens in (attention.keys, attention.queries)
    )
    figure = style.new_figure(width + 2.2, height + 1.4)
    axes = figure.subplots()
    image = _draw_weights(axes, attention.weights[layer, head])
    x, y = ("Source", "Target") if name.endswith("cross_attention") else ("Key", "Query")
    _style_map(axes, f"{TITLES[name]}, layer {layer}, head {head}", x, y)
    _token_ticks(axes.xaxis, attention.keys, rotation=90)
    _token_ticks(axes.yaxis, attention.queries)
    figure.colorbar(image, label="Weight", shrink=0.8)
    return figure


def overview_figure(name: str, attention: Attention) -> Figure:
    """Every head's weights, with a row for each layer."""
    layers, heads, queries, keys = attention.weights.shape
    # One image for all: an axes for each of a thousand heads takes minutes to lay out.
    gaps = [(0, 0), (0, 0), (0, math.ceil(queries / 16)), (0, math.ceil(keys / 16))]
    tiles = np.pad(attention.weights, gaps, constant_values=np.nan).swapaxes(1, 2)
    cell = np.clip(12 / max(layers, heads), 0.3, 1.4)
    figure = style.new_figure(max(cell * heads + 1.8, 4), cell * layers + 1.2)
    axes = figure.subplots()
    extent = (-0.5, heads - 0.5, layers - 0.5, -0.5)
    image = _draw_weights(axes, tiles.reshape(layers * tiles.shape[1], -1), extent=extent)
    _style_map(axes, TITLES[name], "Head", "Layer")
    axes.set(xticks=range(heads), yticks=range(layers), facecolor=style.GRID, aspect="equal")
    figure.colorbar(image, label="Weight", shrink=0.6)
    return figure


def entropy_figure(name: str, attention: Attention) -> Figure:
    """Each head's entropy, with a frame around those that are uniform or stuck."""
    layers, heads = attention.entropy.shape
    figure = style.new_figure(max(0.5 * heads + 2, 5), 0.34 * layers + 1.3)
    axes, most = figure.subplots(), attention.max_entropy or 1
    axes.imshow(attention.entropy, cmap=_BLUES, vmin=0, vmax=most, aspect="auto")
    for (layer, head), bits in np.ndenumerate(attention.entropy):
        _write_cell(axes, head, layer, f"{bits:.2f}", bits / most)
    frames = {}
    for flag in attention.flags or ():
        corner, colour = (flag["head"] - 0.45, flag["layer"] - 0.44), _FLAGS[flag["flag"]]
        frame = Rectangle(corner, 0.9, 0.88, fill=False, color=colour, linewidth=2)
        frames[flag["flag"]] = axes.add_patch(frame)
    title = f"{TITLES[name]}: entropy in bits, of at most {attention.max_entropy:.2f}"
    _style_map(axes, title, "Head", "Layer")
    axes.set(xticks=range(heads), yticks=range(layers))
    if frames:
        style.add_legend(figure, list(frames.values()), list(frames))
    return figure


def stream_figure(found: dict[str, Any], token: str) -> Figure:
    """The lengths of `Findings.stream_at`, above each update's share of the stream."""
    blocks = found["blocks"]
    layers, parts = np.arange(len(blocks)), list(blocks[0]["updates"])
    figure = style.new_figure(np.clip(0.5 * len(blocks) + 3, 7, 16), 5.2)
    lengths, shares = figure.subplots(2, sharex=True, height_ratios=(3, 2))
    width = 0.8 / (len(parts) + 1)
    places = [layers - 0.4 + (i + 0.5) * width for i in range(len(parts) + 1)]
    bars = [lengths.bar(places[0], [b["stream"] for b in blocks], width, color=style.RULE)]
    for place, part in zip(places[1:], parts, strict=True):
        colour = _COLOURS[part]
        bars.append(lengths.bar(place, [b["updates"][part] for b in blocks], width, color=colour))
        ratios = np.array([b["shares"][part] for b in blocks], float)
        shares.plot(layers, ratios, marker="o", markersize=4, color=colour)
    growth = "" if found["growth"] is None else f": grows {found['growth']:.3g} times"
    title = f'Residual stream at token {found["token"]}, "{visible(token)}"{growth}'
    style.style_axes(lengths, title=title, y="Length")
    style.style_axes(shares, x="Layer", y="Share of the stream")
    drawn = [share or 0 for block in blocks for share in block["shares"].values()]
    if max(drawn) > 10 * min(drawn) > 0:
        shares.set_yscale("log")
        shares.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
        shares.minorticks_off()
    else:
        shares.set_ylim(bottom=0)
    shares.yaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
    shares.xaxis.set_major_locator(MaxNLocator(16, integer=True, min_n_ticks=1))
    labels = ["Stream entering", *(TITLES[part] for part in parts)]
    style.add_legend(figure, [group[0] for group in bars], labels)
    return figure


def lens_figure(rows: list[dict[str, Any]], title: str) -> Figure:
    """The predictions of `Findings.lens_at`, with a row for each depth."""
    values = np.array([[p["probability"] for p in row["predictions"]] for row in rows])
    figure = style.new_figure(max(1.7 * values.shape[1] + 1.2, 5), 0.34 * len(rows) + 1.1)
    axes = figure.subplots()
    axes.imshow(values, cmap=_BLUES, vmin=0, vmax=1, aspect="auto")
    for (depth, rank), value in np.ndenumerate(values):
        text = _short(rows[depth]["predictions"][rank]["text"])
        _write_cell(axes, rank, depth, f"{text}  {value:.0%}", value)
    _style_map(axes, title, "Rank", "After")
    axes.set_xticks(range(values.shape[1]), [str(n + 1) for n in range(values.shape[1])])
    axes.set_yticks(range(len(rows)), [depth_name(row["layer"]) for row in rows])
    return figure


def _draw_weights(axes: Axes, weights: np.ndarray, **options: Any) -> Any:
    # A square root, or all but the largest weight of a long row would look like nothing.
    return axes.imshow(weights, cmap=_BLUES, norm=PowerNorm(0.5, 0, 1), aspect="auto", **options)


def _style_map(axes: Axes, title: str, x: str, y: str) -> None:
    style.style_axes(axes, title=title, x=x, y=y)
    axes.grid(False)


def _write_cell(axes: Axes, x: int, y: int, text: str, darkness: float) -> None:
    colour = "white" if darkness > 0.6 else style.INK
    axes.text(x, y, text, ha="center", va="center", fontsize=8.5, color=colour, **style.LITERAL)


def _token_ticks(axis: Axis, tokens: Sequence[str], **options: Any) -> None:
    shown = range(0, len(tokens), math.ceil(len(tokens) / _MOST_TICKS))
    size = 9 if len(shown) <= 80 else 7
    labels = [_short(tokens[i]) for i in shown]
    axis.set_ticks(shown, labels, fontsize=size, color=style.INK, **options, **style.LITERAL)


def _short(token: str, most: int = 18) -> str:
    text = visible(token)
    return text if len(text) <= most else text[: most - 1] + "…"
