"""Markdown tables, printed as their rows become known."""

import sys


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def heading(*cells):
    print()
    row(*cells)
    row(*["---"] * len(cells))


def progress(text):
    print(text, file=sys.stderr, flush=True)
