"""Workloads as people really write them: real programs that keep data, in manifests that don't protect it."""

import contextlib
import itertools
import threading
from dataclasses import dataclass, field

from tests.lab import wait
from tests.lab.containers import BUSYBOX
from tests.lab.guest.k3s import SOCKET
from tests.lab.storage.csi import volume_and_claim
from tests.lab.storage.nfs import nfs_claim, nfs_export
from tests.lab.stores import Mosquitto, PostgreSQL, Redis, SQLite, Store
from tests.lab.workloads import claim, host_path, mount, scheduling_on, workload

HAND_OVER = "k3s-shutdownd/hand-over"
FIRST_PORT = 31000
DEVICE = "/var/lib/rancher/ttyUSB0"
"""A node's /dev is made anew at each boot."""


def shared_claim(lab, name):
    lab.apply(*nfs_claim(lab, name))
    return claim(name)


def own_directory(_lab, name):
    return host_path(f"/var/lib/rancher/apps/{name}")


def claim_of_a_directory(lab, name):
    lab.apply(*volume_and_claim(name, own_directory(lab, name)))
    return claim(name)


def empty_dir(_lab, _name):
    return {"emptyDir": {}}


def with_a_device(node, spec, _port):
    node.sh(f"[ -e {DEVICE} ] || mknod {DEVICE} c 1 3")
    mount(spec, "/dev/zigbee", {"hostPath": {"path": DEVICE, "type": "CharDevice"}})


def with_an_image_of_its_own(node, spec, _port):
    node.sh(f"ctr -a {SOCKET} -n k8s.io images tag --force {BUSYBOX} lab.test/home-made:1")
    spec["containers"][0].update(image="lab.test/home-made:1", imagePullPolicy="Never")


def on_the_host_s_network(_node, spec, _port):
    spec["hostNetwork"] = True


def on_a_host_port(_node, spec, port):
    spec["containers"][0]["ports"] = [{"containerPort": port, "hostPort": port}]


def slow_to_stop(_node, spec, _port):
    spec["containers"][0]["lifecycle"] = {"preStop": {"exec": {"command": ["sleep", "10"]}}}


def without_a_probe(_node, spec, _port):
    del spec["containers"][0]["readinessProbe"]


@dataclass(frozen=True)
class Shape:
    store: Store
    volume: object
    quirk: object = None
    kind: str = "Deployment"
    directory: str = "/data"
    fields: dict = field(default_factory=dict)
    """For `workload`."""


SHAPES = {
    "shared": Shape(PostgreSQL(), shared_claim),
    "recreate": Shape(PostgreSQL(), shared_claim, slow_to_stop, fields={"strategy": {"type": "Recreate"}}),
    "annotated": Shape(PostgreSQL(), shared_claim, slow_to_stop, fields={"annotations": {HAND_OVER: "false"}}),
    "unprobed": Shape(Redis(), shared_claim, without_a_probe),
    "exported": Shape(Mosquitto(), nfs_export),
    "stateful": Shape(Redis(), shared_claim, kind="StatefulSet"),
    "hostpath": Shape(Mosquitto(), own_directory),
    "claimed": Shape(Redis(), claim_of_a_directory),
    "device": Shape(SQLite(), shared_claim, with_a_device),
    "emptydir": Shape(SQLite(), empty_dir, directory="/prometheus"),
    "unsaved": Shape(Redis(), empty_dir),
    "bare": Shape(SQLite(), empty_dir, kind="Pod"),
    "hostnetwork": Shape(Mosquitto(), shared_claim, on_the_host_s_network),
    "hostport": Shape(Redis(), shared_claim, on_a_host_port),
    "image": Shape(SQLite(), shared_claim, with_an_image_of_its_own),
    "job": Shape(SQLite(), shared_claim, kind="Job"),
    "locked": Shape(SQLite(), shared_claim, fields={"annotations": {HAND_OVER: "true"}}),
}
"""The replacement of `locked` can't get ready while the old pod runs."""


class Client:
    """Outside the cluster. It knows one address, and what the program has acknowledged."""

    def __init__(self, lab, store, address):
        self._lab, self._store, self._address = lab, store, address
        self._numbers, self.acknowledged = itertools.count(), set()

    def write(self):
        number = next(self._numbers)
        with contextlib.suppress(OSError), self._lab.lan.connect(self._address, 2) as connection:
            self._store.write(connection, number)
            self.acknowledged.add(number)
        return number in self.acknowledged

    def read(self):
        """None if the program doesn't answer."""
        with contextlib.suppress(OSError), self._lab.lan.connect(self._address, 5) as connection:
            return self._store.read(connection)
        return None


def deploy(node, names):
    """On this node, to which none is pinned. Returns a client for each, by name."""
    lab, clients = node.lab, {}
    bystander = next((each for each in lab.nodes.values() if each is not node), node)
    with scheduling_on(node):
        for port, name in enumerate(names, FIRST_PORT):
            shape = SHAPES[name]
            spec = mount(shape.store.pod(shape.directory, port), shape.directory, shape.volume(lab, name))
            spec["containers"][0]["readinessProbe"] = {"tcpSocket": {"port": port}, "periodSeconds": 2}
            if shape.quirk:
                shape.quirk(node, spec, port)
            lab.apply(workload(shape.kind, name, spec, **shape.fields))
            is_at_the_node = shape.quirk in (on_the_host_s_network, on_a_host_port)
            if not is_at_the_node:
                lab.apply(_node_port(name, port))
            clients[name] = Client(lab, shape.store, ((node if is_at_the_node else bystander).ip, port))
        for name, client in clients.items():
            wait(client.write, 120, f"first write to {name}", 0.5)
    return clients


@contextlib.contextmanager
def writing(clients):
    """Each client writes a few times a second until the block ends."""
    stopped = threading.Event()

    def keep_writing(client):
        while not stopped.wait(0.3):
            client.write()

    writers = [threading.Thread(target=keep_writing, args=[client]) for client in clients.values()]
    for writer in writers:
        writer.start()
    try:
        yield
    finally:
        stopped.set()
        for writer in writers:
            writer.join()


def _node_port(name, port):
    spec = {"type": "NodePort", "selector": {"app": name}, "ports": [{"port": port, "nodePort": port}]}
    return {"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec}
