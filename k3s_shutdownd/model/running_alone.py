"""Which pods must never run beside their replacement. The plan asks this, and so does a server before it acts."""

from collections.abc import Mapping, Sequence

from k3s_shutdownd.model.placement import ClaimedVolume
from k3s_shutdownd.model.pod_volumes import PodVolume, VolumeKind, is_at_or_below
from k3s_shutdownd.model.pods import HAND_OVER_ANNOTATION, Pod
from k3s_shutdownd.model.rollouts import Rollout

_WAIT_FOR_THE_EXIT = ("StatefulSet", "VirtualMachineInstance")
"""KubeVirt never runs a machine twice, and only an eviction makes it migrate one."""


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
