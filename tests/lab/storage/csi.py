"""The CSI driver's cluster side: its DaemonSet, its attacher and its volumes."""

from __future__ import annotations

import contextlib
import importlib.util
import shutil
import sys
import threading
from typing import TYPE_CHECKING, Any

from ..api import ApiError, url
from ..system import GUEST, run
from ..workloads import SAN, STORAGE_LABEL, Object, host_path, mount, pod_spec, with_node_programs, workload

if TYPE_CHECKING:
    from ..cluster import Lab

DRIVER = "san.lab.test"
LIBRARIES = ("grpclib", "h2", "hpack", "hyperframe", "multidict", "google.protobuf")


def install_csi(
    lab: Lab, unstage_seconds: float = 0, kubelet_root: str = "/var/lib/kubelet", name: str = DRIVER, **fields: Any
) -> None:
    """Runs the DaemonSet "csi", and waits until it is registered on the nodes that are on and that it selects.

    It records `start`, `registered`, `prestop`, `signal` and `clean`; and `stage`, `publish`, `unpublish` and
    `unstage` as each ends. `fields` go into the pod's spec.
    """
    if lab.attacher is None:
        copy_plugins(lab)
        lab.attacher = Attacher(lab)
        lab.on_exit.callback(lab.attacher.stop)
    spec = with_node_programs(pod_spec(**fields))
    main = spec["containers"][0]
    main["command"] = ["/usr/bin/python3", f"{SAN}/.plugins/csi_driver.py", name, kubelet_root, str(unstage_seconds)]
    main["env"].append({"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}})
    main["securityContext"] = {"privileged": True}
    mount(spec, SAN, host_path(SAN))
    mount(spec, kubelet_root, host_path(kubelet_root), mountPropagation="Bidirectional")
    mount(spec, "/registration", host_path(f"{kubelet_root}/plugins_registry"))
    driver = {"apiVersion": "storage.k8s.io/v1", "kind": "CSIDriver", "metadata": {"name": name}}
    lab.apply(
        {**driver, "spec": {"attachRequired": True}},
        workload("DaemonSet", "csi", spec, labels={STORAGE_LABEL: "true"}),
    )

    def registered() -> bool:
        pods = [pod for pod in lab.pods() if pod["metadata"].get("labels", {}).get("app") == "csi"]
        done = {who for node in lab.nodes.values() for _, who, what in node.evidence() if what == "registered"}
        wanted = lab.get("daemonset", "csi")["status"]["desiredNumberScheduled"]
        return 0 < wanted <= sum(pod["metadata"]["name"] in done for pod in pods)

    lab.wait(registered, 90, "registration of the CSI driver", 0.2)


def csi_claim(name: str, driver: str = DRIVER, mode: str = "ReadWriteOnce") -> list[Object]:
    """A volume and its claim. The data is in `lab.san / name`."""
    return volume_and_claim(name, {"csi": {"driver": driver, "volumeHandle": name}}, mode)


def volume_and_claim(name: str, source: Object, mode: str = "ReadWriteOnce") -> list[Object]:
    head = {"apiVersion": "v1", "metadata": {"name": name}}
    common, size = {"accessModes": [mode], "storageClassName": ""}, {"storage": "1Gi"}
    volume = {**common, **source, "capacity": size, "claimRef": {"namespace": "default", "name": name}}
    claim = {**common, "resources": {"requests": size}, "volumeName": name}
    return [
        {**head, "kind": "PersistentVolume", "spec": volume},
        {**head, "kind": "PersistentVolumeClaim", "spec": claim},
    ]


def copy_plugins(lab: Lab) -> None:
    """kubelet's plugins and their libraries, to where every node sees them."""
    if (target := lab.san / ".plugins").exists():
        return
    # Without their compiled parts, which fit only the host's Python, these fall back to pure Python.
    compiled = shutil.ignore_patterns("*.so", "__pycache__")
    for library in LIBRARIES:
        source = importlib.util.find_spec(library).submodule_search_locations[0]
        shutil.copytree(source, target / library.replace(".", "/"), ignore=compiled)
    for plugin in ("csi_driver.py", "device_plugin.py"):
        shutil.copy(GUEST / plugin, target)
    run(sys.executable, "-m", "grpc_tools.protoc", f"-I{GUEST}", f"--python_out={target}", *GUEST.glob("*.proto"))


class Attacher:
    """Like a disk array, it attaches a volume to one node at a time. Deleting the attachment detaches it."""

    def __init__(self, lab: Lab) -> None:
        self._lab, self._stopped = lab, threading.Event()
        threading.Thread(target=self._run, daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _run(self) -> None:
        while not self._stopped.wait(0.2):
            with contextlib.suppress(ApiError):
                self._attach()

    def _attach(self) -> None:
        attachments = self._lab.get("volumeattachments")["items"]
        taken = [attachment["spec"]["source"] for attachment in attachments if attachment["status"]["attached"]]
        for attachment in attachments:
            if attachment["spec"]["source"] not in taken:
                path = url("volumeattachment", attachment["metadata"]["name"])
                self._lab.api("PATCH", f"{path}/status", {"status": {"attached": True}})
                taken.append(attachment["spec"]["source"])
