"""Making text safe to show, and fit to read."""

from collections.abc import Sequence


def printable(text: str) -> str:
    """Spells out line breaks, terminal escapes, direction overrides and bytes that aren't UTF-8."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def a_few(names: Sequence[str], shown: int) -> str:
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if names[shown:] else "")
