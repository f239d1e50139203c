"""Local copies of what is in a bucket, for readers and writers that need real files."""

import contextlib
import fnmatch
import glob
import hashlib
import logging
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import filelock

from jaxformer.errors import InputError
from jaxformer.paths import as_path, cache_dir, is_bucket

if TYPE_CHECKING:
    from jaxformer.paths.gcs import Blob

logger = logging.getLogger(__name__)

# A download of more bytes than this is slow enough to announce.
_LARGE = 20 << 20


def local(pattern: str) -> str:
    """A bucket's file, folder or glob as a local one with the same files. Others stay as they are.

    An object is downloaded again only when it has changed.
    """
    if not is_bucket(pattern):
        return pattern
    from fsspec.utils import glob_translate

    from jaxformer.paths import gcs

    address = str(as_path(pattern))
    if found := gcs.blobs(address):
        return str(_synchronise(address, found, lambda name: True))
    folder = re.split(r"[*?[]", address)[0].rpartition("/")[0]
    if glob.has_magic(address) and folder != "gs:/":
        rest = address.removeprefix(f"{folder}/")
        matches = re.compile(f"{glob_translate(rest)}|{glob_translate(f'{rest}/**')}").match
        if found := [b for b in gcs.blobs(folder) if matches(b.address[len(folder) + 1 :])]:
            return os.path.join(glob.escape(str(_synchronise(folder, found, matches))), rest)
    raise InputError(f"No file matches {pattern}. Check the bucket's name and the path.")


def local_folder(address: str | os.PathLike[str], patterns: Iterable[str]) -> Path:
    """A local folder with those files of a bucket's folder whose names match one of `patterns`."""
    from jaxformer.paths import gcs

    folder, patterns = str(as_path(address)), list(patterns)

    def wanted(name: str) -> bool:
        return "/" not in name and any(fnmatch.fnmatchcase(name, p) for p in patterns)

    found = gcs.blobs(folder)
    if not found:
        raise InputError(f"There is no folder {folder}. Check the bucket's name and the path.")
    if found[0].address == folder:
        raise InputError(f"{folder} is a file. Give the folder that holds it.")
    copy = _synchronise(folder, [b for b in found if wanted(b.address[len(folder) + 1 :])], wanted)
    copy.mkdir(parents=True, exist_ok=True)
    return copy


@contextlib.contextmanager
def filling(folder: str | os.PathLike[str]) -> Iterator[Path]:
    """A local folder to fill. If `folder` is in a bucket, the files go there at the end."""
    if not is_bucket(folder):
        yield Path(as_path(folder))
        return
    from jaxformer.paths import gcs

    target = as_path(folder)
    if gcs.blobs(target):
        raise InputError(f"{target} exists and is not an empty folder. Choose another.")
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as undo:
        yield Path(name)
        for path in sorted(path for path in Path(name).rglob("*") if path.is_file()):
            gcs.upload(path, copy := target / path.relative_to(name))
            undo.callback(copy.unlink)  # So that the same command can run again after a failure.
        undo.pop_all()


def _synchronise(address: str, found: list["Blob"], covers: Callable[[str], object]) -> Path:
    """Makes the copy of `address` hold `found`, and no other file whose name `covers` accepts."""
    from jaxformer.paths import gcs

    copy, records = _copy_of(address), cache_dir() / "buckets" / ".versions"
    records.mkdir(parents=True, exist_ok=True)
    wanted = {_copy_of(blob.address): blob for blob in found}

    def record(blob: "Blob") -> Path:
        return records / hashlib.sha256(blob.address.encode()).hexdigest()

    def stamp(path: Path, blob: "Blob") -> str:
        return f"{blob.version} {path.stat().st_size} {path.stat().st_mtime_ns}"

    def is_current(path: Path, blob: "Blob") -> bool:
        known = path.is_file() and record(blob).exists()
        return known and record(blob).read_text() == stamp(path, blob)

    with filelock.FileLock(records / "lock"):
        for path in [path for path in copy.rglob("*") if path.is_file()]:
            if path not in wanted and covers(path.relative_to(copy).as_posix()):
                path.unlink()
        missing = {path: blob for path, blob in wanted.items() if not is_current(path, blob)}
        if (size := sum(blob.size for blob in missing.values())) > _LARGE:
            logger.info("Downloading %d MB from %s", size >> 20, address)
        for path, blob in missing.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            gcs.download(blob, records / "partial")
            os.replace(records / "partial", path)
            record(blob).write_text(stamp(path, blob))
    return copy


def _copy_of(address: str) -> Path:
    parts = address.removeprefix("gs://").split("/")
    if ".." in parts:  # An object may be named so, and would land outside the cache.
        raise InputError(f"{address} has `..` in its name, so it cannot be copied. Rename it.")
    return cache_dir().joinpath("buckets", *parts)
