"""This module reads a pod from its API object."""

import contextlib
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import chain
from typing import Any, Literal

from k3s_shutdownd.core.errors import FormatError
from k3s_shutdownd.core.placement import Affinity, Requirement, Taint, Toleration
from k3s_shutdownd.core.pods import (
    CLASS_ANNOTATION,
    CRITICAL_PRIORITY,
    DEFAULT_GRACE,
    DO_NOT_DISRUPT_ANNOTATION,
    EXPENDABLE_VOLUMES_ANNOTATION,
    HAND_OVER_ANNOTATION,
    HOLD_ANNOTATION,
    ORPHAN_LABELS,
    OWNER_ANNOTATION,
    REPLACED_BY_ANNOTATION,
    SAFE_TO_EVICT_ANNOTATION,
    STOP_BEFORE_ANNOTATION,
    Image,
    Pod,
    PodVolume,
    VolumeKind,
    names_in,
    template_hash_among,
)
from k3s_shutdownd.core.schema import Json, Schema, camel_case

_BUILT_IN_PRIORITIES = {"system-cluster-critical": CRITICAL_PRIORITY, "system-node-critical": CRITICAL_PRIORITY + 1000}
_CORDON = Taint("node.kubernetes.io/unschedulable", "NoSchedule")
_CONTAINER_STATUSES = ("initContainerStatuses", "containerStatuses", "ephemeralContainerStatuses")
_LOCAL_VOLUMES = {"name", "configMap", "downwardAPI", "emptyDir", "hostPath", "image", "projected", "secret"}
_LONGEST_REASON = 200
_LONGEST_NAME_PREFIX = 58
"""The API server cuts `generateName` there, to make room for its suffix."""

_FILLED_BY_KUBELET = {"configMap", "downwardAPI", "gitRepo", "image", "projected", "secret"}
_NETWORK_FILE_SYSTEMS = {"azureFile", "cephfs", "glusterfs", "nfs"}


@camel_case
@dataclass(frozen=True)
class _OwnerReference:
    api_version: str
    kind: Literal["ReplicaSet"]
    name: str
    uid: str


_OWNER = Schema[_OwnerReference](_OwnerReference)


def controller_of(thing: Json) -> Json | None:
    return next((owner for owner in thing["metadata"].get("ownerReferences", ()) if owner.get("controller")), None)


def pod_from_api(thing: Json) -> Pod:
    metadata, spec, controller = thing["metadata"], thing["spec"], controller_of(thing) or _former_owner(thing)
    namespace, annotations, labels = metadata["namespace"], metadata.get("annotations", {}), metadata.get("labels", {})
    mirrored = annotations.get("kubernetes.io/config.mirror")
    sidecars = [c for c in spec.get("initContainers", ()) if c.get("restartPolicy") == "Always"]
    containers = [*sidecars, *spec["containers"]]
    volumes, status = spec.get("volumes", ()), thing.get("status", {})
    statuses = [each for kind in _CONTAINER_STATUSES for each in status.get(kind, ())]
    tolerations = [toleration_from_api(each) for each in spec.get("tolerations", ())]
    host_paths = {volume["name"]: volume["hostPath"]["path"] for volume in volumes if "hostPath" in volume}
    shared, for_itself = _bidirectional_volumes(containers, volumes, controller.get("kind"))
    owner_name = "" if mirrored else controller.get("name", "")
    replaced_by = annotations.get(REPLACED_BY_ANNOTATION, "")
    readiness = condition_of(thing, "Ready", "True")
    return Pod(
        uid=mirrored or metadata["uid"],
        namespace=namespace,
        name=metadata["name"],
        object_uid=metadata["uid"],
        priority=spec.get("priority") or _BUILT_IN_PRIORITIES.get(spec.get("priorityClassName"), 0),
        grace=metadata.get("deletionGracePeriodSeconds", spec.get("terminationGracePeriodSeconds", DEFAULT_GRACE)),
        version=metadata.get("resourceVersion", ""),
        node=spec.get("nodeName", ""),
        controller=controller.get("kind"),
        owner=controller or None,
        other_owners=[owner for owner in metadata.get("ownerReferences", ()) if not owner.get("controller")],
        replaced_by=int(replaced_by) if re.fullmatch("[0-9]{1,9}", replaced_by) else 1,
        name_prefix=metadata.get("generateName", "")[:_LONGEST_NAME_PREFIX],
        workload_name=owner_name.removesuffix(f"-{template_hash_among(labels)}"),
        labels=labels,
        requested_class=annotations.get(CLASS_ANNOTATION),
        stop_before=names_in(annotations.get(STOP_BEFORE_ANNOTATION, ""), namespace),
        hand_over=_consent(annotations.get(HAND_OVER_ANNOTATION)),
        safe_to_evict=_consent(annotations.get(SAFE_TO_EVICT_ANNOTATION)),
        do_not_disrupt=bool(_consent(annotations.get(DO_NOT_DISRUPT_ANNOTATION))),
        hold=reason_in(annotations, HOLD_ANNOTATION),
        expendable_volumes=re.findall(r"[\w-]+", annotations.get(EXPENDABLE_VOLUMES_ANNOTATION, "").lower()),
        static=mirrored is not None,
        runs_to_completion=spec.get("restartPolicy", "Always") != "Always",
        has_deadline="activeDeadlineSeconds" in spec,
        uses_devices=any("/" in name for c in containers for name in c.get("resources", {}).get("limits", ())),
        affinities=affinities_of_pod(spec),
        tolerations=tolerations,
        tolerates_cordon=any(toleration.covers(_CORDON) for toleration in tolerations),
        names_node=any(map(_sets_node_name, metadata.get("managedFields", ()))),
        host_network=spec.get("hostNetwork", False),
        has_host_port=any(port.get("hostPort") for c in containers for port in c.get("ports", ())),
        has_probe=bool({"readinessProbe", "startupProbe"} & _main_container(spec, annotations).keys()),
        images=list(images_from_api(spec, status)),
        has_own_account=spec.get("serviceAccountName", "default") != "default" and any(map(_holds_a_token, volumes)),
        shares_mounts=bool(shared),
        sidecar_mounts=[host_paths[name] for name in sorted(for_itself) if name in host_paths],
        has_external_volumes=any(volume.keys() - _LOCAL_VOLUMES for volume in volumes),
        volumes=list(volumes_from_api(spec, namespace)),
        host_paths=list(host_paths.values()),
        ports=[port["containerPort"] for c in containers for port in c.get("ports", ())],
        container_names=[c["name"] for c in containers],
        sidecars=[c["name"] for c in sidecars],
        address=status.get("podIP", ""),
        created=_seconds(metadata.get("creationTimestamp")),
        ready=readiness is not None,
        ready_since=_seconds(readiness.get("lastTransitionTime")) if readiness else 0,
        trouble="" if readiness else _trouble(thing, statuses),
        # Deleting a mirror pod stops nothing.
        terminating="deletionTimestamp" in metadata and not mirrored,
        grace_ends=_seconds(metadata.get("deletionTimestamp")),
        finished=status.get("phase") in ("Succeeded", "Failed"),
        was_refused=status.get("reason") == "UnexpectedAdmissionError",
        reported=[each["containerID"].rpartition("/")[2] for each in statuses if "containerID" in each],
    )


