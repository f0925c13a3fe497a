"""This module reads YAML, both ours and k3s's.

Errors are ConfigErrors that give file and line but no content, since k3s keeps its token in these files.
A PermissionError passes through: the file is fine, and the caller needs root.
"""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from enum import Enum
from pathlib import Path
from typing import Any, TypeVar

import yaml

from k3s_shutdownd.core.errors import ConfigError
from k3s_shutdownd.core.text import format_duration, parse_duration
from k3s_shutdownd.host.files import list_directory, read_bytes

MAX_DEPTH = 32
MAX_VALUES = 20_000

# k3s's parser is a port of libyaml, so this one accepts the same files: a tab after a colon, for one.
_LOADER = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader
_NULLS = {"", "~", "null", "Null", "NULL"}
_TAGS = {None, *(f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "seq", "map"))}

BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}

_NEAR, _FEW = 0.65, 5
_Choice = TypeVar("_Choice", bound=Enum)


@dataclass(frozen=True)
class Pairs:
    """These are a mapping's entries in order. A key may repeat, which k3s allows in its own files."""

    entries: tuple[YamlNode, ...]


@dataclass(frozen=True)
class YamlNode:
    """This is a value that knows where it stands. No message quotes it, since it may be a secret.

    Scalars stay as they were typed, and the reader says which type it wants. Otherwise YAML 1.1 would make ninety of
    `1:30` and a boolean of a hook's argument `no`.
    """

    value: str | tuple[YamlNode, ...] | Pairs | None = field(repr=False)
    origin: str
    """It reads `file:line`."""
    key: str = ""
    """This node is the value of that key, or an item of it."""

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
        """Reads a mapping with fixed keys. One without a value counts as absent."""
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
        """Returns a scalar in lower case, for comparing. It returns an empty string for anything else."""
        return self.value.strip().lower() if isinstance(self.value, str) else ""


def read_documents(path: Path) -> list[YamlNode]:
    """Returns the file's documents, without the empty ones."""
    return _parse(path, read_bytes(path))


def read_mapping(path: Path) -> dict[str, Any]:
    """Returns the file's first document as plain values of YAML's usual types."""
    content = read_bytes(path)
    documents = _parse(path, content)
    if not documents or not documents[0].pairs():
        return {}
    try:
        return next(found for found in yaml.load_all(content, _LOADER) if isinstance(found, dict))
    except (yaml.YAMLError, ValueError, LookupError):
        raise ConfigError(f"{path}: a value is not of the type that it looks like; put it in quotes") from None


def with_drop_ins(path: Path) -> list[Path]:
    """Returns a file and the YAML files of its `.d` directory, if they exist, in the order in which they apply."""
    drop_ins = [file for file in list_directory(Path(f"{path}.d")) if file.suffix.lower() in (".yaml", ".yml")]
    main = [file for file in list_directory(path.parent) if file.name == path.name]
    # Emacs locks the file that it edits with a dangling link, .#NAME.
    return main + [file for file in drop_ins if not file.name.startswith(".#") and not file.is_dir()]


def _parse(path: Path, content: bytes) -> list[YamlNode]:
    # PyYAML's messages quote the offending line, so they are neither shown nor chained.
    try:
        return _TreeBuilder(path, yaml.parse(content, _LOADER)).documents()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        start = error.context_mark.line + 1 if error.context_mark else line
        since = f", from line {start} on" if start != line else ""
        raise ConfigError(f"{path}:{line}: not valid YAML; {_advice(content)}{since}") from None
    except yaml.reader.ReaderError as error:
        line = content.count(b"\n", 0, error.position) + 1
        raise ConfigError(f"{path}:{line}: not valid text, or a control character; save the file as UTF-8") from None


def _advice(content: bytes) -> str:
    """Names the causes that an editor doesn't show."""
    if "\N{NO-BREAK SPACE}".encode() in content:
        return "replace the no-break spaces, which come with text pasted from a web page"
    if b"\n\t" in content:
        return "indent with spaces instead of tabs"
    return "check the quotes, colons and indentation"


