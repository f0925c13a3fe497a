"""Nodes that are down or going down."""

from collections.abc import Iterable

from k3s_shutdownd.model.nodes import Node


def absences(nodes: Iterable[Node]) -> list[str]:
    """A sentence for each. One that only an administrator has cordoned is taken to be out of use on purpose."""
    found = []
    for node in nodes:
        if node.is_going_down:
            found.append(f"{node.name} is down or going down")
        elif node.marks:
            found.append(f"{node.name} has booted, and isn't back in service")
        elif not (node.ready or node.cordoned):
            found.append(f"{node.name} is down")
    return sorted(found)
