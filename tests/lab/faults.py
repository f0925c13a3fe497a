"""Ways in which the API fails for one node. Each lasts across that node's reboots, until its block ends."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

from .api import ApiError, Client, url
from .control_plane import CONTROLLERS_ADDRESS
from .system import wait

if TYPE_CHECKING:
    from .cluster import Lab
    from .node import Node

REVIEWS = "/apis/authentication.k8s.io/v1/selfsubjectreviews"
TO_API = f"ip daddr != {CONTROLLERS_ADDRESS} tcp dport 6443"
FROM_API = f"ip saddr != {CONTROLLERS_ADDRESS} tcp sport 6443"


def refuse_api(node: Node) -> contextlib.AbstractContextManager[None]:
    """New connections are refused, and open ones are reset at their next packet."""
    return _filter(node, "refuse", outgoing=f"{TO_API} reject with tcp reset", incoming="")


def drop_api(node: Node) -> contextlib.AbstractContextManager[None]:
    """Silence, in both directions."""
    return _filter(node, "silence", outgoing=f"{TO_API} drop", incoming=f"{FROM_API} drop")


@contextlib.contextmanager
def _filter(node: Node, table: str, outgoing: str, incoming: str) -> Iterator[None]:
    rules = f"""table ip {table} {{
        chain outgoing {{ type filter hook output priority 0; {outgoing}
        }}
        chain incoming {{ type filter hook input priority 0; {incoming}
        }}
    }}
    """
    node.netns.run("nft", "-f", "-", stdin=rules)
    try:
        yield
    finally:
        node.netns.run("nft", "delete", "table", "ip", table)


@contextlib.contextmanager
def throttle_api(lab: Lab, node: Node) -> Iterator[None]:
    """Requests with the node's identity get 429, from a priority level that has no seats. Open watches go on."""
    name = f"throttle-{node.name}"
    head = {"apiVersion": "flowcontrol.apiserver.k8s.io/v1", "metadata": {"name": name}}
    limits = {"nominalConcurrencyShares": 0, "borrowingLimitPercent": 0, "limitResponse": {"type": "Reject"}}
    everything = {"verbs": ["*"], "apiGroups": ["*"], "resources": ["*"], "namespaces": ["*"], "clusterScope": True}
    rule = {"subjects": [{"kind": "User", "user": {"name": f"system:node:{node.name}"}}], "resourceRules": [everything]}
    schema = {"matchingPrecedence": 2, "priorityLevelConfiguration": {"name": name}, "rules": [rule]}
    client = Client(lab.lan, lab.pki.ca, *(lab.pki.dir / f"node-{node.name}.{part}" for part in ("crt", "key")))
    stopped = threading.Event()

    def throttled(server: Node) -> bool:
        try:
            client.request([server.ip], "GET", url("node", node.name))
        except ApiError as error:
            return error.status == 429
        return False

    def occupy(server: Node) -> None:
        """Even a level without seats serves one request at a time, so keep one there whose body never comes."""
        while not stopped.wait(0.01):
            with contextlib.suppress(OSError), contextlib.closing(client.connect(server.ip)) as connection:
                connection.request("POST", REVIEWS, headers={"Content-Length": "1", "Content-Type": "application/json"})
                while not stopped.wait(0.05) and throttled(server):
                    pass

    with contextlib.ExitStack() as stack:
        stack.callback(client.close)
        level = {"type": "Limited", "limited": limits}
        for kind, spec in (("PriorityLevelConfiguration", level), ("FlowSchema", schema)):
            lab.apply({**head, "kind": kind, "spec": spec})
            stack.callback(lab.api, "DELETE", url(kind, name))
        for server in lab.servers:
            thread = threading.Thread(target=occupy, args=(server,), daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.callback(stopped.set)
        wait(lambda: all(throttled(s) for s in lab.servers if s.is_on for _ in range(5)), 15, "throttling")
        yield
