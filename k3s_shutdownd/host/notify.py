"""sd_notify(3)."""

import contextlib
import math
import os
import socket

from k3s_shutdownd.model.text import printable

_PINGS_PER_PERIOD = 3


class Notifier:
    def __init__(self) -> None:
        # Taken out of the environment, or containerd and the operator's hooks would speak in our name.
        address = os.environ.pop("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self.ping_interval = int(os.environ.pop("WATCHDOG_USEC", "0")) / 1e6 / _PINGS_PER_PERIOD or math.inf

    def ready(self) -> None:
        self._send("READY=1")

    def alive(self) -> None:
        self._send("WATCHDOG=1")

    def status(self, text: str) -> None:
        self._send(f"STATUS={printable(text)}")

    def _send(self, message: str) -> None:
        if self._address:
            with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                sender.sendto(message.encode(), socket.MSG_DONTWAIT, self._address)
