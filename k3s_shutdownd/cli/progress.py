"""Saying what a command does or waits for, as it happens."""

import contextlib
import sys

from k3s_shutdownd.cli.output import Style, Styled, say, styled_outcome
from k3s_shutdownd.core.report import Entry, Topic
from k3s_shutdownd.core.text import printable
from k3s_shutdownd.shutdown.recorder import Observer


class LiveProgress(Observer):
    def phase_began(self, name: str) -> None:
        with contextlib.suppress(OSError):  # A lost terminal is no reason to stop halfway.
            say(Styled(name, Style.BOLD))

    def waits(self, cause: str, seconds: float) -> None:
        with contextlib.suppress(OSError):
            say(f"{'':11}waiting up to {seconds:.0f} s: {cause}")

    def remind(self, text: str) -> None:
        with contextlib.suppress(OSError):
            say(f"{'':11}{text}")

    def recorded(self, entry: Entry) -> None:
        if entry.topic is Topic.MOUNT and entry.outcome.is_clean and "claim" not in entry.facts:
            return  # Each pod has several.
        subject = "" if entry.topic is Topic.PHASE else entry.facts.get("claim") or entry.subject
        with contextlib.suppress(OSError):
            text = ": ".join(filter(None, (str(subject), entry.detail)))
            say(f"{entry.at:8.2f}s  ", styled_outcome(entry.outcome), f" {text}".rstrip())


def say_waiting(cause: str) -> None:
    with contextlib.suppress(OSError):
        print(printable(f"Waiting: {cause}"), file=sys.stderr, flush=True)


def say_waiting_for(thing: str) -> None:
    with contextlib.suppress(OSError):
        print(printable(f"Waiting for {thing}"), file=sys.stderr, flush=True)
