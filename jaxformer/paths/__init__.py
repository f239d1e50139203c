"""Where files live: on a disk, in a bucket or in the cache. No client is imported until needed."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from jaxformer.errors import InputError

if TYPE_CHECKING:
    from jaxformer.paths.literal import LiteralPath


def cache_dir() -> Path:
    """Where prepared data is kept: $JAXFORMER_CACHE, or else ~/.cache/jaxformer."""
    return Path(os.environ.get("JAXFORMER_CACHE") or "~/.cache/jaxformer").expanduser().absolute()


def is_bucket(path: str | os.PathLike[str]) -> bool:
    """Whether the path is an address such as gs://bucket/run."""
    return os.fspath(path).startswith("gs://")


def as_path(path: str | os.PathLike[str]) -> "LiteralPath":
    """An absolute local path, or a bucket's address as it stands."""
    from jaxformer.paths.literal import LiteralPath

    text = os.fspath(path)
    if is_bucket(text) and text.removeprefix("gs://").partition("/")[0]:
        return LiteralPath(text)
    if text.startswith("gs:/"):
        raise InputError(
            f"{text} is not a bucket's address. Write gs://BUCKET/FOLDER. In Python, pass it as a "
            "string, since pathlib drops one of the two slashes."
        )
    if "://" in text:
        raise InputError(
            f"{text} is neither a local path nor a gs:// address. For any other kind of storage, "
            "mount it and give the local path."
        )
    return LiteralPath(Path(text).expanduser().resolve())
