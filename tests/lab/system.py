"""Commands, the clock and waiting."""

from __future__ import annotations

import subprocess
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
GUEST = Path(__file__).parent / "guest"
"""The programs that run inside the nodes."""


def run(*argv: Any, stdin: str | None = None, check: bool = True, timeout: float = 600) -> str:
    """Returns stdout; with `check=False`, stdout and stderr whatever the exit status."""
    done = subprocess.run([str(a) for a in argv], input=stdin or "", capture_output=True, text=True, timeout=timeout)
    if check and done.returncode:
        raise RuntimeError(f"{argv} exited with {done.returncode}: {done.stdout}{done.stderr}")
    return done.stdout if check else done.stdout + done.stderr


def side_by_side(action: Callable[[T], object], things: Iterable[T]) -> None:
    with ThreadPoolExecutor() as pool:
        list(pool.map(action, things))


def now() -> float:
    """The clock of /proc/uptime, which every node and pod shares."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def from_wall_clock(seconds: float) -> float:
    """Converts a Unix time to the clock of `now`."""
    return seconds - time.time() + now()


def wait(condition: Callable[[], T], timeout: float, what: str, every: float = 0.1) -> T:
    """Returns the condition's first true value."""
    deadline = now() + timeout
    while not (result := condition()):
        if now() > deadline:
            raise TimeoutError(f"no {what} after {timeout} s")
        time.sleep(every)
    return result
