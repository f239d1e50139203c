"""A run's frozen weights. They are stored once, and its checkpoints hold only what trains."""

import contextlib
import logging
from collections.abc import Callable
from typing import Any

from jaxformer.distributed import hosts
from jaxformer.errors import InputError
from jaxformer.runs.checkpoints import Checkpoints, saved_steps
from jaxformer.runs.folder import RunFolder

logger = logging.getLogger(__name__)


def keep_frozen(folder: RunFolder, like: Any, make: Callable[[], Any]) -> Any:
    """The stored weights. If they are absent or damaged, what `make` gives is stored instead."""
    if like is None:
        return None
    with hosts.together():
        stored, begun = saved_steps(folder.frozen), saved_steps(folder.checkpoints)
    with contextlib.closing(Checkpoints(folder.frozen, keep=1)) as kept:
        if stored and (frozen := kept.sound_params(0, like)) is not None:
            return frozen
        if stored or begun:
            fate = f"were damaged, and are now in {kept.set_aside(0)}" if stored else "are gone"
            logger.warning("The frozen weights %s. They are made again as at the start.", fate)
        frozen = make()
        kept.save(0, {"params": frozen}, {})
        return frozen


def read_frozen(folder: RunFolder, like: Any) -> Any:
    """The weights, with the shardings in `like`. None for a run that froze nothing."""
    if like is None:
        return None
    try:
        with contextlib.closing(Checkpoints(folder.frozen)) as kept:
            return kept.restore_newest({"params": like})[1]["params"]
    except InputError:
        raise InputError(
            f"The run's frozen weights, in {folder.frozen}, are gone or damaged. Restore them, or "
            "run its `jaxformer train` command again, which makes them from init_from."
        ) from None
