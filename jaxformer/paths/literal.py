"""A path class for disks and buckets whose own name is never taken for a pattern.

Orbax keeps the class of the path that it is given, so its file operations come here too.
"""

import fnmatch
from collections.abc import Iterator
from typing import Any, Self

from etils.epath.gpath import PosixGPath

from jaxformer.paths.gcs import BACKEND


class LiteralPath(PosixGPath):
    """An `etils.epath` path. In a bucket it caches no listing, and fails only with `OSError`."""

    @property
    def _backend(self) -> Any:
        return BACKEND if self._uri_scheme == "gs" else super()._backend

    def glob(self, pattern: str) -> Iterator[Self]:
        """What matches `pattern` below this folder, with `*` matching within one name.

        etils joins the folder to the pattern, and so finds nothing in a folder named `run[1]`.
        Orbax then leaves out a checkpoint's manifest, without an error.
        """
        first, _, rest = pattern.partition("/")
        for path in self.iterdir() if self.is_dir() else ():
            if fnmatch.fnmatchcase(path.name, first):
                yield from path.glob(rest) if rest else [path]

    def is_file(self) -> bool:
        """Whether a file is there. etils also says so of a path at which there is nothing."""
        return self.exists() and not self.is_dir()

    def resolve(self, strict: bool = False) -> Self:
        """The absolute path, which an address already is."""
        return self if self._uri_scheme else super().resolve(strict)
