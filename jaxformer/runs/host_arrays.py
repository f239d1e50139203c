"""Lets one of several hosts save arrays that only it has, as when it trains a run alone.

Orbax refuses such JAX arrays, and writes NumPy arrays only on process 0. The files that this
writes restore like any others.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore
from orbax.checkpoint import type_handlers


def handler(taking_part: Any) -> Any:
    """A checkpoint handler for `PyTreeSave` of NumPy arrays, given its `MultiprocessingOptions`."""
    registry = type_handlers.create_type_handler_registry((np.ndarray, _OnThisHost()))
    return ocp.PyTreeCheckpointHandler(
        multiprocessing_options=taking_part, type_handler_registry=registry
    )


class _OnThisHost(type_handlers.NumpyHandler):
    async def serialize(self, values: Sequence[Any], infos: Sequence[Any], args: Any = None) -> Any:
        writes = []
        for value, info, arg in zip(values, infos, args or [None] * len(values), strict=True):
            spec = type_handlers.get_json_tspec_write(
                info,
                use_ocdbt=info.is_ocdbt_checkpoint,
                global_shape=value.shape,
                local_shape=value.shape,
                dtype=value.dtype,
                process_index=jax.process_index(),
                arg=arg,
            )
            store = await tensorstore.open(spec, create=True, open=True, context=info.ts_context)
            writes.append(store.write(value))
        for write in writes:
            await write
        return []  # Nothing is left to do in the background.
