"""What every config class shares: validation, readable errors, and conversion to plain data."""

import dataclasses
import functools
import json
import typing
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, TypeVar, dataclass_transform

import pydantic
from pydantic_core import core_schema

from jaxformer.errors import InputError, suggest

T = TypeVar("T")


def _not_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number, not true or false")
    return value


_Number = pydantic.BeforeValidator(_not_bool)
Count = Annotated[int, pydantic.Field(gt=0), _Number]
Natural = Annotated[int, pydantic.Field(ge=0), _Number]
Positive = Annotated[float, pydantic.Field(gt=0), _Number]
NonNegative = Annotated[float, pydantic.Field(ge=0), _Number]
Probability = Annotated[float, pydantic.Field(ge=0, lt=1), _Number]
Fraction = Annotated[float, pydantic.Field(ge=0, le=1), _Number]
Seed = Annotated[int, pydantic.Field(ge=0, lt=2**32), _Number]


@dataclass_transform(frozen_default=True, kw_only_default=True)
def section(cls: type[T]) -> type[T]:
    """Makes `cls` a frozen, hashable, keyword-only dataclass that validates its fields."""
    rules = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False)
    built: Any = pydantic.dataclasses.dataclass(cls, frozen=True, kw_only=True, config=rules)
    validate = built.__init__

    @functools.wraps(validate)
    def init(self: Any, *args: Any, **values: Any) -> None:
        try:
            validate(self, *args, **values)
        except pydantic.ValidationError as error:
            raise InputError(_explain(built, error, "")) from None

    built.__init__ = init
    return built


class Options(Mapping[str, Any]):
    """A read-only mapping of JSON values. It is hashable, so a config can be a static argument."""

    def __init__(self, values: Mapping[str, Any] | None = None) -> None:
        try:
            self._json = json.dumps(dict(values or {}), sort_keys=True)
        except TypeError as error:
            raise ValueError(f"should map names to numbers, text or lists ({error})") from None

    def __getitem__(self, name: str) -> Any:
        return json.loads(self._json)[name]

    def __iter__(self) -> Iterator[str]:
        return iter(json.loads(self._json))

    def __len__(self) -> int:
        return len(json.loads(self._json))

    def __hash__(self) -> int:
        return hash(self._json)

    def __repr__(self) -> str:
        return self._json

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        return core_schema.no_info_plain_validator_function(cls)


def to_dict(config: Any) -> Any:
    """A config as nested dicts and lists, ready for YAML or JSON."""
    if dataclasses.is_dataclass(config):
        return {f.name: to_dict(getattr(config, f.name)) for f in dataclasses.fields(config)}
    if isinstance(config, Mapping):
        return {name: to_dict(value) for name, value in config.items()}
    return [to_dict(item) for item in config] if isinstance(config, tuple | list) else config


def from_dict(cls: type[T], values: Any, prefix: str = "") -> T:
    """Builds the config class `cls`, or raises an `InputError` that names the key at fault."""
    if not isinstance(values, Mapping):
        example = f"{prefix}{next(iter(_field_types(cls)))}"
        raise InputError(f"{prefix[:-1]} is a section, not a value. Set its keys, as in {example}.")
    types = _field_types(cls)
    built = {}
    for name, value in values.items():
        if name not in types:
            raise InputError(f"Unknown key {prefix + str(name)!r}. {_nearest(cls, name, prefix)}")
        kinds = typing.get_args(types[name]) or (types[name],)
        nested = _nested_section(types[name])
        if type(None) in kinds and not is_set(value):
            value = None
        elif nested is not None and not isinstance(value, nested):
            value = from_dict(nested, {} if value is None else value, f"{prefix}{name}.")
        built[name] = value
    try:
        return cls(**built)
    except InputError as error:  # Say it again with the whole dotted key.
        assert isinstance(error.__context__, pydantic.ValidationError)
        raise InputError(_explain(cls, error.__context__, prefix)) from None


def is_set(value: Any) -> bool:
    """False for None, and for the word "none", which YAML reads as text."""
    return str(value).lower() != "none"


def all_keys(cls: type, prefix: str = "") -> list[str]:
    """Every dotted key of a config class."""
    keys = []
    for name, kind in _field_types(cls).items():
        nested = _nested_section(kind)
        keys += all_keys(nested, f"{prefix}{name}.") if nested else [prefix + name]
    return keys


def _field_types(cls: Any) -> dict[str, Any]:
    return {field.name: field.type for field in dataclasses.fields(cls)}


def _nested_section(kind: Any) -> Any:
    kinds = typing.get_args(kind) or (kind,)
    return next((k for k in kinds if isinstance(k, type) and dataclasses.is_dataclass(k)), None)


def _nearest(cls: type, name: Any, prefix: str) -> str:
    in_a_section = [key for key in all_keys(cls, prefix) if key.endswith(f".{name}")]
    if in_a_section:
        return f"Did you mean {in_a_section[0]!r}?"
    aliases = {"lr": "learning_rate", "epochs": "steps", "d_model": "width", "depth": "layers"}
    hint = suggest(aliases.get(name, str(name)), _field_types(cls))
    return hint.replace("mean '", f"mean '{prefix}")


def _explain(cls: type, error: pydantic.ValidationError, prefix: str) -> str:
    first = error.errors()[0]
    message = first["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if not first["loc"]:
        return message
    key = f"{prefix}{first['loc'][0]}"
    if first["type"] == "unexpected_keyword_argument" and len(first["loc"]) == 1:
        return f"Unknown key {key!r}. {_nearest(cls, first['loc'][0], prefix)}"
    if first["type"] == "unexpected_positional_argument":
        return f"{cls.__name__} takes keywords only, as in {next(iter(_field_types(cls)))}=..."
    if first["type"] == "missing":
        return f"{key} is missing."
    return f"{key} is {first['input']!r}, but {message}."
