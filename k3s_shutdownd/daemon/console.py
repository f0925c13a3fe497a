"""The system console, which is all that someone at the machine can see during a shutdown."""

import contextlib
import os
import threading

from k3s_shutdownd.model.text import printable
from k3s_shutdownd.shutdown.recorder import Observer


class Console(Observer):
    def remind(self, text: str) -> None:
        line = f"k3s-shutdownd: draining the node, keep the power on: {printable(text)}\r\n"
        threading.Thread(target=_write, args=(line.encode(),), daemon=True).start()  # A serial line may block.


def _write(line: bytes) -> None:
    with contextlib.suppress(OSError):
        console = os.open("/dev/console", os.O_WRONLY | os.O_APPEND | os.O_NOCTTY | os.O_NONBLOCK)
        try:
            os.write(console, line)
        finally:
            os.close(console)
