"""A run's log: metrics.jsonl and TensorBoard events, kept in step with its checkpoints."""

import json
import logging
import os
import time
from typing import Any

from etils import epath

from jaxformer.training import files

logger = logging.getLogger(__name__)
Row = dict[str, Any]

# A bucket cannot append, so its copy is replaced at most this often between checkpoints.
_UPLOAD_SECONDS = 60


def read_rows(folder: epath.Path) -> list[Row]:
    """The rows of a run's metrics.jsonl, without a last line that a kill cut short."""
    path = folder / "metrics.jsonl"
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    rows = []
    for number, line in enumerate(lines, 1):
        try:
            rows += [json.loads(line)] if line.strip() else []
        except ValueError:
            logger.warning("Line %d of %s is damaged, and is left out.", number, path)
    return rows


class MetricsLog:
    """Opens the log at `step`: rows after it belong to work that was lost, and are removed."""

    def __init__(self, folder: epath.Path, step: int) -> None:
        self._folder = folder
        self.rows = [row for row in read_rows(folder) if row["step"] <= step]
        self._appends = not files.is_bucket(folder)
        self._events = _EventBytes()
        for row in self.rows:
            self._events.add(row)
        with files.writing(folder):
            (folder / "tensorboard").mkdir(exist_ok=True)
        self._rewrite()

    def add(self, row: Row) -> None:
        """Logs one row, which has a `step`."""
        self.rows.append(row := files.finite(row))
        event = self._events.add(row)
        if self._appends:
            try:
                with files.writing(self._folder / "metrics.jsonl"):
                    self._append("metrics.jsonl", _line(row))
                    self._append(_EVENTS, event)
            except NotImplementedError:
                self._appends = False
        if not self._appends and time.monotonic() > self._written + _UPLOAD_SECONDS:
            self._rewrite()

    def flush(self) -> None:
        """Makes every row durable. Call it before a checkpoint, which vouches for them."""
        if not self._appends:
            self._rewrite()
            return
        # In place, so that `tail -f` and TensorBoard keep following the files.
        path = self._folder / "metrics.jsonl"
        with files.writing(path), open(path, "rb+") as file:
            os.fsync(file)

    def _append(self, name: str, data: bytes) -> None:
        try:
            with open(self._folder / name, "ab") as file:
                file.write(data)
        except OSError as error:
            if error.errno in files.UNSUPPORTED:  # A mounted bucket.
                raise NotImplementedError from None
            raise

    def _rewrite(self) -> None:
        files.write(self._folder / "metrics.jsonl", b"".join(map(_line, self.rows)))
        files.write(self._folder / _EVENTS, bytes(self._events.data))
        self._written = time.monotonic()


_EVENTS = "tensorboard/events.out.tfevents.0.jaxformer"


class _EventBytes:
    """TensorBoard's record format in memory. tensorboardX's own writer has a thread and a queue,
    which lose rows in a kill, and cannot take back the rows of lost work."""

    def __init__(self) -> None:
        self.data = bytearray()
        self._record(file_version="brain.Event:2")

    def add(self, row: Row) -> bytes:
        from tensorboardX.proto.summary_pb2 import Summary

        values = [
            Summary.Value(tag=name, simple_value=value)
            for name, value in row.items()
            if name != "step" and value is not None
        ]
        return self._record(step=row["step"], summary=Summary(value=values))

    def _record(self, **fields: Any) -> bytes:
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.record_writer import masked_crc32c

        body = Event(wall_time=time.time(), **fields).SerializeToString()
        parts = (len(body).to_bytes(8, "little"), body)
        record = b"".join(part + masked_crc32c(part).to_bytes(4, "little") for part in parts)
        self.data += record
        return record


def _line(row: Row) -> bytes:
    return json.dumps(row, allow_nan=False).encode() + b"\n"