def parse_time(text: str) -> datetime:
    return datetime.fromisoformat(text.replace("Z", "+00:00"))  # Python 3.10 doesn't know the Z.


def _seconds(timestamp: str | None) -> float:
    return parse_time(timestamp).timestamp() if timestamp else 0


def reason_in(annotations: Mapping[str, str], key: str) -> str | None:
    """Reads an annotation that counts whatever its value is, and whose value says why it was set."""
    return (annotations[key].strip()[:_LONGEST_REASON] or "no reason is given") if key in annotations else None


def condition_of(thing: Json, kind: str, status: str) -> Json | None:
    conditions = thing.get("status", {}).get("conditions", ())
    return next((each for each in conditions if (each["type"], each["status"]) == (kind, status)), None)


def _trouble(thing: Json, statuses: Sequence[Json]) -> str:
    status = thing.get("status", {})
    if unscheduled := condition_of(thing, "PodScheduled", "False"):
        return f"it can't be scheduled: {unscheduled.get('message', '')[:_LONGEST_REASON]}"
    if status.get("phase") == "Failed":
        return str(status.get("reason", "it has failed"))
    if waiting := next(filter(None, (each.get("state", {}).get("waiting") for each in statuses)), None):
        return str(waiting.get("reason", ""))
    unready = [each for each in status.get("containerStatuses", ()) if not each.get("ready")]
    if any("terminated" in each.get("state", {}) for each in unready):
        return "a container has yet to start again"
    return "its probe doesn't pass" if unready else ""


def _main_container(spec: Json, annotations: Json) -> Json:
    """Picks it as kubectl does. A service mesh that puts its proxy first sets the annotation."""
    named = (c for c in spec["containers"] if c["name"] == annotations.get("kubectl.kubernetes.io/default-container"))
    return next(chain(named, spec["containers"]), {})


def _former_owner(thing: Json) -> Json:
    """Anyone who may edit the pod could have written this."""
    metadata = thing["metadata"]
    with contextlib.suppress(FormatError):
        if any(key in metadata.get("labels", {}) for key in ORPHAN_LABELS):
            text = metadata.get("annotations", {}).get(OWNER_ANNOTATION, "")
            _OWNER.parse(text)
            return dict(json.loads(text))  # It is given back with every key that it had.
    return {}


