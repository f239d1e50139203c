"""Bytes to text and text to lines, by one set of rules for files and standard input."""

import codecs
from collections.abc import Iterable, Iterator
from typing import Any

from jaxformer.data.readers.file_types import check_is_text
from jaxformer.errors import InputError

BLOCK = 1 << 20
# How far to look for an LF before concluding that CR alone ends this file's lines.
_LOOK_FOR_LF = 16 << 20
_MARKS = (
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_lines(stream: Any, name: object, encoding: str | None = None) -> Iterator[str]:
    """Each line of a binary stream, empty ones included, as soon as it has arrived.

    Only LF and CRLF end a line, unless the stream has no LF at all; then CR does.
    """
    unfinished: list[str] = []
    for chunk in read_chunks(stream, name, encoding):
        *lines, rest = chunk.split("\n")
        if lines:
            lines[0], unfinished = "".join(unfinished) + lines[0], []
            yield from lines
        unfinished.append(rest)
    if any(unfinished):
        yield "".join(unfinished)


def read_chunks(stream: Any, name: object, encoding: str | None = None) -> Iterator[str]:
    """The text of a binary stream in pieces of bounded size, with every line ending as LF."""
    held, ending = "", None
    for chunk in _decode(stream, name, encoding):
        text, held = held + chunk, ""
        if ending is None and "\n" in text:
            ending = "\n"
        elif ending is None and "\r" in text:
            if len(text) < _LOOK_FOR_LF:
                held = text
                continue
            ending = "\r"
        if text.endswith("\r"):
            text, held = text[:-1], "\r"
        text = text.replace("\r\n", "\n")
        yield text.replace("\r", "\n") if ending == "\r" else text
    yield held if ending == "\n" else held.replace("\r", "\n")


def _decode(stream: Any, name: object, encoding: str | None) -> Iterable[str]:
    read = getattr(stream, "read1", stream.read)  # read1 does not wait for a full block.
    block = read(BLOCK)
    while any(mark != block and mark.startswith(block) for mark, _ in _MARKS):
        if not (more := read(BLOCK)):
            break
        block += more
    codec = next((c for mark, c in _MARKS if block.startswith(mark)), encoding or "utf-8")
    try:
        "".encode(codec)
    except LookupError:
        raise InputError(
            f"data.encoding is {codec!r}, which is not a text encoding. Give one of Python's "
            "names, such as cp1252, latin-1 or shift_jis."
        ) from None
    if encoding is None and codec == "utf-8" and block.count(0) > max(1, len(block) // 8):
        check_is_text(block[:8192], name, encoding)
        raise InputError(
            f"{name}, line 1, is full of zero bytes, so it is not UTF-8 text. If it is UTF-16 "
            "without a byte order mark, set data.encoding=utf-16-le."
        )
    decoder, line, head = codecs.getincrementaldecoder(codec)(), 1, block
    while True:
        state = decoder.getstate()
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeError as error:
            check_is_text(head[:8192], name, encoding)  # No encoding would help with those.
            decoder.setstate(state)
            good = block[: max(0, len(block) - _bytes_from(error, len(block)))]
            text = decoder.decode(good)
            yield text  # What came before the fault is answered, however the stream was cut up.
            line += text.count("\n")
            advice = ", or name its encoding, as in data.encoding=cp1252 or data.encoding=latin-1"
            marked = head.startswith(tuple(mark for mark, _ in _MARKS))  # That overrules a setting.
            raise InputError(
                f"{name}, line {line}, is not valid {codec.removesuffix('-sig').upper()}. Save "
                f"it as UTF-8{'' if marked else advice}."
            ) from None
        yield text
        if not block:
            return
        line += text.count("\n")
        block = read(BLOCK)


def _bytes_from(error: UnicodeError, default: int) -> int:
    """How many bytes lie at or after the fault."""
    return len(error.object) - error.start if isinstance(error, UnicodeDecodeError) else default
