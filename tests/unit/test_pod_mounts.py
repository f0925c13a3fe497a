from pathlib import Path

import pytest

from k3s_shutdownd.core.mounts import Mount, runtime_mounts, volume_mounts

ROOT = "/var/lib/kubelet"
CSI = f"{ROOT}/plugins/kubernetes.io/csi"
STATE = "/run/k3s/containerd"


def chosen(table: list[Mount], running: tuple[str, ...] = ()) -> set[str]:
    mounts = [*volume_mounts(table, Path(ROOT), running), *runtime_mounts(table, Path(STATE), {"net:[2]"})]
    return {mount.path for mount in mounts}


@pytest.mark.parametrize(
    "path",
    [
        f"{ROOT}/pods/uid/volumes/kubernetes.io~csi/pv/mount",
        f"{ROOT}/pods/uid/volume-subpaths/data/main/0",
        f"{CSI}/pv/pv/globalmount",
        f"{CSI}/driver.example/0a1b/globalmount",
        f"{CSI}/volumeDevices/publish/pv/uid",
        f"{CSI}/volumeDevices/pv/dev/uid",
        f"{STATE}/io.containerd.runtime.v2.task/k8s.io/id/rootfs",
        f"{STATE}/io.containerd.grpc.v1.cri/sandboxes/id/shm",
    ],
)
def test_ours(path: str) -> None:
    """Volumes, subpaths, staging in both layouts, raw block binds and containers' own mounts are chosen."""
    assert chosen([Mount(2, 1, "9:1", "/", path, "ext4")]) == {path}


@pytest.mark.parametrize(
    "path",
    [
        "/",
        ROOT,
        f"{ROOT}/pods",
        f"{ROOT}/plugins",
        f"{ROOT}-data/pods/uid/x",
        f"{ROOT}/pods-old/uid",
        f"{ROOT}/plugins_registry/x",
        "/var/lib/rancher/k3s/storage/pvc",
        STATE,
        f"{STATE}/io.containerd.runtime.v2.task/moby/id/rootfs",
        "/run/containerd/io.containerd.runtime.v2.task/k8s.io/id/rootfs",
    ],
)
def test_not_ours(path: str) -> None:
    """Look-alike paths, kubelet's own file system, k3s's storage and other runtimes' mounts stay."""
    assert chosen([Mount(2, 1, "9:1", "/", path, "ext4")]) == set()


def test_network_namespaces() -> None:
    """A namespace is ours if CNI named it and no foreign process is in it."""
    table = [
        Mount(n, 9, "0:4", f"net:[{n}]", f"/run/netns/{name}", "nsfs")
        for n, name in enumerate(["vpn", "cni-ours", "cni-theirs"])
    ]
    assert chosen(table) == {"/run/netns/cni-ours"}


def test_running_pods_keep_their_volumes() -> None:
    """A running pod keeps its mounts, the staging mount behind them and its raw block binds."""
    kept = {
        f"{ROOT}/pods/live/volumes/a": "9:1",
        f"{CSI}/d/a/globalmount": "9:1",
        f"{CSI}/volumeDevices/publish/pv/live": "0:5",
    }
    gone = {
        f"{ROOT}/pods/dead/volumes/a": "9:1",
        f"{CSI}/d/b/globalmount": "9:2",
        f"{CSI}/volumeDevices/publish/pv/dead": "0:5",
    }
    table = [Mount(n, 99, device, "/", path, "ext4") for n, (path, device) in enumerate({**kept, **gone}.items())]
    assert chosen(table, ("live",)) == gone.keys()
