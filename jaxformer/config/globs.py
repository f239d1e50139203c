"""Expands the globs in data paths. Whatever exists under its literal name is not a pattern."""

import glob
import os
from pathlib import Path


def expand(pattern: str | os.PathLike[str]) -> list[Path]:
    """The paths that match. Brackets and stars in the name of an existing folder are plain text."""
    path = Path(os.path.expanduser(pattern))
    start = next((part for part in (path, *path.parents) if os.path.lexists(part)), Path())
    if start == path:
        return [path]
    rest = os.path.join(*path.parts[len(start.parts) :])
    return [start / found for found in glob.glob(rest, root_dir=start, recursive=True)]
