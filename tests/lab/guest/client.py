"""Sends steady requests, each from a new socket, and prints "TARGET SENT_AT ERROR" for each. "-" is no error.

client.py RATE TIMEOUT '[["http", "dns" or "postgres", ADDRESS, PORT, NAME], ...]'
"""

import errno
import json
import select
import socket
import struct
import sys
import time

STALL = 0.05
# Closing with a reset leaves no TIME_WAIT, whose ports a later connection could run into.
RESET_ON_CLOSE = struct.pack("ii", 1, 0)


def now():
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class Http:
    def __init__(self, host):
        self.socket = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, RESET_ON_CLOSE)
        self._request, self._response = f"GET / HTTP/1.0\r\nHost: {host}\r\n\r\n".encode(), b""

    def advance(self):
        """Returns the outcome, once there is one."""
        if self._request:
            self.socket.send(self._request)
            self._request = b""
        elif data := self.socket.recv(4096):
            self._response += data
        else:
            status = self._response[9:12].decode()
            return "-" if status == "200" else status or "closed"
        return None


class Postgres(Http):
    """It logs in, and hangs up."""

    def __init__(self, user):
        super().__init__("")
        startup = struct.pack("!HH", 3, 0) + f"user\0{user}\0\0".encode()
        self._request = struct.pack("!I", len(startup) + 4) + startup

    def advance(self):
        if self._request:
            return super().advance()
        return {b"R": "-", b"E": "turned-away"}.get(self.socket.recv(4096)[:1], "closed")


class Dns:
    def __init__(self, name):
        self.socket = socket.socket(type=socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        labels = b"".join(bytes([len(label)]) + label.encode() for label in name.split("."))
        self._query = struct.pack("!6H", 1, 0x100, 1, 0, 0, 0) + labels + struct.pack("!xHH", 1, 1)

    def advance(self):
        if self._query:
            self.socket.send(self._query)
            self._query = b""
            return None
        _, flags, _, answers = struct.unpack_from("!4H", self.socket.recv(4096))
        return "-" if answers and not flags & 0xF else f"rcode-{flags & 0xF}"


class Client:
    def __init__(self, timeout):
        self._timeout, self._poll = timeout, select.epoll()
        self._open = {}  # by descriptor, oldest first
        self._stalled = 0  # The time for which this process didn't get to run doesn't count towards a timeout.

    def start(self, index, protocol, address, port, name):
        request, at = {"http": Http, "dns": Dns, "postgres": Postgres}[protocol](name), now()
        descriptor = request.socket.fileno()
        self._open[descriptor] = request, f"{index} {at:.3f}", at - self._stalled + self._timeout
        if (code := request.socket.connect_ex((address, port))) in (0, errno.EINPROGRESS):
            self._poll.register(descriptor, select.EPOLLOUT)
        else:
            self._finish(descriptor, errno.errorcode[code])

    def serve(self, seconds):
        due = now() + seconds
        for descriptor, _ in self._poll.poll(seconds):
            self._advance(descriptor)
        if (late := now() - due) > STALL:
            self._stalled += late
        clock = now() - self._stalled
        for descriptor in [descriptor for descriptor, (*_, deadline) in self._open.items() if deadline < clock]:
            self._finish(descriptor, "timeout")

    def _advance(self, descriptor):
        try:
            outcome = self._open[descriptor][0].advance()
        except BlockingIOError:  # An ICMP error that came during connect() wakes the socket without closing it.
            outcome = "rejected"
        except OSError as error:
            outcome = errno.errorcode[error.errno]
        if outcome:
            self._finish(descriptor, outcome)
        else:
            self._poll.modify(descriptor, select.EPOLLIN)

    def _finish(self, descriptor, outcome):
        request, label, _ = self._open.pop(descriptor)
        request.socket.close()
        print(label, outcome)


def main(rate, timeout, targets):
    client, due = Client(timeout), now()
    while True:
        for index, target in enumerate(targets):
            client.start(index, *target)
        due += 1 / rate
        client.serve(0)
        while (left := due - now()) > 0:
            client.serve(left)
        sys.stdout.flush()


if __name__ == "__main__":
    main(*map(json.loads, sys.argv[1:]))
