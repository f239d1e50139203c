"""The two ways a job fails on purpose. Anything else is a bug and keeps its traceback."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A mistake in a config, file or argument. The message names the cause and the fix."""


class RunError(RuntimeError):
    """A run that could not go on: it diverged, was interrupted, or could not be saved."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest of `known`, or lists them all when none is near."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(choices)}."
