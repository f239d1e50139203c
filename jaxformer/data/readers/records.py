"""Finds a split's files, and reads them as documents, labelled texts or pairs."""

import glob
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from jaxformer.config import DataConfig
from jaxformer.data.readers import tables
from jaxformer.data.readers.delimited import Row
from jaxformer.data.readers.lines import open_binary, read_chunks, read_lines
from jaxformer.data.warnings import ReadWarnings, count, listing
from jaxformer.errors import InputError

_BREAKS = {"line": re.compile(r"\n(?:[ \t]*\n)*"), "paragraph": re.compile(r"\n(?:[ \t]*\n)+")}
_CLUTTER = ("__macosx", "__pycache__", "thumbs.db", "desktop.ini")
_FIXES = {
    **dict.fromkeys((".zip", ".bz2", ".xz", ".zst", ".7z", ".tar", ".tgz"), "Unpack it first."),
    **dict.fromkeys((".xlsx", ".xls", ".ods"), "Save it as CSV in UTF-8."),
    **dict.fromkeys((".pdf", ".docx", ".doc", ".rtf"), "Save it as plain text in UTF-8."),
}


def find_files(pattern: str, only_tables: bool, warnings: ReadWarnings) -> list[Path]:
    """The files that a path, folder or glob names, in an order that is the same everywhere."""
    path = Path(os.path.expanduser(pattern))
    found = [path] if os.path.exists(path) else map(Path, glob.glob(str(path), recursive=True))
    files: set[Path] = set()
    for item in found if pattern else ():
        files.update(_in_folder(item, only_tables, warnings) if item.is_dir() else [item])
    for file in files:
        if fix := _FIXES.get(tables.suffix(file)):
            raise InputError(f"{file} is a {tables.suffix(file)} file, which is not read. {fix}")
        if not file.is_file():
            raise InputError(f"{file} is not a regular file. Write the text to one first.")
        if not os.access(file, os.R_OK):
            raise InputError(f"{file} may not be read. Check its permissions.")
    return sorted(files, key=lambda file: file.parts)


def _in_folder(folder: Path, only_tables: bool, warnings: ReadWarnings) -> list[Path]:
    def shown(path: Path) -> bool:
        parts = path.relative_to(folder).parts
        return not any(part.startswith(".") or part.lower() in _CLUTTER for part in parts)

    files = sorted(path for path in folder.rglob("*") if path.is_file() and shown(path))
    kept = [path for path in files if tables.suffix(path) in tables.SUFFIXES]
    if not only_tables or not kept:
        return files
    if others := [path.name for path in files if tables.suffix(path) not in tables.SUFFIXES]:
        left_out = f"{count(len(others), 'file')} ({listing(others, len(others))})"
        warnings.remarks.append(f"read the folder's tables, and left out {left_out}.")
    return kept


def read_documents(
    path: Path, config: DataConfig, warnings: ReadWarnings
) -> Iterator[tuple[str, bool]]:
    """Pieces of text of bounded size, each with whether it opens a new document."""
    if tables.suffix(path) in tables.SUFFIXES or config.text_column is not None:
        for _, (text,) in tables.read_table(path, ["text"], config, warnings):
            yield text, True
        return
    with open_binary(path) as stream:
        held, opens = "", True
        for chunk in read_chunks(stream, path, config.encoding):
            text = held + chunk
            if config.documents == "file":
                body = text if not opens or text.strip() else ""
                parts = [body]
            else:  # Trailing space waits, since it may be the start of a break.
                body = text.rstrip(" \t\n")
                *ended, last = _BREAKS[config.documents].split(body)
                parts = [*(part.rstrip(" \t") for part in ended), last]
            held = text[len(body) :]
            for index, part in enumerate(parts):
                opens = opens or index > 0
                if part:
                    yield part.lstrip("\n") if opens and config.documents != "file" else part, opens
                    opens = False
    if opens:
        warnings.empty_files.append(path.name)


def read_parallel(
    source: Path, target: Path, config: DataConfig, warnings: ReadWarnings
) -> Iterator[Row]:
    """The line number and the two texts of each pair of lines."""
    with open_binary(source) as left, open_binary(target) as right:
        sides = (
            read_lines(left, source, config.encoding),
            read_lines(right, target, config.encoding),
        )
        lengths, last_text = [0, 0], [0, 0]
        for number, pair in enumerate(itertools.zip_longest(*sides), 1):
            texts = [(line or "").strip() for line in pair]
            for side in (0, 1):
                lengths[side] += pair[side] is not None
                last_text[side] = number if texts[side] else last_text[side]
            if all(texts):
                yield number, texts
            elif any(texts):
                warnings.skip(f"with no {'target' if texts[0] else 'source'}", source.name, number)
    # Blank lines at the end of one file are harmless; any other difference misaligns the pairs.
    if lengths[0] != lengths[1] and last_text[0] != last_text[1]:
        raise InputError(
            f"{source} has {count(lengths[0], 'line')} but {target} has {lengths[1]:,}. Parallel "
            "files need one line each for every pair, in the same order."
        )