class _TreeBuilder:
    """It builds from the parser's events, because PyYAML's own composer has no limit on depth or on aliases."""

    def __init__(self, path: Path, events: Iterator[yaml.Event]) -> None:
        self._path = path
        self._events = events
        self._anchors: dict[str, tuple[YamlNode, int]] = {}
        self._size = 0

    def documents(self) -> list[YamlNode]:
        roots = [self._node(event, "", 0) for event in self._events if isinstance(event, yaml.NodeEvent)]
        return [root for root in roots if root.value is not None]

    def _node(self, event: yaml.NodeEvent, key: str, depth: int) -> YamlNode:
        origin = f"{self._path}:{event.start_mark.line + 1 if event.start_mark else 1}"
        if depth > MAX_DEPTH:
            raise ConfigError(f"{origin}: nested more than {MAX_DEPTH} levels deep")
        if getattr(event, "tag", None) not in _TAGS:
            raise ConfigError(f"{origin}: YAML tags aren't supported; quote a value that begins with !")
        if isinstance(event, yaml.AliasEvent):
            # An anchor is known only once its value has ended, which rules out cycles.
            if event.anchor not in self._anchors:
                raise ConfigError(f"{origin}: an alias names no earlier value; quote a value that begins with *")
            node, size = self._anchors[event.anchor]
            self._grow(size, origin)
            return replace(node, key=key)
        size_before = self._size
        self._grow(1, origin)
        node = YamlNode(self._value(event, key, depth), origin, key)
        if event.anchor:
            self._anchors[event.anchor] = (node, self._size - size_before)
        return node

    def _value(self, event: yaml.NodeEvent, key: str, depth: int) -> str | tuple[YamlNode, ...] | Pairs | None:
        if isinstance(event, yaml.ScalarEvent):
            self._size += len(event.value) // 100  # Otherwise many aliases of one long text would pass.
            return None if event.implicit[0] and event.value in _NULLS else str(event.value)
        if isinstance(event, yaml.SequenceStartEvent):
            return tuple(self._node(item, key, depth + 1) for item in self._children())
        entries = []
        children = self._children()
        for child in children:
            name = self._node(child, "", depth + 1)
            if not isinstance(name.value, str):
                raise ConfigError(f"{name.origin}: a key must be text; is this a template that wasn't filled in?")
            entries.append(replace(self._node(next(children), name.value, depth + 1), origin=name.origin))
        return _merge(entries)

    def _children(self) -> Iterator[yaml.NodeEvent]:
        while isinstance(event := next(self._events), yaml.NodeEvent):
            yield event

    def _grow(self, size: int, origin: str) -> None:
        self._size += size
        if self._size > MAX_VALUES:
            raise ConfigError(f"{origin}: more than {MAX_VALUES} values, counting what aliases repeat")


def _merge(entries: list[YamlNode]) -> Pairs:
    """Applies `<<: *anchor`, which fills in the keys that a mapping lacks."""
    own = [entry for entry in entries if entry.key != "<<"]
    inherited: dict[str, YamlNode] = {}
    for merge in (entry for entry in entries if entry.key == "<<"):
        for source in merge.value if isinstance(merge.value, tuple) else (merge,):
            for entry in source.pairs():
                inherited.setdefault(entry.key, entry)
    for entry in own:
        inherited.pop(entry.key, None)
    return Pairs((*inherited.values(), *own))


def nearest(key: str, known: Collection[str], *, cutoff: float) -> str | None:
    by_lower_case = {name.lower(): name for name in known}
    matches = difflib.get_close_matches(key[:100].lower(), by_lower_case, n=1, cutoff=cutoff)
    return by_lower_case[matches[0]] if matches else None


def _looks_like_a_key(text: str) -> bool:
    """A stray colon or comma can turn part of a command line, and its secrets, into a key."""
    return re.fullmatch(r"[A-Za-z_.-]{1,48}\+?", text) is not None
