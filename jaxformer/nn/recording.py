"""Opt-in capture of activations, in Flax's "intermediates" collection."""

from typing import Any

import flax.linen as nn

COLLECTION = "intermediates"
# What a part sows in these is added to the training loss and logged, or only logged.
SOWN = ("losses", "metrics")


def is_recording(module: nn.Module) -> bool:
    """Whether the caller made the collection mutable. If not, recording adds nothing to a trace."""
    return module.is_mutable_collection(COLLECTION)


def record(module: nn.Module, name: str, value: Any) -> None:
    """Keeps `value` under the module's path, if recording."""
    module.sow(COLLECTION, name, value, reduce_fn=lambda _, new: new, init_fn=lambda: None)
