"""A pod is reduced here to what a shutdown needs to know."""

import posixpath
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from pathlib import PurePosixPath

from k3s_shutdownd.core.placement import Affinity, Toleration
from k3s_shutdownd.core.processes import Process
from k3s_shutdownd.core.schema import Json

CLASS_ANNOTATION = "k3s-shutdownd/class"
STOP_BEFORE_ANNOTATION = "k3s-shutdownd/stop-before"
HAND_OVER_ANNOTATION = "k3s-shutdownd/hand-over"
HOLD_ANNOTATION = "k3s-shutdownd/hold"
DO_NOT_DISRUPT_ANNOTATION = "karpenter.sh/do-not-disrupt"
SAFE_TO_EVICT_ANNOTATION = "cluster-autoscaler.kubernetes.io/safe-to-evict"
EXPENDABLE_VOLUMES_ANNOTATION = "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes"
TEMPLATE_HASH_LABEL = "pod-template-hash"
ORPHAN_LABEL = "pod-template-hash.k3s-shutdownd"
"""This label holds the hash while the pod is out of its ReplicaSet.

Cilium leaves a key that begins so out of identities.
"""
ORPHAN_LABELS = (ORPHAN_LABEL, "k3s-shutdownd/pod-template-hash")
"""Earlier releases stored the second on pods, which have to be given back too."""
OWNER_ANNOTATION = "k3s-shutdownd/owner"
REPLACED_BY_ANNOTATION = "k3s-shutdownd/replaced-by"
CRITICAL_PRIORITY = 2_000_000_000
LOWEST_PRIORITY = -(2**31)
DEFAULT_GRACE = 30


@dataclass(frozen=True)
class Image:
    name: str
    """Once the container has been created, this is the full name that the runtime gives."""
    reference: str = ""
    """This is the status's `imageID`."""
    is_never_pulled: bool = False

    def is_among(self, names: Collection[str]) -> bool:
        return self.name in names or self.reference in names

    @property
    def was_imported(self) -> bool:
        """A pulled image is known by a repository and a digest. `ctr import` gives it none, or makes one up."""
        repository, at, _ = self.reference.partition("@")
        return bool(self.reference) and (not at or repository.rpartition("/")[2].startswith("import-"))


class VolumeKind(str, Enum):
    HOST_PATH = "host-path"
    EMPTY_DIR = "empty-dir"
    """This kind is on disk. One in memory is lost in any reboot."""
    EPHEMERAL = "ephemeral"
    """This is a claim that is deleted with the pod."""
    INLINE_CSI = "inline-csi"
    """Its driver may delete it with the pod, or give the same files to every pod."""
    CLAIM = "claim"
    NETWORK = "network"
    """This is a file system that the spec names without a claim, such as an NFS export."""
    DISK = "disk"
    """This is a block device that the spec names without a claim, such as an iSCSI target."""


@dataclass(frozen=True)
class PodVolume:
    name: str
    kind: VolumeKind
    source: str = ""
    """This is the path of a hostPath, or the `namespace/name` of a claim."""
    mount_paths: Sequence[str] = ()
    is_writable: bool = True


def is_at_or_below(path: str, directories: Sequence[str]) -> bool:
    return any(_normalized(path).is_relative_to(_normalized(directory)) for directory in directories)


def _normalized(path: str) -> PurePosixPath:
    """The API takes paths as they were typed, such as `tmp/` or `/var//cache`."""
    return PurePosixPath(posixpath.normpath(f"/{path.lstrip('/')}"))


@dataclass(frozen=True)
class Container:
    """This is a container that runs now."""

    id: str
    name: str
    sandbox: str = ""
    pre_stop: Json | None = None
    named_ports: Mapping[str, int] = field(default_factory=dict)
    processes: Sequence[Process] = ()
    """It is empty under a runtime that hides them, such as a virtual machine."""
    shim: Process | None = None
    """This is the parent of its main process, if that is runc's shim.

    Other runtimes' processes only stand in for it.
    """


