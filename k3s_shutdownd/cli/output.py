"""Tables, colour, JSON and questions. All text passes through here, so none can carry a terminal escape."""

import json
import os
import sys
import textwrap
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum

from k3s_shutdownd.core.errors import Error
from k3s_shutdownd.core.report import Outcome, Result
from k3s_shutdownd.core.schema import Json
from k3s_shutdownd.core.text import printable

SCHEMA_VERSION = 1
_WIDTH = 100


class Style(Enum):
    PLAIN = ""
    BOLD = "1"
    BAD = "31"
    GOOD = "32"
    DOUBTFUL = "33"


@dataclass(frozen=True)
class Styled:
    text: str
    style: Style = Style.PLAIN


Cell = str | Styled


def styled_outcome(outcome: Outcome) -> Styled:
    quiet = outcome in (Outcome.SKIPPED, Outcome.NOTED, Outcome.PLANNED)
    return Styled(outcome.value, Style.PLAIN if quiet else Style.GOOD if outcome.is_clean else Style.BAD)


def styled_result(result: Result) -> Styled:
    style = Style.GOOD if result is Result.CLEAN else Style.BAD if result.is_troubled else Style.DOUBTFUL
    return Styled(result.value, style)


def local_time(timestamp: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(timestamp))


def say(*cells: Cell) -> None:
    print("".join(map(_render, cells)), flush=True)


def warn(text: str) -> None:
    print(f"Warning: {printable(text)}", file=sys.stderr, flush=True)


def table(headings: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
    lines = [*([[Styled(heading, Style.BOLD) for heading in headings]] if headings else []), *rows]
    widths = [max(len(_text(cell)) for cell in column) for column in zip(*lines, strict=True)]
    for line in lines:
        padded = (_render(cell) + " " * (width - len(_text(cell))) for cell, width in zip(line, widths, strict=True))
        print("  ".join(padded).rstrip())


def wrapped(rows: Sequence[Sequence[Cell]], indent: str = "") -> None:
    """A table without headings, whose last column goes on in further lines."""
    widths = [max(len(_text(cell)) for cell in column) for column in zip(*rows, strict=True)]
    margin = len(indent) + sum(width + 2 for width in widths[:-1])
    for *labels, last in rows:
        lead = "".join(
            _render(each) + " " * (width + 2 - len(_text(each))) for each, width in zip(labels, widths, strict=False)
        )
        lines = textwrap.wrap(_text(last), _WIDTH - margin, subsequent_indent="  ", break_on_hyphens=False)
        style = last.style if isinstance(last, Styled) else Style.PLAIN
        print(indent + lead + f"\n{'':{margin}}".join(_render(Styled(line, style)) for line in lines))


def print_json(kind: str, fields: Json) -> None:
    print(json.dumps({"schemaVersion": SCHEMA_VERSION, "kind": kind, **fields}, indent=2))


def confirm(question: str, *, yes: bool) -> None:
    if yes:
        return
    if not sys.stdin.isatty():
        raise Error("there is no terminal to ask on; pass --yes to go ahead")
    print(f"{printable(question)} [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise Error("nothing was changed")


def _text(cell: Cell) -> str:
    return printable(cell if isinstance(cell, str) else cell.text)


def _render(cell: Cell) -> str:
    in_colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    if in_colour and isinstance(cell, Styled) and cell.style is not Style.PLAIN:
        return f"\x1b[{cell.style.value}m{_text(cell)}\x1b[0m"
    return _text(cell)
