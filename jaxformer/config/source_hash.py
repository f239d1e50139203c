"""A hash of the source of a user's part, which stored runs carry."""

import functools
import hashlib
import inspect
import marshal
from pathlib import Path
from typing import Any


def source_hash(module: Any) -> str:
    """Covers the whole file of the class and of its bases, since helpers there change it too."""
    if not isinstance(module, type):
        return _function_hash(module)
    digest = hashlib.sha256()
    for cls in module.__mro__:
        if cls.__module__.split(".")[0] in ("builtins", "flax", "jaxformer"):
            continue
        try:
            digest.update(Path(inspect.getfile(cls)).read_bytes())
        except (OSError, TypeError):
            for value in vars(cls).values():
                digest.update(_fingerprint(value, cls.__module__, set()))
    return digest.hexdigest()


def _function_hash(function: Any) -> str:
    if isinstance(function, functools.partial):
        given = [*function.args, *(x for pair in sorted(function.keywords.items()) for x in pair)]
        parts = [source_hash(x) if callable(x) else repr(x) for x in (function.func, *given)]
        return hashlib.sha256(repr(parts).encode()).hexdigest()
    if not inspect.isfunction(function := inspect.unwrap(function)):
        return source_hash(type(function))
    data = f"{function.__qualname__}".encode()
    # An upgrade of a library must not keep a run from resuming.
    if function.__module__.split(".")[0] not in ("optax", "jaxformer"):
        try:
            data += Path(inspect.getfile(function)).read_bytes()
        except OSError:
            data += _fingerprint(function, function.__module__, set())
    return hashlib.sha256(data).hexdigest()


def _fingerprint(value: Any, home: str, seen: set[int]) -> bytes:
    """Stands in for the source of a notebook's class: its code and the globals that it reads."""
    if isinstance(value, int | float | str | bytes | None):
        return repr(value).encode()
    if id(value) in seen or getattr(value, "__module__", None) != home:
        return b""
    seen.add(id(value))
    if isinstance(value, type):
        return b"".join(_fingerprint(part, home, seen) for part in vars(value).values())
    function = inspect.unwrap(value)
    if not inspect.isfunction(function):
        return b""
    code, names = _code_bytes(function.__code__)
    used = [function.__globals__.get(name) for name in names]
    return code + b"".join(_fingerprint(part, home, seen) for part in used)


def _code_bytes(code: Any) -> tuple[bytes, list[str]]:
    data, names = code.co_code + repr(code.co_names).encode(), list(code.co_names)
    for constant in code.co_consts:
        if inspect.iscode(constant):
            inner, inner_names = _code_bytes(constant)
            data, names = data + inner, names + inner_names
        else:
            data += marshal.dumps(constant, 2)
    return data, names
