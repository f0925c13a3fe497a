"""This module reads and writes the JSON of our own files and annotations.

A dataclass is its schema, and cattrs validates against that.
"""

import json
import math
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, fields, is_dataclass
from enum import Enum
from functools import cache
from typing import Annotated, Any, Generic, TypeVar, get_args, get_origin

import cattrs
from cattrs.cols import list_structure_factory
from cattrs.gen import make_dict_structure_fn, make_dict_unstructure_fn
from cattrs.strategies import configure_union_passthrough

from k3s_shutdownd.core.errors import FormatError

T = TypeVar("T")
Json = dict[str, Any]
_Reader = Callable[[Any, Any], Any]

FORMAT_VERSION = 1


@dataclass(frozen=True)
class _Limit:
    holds: Callable[[Any], bool]


LARGEST_COUNTER = 2**63 - 1
Seconds = Annotated[float, _Limit(lambda value: 0 <= value < math.inf)]
Timestamp = Annotated[float, _Limit(lambda value: 0 <= value < 2**35)]
"""This is Unix time, within what every platform can show as a date."""
Counter = Annotated[int, _Limit(lambda value: 0 <= value <= LARGEST_COUNTER)]
not_empty = _Limit(bool)
"""In `Annotated`, this refuses an empty value."""

_camel_cased: set[type] = set()
_stored: set[type] = set()


def camel_case(kind: type[T]) -> type[T]:
    """Marks a dataclass whose keys are spelled like Kubernetes' own. Those of any other are its fields' names."""
    _camel_cased.add(kind)
    return kind


def key(name: str) -> Any:
    """In `Annotated`, this gives a field a released key that isn't its name."""
    return cattrs.override(rename=name)


def converted(name: str, read: Callable[[Any], Any], write: Callable[[Any], Any]) -> Any:
    """This is like `key`, for a field whose released shape isn't the one that we work with either."""
    return cattrs.override(rename=name, struct_hook=lambda value, _: read(value), unstruct_hook=write)


class Schema(Generic[T]):
    """Reading skips the keys that it doesn't know, so a later release may add some."""

    def __init__(self, kind: type[T] | Any) -> None:
        self._kind = kind
        _stored.update(get_args(kind) or [kind])

    def load(self, fields: object) -> T:
        try:
            value: T = _converter.structure(fields, self._kind)
        except (cattrs.BaseValidationError, TypeError, ValueError, AttributeError) as error:
            raise FormatError(cattrs.transform_error(error)[0]) from error
        return value

    def dump(self, value: T) -> Json:
        fields: Json = _converter.unstructure(value)
        return fields

    def parse(self, text: str | bytes) -> T:
        try:
            return self.load(json.loads(text))
        except (ValueError, RecursionError) as error:
            raise FormatError("it isn't JSON") from error

    def render(self, value: T) -> str:
        return json.dumps({"formatVersion": FORMAT_VERSION, **self.dump(value)})


def prepare_schemas() -> None:
    """cattrs writes the code for each dataclass at its first use, which would be as a shutdown begins."""
    for kind in _stored:
        _converter.get_structure_hook(kind)
        _converter.get_unstructure_hook(kind)


def _only_from(json_types: tuple[type, ...], read: _Reader) -> _Reader:
    """Left to itself, cattrs would make True of "no", and a list of a string's letters."""

    def read_strictly(value: Any, kind: Any) -> Any:
        if type(value) not in json_types:
            raise TypeError(f"{type(value).__name__} instead of {json_types[0].__name__}")
        return read(value, kind)

    return read_strictly


def _is_one_of(*origins: object) -> Callable[[Any], bool]:
    return lambda kind: get_origin(kind) in origins


def _is_limited(kind: Any) -> bool:
    return any(isinstance(note, _Limit) for note in getattr(kind, "__metadata__", ()))


def _read_set(values: list[Any], kind: Any) -> frozenset[Any]:
    return frozenset(_converter.structure(value, *get_args(kind)) for value in values)


def _read_within_limit(value: Any, annotated: Any) -> Any:
    kind, limit = get_args(annotated)
    if not limit.holds(read := _converter.structure(value, kind)):
        raise ValueError("out of range")
    return read


def _keys_of(kind: Any) -> dict[str, Any]:
    def has_its_own(annotation: Any) -> bool:
        return get_origin(annotation) is Annotated and not _is_limited(annotation)

    names = (field.name for field in fields(kind) if kind in _camel_cased and not has_its_own(field.type))
    return {name: key(name[0] + name.title().replace("_", "")[1:]) for name in names}


def _make_converter() -> cattrs.Converter:
    converter = cattrs.Converter(unstruct_collection_overrides={Sequence: list, Set: sorted, Mapping: dict})
    for primitive, json_types in {str: (str,), bool: (bool,), int: (int,), float: (float, int)}.items():
        converter.register_structure_hook(primitive, _only_from(json_types, lambda value, kind: kind(value)))
    converter.register_unstructure_hook(str, lambda text: text.value if isinstance(text, Enum) else text)
    configure_union_passthrough(str | int, converter)
    converter.register_structure_hook_factory(
        _is_one_of(Sequence, list), lambda kind: _only_from((list,), list_structure_factory(kind, converter))
    )
    converter.register_structure_hook_func(_is_one_of(frozenset), _only_from((list,), _read_set))
    converter.register_structure_hook_func(_is_limited, _read_within_limit)

    # cattrs empties its own cache at each new kind of collection, and would then write this code again.
    @cache
    def reader(kind: Any) -> _Reader:
        return _only_from((dict,), make_dict_structure_fn(kind, converter, **_keys_of(kind)))

    @cache
    def writer(kind: Any) -> Callable[[Any], Json]:
        return make_dict_unstructure_fn(kind, converter, **_keys_of(kind))

    converter.register_structure_hook_factory(is_dataclass, reader)
    converter.register_unstructure_hook_factory(is_dataclass, writer)
    return converter


_converter = _make_converter()
