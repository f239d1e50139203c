"""What a slice's workers install: jaxformer's code, and the version of every library.

It is kept on this machine, so that a slice that replaces a preempted one gets the very same.
"""

import dataclasses
import importlib.metadata
import io
import json
import os
import re
import tarfile
from collections.abc import Sequence
from pathlib import Path

import jaxformer
from jaxformer.config import presets

ARCHIVE = "jaxformer-source.tar.gz"
PINS = "jaxformer-pins.txt"

_PROJECT = """\
[build-system]
requires = ["hatchling>=1.27"]
build-backend = "hatchling.build"

[project]
name = "jaxformer"
version = "{version}"
dependencies = {dependencies}

[project.scripts]
jaxformer = "jaxformer.cli:main"
"""


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """A folder with the code, the pinned versions, and the --out of the work that uses them."""

    folder: Path

    @classmethod
    def of(cls, name: str, zone: str, project: str | None) -> "Snapshot":
        """The snapshot of a slice, which may not have been taken yet."""
        state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
        return cls(state / "jaxformer" / "slices" / f"{name}@{zone}@{project or ''}")

    @property
    def archive(self) -> Path:
        return self.folder / ARCHIVE

    @property
    def pins(self) -> Path:
        return self.folder / PINS

    def serves(self, out: str, packages: Sequence[str]) -> bool:
        """Whether the snapshot is whole, has `packages`, and the work in `out` began with it."""
        record = self.folder / "out"
        if not (self.pins.exists() and record.exists()):
            return False
        held = (self.folder / "packages").read_text().splitlines()
        return record.read_text() == out.rstrip("/") and set(packages) <= set(held)

    def assign(self, out: str) -> None:
        """Records that the work in `out` runs on this snapshot."""
        if self.folder.is_dir():
            (self.folder / "out").write_text(out.rstrip("/"))

    def take(self, packages: Sequence[str] = ()) -> None:
        """Packs the jaxformer that is running, whether from a checkout or from pip."""
        self.folder.mkdir(parents=True, exist_ok=True)
        self.pins.unlink(missing_ok=True)
        (self.folder / "packages").write_text("\n".join(packages))
        package = Path(jaxformer.__file__).parent
        configs = next(iter(presets().values())).parent
        project = _PROJECT.format(
            version=jaxformer.__version__, dependencies=json.dumps(requirements(packages))
        ).encode()
        with tarfile.open(self.archive, "w:gz", compresslevel=1) as archive:
            archive.add(package, "jaxformer", filter=_without_caches)
            if configs.parent != package:
                archive.add(configs, "jaxformer/configs")
            entry = tarfile.TarInfo("pyproject.toml")
            entry.size = len(project)
            archive.addfile(entry, io.BytesIO(project))


def requirements(packages: Sequence[str] = ()) -> list[str]:
    """What a worker needs. A library that is installed here is held to the same release."""
    declared = importlib.metadata.requires("jaxformer") or []
    needed = [line for line in declared if "extra ==" not in line]
    extras = [line for line in declared if re.search(r"extra == .(tpu|gcs|parquet)\b", line)]
    # An editable install may have been made before an extra was added, so these are named too.
    needed += [*(line.partition(";")[0].strip() for line in extras), "jax[tpu]", "gcsfs"]
    bare = [package for package in packages if re.fullmatch(r"[\w.-]+", package)]
    names = dict.fromkeys(re.split(r"[^\w.-]", line)[0] for line in [*needed, *bare])
    held = [f"{name}=={version}" for name in names if (version := _release(name))]
    return [*needed, *packages, *held]


def _release(name: str) -> str | None:
    """The installed version, unless it is a local or nightly build, which workers cannot get."""
    try:
        version = importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None
    return version if re.fullmatch(r"[\d.]+(post\d+)?", version) else None


def _without_caches(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
    return None if "__pycache__" in entry.name else entry
