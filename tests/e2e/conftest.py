"""One cluster at a time, shared by the tests of a module."""

import contextlib
import os

import pytest

from tests.e2e.product import DROP_IN, STATE, come_back, install, said
from tests.lab import Lab, now, preflight


@pytest.fixture(scope="session", autouse=True)
def _lab_can_run():
    if lacks := preflight.missing():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(" ".join(lacks))


def server_and_agent():
    lab = Lab()
    lab.add("server")
    lab.add("agent")
    return lab, ["agent"]


def one_server():
    lab = Lab()
    lab.add("server")
    return lab, ["server"]


class SharedCluster:
    """A module may define `make_lab`, which returns a lab and the names of the nodes to install on."""

    def __init__(self, make):
        self._make, self.lab = make, None

    def get(self):
        if self.lab:
            self._reset()
        else:
            self.lab, protected = self._make()
            self.lab.start()
            install(*(self.lab.nodes[name] for name in protected))
        return self.lab

    def discard(self):
        if self.lab:
            self.lab.on_exit.close()
            self.lab = None

    def _reset(self):
        """Tests do their damage under /run or with mounts, so a power cut undoes it."""
        lab = self.lab
        for node in lab.nodes.values():
            if node.role == "agent" or node.path("/usr/bin/k3s-shutdownd").exists():
                node.cut_power()
                for file in (
                    node.path(DROP_IN),
                    node.path(f"{STATE}/boot.json"),
                    node.path(f"{STATE}/ready.json"),
                    *node.path(f"{STATE}/reports").glob("*"),
                ):
                    file.unlink(missing_ok=True)
        if any(server.is_on for server in lab.servers):
            lab.clear()
        come_back(lab)
        lab.clear()
        for node in lab.nodes.values():
            for file in node.path(f"{STATE}/reports").glob("*"):
                file.unlink()


@pytest.fixture(scope="module")
def cluster(request):
    shared = SharedCluster(getattr(request.module, "make_lab", server_and_agent))
    yield shared
    shared.discard()


class OnTheOnlyNode:
    """Each test of such a class gets a single node instead of its module's cluster."""

    @pytest.fixture
    def cluster(self, cluster):
        cluster.discard()  # One lab at a time.
        own = SharedCluster(one_server)
        yield own
        own.discard()


@pytest.fixture
def lab(request, cluster):
    failures, began = request.session.testsfailed, now()
    try:
        yield cluster.get()
    finally:
        if request.session.testsfailed > failures and cluster.lab:
            for node in cluster.lab.nodes.values():
                with contextlib.suppress(RuntimeError):
                    print(f"--- {node.name}", *said(node, began, "-p", "info"), sep="\n")
                    print(node.sh("k3s-shutdownd status", check=False) if node.is_on else "It is off.")
                    print(*(entry.get("EXCEPTION", "") for entry in node.journal("-p", "err", since=began)))
            cluster.discard()


@pytest.fixture
def agent(lab):
    return lab.nodes["agent"]


@pytest.fixture
def server(lab):
    return lab.servers[0]