def _bidirectional_volumes(
    containers: Sequence[Json], volumes: Sequence[Json], controller: str | None
) -> tuple[set[str], set[str]]:
    """Returns the volumes in which the pod mounts something for the host, and those in which it does so for itself."""
    mounts = [container.get("volumeMounts", ()) for container in containers]
    names = {mount["name"] for own in mounts for mount in own if mount.get("mountPropagation") == "Bidirectional"}
    names -= {volume["name"] for volume in volumes if "emptyDir" in volume}
    users = Counter(name for own in mounts for name in {mount["name"] for mount in own})
    for_itself = set() if controller == "DaemonSet" else {name for name in names if users[name] > 1}
    return names - for_itself, for_itself


def _holds_a_token(volume: Json) -> bool:
    """A token with an audience is for another service than the API."""
    sources = volume.get("projected", {}).get("sources") or ()
    return any("audience" not in each["serviceAccountToken"] for each in sources if "serviceAccountToken" in each)


def _consent(annotation: str | None) -> bool | None:
    """A value that we can't read is a no, since that is the safe side."""
    return None if annotation is None else annotation.strip().strip("\"'").lower() in ("true", "yes", "on")


def _sets_node_name(manager: Json) -> bool:
    """The scheduler's binding leaves no such trace, so the pod was created with the name in it."""
    return not manager.get("subresource") and "f:nodeName" in manager.get("fieldsV1", {}).get("f:spec", {})


def images_from_api(spec: Mapping[str, Any], status: Mapping[str, Any]) -> Iterator[Image]:
    reported = [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]
    by_container = {each["name"]: each for each in reported}
    for container in (*spec.get("initContainers", ()), *spec["containers"]):
        own = by_container.get(container["name"], {})
        reference = own.get("imageID", "")
        name = _in_full(container.get("image", ""), own.get("image", ""), reference)
        yield Image(name, reference, is_never_pulled=container.get("imagePullPolicy") == "Never")


def _in_full(typed: str, *reported: str) -> str:
    """The runtime adds the default registry and tag. Of an image with several tags, it may report any."""
    endings = (f"/{typed}", f"/{typed}:latest")
    return next((name for name in reported if f"/{name}".endswith(endings)), typed)


def volumes_from_api(spec: Mapping[str, Any], namespace: str) -> Iterator[PodVolume]:
    containers = [*spec.get("initContainers", ()), *spec["containers"]]
    mounts = [mount for container in containers for mount in container.get("volumeMounts", ())]
    devices = {device["name"] for container in containers for device in container.get("volumeDevices", ())}
    for volume in spec.get("volumes", ()):
        name = volume["name"]
        key = next((key for key in volume if key != "name"), "emptyDir")
        fields = volume.get(key, {})
        if key in _FILLED_BY_KUBELET or (key == "emptyDir" and fields.get("medium")):
            continue
        own = [mount for mount in mounts if mount["name"] == name]
        is_written = name in devices or any(not mount.get("readOnly") for mount in own)
        kind, source = _kind_and_source(key, fields, namespace)
        paths = [mount["mountPath"] for mount in own if "mountPath" in mount]
        yield PodVolume(name, kind, source, paths, is_writable=is_written and not fields.get("readOnly"))


def _kind_and_source(key: str, fields: Mapping[str, Any], namespace: str) -> tuple[VolumeKind, str]:
    match key:
        case "hostPath":
            return VolumeKind.HOST_PATH, fields["path"]
        case "persistentVolumeClaim":
            return VolumeKind.CLAIM, f"{namespace}/{fields['claimName']}"
        case "emptyDir":
            return VolumeKind.EMPTY_DIR, ""
        case "csi":
            return VolumeKind.INLINE_CSI, ""
        case "ephemeral":
            return VolumeKind.EPHEMERAL, ""
    return VolumeKind.NETWORK if key in _NETWORK_FILE_SYSTEMS else VolumeKind.DISK, ""


def affinity_from_api(selector: Mapping[str, Any]) -> Affinity:
    def requirements(term: Mapping[str, Any]) -> tuple[Requirement, ...]:
        keyed = [(each["key"], each) for each in term.get("matchExpressions", ())]
        named = [(None, each) for each in term.get("matchFields", ())]
        return tuple(Requirement(key, each["operator"], tuple(each.get("values", ()))) for key, each in keyed + named)

    return Affinity(tuple(map(requirements, selector.get("nodeSelectorTerms") or ())))


def affinities_of_pod(spec: Mapping[str, Any]) -> Sequence[Affinity]:
    """Returns its node selector and its required node affinity."""
    labels = tuple(Requirement(key, "In", (value,)) for key, value in spec.get("nodeSelector", {}).items())
    required = spec.get("affinity", {}).get("nodeAffinity", {}).get("requiredDuringSchedulingIgnoredDuringExecution")
    return (*([Affinity((labels,))] if labels else ()), *([affinity_from_api(required)] if required else ()))


def toleration_from_api(fields: Mapping[str, Any]) -> Toleration:
    value = None if fields.get("operator") == "Exists" else fields.get("value", "")
    return Toleration(fields.get("key", ""), fields.get("effect", ""), value, fields.get("tolerationSeconds"))
