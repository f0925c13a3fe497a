"""What the releases put out, and ways to tell whether today's code offers less.

`python -m tests.e2e.capture` took the samples on lab nodes. They are the contract, so they are never edited.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

_ITEM_NAMES = ("topic", "check", "setting", "step", "metric")
"""Keys that say which sort of item a list holds. Each sort has fields of its own."""
_WORDS = {"schemaVersion", "formatVersion", "kind", "state", "trigger", "action", "class", "method", "level", "type"}
"""Keys whose values a program would compare with a constant."""
_TYPES = {bool: "boolean", int: "number", float: "number", str: "string", list: "list", dict: "object"}


@dataclass(frozen=True)
class Release:
    version: str
    commit: str

    @property
    def samples(self) -> Path:
        return Path(__file__).parent / "unit/data/released" / self.version

    def sample(self, name: str) -> Any:
        return parse(name, (self.samples / name).read_text())

    def __str__(self) -> str:
        return self.version


RELEASES = (
    Release("0.1.0", "ee5dd13f440b3fc4aaeb6246780bfeb19e08a00b"),
    Release("0.2.0", "db4f4bffaa487b20879645b94e4868b72178e9ae"),
)
LATEST = RELEASES[-1]


def parse(name: str, text: str) -> Any:
    if name.endswith(".jsonl"):
        return [json.loads(line) for line in text.splitlines() if line]
    if name.endswith(".prom"):
        return [
            {"metric": each.name, "type": family.type, "labels": each.labels, "value": each.value}
            for family in text_string_to_metric_families(text)
            for each in family.samples
        ]
    return json.loads(text)


def lost_values(old: Any, new: Any) -> list[str]:
    """For the same input: all that `old` says and `new` doesn't."""
    return sorted(set(_values(old, "")) - set(_values(new, "")))


def lost_fields(old: Any, new: Any) -> list[str]:
    """For another run of the same scene: the fields that `new` lacks, or has with another type or word."""
    return sorted(set(_fields(old, "")) - set(_fields(new, "")))


def _values(thing: Any, path: str) -> Iterator[str]:
    if isinstance(thing, dict | list):
        yield f"{path}: {_TYPES[type(thing)]}"
        for key, value in thing.items() if isinstance(thing, dict) else enumerate(thing):
            yield from _values(value, f"{path}.{key}")
    else:
        yield f"{path} = {float(thing) if type(thing) is int else thing!r}"


def _fields(thing: Any, path: str) -> Iterator[str]:
    yield path
    if thing is not None:  # A null says nothing of the type that it stands in for.
        yield f"{path}: {_TYPES[type(thing)]}"
    if isinstance(thing, dict):
        for key, value in thing.items():
            yield from _fields(value, f"{path}.{key}")
            if key in _WORDS:
                yield f"{path}.{key} = {value!r}"
    elif isinstance(thing, list):
        for item in thing:
            names = [item[key] for key in _ITEM_NAMES if key in item] if isinstance(item, dict) else []
            yield from _fields(item, f"{path}[{' '.join(names)}]")


def lost_journal_fields(old: Iterable[dict[str, str]], new: list[dict[str, str]]) -> list[dict[str, str]]:
    """The old entries for which no new one has the same MESSAGE_ID and at least the same fields."""
    return [
        entry
        for entry in old
        if not any(each.get("MESSAGE_ID") == entry.get("MESSAGE_ID") and each.keys() >= entry.keys() for each in new)
    ]


def phases(report: dict[str, Any]) -> list[str]:
    return [entry["subject"] for entry in report["entries"] if entry["topic"] == "phase"]


def commands(help_of: Callable[[str], str], command: str = "") -> dict[str, dict[str, list[str]]]:
    """Each command with its flags, arguments and examples, as `--help` lists them."""
    listing, _, examples = help_of(command).partition("\nexamples:\n")
    listing = listing.partition("\n\n")[2]
    arguments = [
        re.sub(r"\b[A-Z]+$", "VALUE", spelling)
        for line in re.findall(r"^  (\S.*?)(?:  |$)", listing, re.MULTILINE)
        for spelling in line.split(", ")
    ]
    lines = re.findall(r"^  k3s-shutdownd (.*?)(?:  | &&|$)", examples, re.MULTILINE)
    found = {command: {"arguments": arguments, "examples": lines}}
    for name in re.findall(r"^    ([a-z-]+)", listing, re.MULTILINE):
        found |= commands(help_of, f"{command} {name}".strip())
    return found
