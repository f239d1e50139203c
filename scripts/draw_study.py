"""Draws a study's forest plot, or a ladder's curves, from its results.json for the manual."""

import argparse
import json
from pathlib import Path

from jaxformer.reports.ladder_figures import scaling_plot
from jaxformer.reports.study_figures import forest_plot
from jaxformer.reports.style import png_bytes

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("png", type=Path)
    options = parser.parse_args()
    results = json.loads(options.results.read_bytes())
    draw = scaling_plot if results.get("scaling") else forest_plot
    options.png.write_bytes(png_bytes(draw(results)))
