"""Draws a study's forest plot from its results.json, as the manual shows it."""

import argparse
import json
from pathlib import Path

from jaxformer.reports.study_figures import forest_plot
from jaxformer.reports.style import png_bytes

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("png", type=Path)
    options = parser.parse_args()
    options.png.write_bytes(png_bytes(forest_plot(json.loads(options.results.read_bytes()))))
