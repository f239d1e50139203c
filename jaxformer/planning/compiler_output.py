"""Reads memory and communication from what the TPU compiler returns."""

import math
import re

_UNITS = {"B": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}
# Both wordings give the whole peak, arguments included.
_TOO_LARGE = re.compile(
    r"(?:memory space hbm\. Used |HLO temporaries \()([\d.]+)([BKMGT])", re.IGNORECASE
)
_COLLECTIVE = re.compile(
    r" = (?P<result>.*?) (?P<kind>all-gather|all-reduce|reduce-scatter|all-to-all"
    r"|collective-permute)(?:-start)?\(.*?channel_id=(?P<channel>\d+)"
)
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")


def bytes_wanted(message: str) -> int | None:
    """The peak memory named in an error for lack of it, or None for any other error."""
    found = _TOO_LARGE.search(message)
    return round(float(found[1]) * _UNITS[found[2]]) if found else None


def collectives(hlo: str) -> dict[str, dict[str, int]]:
    """For each kind of collective, its `count` in the program and its `largest_bytes`.

    One inside a loop counts once. Its size is that of the largest array that it returns.
    """
    sizes: dict[str, dict[str, int]] = {}
    computation = ""
    for line in hlo.splitlines():
        if not line.startswith(" "):
            computation = line
        elif found := _COLLECTIVE.search(line):
            # A TPU's reduce-scatter is printed as a fusion of an all-reduce and a slice.
            fused = computation.lstrip("%").startswith("all-reduce-scatter")
            size = max(
                math.prod(map(int, filter(None, shape.split(",")))) * int(bits or 8) // 8
                for bits, shape in _ARRAY.findall(found["result"])
            )
            # One that overlaps with arithmetic is printed several times, on one channel.
            sizes.setdefault("reduce-scatter" if fused else found["kind"], {})[found["channel"]] = (
                size
            )
    return {
        kind: {"count": len(each), "largest_bytes": max(each.values())}
        for kind, each in sorted(sizes.items())
    }
