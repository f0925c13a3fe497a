"""A proxy that can delay or replace the API's answers to an agent's daemon."""

from __future__ import annotations

import contextlib
import http.client
import socket
import ssl
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from .guest.k3s import UNPROXIED
from .serving import Handler, made_in, serving
from .system import now

if TYPE_CHECKING:
    from .node import Node

SO_ORIGINAL_DST = 80
_TIME_TO_OPEN_WATCHES = 1.0


@dataclass
class Request:
    path: str
    at: float
    failed_at: float | None = None
    """When the proxy answered in the server's place."""


@dataclass
class Failure:
    status: int
    reason: str
    message: str
    details: dict[str, Any] = field(default_factory=dict)
    retry_after: int | None = None


class Proxy:
    def __init__(self, node: Node) -> None:
        self.node = node
        self.requests: list[Request] = []
        self.delay = 0.0
        """Of every answer, the one to a TLS handshake included."""
        self.failure_for: Callable[[str], Failure | None] = lambda _: None
        """It is asked with each request's path, and may give an answer in the server's place."""
        self._failures: dict[str, Failure] = {}
        self._lock = threading.Lock()

    def speaking_for(self, client: ssl.SSLSocket) -> ssl.SSLContext:
        """The daemon uses three identities, and each may read what the others may not."""
        pki, subject = self.node.lab.pki, (client.getpeercert() or {}).get("subject", ())
        others = (user for user in ("kube-proxy", "k3s-controller") if (("commonName", f"system:{user}"),) in subject)
        user = next(others, "node")
        context = ssl.create_default_context(cafile=pki.ca)
        context.load_cert_chain(*(pki.dir / f"{user}-{self.node.name}.{part}" for part in ("crt", "key")))
        return context

    def fail_once(self, ending: str, failure: Failure) -> None:
        """The next request whose path ends like this never reaches the server."""
        self._failures[ending] = failure

    def take_failure(self, path: str) -> Failure | None:
        with self._lock:
            ending = next(filter(path.partition("?")[0].endswith, self._failures), None)
            return self._failures.pop(ending, None) or self.failure_for(path)


class _Relay(Handler):
    def setup(self) -> None:
        """Goes where the daemon wanted to, so k3s's load balancer still ends with k3s."""
        proxy = self.server.owner
        original = self.request.getsockopt(socket.SOL_IP, SO_ORIGINAL_DST, 16)
        host, port = socket.inet_ntoa(original[4:8]), int.from_bytes(original[2:4], "big")
        self.upstream = http.client.HTTPConnection(host, port)
        self.upstream.auto_open = False  # It would reconnect from the host's namespace.
        with made_in(proxy.node.netns, socket.socket) as plain:
            plain.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, UNPROXIED)
            plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            plain.connect((host, port))
            self.server.closing.wait(proxy.delay)
            super().setup()
            self.upstream.sock = proxy.speaking_for(self.request).wrap_socket(plain, server_hostname=host)
        self.server.connections.append(self.upstream.sock)

    def finish(self) -> None:
        self.upstream.close()
        super().finish()

    def relay(self) -> None:
        proxy, body, request = self.server.owner, self.body(), Request(self.path, now())
        proxy.requests.append(request)
        if failure := proxy.take_failure(self.path):
            self.server.closing.wait(_TIME_TO_OPEN_WATCHES)
            request.failed_at = now()
            self._fail(failure)
            return
        try:
            self.upstream.request(self.command, self.path, body or None, dict(self.headers))
            response = self.upstream.getresponse()
            self.server.closing.wait(max(0, request.at + proxy.delay - now()))
            self._stream(response)
        except http.client.HTTPException:
            self.close_connection = True

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = relay

    def _stream(self, response: http.client.HTTPResponse) -> None:
        self.send_response_only(response.status)
        for name, value in response.getheaders():
            if name.lower() not in ("content-length", "transfer-encoding"):
                self.send_header(name, value)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        while data := response.read1(65536):
            self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))
        response.close()
        self.wfile.write(b"0\r\n\r\n")

    def _fail(self, failure: Failure) -> None:
        details, headers = dict(failure.details), {}
        if failure.retry_after:
            details["retryAfterSeconds"] = headers["Retry-After"] = failure.retry_after
        status = {"kind": "Status", "apiVersion": "v1", "status": "Failure", "code": failure.status, "details": details}
        self.answer(failure.status, {**status, "reason": failure.reason, "message": failure.message}, headers)


@contextlib.contextmanager
def proxied(node: Node) -> Iterator[Proxy]:
    """Takes the node's new connections. The daemon is restarted, and kubelet keeps the connection that it has."""
    lab, proxy = node.lab, Proxy(node)
    identity = lab.pki.issue("proxy", "/CN=proxy", "127.0.0.1", *(server.ip for server in lab.servers))
    with serving(node.netns, "127.0.0.1", _Relay, identity, proxy) as server:
        server.tls.load_verify_locations(lab.pki.ca)
        server.tls.verify_mode = ssl.CERT_OPTIONAL
        rules = f"""table ip proxy {{
            chain outgoing {{
                type nat hook output priority -100
                meta mark {UNPROXIED} accept
                tcp flags & (syn | ack) == syn tcp dport {{ 6443, 6444 }} redirect to :{server.port}
            }}
        }}
        """
        node.netns.run("nft", "-f", "-", stdin=rules)
        try:
            node.sh("systemctl restart k3s-shutdownd")
            yield proxy
        finally:
            node.netns.run("nft", "delete", "table", "ip", "proxy")
