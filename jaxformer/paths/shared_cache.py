"""Prepared data that machines share through the bucket folder in $JAXFORMER_SHARED_CACHE.

An entry is a folder of files, of which the manifest is uploaded last and marks it as whole.
"""

import json
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxformer.errors import InputError
from jaxformer.paths import as_path, is_bucket

logger = logging.getLogger(__name__)

MANIFEST = "manifest.json"


def address() -> str | None:
    """The shared folder, if there is one."""
    value = os.environ.get("JAXFORMER_SHARED_CACHE") or None
    if value and not is_bucket(value):
        raise InputError(
            f"JAXFORMER_SHARED_CACHE is {value}, which is not a gs:// address. To share prepared "
            "data through a disk, set JAXFORMER_CACHE to a folder on it."
        )
    return value


def fetch_or(name: str, build: Callable[[Path], Any]) -> Callable[[Path], Any]:
    """A function that fills a folder from the shared entry `name`, or else with `build`."""
    if (shared := address()) is None:
        return build
    from jaxformer.paths import gcs

    def fill(folder: Path) -> Any:
        entry = as_path(shared) / name
        try:
            found = {blob.address.rpartition("/")[2]: blob for blob in gcs.blobs(entry)}
            if MANIFEST in found:
                manifest = json.loads((entry / MANIFEST).read_bytes())
                for file, size in manifest["sizes"].items():
                    if file not in found or found[file].size != size:
                        raise ValueError(f"Its file {file} is missing or cut short.")
                    gcs.download(found[file], folder / file)
                return manifest["value"]
        except (OSError, ValueError) as error:
            logger.warning("%s could not be used, so it is prepared here. %s", entry, error)
            for path in folder.iterdir():
                path.unlink()
        return build(folder)

    return fill


def publish(folder: Path) -> None:
    """Uploads a whole local entry, unless the shared folder has it. A failure is only a warning."""
    if (shared := address()) is None:
        return
    from jaxformer.paths import gcs

    entry = as_path(shared) / folder.name
    try:
        there = {blob.address.rpartition("/")[2]: blob.size for blob in gcs.blobs(entry)}
        if there != {path.name: path.stat().st_size for path in folder.iterdir()}:
            for path in sorted(folder.iterdir(), key=lambda path: path.name == MANIFEST):
                gcs.upload(path, entry / path.name)
    except OSError as error:
        logger.warning("The prepared data could not be shared in %s. %s", entry, error)
