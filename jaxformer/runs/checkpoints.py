"""Orbax checkpoints, with a checksum so that a damaged one is never taken for a good one.

A checkpoint has the items `params`, `optimizer` (when training can go on from it) and `info`.
"""

import logging
import re
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from etils import epath

from jaxformer.distributed import hosts
from jaxformer.errors import InputError, RunError

logger = logging.getLogger(__name__)
T = TypeVar("T")

# Orbax numbers its operations in one counter for the whole process, so runs take turns.
_turn = threading.RLock()


def saved_steps(folder: epath.Path) -> list[int]:
    """The steps whose checkpoints were written to the end, oldest first."""
    paths = folder.iterdir() if folder.is_dir() else ()
    return sorted(
        int(p.name) for p in paths if p.name.isdigit() and (p / "commit_success.txt").exists()
    )


class Checkpoints:
    """A folder of checkpoints, of which the newest `keep` stay. With `keep=None` it is read only.

    With `background`, training goes on while a checkpoint is written. The steps in `also` stay too.
    """

    def __init__(
        self,
        folder: epath.Path,
        keep: int | None = None,
        background: bool = False,
        also: Sequence[int] = (),
    ) -> None:
        self.folder, self._keep, self.background, self._also = folder, keep, background, also
        self._manager: Any = None

    def save(self, step: int, trees: dict[str, Any], info: dict[str, Any]) -> None:
        """Stores trees of arrays and a little JSON. Older ones go only once this one is whole."""
        import orbax.checkpoint as ocp

        items: dict[str, Any] = {name: ocp.args.StandardSave(t) for name, t in trees.items()}
        sums = {name: checksum(tree) for name, tree in trees.items()}
        items["info"] = ocp.args.JsonSave(info | {"checksums": sums})
        self._write(
            lambda manager: manager.save(step, args=ocp.args.Composite(**items), force=True)
        )

    def wait(self) -> None:
        """Returns once every save is on disk, and raises if one failed."""
        if self._manager is not None:
            self._write(lambda manager: manager.wait_until_finished())

    def close(self) -> None:
        """Waits, and lets go of the folder."""
        if self._manager is not None:
            try:
                self._write(lambda manager: manager.close())
            finally:
                self._manager = None

    def restore(self, step: int, like: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The trees named in `like`, with its shardings whatever they were saved with, and info."""
        import orbax.checkpoint as ocp

        items: dict[str, Any] = {name: ocp.args.StandardRestore(t) for name, t in like.items()}
        with _turn:
            args = ocp.args.Composite(info=ocp.args.JsonRestore(), **items)
            restored = self._open().restore(step, args=args)
        info, trees = dict(restored["info"]), {name: restored[name] for name in like}
        sums = info.pop("checksums")
        for name, tree in trees.items():
            if checksum(tree) != sums[name]:
                raise ValueError(f"the {name} do not match their checksum")
        return trees, info

    def sound_params(self, step: int, like: Any) -> Any:
        """That step's weights, or None if any host finds them damaged."""
        found = self._attempt(step, {"params": like})
        return None if hosts.anywhere(isinstance(found, str)) else found[0]["params"]

    def _attempt(self, step: int, like: dict[str, Any]) -> Any:
        """What `restore` returns, or the damage in words."""
        try:
            return self.restore(step, like)
        except Exception as error:  # Orbax and TensorStore raise many kinds, bare ones too.
            if not _may_pass(error):
                return _first_line(error)
            raise RunError(
                f"Could not read step {step} in {self.folder}: {_first_line(error)}. The "
                "checkpoint may well be sound, and is left as it is. Check the memory, the "
                "permissions and the network, then try again."
            ) from None

    def restore_newest(self, like: dict[str, Any]) -> tuple[int, dict[str, Any], dict[str, Any]]:
        """The newest checkpoint that can be read. When writing, the damaged ones after it go."""
        damaged: dict[int, str] = {}
        for step in reversed(saved_steps(self.folder)):
            found = self._attempt(step, like)
            if hosts.anywhere(isinstance(found, str)):
                damaged[step] = found if isinstance(found, str) else "on another host"
                continue
            for bad, cause in damaged.items():
                logger.warning(
                    "The checkpoint of step %d is damaged (%s). Using step %d.", bad, cause, step
                )
                if self._keep:  # Orbax would not write that step a second time.
                    self._write(lambda manager, bad=bad: manager.delete(bad))  # type: ignore[misc]
            return step, found[0], found[1]
        if not damaged:
            raise InputError(f"{self.folder} holds no checkpoint yet. Train the run further.")
        step, cause = next(iter(damaged.items()))
        raise InputError(
            f"No checkpoint in {self.folder} can be read (step {step}: {cause}). Restore one from "
            "a copy, or train again in another folder."
        )

    def _open(self) -> Any:
        import orbax.checkpoint as ocp
        from orbax.checkpoint.options import AtomicityMode, AtomicityOptions

        if self._manager is None:
            writable, rules = self._keep is not None, ocp.checkpoint_managers
            options = ocp.CheckpointManagerOptions(
                preservation_policy=rules.AnyPreservationPolicy(
                    [rules.LatestN(self._keep), rules.CustomSteps(list(self._also))]
                ),
                create=writable,
                cleanup_tmp_directories=writable,
                enable_async_checkpointing=self.background,
                # A marker file, not a rename, ends a save: one format for disks and buckets.
                atomicity_options=AtomicityOptions(mode=AtomicityMode.COMMIT_FILE),
                lightweight_initialize=True,
                save_root_metadata=False,
            )
            self._manager = ocp.CheckpointManager(self.folder, options=options)
        return self._manager

    def _write(self, action: Callable[[Any], T]) -> T:
        try:
            with _turn, jax.set_mesh(None):
                return action(self._open())
        except Exception as error:  # As above; TensorStore reports a full disk as a ValueError.
            steps = saved_steps(self.folder)
            kept = f"Step {steps[-1]} is intact" if steps else "There is no earlier one"
            raise RunError(
                f"Could not write a checkpoint in {self.folder}: {_first_line(error)}. {kept}. "
                "If the disk is full, free some space; then run the same command again."
            ) from None


def checksum(tree: Any) -> int:
    """The sum of all the arrays' 32-bit words, which is the same however they are sharded."""
    total = np.zeros(1, np.uint32)
    for leaf in jax.tree.leaves(tree):
        for shard in leaf.addressable_shards:
            if shard.replica_id == 0:
                total += np.asarray(shard.data).ravel().view(np.uint32).sum(dtype=np.uint32)
    whole = all(leaf.is_fully_addressable for leaf in jax.tree.leaves(tree))
    return int(total[0] if whole else hosts.gather(total).sum(dtype=np.uint32))


def by_path(tree: Any) -> dict[str, Any]:
    """A tree as one flat dict, so that what is stored does not name Optax's classes."""
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator=":"): leaf for path, leaf in leaves}


def _may_pass(error: BaseException | None) -> bool:
    """Whether the cause lies outside the checkpoint, which must then not be taken for damaged."""
    if error is None:
        return False
    kinds = (MemoryError, PermissionError, TimeoutError, ConnectionError)
    codes = "RESOURCE_EXHAUSTED|UNAVAILABLE|PERMISSION_DENIED|UNAUTHENTICATED|DEADLINE_EXCEEDED"
    passing = isinstance(error, kinds) or re.search(f"{codes}|Input/output error", str(error))
    return bool(passing) or _may_pass(error.__cause__)


def _first_line(error: BaseException) -> str:
    text = str(error).strip().split("\n")[0].split(" [source locations")[0]
    return text[:300].rstrip(".") or type(error).__name__
