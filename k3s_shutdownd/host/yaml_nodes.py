"""A parsed YAML file whose values know where they stand.

Scalars stay as they were typed, and the reader says which type it wants. Otherwise YAML 1.1 would make
ninety of `1:30` and a boolean of a hook's argument `no`. No message quotes a value: it may be a secret.
"""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from enum import Enum
from typing import TypeVar

from k3s_shutdownd.core.errors import ConfigError
from k3s_shutdownd.core.text import format_duration, parse_duration

BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}

_NEAR, _FEW = 0.65, 5
_Choice = TypeVar("_Choice", bound=Enum)


@dataclass(frozen=True)
class Pairs:
    """A mapping's entries in order. A key may repeat, which k3s allows in its own files."""

    entries: tuple[YamlNode, ...]


@dataclass(frozen=True)
class YamlNode:
    value: str | tuple[YamlNode, ...] | Pairs | None = field(repr=False)
    origin: str
    """`file:line`"""
    key: str = ""
    """The key that this is the value of, or an item of."""

    def error(self, complaint: str) -> ConfigError:
        subject = self.key if _looks_like_a_key(self.key) else "this"
        return ConfigError(f"{self.origin}: {subject} {complaint}")

    def unknown_key(self, known: Collection[str]) -> ConfigError:
        if near := nearest(self.key, known, cutoff=_NEAR):
            return self.error(f"is not a known key; the nearest is {near}")
        keys = f"use {', '.join(known)}" if len(known) <= _FEW else "`k3s-shutdownd config` lists them"
        return self.error(f"is not a known key; {keys}")

    def pairs(self) -> tuple[YamlNode, ...]:
        if self.value is None:
            return ()
        if not isinstance(self.value, Pairs):
            raise self.error("must hold `key: value` pairs, with a space after each colon")
        return self.value.entries

    def mapping(self) -> dict[str, YamlNode]:
        found: dict[str, YamlNode] = {}
        for entry in self.pairs():
            if entry.key in found:
                raise entry.error(f"is already set at {found[entry.key].origin}")
            found[entry.key] = entry
        return found

    def record(self, required: Collection[str], optional: Collection[str] = ()) -> dict[str, YamlNode]:
        """A mapping with fixed keys. One without a value counts as absent."""
        known = [*required, *optional]
        for entry in self.pairs():
            if entry.key not in known:
                raise entry.unknown_key(known)
        given = {key: entry for key, entry in self.mapping().items() if entry.value is not None}
        if missing := [key for key in required if key not in given]:
            raise self.error(f"has an entry without {' and '.join(missing)}")
        return given

    def items(self) -> tuple[YamlNode, ...]:
        if self.value is None:
            return ()
        if not isinstance(self.value, tuple):
            raise self.error("must be a list, with `- ` before each entry")
        return self.value

    def text(self) -> str:
        if not isinstance(self.value, str):
            raise self.error("must be text; put it in quotes")
        if "\0" in self.value:
            raise self.error("can't hold a NUL character")
        return self.value

    def word(self) -> str:
        text = self.text().strip()
        if not text or not text.isprintable():
            raise self.error("must be one line of text, with no invisible characters")
        return text

    def boolean(self) -> bool:
        if self.keyword not in BOOLEANS:
            raise self.error("must be true or false")
        return BOOLEANS[self.keyword]

    def choice(self, choices: type[_Choice]) -> _Choice:
        names = [choice.value for choice in choices]
        if self.keyword not in names:
            raise self.error(f"must be one of {', '.join(names)}")
        return choices(self.keyword)

    def integer(self, lowest: int, highest: int) -> int:
        if not re.fullmatch(r"[+-]?(0|[1-9][0-9]{0,18})", self.keyword) or not lowest <= int(self.keyword) <= highest:
            raise self.error(f"must be a whole number from {lowest} to {highest}, with no leading zero")
        return int(self.keyword)

    def duration(self, at_least: float = 0) -> float:
        try:
            seconds = parse_duration(self.keyword)
        except ValueError as error:
            raise self.error(str(error)) from None
        if seconds < at_least:
            raise self.error(f"must be at least {format_duration(at_least)}")
        return seconds

    @property
    def keyword(self) -> str:
        """A scalar in lower case, for comparing. Empty for anything else."""
        return self.value.strip().lower() if isinstance(self.value, str) else ""


def nearest(key: str, known: Collection[str], *, cutoff: float) -> str | None:
    by_lower_case = {name.lower(): name for name in known}
    matches = difflib.get_close_matches(key[:100].lower(), by_lower_case, n=1, cutoff=cutoff)
    return by_lower_case[matches[0]] if matches else None


def _looks_like_a_key(text: str) -> bool:
    """A stray colon or comma can turn part of a command line, and its secrets, into a key."""
    return re.fullmatch(r"[A-Za-z_.-]{1,48}\+?", text) is not None
