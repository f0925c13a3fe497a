"""These functions make text safe to show and fit to read, and read and write lengths of time."""

import re
from collections.abc import Sequence
from datetime import timedelta

import durationpy

from k3s_shutdownd.core import timeouts

# A leading zero is refused, since YAML 1.1, and so kubelet, reads 010 as eight.
_PLAIN_SECONDS = re.compile(r"[+-]?(0|[1-9][0-9]*)(\.[0-9]+)?")


def printable(text: str) -> str:
    """Spells out line breaks, terminal escapes, direction overrides and bytes that aren't UTF-8."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def a_few(names: Sequence[str], shown: int) -> str:
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if names[shown:] else "")


def in_words(seconds: float) -> str:
    """Gives a time as every message does: `0.4 s`, `14 s`, `150 s`, `4 min 5 s` or `2 h`."""
    if 0 < round(seconds, 1) < 1:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 3:
        return f"{round(seconds)} s"
    hours, minutes = divmod(minutes, 60)
    parts = (hours, "h"), (minutes, "min"), (0 if hours else rest, "s")
    return " ".join(f"{number} {unit}" for number, unit in parts if number)


def parse_duration(text: str) -> float:
    """Returns the seconds in `1m30s`, `90s` or `90`. Like `float`, it raises ValueError."""
    text = text.strip()
    try:
        seconds: float = durationpy.from_str(f"{text}s" if _PLAIN_SECONDS.fullmatch(text) else text).total_seconds()
    except ValueError:
        raise ValueError("must be a duration such as 90s, 1m30s or 90") from None
    if not 0 <= seconds <= timeouts.LONGEST:
        raise ValueError(f"must be between 0s and {format_duration(timeouts.LONGEST)}")
    return seconds


def format_duration(seconds: float) -> str:
    """Spells a time as the settings do, such as `1m30s`, to the millisecond."""
    rounded = timedelta(milliseconds=round(seconds * 1000))
    return str(durationpy.to_str(rounded)) if rounded else "0s"
