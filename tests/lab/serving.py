"""HTTPS servers that run in the tests' own process, and listen only in one of the lab's network namespaces."""

from __future__ import annotations

import contextlib
import ctypes
import json
import socket
import socketserver
import ssl
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any

from .network import CLONE_NEWNET, Netns
from .system import T


class Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, address: str, handler: type[Handler], identity: tuple[Path, Path], owner: Any) -> None:
        super().__init__((address, 0), handler)
        self.port, self.owner = self.server_address[1], owner
        self.closing = threading.Event()
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.tls.load_cert_chain(*identity)
        self.connections: list[socket.socket] = []


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    server: Server

    def __init__(self, *arguments: Any) -> None:
        with contextlib.suppress(OSError):  # Clients give up, and nodes go off.
            super().__init__(*arguments)

    def setup(self) -> None:
        self.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.request = self.server.tls.wrap_socket(self.request, server_side=True)
        self.server.connections.append(self.request)
        super().setup()

    def finish(self) -> None:
        with self.request:
            super().finish()

    def body(self) -> bytes:
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def answer(self, status: int, document: Any, headers: dict[str, str] | None = None) -> None:
        data = json.dumps(document).encode()
        self.send_response_only(status)
        for name, value in {"Content-Type": "application/json", "Content-Length": len(data), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_: Any) -> None:
        pass


def made_in(netns: Netns, make: Callable[[], T]) -> T:
    """A socket stays in its namespace when the thread that made it there has gone."""

    def work() -> T:
        with Path(netns.path).open("rb") as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), "can't enter a network namespace")
        return make()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


@contextlib.contextmanager
def serving(
    netns: Netns, address: str, handler: type[Handler], identity: tuple[Path, Path], owner: Any = None
) -> Iterator[Server]:
    """On a free port. Handlers find `owner` on their server."""
    with made_in(netns, lambda: Server(address, handler, identity, owner)) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
            server.closing.set()
            for connection in server.connections:
                with contextlib.suppress(OSError):
                    # Below TLS, whose state belongs to the thread that is blocked on it.
                    socket.socket.shutdown(connection, socket.SHUT_RDWR)
