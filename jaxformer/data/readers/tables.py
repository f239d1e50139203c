"""Reads the wanted columns of a CSV, TSV, JSON Lines or Parquet file."""

import itertools
import json
import math
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from jaxformer.config import DataConfig
from jaxformer.data.readers import columns, delimited
from jaxformer.data.readers.delimited import Row
from jaxformer.data.readers.lines import open_binary, read_lines
from jaxformer.data.warnings import ReadWarnings
from jaxformer.errors import InputError

SUFFIXES = (".csv", ".tsv", ".tab", ".jsonl", ".ndjson", ".json", ".parquet")
# The layout of a file is decided from its first rows, up to this many or this much text.
_SAMPLE_ROWS, _SAMPLE_SIZE = 1000, 16 << 20
_SURROGATE = re.compile("[\ud800-\udfff]")

T = TypeVar("T")
Records = Iterator[tuple[int, Any]]


def suffix(path: Path) -> str:
    """The suffix that tells a file's format: ".csv" for "A.CSV.gz"."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_table(
    path: Path, roles: Iterable[str], config: DataConfig, warnings: ReadWarnings
) -> Iterator[Row]:
    """The line number and one text for each role, for each row that has them all."""
    wanted = {role: getattr(config, f"{role}_column") for role in roles}
    with open_binary(path) as stream:
        if suffix(path) == ".parquet":
            rows = _from_records(_parquet(stream, path), wanted, path, warnings)
        else:
            lines = read_lines(stream, path, config.encoding)
            head = _first(lines)
            lines = itertools.chain(head, lines)
            first = next((line.strip() for line in head if line.strip()), "")
            if suffix(path) in (".jsonl", ".ndjson", ".json") or re.match(r'{\s*".*}$', first):
                rows = _from_records(_json(lines, first, path), wanted, path, warnings)
            else:
                rows = _from_delimited(lines, head, wanted, config, path, warnings)
        for line, cells in rows:
            if all(cells):
                yield line, cells
            else:
                warnings.skip(f"with no {list(wanted)[cells.index('')]}", path.name, line)


def _first(items: Iterator[T]) -> list[T]:
    taken, size = [], 0
    for item in itertools.islice(items, _SAMPLE_ROWS):
        taken.append(item)
        if (size := size + len(str(item))) > _SAMPLE_SIZE:
            break
    return taken


def _from_delimited(
    lines: Iterable[str],
    head: list[str],
    wanted: columns.Wanted,
    config: DataConfig,
    path: Path,
    warnings: ReadWarnings,
) -> Iterator[Row]:
    delimiter = config.delimiter
    if head and (declared := re.fullmatch(r'"?sep=(.)"?', head[0], re.IGNORECASE)):  # Excel's.
        delimiter = delimiter or declared[1]
        lines = itertools.chain([""], itertools.islice(lines, 1, None))
    tab_width, _ = delimited.usual_width(line.split("\t") for line in head)
    if delimiter is None:
        delimiter = _find_delimiter(head, tab_width, wanted, path)
    rows = delimited.split_rows(lines, delimited.named_delimiter(delimiter), tab_width)
    sample = _first(rows)
    if not sample:
        return
    at, guessed = columns.find_header([cells for _, cells in sample], wanted, config.header)
    names = None
    if at is not None:
        (line, names), above, sample = sample[at], sample[:at], sample[at + 1 :]
        for number, _ in above:
            warnings.skip("above the header", path.name, number)
        if guessed:
            warnings.remarks.append(
                f"took line {line} of {path.name} for a header. If it is data, set "
                "data.header=false."
            )
    if not sample:
        return
    body = [cells for _, cells in sample]
    positions = columns.choose(names, body, wanted, path)
    width = len(names) if names else max(delimited.usual_width(body)[0], max(positions) + 1)
    if names and not names[-1] and not all(any(cells[-1:]) for cells in body):
        width = max(max(i for i, name in enumerate(names) if name), *positions) + 1
    for line, cells in itertools.chain(sample, rows):
        if cells == names:
            warnings.skip("repeating the header", path.name, line)
        elif any(cells[width:]):
            reason = f"with more than {width} cells; quote any text that holds {delimiter!r}"
            warnings.skip(reason, path.name, line)
        else:
            yield line, [cells[i] if i < len(cells) else "" for i in positions]


def _find_delimiter(head: list[str], tab_width: int, wanted: columns.Wanted, path: Path) -> str:
    """The one that reveals a header, or else splits the most rows alike."""

    own = "," if suffix(path) == ".csv" else "\t"

    def merit(delimiter: str) -> tuple[bool, float]:
        rows = [cells for _, cells in delimited.split_rows(head, delimiter, tab_width)]
        header = columns.named_header(rows, wanted)
        if header is not None and len(rows[header]) == 1:  # It shows under any delimiter.
            return delimiter == own, 0
        share = delimited.usual_width(rows)[1] / max(1, len(rows))
        if share <= 0.5:
            return header is not None, 0.1 * (delimiter == own)
        # Prose is full of commas, and has few tabs.
        return header is not None, share + 0.4 * (delimiter == "\t")

    return max(delimited.DELIMITERS, key=merit)


def _json(lines: Iterable[str], first: str, path: Path) -> Records:
    whole = re.match(r"\[\s*(\{|$|\[)", first)  # One array of records, not a record a line.
    for number, line in enumerate(["\n".join(lines)] if whole else lines, 1):
        if not line.strip():
            continue
        try:
            value = json.loads(line, strict=False)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{path}, line {number + error.lineno - 1}, is not valid JSON: {error.msg} "
                f"(column {error.colno}). JSON Lines has one whole object on each line."
            ) from None
        yield from enumerate(value, 1) if whole else [(number, value)]


def _parquet(stream: Any, path: Path) -> Records:
    try:
        import pyarrow.parquet
    except ImportError:
        raise InputError(
            f"Reading {path} needs pyarrow. Install jaxformer's `parquet` extra, or run "
            "`pip install pyarrow`."
        ) from None
    with tempfile.TemporaryFile() as unpacked:
        if path.suffix.lower() == ".gz":  # Parquet is read from its end, and gzip cannot seek.
            shutil.copyfileobj(stream, unpacked)
            stream = unpacked
        try:
            batches = pyarrow.parquet.ParquetFile(stream).iter_batches(batch_size=256)
            yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)
        except (pyarrow.ArrowException, OSError) as error:
            raise InputError(f"{path} is not a whole Parquet file ({error}).") from None


def _from_records(
    records: Records, wanted: columns.Wanted, path: Path, warnings: ReadWarnings
) -> Iterator[Row]:
    flat = ((line, _fields(record)) for line, record in records)
    sample = _first(flat)
    if not sample:
        return
    keys = list(dict.fromkeys(key for _, fields in sample for key in fields))
    body = [[_text(fields.get(key)) or "" for key in keys] for _, fields in sample]
    chosen = [keys[i] for i in columns.choose(keys, body, wanted, path)]
    for line, fields in itertools.chain(sample, flat):
        cells = []
        for key in chosen:
            if (cell := _text(fields.get(key))) is None:
                raise InputError(
                    f"{path}, line {line}: {key!r} holds a {type(fields[key]).__name__}, where "
                    "one text or number belongs. Flatten it, or name another column."
                )
            cells.append(cell)
        if any(map(_SURROGATE.search, cells)):
            warnings.skip("with half of a Unicode surrogate pair", path.name, line)
        else:
            yield line, cells


def _fields(record: Any) -> dict[str, Any]:
    """A record's values by name. {"translation": {"en": …}} gives "en"; a list gives "1", "2"."""
    if not isinstance(record, dict):
        values = record if isinstance(record, list) else [record]
        return {f"column_{i}": value for i, value in enumerate(values, 1)}
    fields = {columns.plain(k): v for k, v in record.items() if not isinstance(v, dict)}
    for nested in record.values():
        if isinstance(nested, dict):
            fields |= {k: v for k, v in _fields(nested).items() if k not in fields}
    return fields


def _text(value: Any) -> str | None:
    """A value as a CSV file would hold it, or None if it is not a single value."""
    if isinstance(value, list | bytes):
        return None
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return json.dumps(value) if isinstance(value, bool) else str(value).strip()
