"""Starting programs. That reads them from a disk, which may stall, so it happens in a thread."""

import contextlib
import os
import signal
import subprocess
import threading
from collections.abc import Mapping, Sequence

from k3s_shutdownd.host.waiting import in_thread


class Child:
    """In a session of its own, so that it can be killed with all that it has started."""

    def __init__(
        self, argv: Sequence[str], environment: Mapping[str, str] | None = None, *, piped: bool = False
    ) -> None:
        self._argv, self._environment, self._piped = argv, environment, piped
        self._process: subprocess.Popen[bytes] | None = None
        self._is_unwanted = threading.Event()

    async def start(self) -> "subprocess.Popen[bytes]":
        """Raises OSError."""
        return await in_thread(self._start)

    def kill(self) -> None:
        """Also if it hasn't finished starting. It may not be able to die yet, so nobody waits for it."""
        self._is_unwanted.set()
        if self._process and self._process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            threading.Thread(target=self._process.wait, daemon=True).start()

    def _start(self) -> "subprocess.Popen[bytes]":
        stdin, stdout = (subprocess.PIPE, subprocess.PIPE) if self._piped else (subprocess.DEVNULL, None)
        self._process = subprocess.Popen(
            self._argv, env=self._environment, cwd="/", stdin=stdin, stdout=stdout, start_new_session=True
        )
        if self._is_unwanted.is_set():
            self.kill()
        return self._process
