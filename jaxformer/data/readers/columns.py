"""Decides which row of a table is its header, and which columns a task needs."""

import collections
import re
import statistics
from collections.abc import Mapping, Sequence

from jaxformer.errors import InputError, suggest

# Each role (text, label, source, target) and the column that the config gives it, if any.
Wanted = Mapping[str, int | str | None]

# In order of preference.
USUAL_NAMES = {
    "text": "text sentence review content message body question query utterance comment tweet "
    "document input",
    "label": "label labels category class intent sentiment target topic tag output",
    "source": "source src source_text input original",
    "target": "target tgt trg target_text translation output reference",
}
_LANGUAGES = (
    "ar cs da de el en es fi fr he hi hu it ja ko nl pl pt ro ru sv tr uk zh deu eng fra spa "
    "arabic chinese czech deutsch dutch englisch english french german hindi italian japanese "
    "korean polish portuguese romanian russian spanish swedish turkish ukrainian"
)
TITLE_ROWS = 30
# Columns that only number the rows.
ROW_NUMBERS = ("", "id", "idx", "index")


def plain(name: str) -> str:
    """A column's name, whatever its letter case and spacing."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def is_language(name: str) -> bool:
    """Whether a name is that of a common language, or its code."""
    return plain(name) in _LANGUAGES.split()


def by_name(names: Sequence[str], wanted: Wanted) -> dict[str, int]:
    """The position of each role whose column has its configured name, or else a usual one."""
    keys, found = [plain(name) for name in names], dict[str, int]()
    for role in sorted(wanted, key=lambda role: wanted[role] is None):
        column = wanted[role]
        if isinstance(column, int):
            continue
        taken = [*found.values(), *(c - 1 for c in wanted.values() if isinstance(c, int))]
        for name in USUAL_NAMES[role].split() if column is None else [plain(column)]:
            if name in keys and keys.index(name) not in taken:
                found[role] = keys.index(name)
                break
    languages = [i for i, key in enumerate(keys) if is_language(key)]
    if not found and len(languages) == 2 and wanted == {"source": None, "target": None}:
        return {"source": languages[0], "target": languages[1]}
    return found


def named_header(rows: Sequence[list[str]], wanted: Wanted) -> int | None:
    """The index of an early row that names every column wanted."""
    for index, cells in enumerate(rows[:TITLE_ROWS]):
        if len(by_name(cells, wanted)) == len(wanted):
            return index
    return None


def find_header(
    rows: Sequence[list[str]], wanted: Wanted, header: bool | None
) -> tuple[int | None, bool]:
    """The index of the header, if there is one, and whether that is only a guess."""
    if header is False:
        return None, False
    filled = [sum(map(bool, cells)) for cells in rows]
    usual = statistics.mode(filled)
    first = next(i for i, n in enumerate(filled) if n >= min(2, usual))
    named = named_header(rows, wanted)
    # Further down a lone column, "text" is only a word.
    if named is not None and (filled[named] > 1 or named <= first):
        return named, False
    if header or any(isinstance(column, str) for column in wanted.values()):
        return first, False
    cells, below = rows[first], [row for row in rows[first + 1 :] if row != rows[first]]
    columns = [[row[i] for row in below if i < len(row)] for i in range(len(cells))]
    if any(cell and cell in column for cell, column in zip(cells, columns, strict=True)):
        return None, False
    if by_name(cells, dict.fromkeys(wanted)):
        return first, False
    return (first, True) if _unlike_the_rest(cells, columns, wanted) else (None, False)


def _unlike_the_rest(cells: list[str], columns: list[list[str]], wanted: Wanted) -> bool:
    """Whether a first row is a word or two in each cell, above sentences or repeating labels."""
    words = max(len(cell.split()) for cell in cells)
    columns = [column for column in columns if len(column) >= 4]
    if "label" in wanted:
        repeats = any(min(collections.Counter(column).values()) > 1 for column in columns)
        return words <= 2 and repeats
    longer = any(min(len(cell.split()) for cell in column) > 1 for column in columns)
    return words == 1 and longer and all(re.fullmatch(r"\w*", cell) for cell in cells)


def choose(
    names: Sequence[str] | None,
    rows: Sequence[list[str]],
    wanted: Wanted,
    file: object,
    delimited: bool,
) -> list[int]:
    """The position of each wanted column, given the header, if any, and the first rows."""
    width = len(names) if names else statistics.mode(map(len, rows))
    found = by_name(names or [], wanted)
    for role, column in wanted.items():
        if isinstance(column, int):
            if column > width:
                raise InputError(
                    f"data.{role}_column is {column}, but {file} has {width} columns. "
                    f"Count from 1{', and check data.delimiter' * delimited}."
                )
            found[role] = column - 1
        elif column is not None and role not in found:
            hint = suggest(column, names) if names else "Without a header, give its position."
            raise InputError(f"{file} has no column {column!r} for data.{role}_column. {hint}")
    if len(set(found.values())) < len(found):
        keys = " and ".join(f"data.{role}_column" for role in wanted)
        raise InputError(f"{keys} are the same column of {file}. Change one.")
    for role, position in found.items():
        twins = [name for name in names or [] if names and plain(name) == plain(names[position])]
        if len(twins) > 1 and not isinstance(wanted[role], int):
            raise InputError(
                f"{file} has {len(twins)} columns named {twins[0]!r}. Rename one, or set "
                f"data.{role}_column to a position, counted from 1."
            )
    values = [[row[i] for row in rows if len(row) == width and row[i]] for i in range(width)]
    missing = [role for role in wanted if role not in found]
    spare = [i for i in range(width) if i not in found.values() and values[i]]
    spare = [i for i in spare if not names or plain(names[i]) not in ROW_NUMBERS]
    if missing and len(spare) != len(missing):
        if not delimited and len(spare) < len(missing):
            raise InputError(_lacks_field(names or (), missing, file))
        raise InputError(_cannot_tell(names, width, missing, file))
    if missing == ["text", "label"]:  # Labels repeat more than texts do, and are shorter.
        spare.sort(key=lambda i: (-len(set(values[i])), -sum(map(len, values[i]))))
    found |= zip(missing, spare, strict=False)
    return [found[role] for role in wanted]


def _cannot_tell(names: Sequence[str] | None, width: int, missing: list[str], file: object) -> str:
    roles = " and the ".join(missing)
    keys = " and ".join(f"data.{role}_column" for role in missing)
    if width == 1:
        fix = "give data.train=[SOURCE_FILE,TARGET_FILE]" if "target" in missing else "add one"
        return (
            f"{file} has one column, so the {missing[-1]} is missing. Set data.delimiter if its "
            f"cells are not separated by commas, semicolons or tabs, or {fix}."
        )
    if names:
        listed = ", ".join(map(repr, names))
        return f"Which column of {file} holds the {roles}? Set {keys} to one of {listed}."
    return (
        f"Which of the {width} columns of {file} holds the {roles}? Set {keys} to a name in its "
        "header or a position counted from 1."
    )


def _lacks_field(names: Sequence[str], missing: list[str], file: object) -> str:
    return (
        f"{file} has no field for the {' and the '.join(missing)}: its records hold "
        f"{', '.join(map(repr, names)) or 'nothing'}. Give each record a field called "
        f"{missing[-1]!r} that holds one string or number."
    )
