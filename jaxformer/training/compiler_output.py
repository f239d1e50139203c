"""Reads memory and communication from what the TPU compiler returns."""

import math
import re
from typing import Any

_UNITS = {"B": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}
_COLLECTIVE = re.compile(
    r" = (?P<result>.*?) (?P<kind>all-gather|all-reduce|reduce-scatter|all-to-all"
    r"|collective-permute)(?:-start)?\(.*?channel_id=(?P<channel>\d+)"
)
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")


def bytes_used(compiled: Any) -> int:
    """The most memory that a compiled program needs on one device."""
    found = compiled.memory_analysis()
    held = found.argument_size_in_bytes + found.output_size_in_bytes - found.alias_size_in_bytes
    return held + found.temp_size_in_bytes + found.generated_code_size_in_bytes


def bytes_wanted(message: str) -> int | None:
    """The memory named in an error for lack of it, or None for any other error."""
    if found := re.search(r"Used ([\d.]+)([BKMGT]) of [\d.]+[BKMGT] hbm", message):
        return round(float(found[1]) * _UNITS[found[2]])
    return None


def collectives(hlo: str) -> dict[str, dict[str, int]]:
    return {}
