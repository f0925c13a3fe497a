"""Making text from pods, mounts and servers safe to show."""


def printable(text: str) -> str:
    """Spells out line breaks, terminal escapes, direction overrides and bytes that aren't UTF-8."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
