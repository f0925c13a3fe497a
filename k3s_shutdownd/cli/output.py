"""All text for people passes through here, so that it fits the screen and can carry no terminal escape."""

import json
import os
import sys
import textwrap
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import TextIO

from tabulate import tabulate

from k3s_shutdownd.cli.main import width
from k3s_shutdownd.core.errors import Error
from k3s_shutdownd.core.report import Outcome, Result
from k3s_shutdownd.core.schema import Json
from k3s_shutdownd.core.text import printable

SCHEMA_VERSION = 1
_GAP = 2
"""tabulate puts this many spaces between two columns, and after a heading."""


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
    style = Style.PLAIN if quiet else Style.GOOD if outcome.is_clean else Style.BAD
    return Styled(outcome.in_words, style)


def styled_result(result: Result, rest: str = "") -> Styled:
    style = Style.GOOD if result is Result.CLEAN else Style.BAD if result.is_troubled else Style.DOUBTFUL
    return Styled(result.in_words + rest, style)


def local_time(timestamp: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(timestamp))


def is_a_terminal(file: TextIO) -> bool:
    return file.isatty() and os.environ.get("TERM") != "dumb"


def say(text: Cell = "", *, label: Cell = "", file: TextIO | None = None) -> None:
    """Prints a paragraph, whose further lines are indented below its first."""
    file, margin = file or sys.stdout, len(_text(label))
    style = text.style if isinstance(text, Styled) else Style.PLAIN
    hang = "" if _text(label).strip() else "  "
    lines = textwrap.wrap(_text(text), max(3, width() - margin), subsequent_indent=hang, break_on_hyphens=False)
    body = f"\n{'':{margin}}".join(_render(Styled(line, style), file) for line in lines)
    print(_render(label, file) + body, file=file, flush=True)


def warn(text: str) -> None:
    say(text, label="Warning: ", file=sys.stderr)


def table(headings: Sequence[str], rows: Iterable[Sequence[Cell]], *, indent: int = 0) -> None:
    """The widest columns are wrapped until the table fits."""
    rows = list(rows)
    if not rows:
        return
    padded_headings = [[heading + " " * _GAP for heading in headings]] if headings else []
    widths = _fitted([*padded_headings, *rows], width() - indent)
    text = tabulate(
        [[_render(cell, sys.stdout) for cell in row] for row in rows],
        [_render(Styled(heading, Style.BOLD), sys.stdout) for heading in headings],
        tablefmt="plain",
        maxcolwidths=widths,
        maxheadercolwidths=[max(1, each - _GAP) for each in widths] if headings else None,
        disable_numparse=True,
        preserve_whitespace=True,
        break_on_hyphens=False,
    )
    print(textwrap.indent(text, " " * indent), flush=True)


def _fitted(rows: Sequence[Sequence[Cell]], room: int) -> list[int]:
    widths = [max(1, *(len(_text(cell)) for cell in column)) for column in zip(*rows, strict=True)]
    while sum(widths) + _GAP * (len(widths) - 1) > room and max(widths) > 1:
        widths[widths.index(max(widths))] -= 1
    return widths


def print_json(kind: str, fields: Json) -> None:
    print(json.dumps({"schemaVersion": SCHEMA_VERSION, "kind": kind, **fields}, indent=2))


def confirm(question: str, *, yes: bool) -> None:
    if yes:
        return
    if not sys.stdin.isatty():
        raise Error("there is no terminal to ask on; pass --yes to go ahead")
    prompt = textwrap.fill(f"{printable(question)} [y/N]", width() - 1, break_on_hyphens=False)
    print(prompt, end=" ", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise Error("nothing was changed")


def _text(cell: Cell) -> str:
    return printable(cell if isinstance(cell, str) else cell.text)


def _render(cell: Cell, file: TextIO) -> str:
    in_colour = is_a_terminal(file) and not os.environ.get("NO_COLOR")
    if in_colour and isinstance(cell, Styled) and cell.text and cell.style is not Style.PLAIN:
        return f"\x1b[{cell.style.value}m{_text(cell)}\x1b[0m"
    return _text(cell)
