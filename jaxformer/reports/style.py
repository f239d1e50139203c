"""What the figures share. Nothing here touches pyplot or matplotlib's global settings."""

import base64
import io
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

INK = "#1f2933"
MUTED = "#66727f"
RULE = "#c5ccd3"
GRID = "#e9edf0"
# Okabe and Ito's colours, which stay distinct with the common kinds of colour blindness.
PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7a6a00")

# Keywords for any text that a user wrote: without them `$x$` is typeset and `$\x$` raises.
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}


def new_figure(width: float, height: float) -> Figure:
    """An empty figure, sized in inches, that needs no display."""
    figure = Figure(figsize=(width, height), layout="constrained", facecolor="white")
    FigureCanvasAgg(figure)
    return figure


def style_axes(axes: Axes, *, title: str = "", x: str = "", y: str = "") -> None:
    """Gives `axes` a faint grid, two quiet spines and its labels."""
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(RULE)
    axes.tick_params(color=RULE, labelcolor=MUTED, labelsize=9)
    axes.grid(color=GRID, linewidth=0.8)
    axes.set_axisbelow(True)
    axes.set_title(title, loc="left", color=INK, fontsize=10, **LITERAL)
    axes.set_xlabel(x, color=MUTED, fontsize=9.5, **LITERAL)
    axes.set_ylabel(y, color=MUTED, fontsize=9.5, **LITERAL)


def line_style(index: int) -> dict[str, Any]:
    """The colour and dashes of the `index`th line. Dashes change when the colours run out."""
    lap, colour = divmod(index, len(PALETTE))
    return {"color": PALETTE[colour], "linestyle": ("-", "--", "-.", ":")[lap % 4]}


def add_legend(figure: Figure, handles: Sequence[Artist], labels: Sequence[str]) -> None:
    """A legend to the right of the axes, whose labels are shown as they were written."""
    # Labels go in afterwards, because matplotlib leaves out any that starts with "_".
    legend = figure.legend(
        handles, ["-"] * len(labels), loc="outside right center", frameon=False, fontsize=9
    )
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=wrap(label), color=INK, **LITERAL)


def wrap(label: str, width: int = 28) -> str:
    """`label` on as many lines as it needs, so that a long one cannot squeeze out the plot."""
    return textwrap.fill(label, width)


def png_bytes(figure: Figure, dpi: int = 150) -> bytes:
    """`figure` as a PNG file."""
    return _saved(figure, format="png", dpi=dpi, metadata={"Software": None})


def vector_bytes(figure: Figure, kind: str) -> bytes:
    """`figure` as a "pdf" or "svg" file, which is the same whenever it is drawn."""
    # Publishers refuse the Type 3 fonts that matplotlib embeds by default.
    with matplotlib.rc_context({"pdf.fonttype": 42, "svg.hashsalt": "jaxformer"}):
        undated = {"CreationDate" if kind == "pdf" else "Date": None}
        return _saved(figure, format=kind, metadata=undated)


def _saved(figure: Figure, **options: Any) -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        # A character that the font lacks shows as a box; a warning for each adds nothing.
        warnings.filterwarnings("ignore", message="Glyph .* missing from")
        figure.savefig(buffer, **options)
    return buffer.getvalue()


def data_uri(figure: Figure) -> str:
    """`figure` as the `src` of an image in a self-contained page."""
    return "data:image/png;base64," + base64.b64encode(png_bytes(figure, dpi=180)).decode()
