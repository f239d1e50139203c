"""The heat map of a patching sweep."""

from collections.abc import Sequence

import numpy as np
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure

from jaxformer.reports import style
from jaxformer.reports.inspection_text import visible

_COLOURS = LinearSegmentedColormap.from_list(
    "effects", [style.PALETTE[1], "#ffffff", style.PALETTE[0]]
).with_extremes(bad=style.RULE)
# A cell shows its number from this share of the largest effect on.
_WRITTEN = 0.15


def heat_map(
    effects: np.ndarray,
    activation: str,
    clean: float,
    corrupt: float,
    tokens: Sequence[tuple[str, str]] | None,
) -> Figure:
    """effects: [layers, columns]. tokens: both prompts' at each position, or None for heads."""
    layers, columns = effects.shape
    width, height = 0.44 * columns + 2, 0.32 * layers + (2.2 if tokens else 1.4)
    figure = style.new_figure(np.clip(width, 6, 40), np.clip(height, 3, 40))
    axes, most = figure.subplots(), float(np.nanmax(np.abs(effects))) or 1
    image = axes.imshow(effects, cmap=_COLOURS, vmin=-most, vmax=most, aspect="auto")
    for (layer, column), effect in np.ndenumerate(effects):
        if abs(effect) >= _WRITTEN * most and width <= 40:
            colour = "white" if abs(effect) > 0.7 * most else style.INK
            axes.text(
                column, layer, f"{effect:.2f}", ha="center", va="center", size=8, color=colour
            )
    title = (
        f"Patching {visible(activation)} from the clean prompt\n"
        f"Logit difference: {clean:.2f} clean, {corrupt:.2f} corrupt"
    )
    style.style_axes(axes, title=title, x="Token" if tokens else "Head", y="Layer")
    axes.grid(False)
    axes.set(xticks=range(columns), yticks=range(layers))
    if tokens:
        labels = [" / ".join(visible(t)[:18] for t in dict.fromkeys(pair)) for pair in tokens]
        axes.set_xticks(range(columns), labels, rotation=90, color=style.INK, **style.LITERAL)
    figure.colorbar(image, label="Share of the gap restored", shrink=0.8)
    return figure
