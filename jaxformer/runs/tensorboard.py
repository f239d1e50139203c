"""Scalars in TensorBoard's file format.

The libraries that write it import PyTorch or TensorFlow wherever one is installed, which costs a
run seconds and hundreds of megabytes. Their threads also lose rows in a kill.
"""

import functools
import struct
import time
from collections.abc import Mapping

import numpy as np


def header() -> bytes:
    """The record that opens a file."""
    return _event(_field(3, b"brain.Event:2"))


def scalars(step: int, values: Mapping[str, float]) -> bytes:
    """One record: an Event whose Summary has a tag and a float32 for each of `values`."""
    summary = b"".join(
        _field(1, _field(1, tag.encode()) + b"\x15" + _float32(value))
        for tag, value in values.items()
    )
    return _event(b"\x10" + _varint(step) + _field(5, summary))


def _event(fields: bytes) -> bytes:
    body = b"\x09" + struct.pack("<d", time.time()) + fields
    return b"".join(part + _masked_crc(part) for part in (struct.pack("<Q", len(body)), body))


def _field(number: int, content: bytes) -> bytes:
    """A protocol buffer's field that holds text or a message."""
    return bytes([number << 3 | 2]) + _varint(len(content)) + content


def _float32(value: float) -> bytes:
    with np.errstate(over="ignore"):  # Infinity, where struct would raise.
        return np.array(value, "<f4").tobytes()


def _varint(n: int) -> bytes:
    return bytes([n]) if n < 128 else bytes([n & 127 | 128]) + _varint(n >> 7)


def _masked_crc(data: bytes) -> bytes:
    crc = 0xFFFFFFFF
    for byte in data:
        crc = crc >> 8 ^ _crc32c_of_byte(crc & 255 ^ byte)
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


@functools.cache
def _crc32c_of_byte(value: int) -> int:
    for _ in range(8):
        value = value >> 1 ^ 0x82F63B78 * (value & 1)
    return value
