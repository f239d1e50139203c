"""Counts what was skipped or cut, so that it can be said once."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable

SHOWN = 5


def count(number: int, noun: str) -> str:
    """A number with its noun, as in 1 row or 2,000 rows."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listing(items: Iterable[object], total: int) -> str:
    """The first few of `total` items."""
    shown = [str(item) for item in itertools.islice(items, SHOWN)]
    return ", ".join(shown) + (", …" if total > len(shown) else "")


def places(first: list[tuple[str, int]], total: int) -> str:
    """The first (file, line) pairs of `total`, as in a.csv lines 3, 8; b.csv line 2, …."""
    groups = []
    for file, group in itertools.groupby(first, key=lambda place: place[0]):
        lines = [str(line) for _, line in group]
        groups.append(f"{file} line{'s' * (len(lines) > 1)} {', '.join(lines)}")
    return "; ".join(groups) + (", …" if total > len(first) else "")


class ReadWarnings:
    """What a reader has to say about its files."""

    def __init__(self) -> None:
        self.remarks: list[str] = []
        self.empty_files: list[str] = []
        self.json_as_text: list[str] = []
        # Of the settings that apply to only some kinds of file, those that applied to one.
        self.settings_used: set[str] = set()
        self._skipped: Counter[str] = Counter()
        self._places: defaultdict[str, list[tuple[str, int]]] = defaultdict(list)

    @property
    def skipped(self) -> int:
        """How many rows were skipped."""
        return self._skipped.total()

    def skip(self, reason: str, file: str, line: int) -> None:
        """Records a row as skipped. `reason` completes "skipped 3 rows …"."""
        self._skipped[reason] += 1
        if len(self._places[reason]) < SHOWN:
            self._places[reason].append((file, line))

    def sentences(self) -> list[str]:
        """One sentence for each remark and each reason to skip."""
        files = len(self.empty_files)
        empty = f"skipped {count(files, 'empty file')} ({listing(self.empty_files, files)})."
        as_text = (
            f"read {listing(self.json_as_text, len(self.json_as_text))} as plain text, although it "
            "looks like JSON Lines. To read one field, set data.text_column."
        )
        return (
            self.remarks
            + [as_text] * bool(self.json_as_text)
            + [empty] * (files > 0)
            + [
                f"skipped {count(n, 'row')} {reason} ({places(self._places[reason], n)})."
                for reason, n in self._skipped.items()
            ]
        )
