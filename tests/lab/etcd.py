"""Which server leads etcd."""

from __future__ import annotations

import contextlib
import http.client
import json
from typing import TYPE_CHECKING, Any

from .system import wait

if TYPE_CHECKING:
    from .cluster import Lab
    from .node import Node


def leader(lab: Lab) -> Node | None:
    """None during an election."""
    for server in lab.servers:
        with contextlib.suppress(OSError):
            if "\netcd_server_is_leader 1\n" in _ask(server, "GET", "/metrics"):
                return server
    return None


def make_leader(server: Node) -> None:
    lab = server.lab
    current = wait(lambda: leader(lab), 30, "leader of etcd")
    _ask(current, "POST", "/v3/maintenance/transfer-leadership", {"targetID": str(lab.etcd_members()[server.name])})
    wait(lambda: leader(lab) is server, 30, f"lead of {server.name}")


def _ask(server: Node, method: str, path: str, body: Any = None) -> str:
    connection = http.client.HTTPConnection("127.0.0.1", 2379, timeout=15)
    connection._create_connection = server.netns.connect
    with contextlib.closing(connection):
        connection.request(method, path, body and json.dumps(body))
        return connection.getresponse().read().decode()
