"""Groups lists of ids into batches of a few fixed shapes, since each new shape compiles."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

SHORTEST = 16


def bucket(length: int, most: int | None = None) -> int:
    """`length` rounded up to 16, 32, 64, 128, 192, 256, 384, 512 and so on, but not past `most`."""
    size = max(SHORTEST, _power_of_two(length))
    if size > 128 and length <= size * 3 // 4:
        size = size * 3 // 4
    return size if most is None else min(size, most)


def batches(
    lengths: Sequence[int], batch_size: int, most: int | None, fit: Callable[[int], int]
) -> Iterator[tuple[list[int], int, int]]:
    """Yields the indices in each batch, longest first, and its padded rows and length.

    `fit(length)` says how many rows of that length memory allows.
    """
    order = sorted(range(len(lengths)), key=lambda i: -lengths[i])
    done = 0
    while done < len(order):
        length = bucket(lengths[order[done]], most)
        fitting = _power_of_two(max(fit(length), 1) + 1) // 2
        rows = min(batch_size, _power_of_two(len(order)), fitting)
        yield order[done : done + rows], rows, length
        done += rows


def pad(prompts: Sequence[Sequence[int]], rows: int, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Tokens and their mask, both [rows, length]."""
    tokens, mask = np.zeros((rows, length), np.int32), np.zeros((rows, length), bool)
    for row, ids in enumerate(prompts):
        tokens[row, : len(ids)], mask[row, : len(ids)] = ids, True
    return tokens, mask


def column(values: Sequence[int], rows: int) -> np.ndarray:
    """[rows]: `values`, then zeros."""
    return np.pad(np.asarray(values, np.int32), (0, rows - len(values)))


def _power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()
