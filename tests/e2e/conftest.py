"""One cluster at a time, shared by all the tests that ask for its layout."""

import contextlib
import functools
import os

import pytest

from tests.e2e.product import DROP_IN, STATE, come_back, install, said
from tests.lab import Lab, now, preflight


@pytest.fixture(scope="session", autouse=True)
def _lab_can_run():
    if lacks := preflight.missing():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(" ".join(lacks))


@functools.cache
def layout(*names, protected=None, quick=True):
    """A `make_lab` for a server and further agents. By default the package is installed on all of them."""

    def make_lab():
        lab = Lab(quick=quick)
        for name in names:
            lab.add(name)
        return lab, names if protected is None else protected

    return make_lab


USUAL_LAYOUT = layout("server", "agent", protected=("agent",))


def layout_of(item):
    """A class or a module may define `make_lab`, which returns a lab and the names of the nodes to install on."""
    own = (vars(scope).get("make_lab") for scope in (item.cls, item.module) if scope)
    return next(filter(None, own), USUAL_LAYOUT)


def pytest_collection_modifyitems(items):
    """Tests that build their own lab come first, and then the others, layout by layout."""
    layouts = [layout_of(item) if "cluster" in item.fixturenames else None for item in items]
    places = {make: place for place, make in enumerate(dict.fromkeys([None, *layouts]))}
    items[:] = [item for item, _ in sorted(zip(items, layouts, strict=True), key=lambda pair: places[pair[1]])]


class SharedCluster:
    def __init__(self):
        self._make = self.lab = None
        self._is_whole = False
        """One failed reset mustn't fail every later test."""

    def get(self, make):
        was_whole, self._is_whole = self._is_whole, False
        if self.lab and was_whole and make is self._make:
            self._reset()
        else:
            self.discard()
            self._make, (self.lab, protected) = make, make()
            self.lab.start()
            install(*(self.lab.nodes[name] for name in protected))
        self._is_whole = True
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


@pytest.fixture(scope="session")
def cluster():
    shared = SharedCluster()
    yield shared
    shared.discard()


@pytest.fixture
def lab(request, cluster):
    failures, began = request.session.testsfailed, now()
    try:
        yield cluster.get(layout_of(request.node))
    finally:
        if request.session.testsfailed > failures and cluster.lab:
            for node in cluster.lab.nodes.values():
                with contextlib.suppress(RuntimeError):
                    print(f"--- {node.name}", *said(node, began, "-p", "info"), sep="\n")
                    print(node.sh("k3s-shutdownd status", check=False) if node.is_on else "It is off.")
                    print(*(entry.get("EXCEPTION", "") for entry in node.journal("-p", "err", since=began)))
            cluster.discard()


@pytest.fixture
def spoils_the_cluster(lab, cluster):
    """For a test that does what no reset undoes."""
    yield
    cluster.discard()


@pytest.fixture
def agent(lab):
    return lab.nodes["agent"]


@pytest.fixture
def server(lab):
    return lab.servers[0]
