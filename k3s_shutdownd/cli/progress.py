"""A command says here what it does or waits for, as that happens."""

import contextlib
import sys

from k3s_shutdownd.cli.main import width
from k3s_shutdownd.cli.output import Cell, Style, Styled, is_a_terminal, say
from k3s_shutdownd.core.report import ONGOING, OUTAGE, Entry, Topic, phase_title
from k3s_shutdownd.core.text import in_words, printable
from k3s_shutdownd.host.waiting import now
from k3s_shutdownd.shutdown.recorder import Observer

_MILESTONES = ("fence", "stop k3s", "unmount volumes")
"""Every drain goes through these phases, and no pod's line shows them."""
_ERASE_LINE = "\r\x1b[K"


class Progress(Observer):
    """This prints a line for each thing that happens in a drain. On a terminal, the last line shows what goes on now.

    A lost terminal is no reason to stop halfway, so a line that can't be written is dropped.
    """

    def __init__(self, *, verbose: bool = False) -> None:
        self._verbose, self._is_live = verbose, is_a_terminal(sys.stdout)
        self._began = 0.0
        self._phase = self._wait = self._last_reminder = ""

    def __enter__(self) -> "Progress":
        self._began = now()
        return self

    def __exit__(self, *_: object) -> None:
        self._draw("")

    def phase_began(self, name: str) -> None:
        self._phase, self._wait = phase_title(name), ""
        if self._verbose:
            self._print(Styled(self._phase, Style.BOLD))
        elif name in _MILESTONES:
            self._print(self._phase)
        else:
            self._draw_status()

    def waits(self, cause: str, seconds: float) -> None:
        if self._verbose:
            self._print(f"waiting up to {in_words(seconds)}: {cause.removeprefix('waiting ')}")

    def goes_on(self, cause: str) -> None:
        self._wait = "" if cause == self._phase else cause
        self._draw_status()

    def remind(self, cause: str, seconds_left: float) -> None:
        if not self._is_live and cause not in (self._last_reminder, self._phase):
            self._last_reminder = cause
            self._print(cause)

    def recorded(self, entry: Entry) -> None:
        if not entry.outcome.is_clean:
            self._print(Styled(str(entry), Style.BAD))
        elif self._verbose:
            self._print(str(entry))
        elif line := _in_brief(entry):
            self._print(line)

    def _print(self, text: Cell) -> None:
        self._draw("")
        with contextlib.suppress(OSError):
            say(text, label=self._clock())
        self._draw_status()

    def _clock(self) -> str:
        return f"{now() - self._began:4.0f} s  "

    def _draw_status(self) -> None:
        self._draw(self._clock() + ": ".join(filter(None, (self._phase, self._wait))) + " ...")

    def _draw(self, line: str) -> None:
        if self._is_live:
            with contextlib.suppress(OSError):
                print(_ERASE_LINE + printable(line)[: width() - 1], end="", flush=True)


def _in_brief(entry: Entry) -> str | None:
    """Returns None for what only `--verbose` shows."""
    took = "" if entry.duration is None else f" in {in_words(entry.duration)}"
    match entry.topic:
        case Topic.POD:
            verb = "evicted" if entry.facts.get("method") == "evicted" else "stopped"
            caveat = f"; {entry.facts['caveat']}" if "caveat" in entry.facts else ""
            return f"{verb} {entry.subject}{took}{caveat}"
        case Topic.HOOK:
            return f"ran the hook {entry.subject}{took}"
        case Topic.NOTE if entry.subject.startswith(OUTAGE):
            state = "is still down" if ONGOING in entry.facts else f"was down for {entry.detail}"
            return f"{entry.subject.removeprefix(OUTAGE)} {state}"
        case Topic.NOTE if not (entry.explains_a_setting or entry.subject.startswith("Service ")):
            return str(entry)
    return None


def say_waiting(cause: str) -> None:
    with contextlib.suppress(OSError):
        say(cause, label="Waiting: ", file=sys.stderr)


class QueueProgress:
    """This tells what `reboot` waits for. A cause is news only if more than its details after a colon has changed."""

    def __init__(self, *, verbose: bool) -> None:
        self._verbose, self._last = verbose, ""

    def waits(self, cause: str) -> None:
        gist = cause.partition(": ")[0]
        if self._verbose or gist != self._last:
            say_waiting(cause)
        self._last = gist


def say_waiting_for(thing: str) -> None:
    with contextlib.suppress(OSError):
        say(thing, label="Waiting for ", file=sys.stderr)
