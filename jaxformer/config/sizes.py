"""A ladder's sizes: named changes to the base run, at each of which every variant is trained."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from jaxformer.config.files import Settings, beside
from jaxformer.config.variants import apply_edit, named_changes, split_name
from jaxformer.errors import InputError, suggest

_MOST_SIZES = 50
_OF_A_VARIANT = "variants."


def read_sizes(
    listed: Any, edits: Settings, near: Path, variants: Collection[str], dropped: Collection[str]
) -> dict[str, Settings]:
    """Each size's dotted changes, under `edits`, whose keys start with `sizes`.

    dropped: the variants that an override left out, whose changes at each size go too.
    """
    if edits.get("sizes", ...) is None:
        listed, edits = None, {key: value for key, value in edits.items() if key != "sizes"}
    sizes = {name: beside(changes, near) for name, changes in named_changes(listed, "size").items()}
    for key, value in edits.items():
        apply_edit(sizes, key.removeprefix("sizes").removeprefix("."), value, "size")
    if len(sizes) > _MOST_SIZES:
        raise InputError(f"A study may have {_MOST_SIZES} sizes, not {len(sizes):,}.")
    for size, changes in sizes.items():
        for key in [key for key in changes if key.startswith(_OF_A_VARIANT)]:
            name, setting = split_name(key.removeprefix(_OF_A_VARIANT), variants)
            if name in dropped:
                del changes[key]
            elif name not in variants:
                raise InputError(
                    f"The size {size!r} changes {name!r}, which is not a variant. "
                    f"{suggest(name, variants)}"
                )
            elif setting in ("", "against"):
                raise InputError(
                    f"The size {size!r} sets {key}, but every size has the same variants and "
                    f"controls. It may change a setting, as in variants.{name}.model.layers."
                )
    return sizes


def split_changes(
    changes: Settings, variants: Collection[str]
) -> tuple[Settings, dict[str, Settings]]:
    """A size's changes to the base run, and those to each variant."""
    shared, own = {}, {name: Settings() for name in variants}
    for key, value in changes.items():
        if key.startswith(_OF_A_VARIANT):
            name, setting = split_name(key.removeprefix(_OF_A_VARIANT), variants)
            own[name][setting] = value
        else:
            shared[key] = value
    return shared, own
