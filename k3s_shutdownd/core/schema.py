"""The JSON of our own files and annotations. A dataclass is its schema, and pydantic validates against that."""

import json
from collections.abc import Callable
from functools import cached_property
from typing import Annotated, Any, Generic, TypeVar

import pydantic
from pydantic.alias_generators import to_camel

from k3s_shutdownd.core.errors import FormatError

T = TypeVar("T")
Json = dict[str, Any]

FORMAT_VERSION = 1

Seconds = Annotated[float, pydantic.Field(ge=0, allow_inf_nan=False)]
Timestamp = Annotated[float, pydantic.Field(ge=0, lt=2**35)]
"""Unix time, within what every platform can show as a date."""
LARGEST_COUNTER = 2**63 - 1
Counter = Annotated[int, pydantic.Field(ge=0, le=LARGEST_COUNTER)]
not_empty = pydantic.Field(min_length=1)
"""For `Annotated`."""

camel_case = pydantic.with_config(pydantic.ConfigDict(alias_generator=to_camel, ser_json_inf_nan="constants"))
"""For a dataclass whose keys are spelled like Kubernetes' own. Those of any other are its fields' names."""


def key(name: str) -> Any:
    """For `Annotated`, where a field's released key isn't its name."""
    return pydantic.Field(alias=name)


def converted(read: Callable[[Any], Any], write: Callable[[Any], Any]) -> Any:
    """For `Annotated`, where a field's released shape isn't the one that we work with."""
    both = Annotated[Any, pydantic.PlainValidator(read), pydantic.PlainSerializer(write)]
    return pydantic.GetPydanticSchema(lambda _, handler: handler(both))


class Schema(Generic[T]):
    """Reading skips the keys that it doesn't know, so a later release may add some."""

    def __init__(self, kind: type[T] | Any) -> None:
        self._kind = kind

    @cached_property
    def _adapter(self) -> pydantic.TypeAdapter[T]:
        """Building one takes milliseconds, and most commands need only a few."""
        return pydantic.TypeAdapter(self._kind)

    def load(self, fields: object) -> T:
        try:
            return self._adapter.validate_python(fields)
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            raise FormatError(f"{'.'.join(map(str, first['loc'])) or 'the document'}: {first['msg']}") from error

    def dump(self, value: T) -> Json:
        fields: Json = self._adapter.dump_python(value, mode="json", by_alias=True)
        return fields

    def parse(self, text: str | bytes) -> T:
        # pydantic's own parser refuses the escapes that stand for the bytes of a path that isn't UTF-8.
        try:
            return self.load(json.loads(text))
        except (ValueError, RecursionError) as error:
            raise FormatError("it isn't JSON") from error

    def render(self, value: T) -> str:
        return json.dumps({"formatVersion": FORMAT_VERSION, **self.dump(value)})
