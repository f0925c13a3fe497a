"""A pod, reduced to what a shutdown needs to know."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from k3s_shutdownd.model.processes import Process

Json = dict[str, Any]

CLASS_ANNOTATION = "k3s-shutdownd/class"
CRITICAL_PRIORITY = 2_000_000_000
DEFAULT_GRACE = 30
_BUILT_IN_PRIORITIES = {"system-cluster-critical": CRITICAL_PRIORITY, "system-node-critical": CRITICAL_PRIORITY + 1000}
_CORDON_TAINT = "node.kubernetes.io/unschedulable"
_CONTAINER_STATUSES = ("initContainerStatuses", "containerStatuses", "ephemeralContainerStatuses")
_LOCAL_VOLUMES = {"name", "configMap", "downwardAPI", "emptyDir", "hostPath", "image", "projected", "secret"}


@dataclass(frozen=True)
class Container:
    """A container that runs now."""

    id: str
    name: str
    sandbox: str = ""
    pre_stop: Json | None = None
    named_ports: Mapping[str, int] = field(default_factory=dict)
    processes: Sequence[Process] = ()
    """Empty under a runtime that hides them, such as a virtual machine."""
    shim: Process | None = None
    """The parent of its main process, if that is runc's shim. Other runtimes' processes only stand in for it."""


@dataclass(frozen=True)
class Pod:
    uid: str
    """As the runtime knows it. For a static pod, that isn't its mirror's uid."""
    namespace: str
    name: str
    object_uid: str | None = None
    """None if the API doesn't know the pod."""
    priority: int = 0
    grace: int = DEFAULT_GRACE
    controller: str | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    requested_class: str | None = None
    static: bool = False
    tolerates_cordon: bool = False
    names_node: bool = False
    host_network: bool = False
    shares_mounts: bool = False
    has_external_volumes: bool = False
    host_paths: Sequence[str] = ()
    ports: Sequence[int] = ()
    container_names: Sequence[str] = ()
    sidecars: Sequence[str] = ()
    """In the order in which they start."""
    address: str = ""
    terminating: bool = False
    finished: bool = False
    reported: Sequence[str] | None = None
    """The ids of the containers in kubelet's last status, if we have seen that."""
    containers: Sequence[Container] = ()
    sandboxes: Sequence[str] = ()
    dead_sandboxes: Sequence[str] = ()
    """Their process has gone, but their network may still be up."""

    def stopping_before(self, sidecar: str) -> list[str]:
        """A sidecar outlives the main containers, and the sidecars that started after it."""
        if sidecar not in self.sidecars:
            return []
        earlier = self.sidecars[: self.sidecars.index(sidecar) + 1]
        return [container.name for container in self.containers if container.name not in earlier]

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


def controller_of(thing: Json) -> Json | None:
    return next((owner for owner in thing["metadata"].get("ownerReferences", ()) if owner.get("controller")), None)


def pod_from_api(thing: Json) -> Pod:
    metadata, spec = thing["metadata"], thing["spec"]
    annotations = metadata.get("annotations", {})
    mirrored = annotations.get("kubernetes.io/config.mirror")
    sidecars = [c for c in spec.get("initContainers", ()) if c.get("restartPolicy") == "Always"]
    containers = [*sidecars, *spec["containers"]]
    volumes, status = spec.get("volumes", ()), thing.get("status", {})
    statuses = [each for kind in _CONTAINER_STATUSES for each in status.get(kind, ())]
    return Pod(
        uid=mirrored or metadata["uid"],
        namespace=metadata["namespace"],
        name=metadata["name"],
        object_uid=metadata["uid"],
        priority=spec.get("priority") or _BUILT_IN_PRIORITIES.get(spec.get("priorityClassName"), 0),
        grace=metadata.get("deletionGracePeriodSeconds", spec.get("terminationGracePeriodSeconds", DEFAULT_GRACE)),
        controller=(controller_of(thing) or {}).get("kind"),
        labels=metadata.get("labels", {}),
        requested_class=annotations.get(CLASS_ANNOTATION),
        static=mirrored is not None,
        tolerates_cordon=any(map(_tolerates_cordon, spec.get("tolerations", ()))),
        names_node=any(map(_sets_node_name, metadata.get("managedFields", ()))),
        host_network=spec.get("hostNetwork", False),
        shares_mounts=any(
            mount.get("mountPropagation") == "Bidirectional" for c in containers for mount in c.get("volumeMounts", ())
        ),
        has_external_volumes=any(volume.keys() - _LOCAL_VOLUMES for volume in volumes),
        host_paths=[volume["hostPath"]["path"] for volume in volumes if "hostPath" in volume],
        ports=[port["containerPort"] for c in containers for port in c.get("ports", ())],
        container_names=[c["name"] for c in containers],
        sidecars=[c["name"] for c in sidecars],
        address=status.get("podIP", ""),
        # Deleting a mirror pod stops nothing.
        terminating="deletionTimestamp" in metadata and not mirrored,
        finished=status.get("phase") in ("Succeeded", "Failed"),
        reported=[each["containerID"].rpartition("/")[2] for each in statuses if "containerID" in each],
    )


def _tolerates_cordon(toleration: Json) -> bool:
    key = toleration.get("key", "")
    return toleration.get("effect", "") in ("", "NoSchedule") and (
        key == _CORDON_TAINT or (not key and toleration.get("operator") == "Exists")
    )


def _sets_node_name(manager: Json) -> bool:
    """The scheduler's binding leaves no such trace, so the pod was created with the name in it."""
    return not manager.get("subresource") and "f:nodeName" in manager.get("fieldsV1", {}).get("f:spec", {})
