"""Removes a lab when its owner closes a pipe, which happens however the owner ends.

    janitor.py LAB_DIRECTORY CGROUP...

It runs as a script, so it imports nothing from the package. Network namespaces have no names, and go by themselves.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path


class Janitor:
    def __init__(self, directory: Path, cgroups: list[Path]) -> None:
        # Its own session keeps it out of reach of Ctrl-C and of a kill of the owner's process group.
        argv = [sys.executable, "-I", __file__, directory, *cgroups]
        self._process = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True)

    @property
    def pipe(self) -> int:
        """Whoever holds a copy of this descriptor keeps the janitor waiting."""
        return self._process.stdin.fileno()

    def clean(self) -> None:
        self._process.stdin.close()
        if self._process.wait():
            raise RuntimeError("the lab could not be removed completely")


def destroy(cgroups: list[Path], timeout: float = 60) -> None:
    """Kills what runs in these cgroups of the lab, and removes them."""
    deadline = time.monotonic() + timeout
    while groups := [Path(path) for top in cgroups for path, _, _ in os.walk(top, topdown=False)]:
        if time.monotonic() > deadline:
            raise TimeoutError(f"{groups[0]} is still in use")
        for group in groups:
            with contextlib.suppress(OSError):
                group.rmdir()
                continue
            with contextlib.suppress(OSError):
                # A process of a foreign PID namespace is listed as 0, which kill(2) takes for "my own group".
                for pid in filter(None, map(int, (group / "cgroup.procs").read_text().split())):
                    os.kill(pid, signal.SIGKILL)
            with contextlib.suppress(OSError):
                # runc freezes a container while it sets it up, and under cgroup v1 a frozen process can't die.
                if (group / "freezer.state").exists():
                    (group / "freezer.state").write_text("THAWED")
        time.sleep(0.01)


def main(directory: Path, *cgroups: Path) -> None:
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    sys.stdin.buffer.read()
    destroy(list(cgroups))
    if not os.environ.get("LAB_KEEP"):
        shutil.rmtree(directory)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
