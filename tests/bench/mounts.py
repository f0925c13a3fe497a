"""Times parsing, choosing and ordering 10,000 mounts: `python -m tests.bench.mounts`."""

import itertools
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

from k3s_shutdownd.core.mounts import parse_mountinfo, runtime_mounts, volume_mounts
from k3s_shutdownd.shutdown.storage.unmounting import order_unmounts

MOUNTS = 10_000
_RUNS = 5
_KUBELET, _STATE = Path("/var/lib/kubelet"), Path("/run/k3s/containerd")
_HOST = [
    "1 0 8:1 / / rw shared:1 - ext4 /dev/sda1 rw",
    "2 1 0:20 / /run rw shared:2 - tmpfs tmpfs rw",
    "3 1 8:2 / /srv/disk rw shared:3 - xfs /dev/sda2 rw",
]


def _pod_mounts() -> Iterator[str]:
    """Ten for each pod. Three are binds in the root file system's peer group, and one has the host's disk below it."""
    ids = itertools.count(10)
    for n in itertools.count(10):
        pod, tasks = f"{_KUBELET}/pods/{n:036}", f"{_STATE}/io.containerd.runtime.v2.task/k8s.io"
        staging = f"{_KUBELET}/plugins/kubernetes.io/csi/driver.example/{n:064}/globalmount"
        for parent, device, root, path, group, fstype in (
            (1, f"0:{n}1", "/", f"{pod}/volumes/kubernetes.io~projected/token", f"{n}1", "tmpfs"),
            (1, f"9:{n}", "/", staging, f"{n}2", "ext4"),
            (1, f"9:{n}", "/", f"{pod}/volumes/kubernetes.io~csi/pv/mount", f"{n}2", "ext4"),
            (1, "8:1", f"{pod}/volumes/config/a\\040b//deleted", f"{pod}/volume-subpaths/config/app/0", 1, "ext4"),
            (1, "8:1", f"/var/lib/rancher/k3s/storage/{n}", f"{pod}/volumes/kubernetes.io~local-volume/a", 1, "ext4"),
            (2, f"0:{n}3", "/", f"{tasks}/{n:064}/rootfs", f"{n}3", "overlay"),
            (2, f"0:{n}4", "/", f"{_STATE}/io.containerd.grpc.v1.cri/sandboxes/{n:064}/shm", f"{n}4", "tmpfs"),
            (2, "0:4", f"net:[{n}]", f"/run/netns/cni-{n}", f"{n}5", "nsfs"),
            (1, "8:1", "/srv", f"{pod}/volumes/kubernetes.io~local-volume/b", 1, "ext4"),
        ):
            last = next(ids)
            yield f"{last} {parent} {device} {root} {path} rw,relatime shared:{group} - {fstype} source rw"
        yield f"{next(ids)} {last} 8:2 / {path}/disk rw shared:3 - xfs /dev/sda2 rw"


def measure() -> float:
    """The median, in seconds."""
    text, times = "\n".join([*_HOST, *itertools.islice(_pod_mounts(), MOUNTS)]), []
    for _ in range(_RUNS):
        began = time.perf_counter()
        table = parse_mountinfo(text)
        steps = order_unmounts(table, [*volume_mounts(table, _KUBELET), *runtime_mounts(table, _STATE, ())])
        times.append(time.perf_counter() - began)
        assert len(steps) == MOUNTS
    return statistics.median(times)


if __name__ == "__main__":
    print(f"{MOUNTS} mounts planned in {measure():.3f} s (median of {_RUNS})")
