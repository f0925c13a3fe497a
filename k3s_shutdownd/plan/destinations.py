"""Whether another node could run a pod, as far as the nodes' own labels, taints and images tell."""

from collections.abc import Callable, Iterable, Iterator

from k3s_shutdownd.core.nodes import Node
from k3s_shutdownd.core.placement import Affinity
from k3s_shutdownd.core.pods import Image, Pod
from k3s_shutdownd.plan.facts import Facts

_Filter = tuple[Callable[[Node], bool], str]
"""A test of a node, and what to say if no node passes it."""


def why_nowhere_to_go(pod: Pod, facts: Facts) -> str | None:
    if facts.other_nodes is None:  # On the only server, evicting in vain is the likelier mistake.
        return "the only server can't list the other nodes" if facts.is_only_server else None
    nodes = list(facts.nodes_in_service.values())
    if not nodes:
        return "no other node is in service"
    for admits, otherwise in (_taints(pod), *_affinities(pod, facts)):
        if not (nodes := list(filter(admits, nodes))):
            return otherwise
    return None


def image_out_of_reach(pod: Pod, facts: Facts) -> Image | None:
    """One that can't be pulled, for all we know, and that some node which could get the pod doesn't have."""
    pinned = facts.pinned_images
    local = (i for i in pod.images if i.is_never_pulled or i.was_imported or pinned is None or i.is_among(pinned))
    if facts.other_nodes is None:
        return next(local, None)
    # If no node can take the pod now, the first that comes back into service will.
    nodes = _admitting(pod, facts, filter(_taints(pod)[0], facts.nodes_in_service.values()))
    nodes = nodes or _admitting(pod, facts, facts.other_nodes)
    return next((image for image in local if not all(image.name in node.images for node in nodes)), None)


def _admitting(pod: Pod, facts: Facts, nodes: Iterable[Node]) -> list[Node]:
    tests = [admits for admits, _ in _affinities(pod, facts)]
    return [node for node in nodes if all(admits(node) for admits in tests)]


def _taints(pod: Pod) -> _Filter:
    def is_tolerated(node: Node) -> bool:
        binding = (taint for taint in node.taints if taint.effect != "PreferNoSchedule")
        return all(any(toleration.covers(taint) for toleration in pod.tolerations) for taint in binding)

    return is_tolerated, "it doesn't tolerate the other nodes' taints"


def _affinities(pod: Pod, facts: Facts) -> Iterator[_Filter]:
    for affinity in pod.affinities:
        yield _within(affinity), "its node selector or affinity fits no other node"
    for claim in pod.claims:
        if (volume := facts.volumes.get(claim)) and volume.affinity:
            yield _within(volume.affinity), f"no other node can use its volume {claim}"


def _within(affinity: Affinity) -> Callable[[Node], bool]:
    return lambda node: affinity.admits(node.name, node.labels)