@dataclass(frozen=True)
class Pod:
    uid: str
    """The runtime knows the pod by this. For a static pod, that isn't its mirror's uid."""
    namespace: str
    name: str
    object_uid: str | None = None
    """It is None if the API doesn't know the pod."""
    priority: int = 0
    grace: int = DEFAULT_GRACE
    controller: str | None = None
    """This is its controller's kind."""
    owner: Json | None = None
    """This is the reference to its controller. An orphan counts as still having that."""
    other_owners: Sequence[Json] = ()
    """These are the references to the owners that don't control it."""
    replaced_by: int = 1
    """An orphan is replaced once its ReplicaSet has so many ready pods on other nodes."""
    name_prefix: str = ""
    """Its controller begins the names of all its pods with this."""
    workload_name: str = ""
    """This is the name of its controller, or of the controller's Deployment."""
    labels: Mapping[str, str] = field(default_factory=dict)
    requested_class: str | None = None
    stop_before: Sequence[str] = ()
    hand_over: bool | None = None
    """Its annotation says whether it may run beside its replacement."""
    safe_to_evict: bool | None = None
    do_not_disrupt: bool = False
    hold: str | None = None
    """For this reason, its annotation keeps its node from beginning a `reboot`."""
    expendable_volumes: Sequence[str] = ()
    """It is annotated to do without the local volumes of these names."""
    static: bool = False
    runs_to_completion: bool = False
    """If it exits with 0, nobody starts it again."""
    has_deadline: bool = False
    """kubelet ends it after its `activeDeadlineSeconds`."""
    uses_devices: bool = False
    affinities: Sequence[Affinity] = ()
    tolerations: Sequence[Toleration] = ()
    tolerates_cordon: bool = False
    names_node: bool = False
    host_network: bool = False
    has_host_port: bool = False
    has_probe: bool = False
    """Unless its main container has a readiness or startup probe, it counts as ready before it listens."""
    images: Sequence[Image] = ()
    has_own_account: bool = False
    """It has a token, and not that of the default service account."""
    shares_mounts: bool = False
    sidecar_mounts: Sequence[str] = ()
    """At these host paths, one of its containers mounts something for another."""
    has_external_volumes: bool = False
    volumes: Sequence[PodVolume] = ()
    host_paths: Sequence[str] = ()
    ports: Sequence[int] = ()
    container_names: Sequence[str] = ()
    sidecars: Sequence[str] = ()
    """They are listed in the order in which they start."""
    node: str = ""
    version: str = ""
    address: str = ""
    created: float = 0
    """This time is by the API server's wall clock."""
    ready: bool = False
    ready_since: float = 0
    """This time is by its node's wall clock."""
    trouble: str = ""
    """This says why it isn't ready, as far as its status tells."""
    terminating: bool = False
    grace_ends: float = 0
    """A pod that is terminating is killed at this time, by the API server's wall clock."""
    finished: bool = False
    was_refused: bool = False
    """kubelet has refused it for lack of a device."""
    reported: Sequence[str] | None = None
    """These are the ids of the containers in kubelet's last status, if we have seen that."""
    containers: Sequence[Container] = ()
    sandboxes: Sequence[str] = ()
    dead_sandboxes: Sequence[str] = ()
    """Their process has gone, but their network may still be up."""

    @property
    def workload(self) -> str:
        return f"{self.namespace}/{self.workload_name or self.name}"

    @property
    def is_a_remnant(self) -> bool:
        """Nothing of it runs or will: kubelet collects the sandbox of a pod that has gone only a minute later."""
        return not self.containers and (self.object_uid is None or self.finished)

    @property
    def is_serving(self) -> bool:
        return self.ready and not self.terminating

    @property
    def unreadiness(self) -> str:
        if self.terminating:
            return f"{self} is terminating"
        return f"{self} isn't ready" + (f" ({self.trouble})" if self.trouble else "")

    @property
    def is_orphan(self) -> bool:
        return any(key in self.labels for key in ORPHAN_LABELS)

    @property
    def is_of_a_deployment(self) -> bool:
        return self.controller == "ReplicaSet" and template_hash_among(self.labels) is not None

    @property
    def uses_node_address(self) -> bool:
        return self.host_network or self.has_host_port

    @property
    def may_return(self) -> bool:
        """Its replacement could start on this node in spite of the cordon."""
        return self.tolerates_cordon or self.names_node

    @property
    def claims(self) -> list[str]:
        return [volume.source for volume in self.volumes if volume.kind is VolumeKind.CLAIM]

    def stopping_before(self, sidecar: str) -> list[str]:
        """A sidecar outlives the main containers, and the sidecars that started after it."""
        if sidecar not in self.sidecars:
            return []
        earlier = self.sidecars[: self.sidecars.index(sidecar) + 1]
        return [container.name for container in self.containers if container.name not in earlier]

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


def template_hash_among(labels: Mapping[str, str]) -> str | None:
    return next((labels[key] for key in (TEMPLATE_HASH_LABEL, *ORPHAN_LABELS) if key in labels), None)


def names_in(annotation: str, namespace: str) -> list[str]:
    """Returns each name as `namespace/name`. People separate them by commas or spaces, or write a list."""
    return [name if "/" in name else f"{namespace}/{name}" for name in re.findall(r"\w[\w./-]*", annotation.lower())]
