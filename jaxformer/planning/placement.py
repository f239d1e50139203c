"""How many devices one run of a study gets. Few are best, since runs then train side by side."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from jaxformer.config import MeshConfig
from jaxformer.errors import InputError
from jaxformer.planning.memory import TooLarge

T = TypeVar("T")


def device_counts(layout: MeshConfig, per_host: int, total: int) -> list[int]:
    """What to try, in order: the devices that the mesh asks for, one host's, and all of them."""
    least = (layout.data or 1) * layout.fsdp * layout.tensor
    if per_host % least:
        return [total]
    return [least] if layout.data else sorted({least, per_host, total})


def on_fewest(counts: Sequence[int], place: Callable[[int], T]) -> T:
    """`place(count)` for the first of `counts` at which it does not raise `TooLarge`."""
    try:
        return place(counts[0])
    except TooLarge as error:
        too_large = error
    for count in counts[1:]:
        try:
            return place(count)
        except TooLarge as error:
            too_large = error
        except InputError:  # So many devices do not divide the batch, but memory is the cause.
            break
    raise too_large
