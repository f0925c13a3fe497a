"""A device that pods can ask for, and its plugin."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .storage.csi import copy_plugins
from .workloads import SAN, Object, host_path, mount, pod_spec, with_node_programs, workload

if TYPE_CHECKING:
    from .node import Node

RESOURCE = "lab.test/widget"
SOCKETS = "/var/lib/kubelet/device-plugins"  # Whatever kubelet's root-dir is.


def install_device_plugin(node: Node, seconds_to_register: float) -> None:
    lab = node.lab
    copy_plugins(lab)
    spec = mount(
        mount(with_node_programs(pod_spec(prestop=False)), SAN, host_path(SAN)), "/sockets", host_path(SOCKETS)
    )
    program = f"{SAN}/.plugins/device_plugin.py"
    spec["containers"][0]["command"] = ["/usr/bin/python3", program, RESOURCE, str(seconds_to_register)]
    lab.apply(workload("DaemonSet", "plugin", spec))
    lab.wait(lambda: lab.node(node.name)["status"]["allocatable"].get(RESOURCE, "0") != "0", 60, "device")


def with_device(spec: Object) -> Object:
    spec["containers"][0]["resources"] = {"limits": {RESOURCE: 1}}
    return spec
