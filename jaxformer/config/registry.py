"""The names a config may give to each part of the block, built in or registered by a user."""

import hashlib
import importlib.util
import inspect
import marshal
import sys
from pathlib import Path
from typing import Any

from jaxformer.errors import InputError, suggest

SOURCE_OF = "source of "
BUILT_IN = {
    "attention": ("standard",),
    "ffn": ("gelu", "gelu_tanh", "relu", "relu2", "silu", "swiglu", "geglu", "none"),
    "norm": ("layernorm", "rmsnorm", "none"),
    "position": ("learned", "sinusoidal", "rope", "alibi", "relative", "none"),
}

_registered: dict[tuple[str, str], tuple[type, str]] = {}


def register(kind: str, name: str, module: type) -> None:
    """Makes the Flax module class `module` available as `model.<kind>=<name>`.

    `kind` is "attention", "ffn", "norm" or "position". docs/variants.md has each signature.
    """
    from flax import linen

    if kind not in BUILT_IN:
        raise InputError(f"Cannot register a {kind!r}. {suggest(kind, BUILT_IN)}")
    if name in BUILT_IN[kind]:
        raise InputError(f"{name!r} is a built-in {kind}. Register yours under another name.")
    if not (isinstance(module, type) and issubclass(module, linen.Module)):
        raise InputError(f"Register a subclass of flax.linen.Module, not {module!r}.")
    fields = list(module.__dataclass_fields__)
    if fields[0] != "config":
        raise InputError(
            f"{module.__name__} is built as {module.__name__}(config), so its first field must be "
            "`config: jaxformer.ModelConfig`. Read your own settings from config.options."
        )
    if kind == "attention" and fields[1] != "runtime":
        raise InputError(
            f"An attention is built as {module.__name__}(config, runtime), so its second field "
            "must be `runtime`. A subclass of jaxformer.nn.MultiHeadAttention has both."
        )
    if kind == "position" and not hasattr(module, "signal"):
        raise InputError(f"{module.__name__} must be a subclass of jaxformer.nn.Position.")
    if registered(kind, name) not in (None, module):
        # Compiled programs are keyed by the config, which names the variant but not its code.
        sys.modules["jax"].clear_caches()
    _registered[kind, name] = (module, _source_hash(module))


def registered(kind: str, name: str) -> Any:
    """The class a user registered under `name`, or None."""
    return _registered.get((kind, name), (None,))[0]


def check_name(kind: str, name: str) -> None:
    """Raises unless `name` is a known variant of `kind`."""
    known = [*BUILT_IN[kind], *(n for k, n in _registered if k == kind)]
    if name not in known:
        raise InputError(
            f"model.{kind} is {name!r}, which is neither built in nor registered. "
            f"{suggest(name, known)} If it is your own variant, pass --plugin FILE.py "
            f"or call jaxformer.register({kind!r}, {name!r}, ...) first."
        )


def plugin_hashes(config: Any) -> dict[str, str]:
    """A hash of the source of each registered variant that the `ModelConfig` uses."""
    used = [(kind, getattr(config, kind)) for kind in BUILT_IN]
    return {f"{k}.{n}": _registered[k, n][1] for k, n in used if (k, n) in _registered}


def stored_plugin_hashes(config: Any) -> dict[str, str]:
    """`plugin_hashes`, under the keys that run.json gives them."""
    return {SOURCE_OF + name: digest for name, digest in plugin_hashes(config).items()}


def load_plugin(path: str | Path) -> None:
    """Runs a Python file that the user named, so that its `register` calls take effect."""
    path = Path(path).resolve()
    name = f"jaxformer_plugin_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    spec = importlib.util.spec_from_file_location(name, path)
    if not path.is_file() or spec is None:
        raise InputError(f"The plugin {path} is not a Python file. Give --plugin FILE.py.")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    # From the source: cached bytecode would miss an edit made within the same second.
    exec(compile(path.read_bytes(), path, "exec"), module.__dict__)


def _source_hash(module: type) -> str:
    """Covers the whole file of the class and of its bases, since helpers there change it too."""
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
