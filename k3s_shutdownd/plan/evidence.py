"""The rules go by this evidence: a pod's data here, whether two of it may run, and where else it could go."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from k3s_shutdownd.core.messages import Rollout
from k3s_shutdownd.core.nodes import Node
from k3s_shutdownd.core.placement import Affinity, ClaimedVolume
from k3s_shutdownd.core.pods import HAND_OVER_ANNOTATION, Image, Pod, PodVolume, VolumeKind, is_at_or_below
from k3s_shutdownd.plan.facts import Facts

_SCRATCH = ("/tmp", "/run", "/var/run", "/var/tmp", "/var/cache", "/var/log")
_SAME_ON_EVERY_NODE = (
    "/etc/localtime",
    "/etc/timezone",
    "/usr/share/zoneinfo",
    "/etc/ca-certificates",
    "/etc/pki/ca-trust",
    "/etc/pki/tls/certs",
    "/etc/ssl/cert.pem",
    "/etc/ssl/certs",
    "/usr/local/share/ca-certificates",
    "/usr/share/ca-certificates",
)

_WAIT_FOR_THE_EXIT = ("StatefulSet", "VirtualMachineInstance")
"""KubeVirt never runs a machine twice, and only an eviction makes it migrate one."""

_Filter = tuple[Callable[[Node], bool], str]
"""A filter is a test of a node, and what to say if no node passes it."""


@dataclass(frozen=True)
class LocalData:
    volume: str
    """This is its name in the pod's spec."""
    description: str


def data_left_behind(pod: Pod, facts: Facts) -> list[LocalData]:
    """Leaves out the volumes that the pod's annotations say it can do without."""
    if pod.safe_to_evict:
        return []
    needed = (volume for volume in pod.volumes if volume.name not in pod.expendable_volumes)
    return [LocalData(each.name, what) for each in needed if (what := _data_in(each, pod, facts))]


def counts_on_empty_dirs(pod: Pod, facts: Facts) -> bool:
    """Says whether a first file in one of its emptyDirs would be data."""
    with_files = replace(facts, empty_dirs_without_files=frozenset())
    return data_left_behind(pod, with_files) != data_left_behind(pod, facts)


def node_bound_claims(pod: Pod, facts: Facts) -> Iterator[str]:
    """Their data can't be left behind, since the scheduler puts the pod nowhere else."""
    return (claim for claim in pod.claims if _is_bound_to_this_node(claim, facts))


def all_data_here(pod: Pod, facts: Facts) -> list[str]:
    """Returns what the pod loses if this node never comes back."""
    bound = [f"the volume {claim}" for claim in node_bound_claims(pod, facts)]
    return [*bound, *(each.description for each in data_left_behind(pod, facts))]


def _data_in(volume: PodVolume, pod: Pod, facts: Facts) -> str | None:
    match volume.kind:
        case VolumeKind.HOST_PATH if not is_at_or_below(volume.source, _SAME_ON_EVERY_NODE):
            return f"the hostPath {volume.source}"
        case VolumeKind.CLAIM if path := _host_path_behind(volume.source, facts):
            return f"the hostPath {path} behind the claim {volume.source}"
        case VolumeKind.EPHEMERAL:
            return f"the ephemeral volume {volume.name}"
        case VolumeKind.INLINE_CSI if volume.is_writable:
            return f"the inline CSI volume {volume.name}"
        case VolumeKind.EMPTY_DIR if _holds_data(volume, pod, facts):
            return f"the files in the emptyDir at {next(iter(volume.mount_paths), volume.name)}"
    return None


def _host_path_behind(claim: str, facts: Facts) -> str | None:
    volume = facts.volumes.get(claim)
    if volume is None or volume.host_path is None or _is_bound_to_this_node(claim, facts):
        return None
    return None if is_at_or_below(volume.host_path, _SAME_ON_EVERY_NODE) else volume.host_path


def _is_bound_to_this_node(claim: str, facts: Facts) -> bool:
    volume = facts.volumes.get(claim)
    if volume is None or volume.affinity is None:
        return False
    return not any(volume.affinity.admits(node.name, node.labels) for node in facts.other_nodes or ())


def _holds_data(empty_dir: PodVolume, pod: Pod, facts: Facts) -> bool:
    rollout = facts.rollout_of(pod)
    is_scratch = (
        any(is_at_or_below(path, _SCRATCH) for path in empty_dir.mount_paths)
        # Whoever gave it a claim keeps there what must last.
        or any(volume.kind is VolumeKind.CLAIM and volume.is_writable for volume in pod.volumes)
        # Replicas are interchangeable, so none of them has files that only it can have.
        or (rollout is not None and rollout.has_several_replicas)
    )
    return not is_scratch and (pod.uid, empty_dir.name) not in facts.empty_dirs_without_files


def why_it_runs_alone(
    pod: Pod, volumes: Mapping[str, ClaimedVolume], rollout: Rollout | None, shared_mounts: Sequence[str] = ()
) -> str | None:
    """`rollout` is None unless the pod is a Deployment's and a server has said how that is set."""
    if pod.hand_over is False:
        return f'it is annotated {HAND_OVER_ANNOTATION}: "false"'
    if rollout and not rollout.allows_surge:
        return "its Deployment has Recreate or allows no surge"
    for volume in pod.volumes:
        if volume.kind is VolumeKind.DISK or _attaches_to_one_node(volume, volumes):
            return f"its volume {volume.source or volume.name} attaches to one node"
    # ReadWriteMany says what the storage allows. Only a second replica shows that the program can share it.
    if not (pod.hand_over or (rollout and rollout.has_several_replicas)):
        for volume in pod.volumes:
            if volume.is_writable and _may_be_shared(volume, shared_mounts):
                return f"nothing shows that two of it can write to the volume {volume.source or volume.name}"
    return None


def eviction_keeps_it_alone(pod: Pod, volumes: Mapping[str, ClaimedVolume]) -> bool:
    """Other controllers start a replacement as soon as the pod is terminating."""
    is_locked_out = not pod.may_return and any(_attaches_to_one_node(volume, volumes) for volume in pod.volumes)
    return pod.controller in _WAIT_FOR_THE_EXIT or is_locked_out


def _may_be_shared(volume: PodVolume, shared_mounts: Sequence[str]) -> bool:
    if volume.kind is VolumeKind.HOST_PATH:  # People mount their NAS on every node, and reach it in this way.
        contains_one = any(is_at_or_below(mount, [volume.source]) for mount in shared_mounts)
        return contains_one or is_at_or_below(volume.source, shared_mounts)
    return volume.kind in (VolumeKind.CLAIM, VolumeKind.NETWORK, VolumeKind.INLINE_CSI)


def _attaches_to_one_node(volume: PodVolume, volumes: Mapping[str, ClaimedVolume]) -> bool:
    return volume.kind is VolumeKind.CLAIM and volume.source in volumes and volumes[volume.source].attaches_to_one_node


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
    """Returns an image that can't be pulled, for all we know, and that a node which could get the pod doesn't have."""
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
