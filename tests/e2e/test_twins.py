"""Never worse than a plain reboot: the same workloads in two clusters, of which only one has the daemon."""

import functools
import time
from dataclasses import dataclass

import pytest

from tests.e2e import sloppy
from tests.e2e.product import package, said, wait_for_offer, wait_protected
from tests.e2e.releases import released_package
from tests.lab import Lab, now
from tests.released import RELEASES

SET_UPS = {"agent": ("server", "agent"), "only server": ("agent", "server"), "single node": ("server",)}
"""The nodes, of which the last is rebooted."""
COMMANDS = {"systemctl": "systemctl reboot", "k3s-shutdownd": "k3s-shutdownd reboot --yes"}
JUDGED_AFTER = 120
"""Seconds since the boot. PostgreSQL takes a minute to notice that another server has used its directory."""
QUICK = tuple(name for name in sloppy.SHAPES if name != "locked")


@dataclass(frozen=True)
class Fate:
    """What a workload's client finds at the address that it has always used."""

    works: bool
    """It can read and write."""
    lost_old_writes: int
    lost_late_writes: int
    """Acknowledged after the reboot was asked for."""

    def is_worse_than(self, plain):
        lost_more_old = self.lost_old_writes and not plain.lost_old_writes
        lost_more_late = self.lost_late_writes and not plain.lost_late_writes
        return plain.works and bool(not self.works or lost_more_old or lost_more_late)


UNHARMED = Fate(works=True, lost_old_writes=0, lost_late_writes=0)


def fate_of(client, old):
    acknowledged, found = set(client.acknowledged), client.read()
    lost = acknowledged - (found or set())
    return Fate(found is not None and client.write(), len(lost & old), len(lost - old))


@functools.cache
def reboot(set_up, names, command, find_package=None, is_short=False):
    """Returns each workload's fate. The short form is judged as soon as every workload is unharmed."""
    with Lab(quick=is_short) as lab:
        for name in sorted(SET_UPS[set_up], reverse=True):
            lab.add(name)
        lab.start()
        node = lab.nodes[SET_UPS[set_up][-1]]
        if find_package:
            _install_everywhere(lab, find_package(lab))
        clients = sloppy.deploy(node, names)
        with sloppy.writing(clients):
            time.sleep(3)
            old, began = {name: set(client.acknowledged) for name, client in clients.items()}, now()
            node.poweroff(command, 200)
            node.boot()
            end = now() + JUDGED_AFTER
            while now() < end and not (is_short and all(fate_of(clients[n], old[n]) == UNHARMED for n in names)):
                time.sleep(1)
        fates = {name: fate_of(clients[name], old[name]) for name in names}
        print(command, *fates.items(), *said(node, began, "-p", "info"), lab.kubectl("get", "pods", "-owide"), sep="\n")
        return fates


def _install_everywhere(lab, deb):
    for node in lab.nodes.values():
        node.install(deb)
        wait_protected(node)
    wait_for_offer(lab)


def this_version(_lab):
    return package()


def compare(record_property, set_up, command, find_package, names=tuple(sloppy.SHAPES), is_short=False):
    """Returns the workloads that fared worse with the daemon."""
    plain = reboot(set_up, names, "systemctl reboot", is_short=is_short)
    ours = reboot(set_up, names, command, find_package, is_short)
    for twin, fates in (("plain", plain), ("with the daemon", ours)):
        record_property(f"unharmed {twin}", f"{list(fates.values()).count(UNHARMED)} of {len(names)}")
    # A plain twin in which nothing works would let anything pass.
    assert list(plain.values()).count(UNHARMED) > len(names) / 2, plain
    return {name: ours[name] for name in names if ours[name].is_worse_than(plain[name])}


def test_no_workload_fares_worse_in_the_short_form(record_property):
    assert compare(record_property, "agent", COMMANDS["systemctl"], this_version, QUICK, is_short=True) == {}


@pytest.mark.variant
@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("set_up", SET_UPS)
def test_no_workload_fares_worse(record_property, set_up, command):
    # Our own command would wait for the Job, which never ends.
    names = tuple(name for name in sloppy.SHAPES if (name, command) != ("job", "k3s-shutdownd"))
    assert compare(record_property, set_up, COMMANDS[command], this_version, names) == {}


@pytest.mark.variant
def test_it_catches_the_release_that_moved_pods_by_default(record_property):
    def that_release(lab):
        return released_package(lab.suite, RELEASES[1])

    worse = compare(record_property, "agent", COMMANDS["systemctl"], that_release)

    record_property("worse", " ".join(worse))
    assert worse.keys() >= {"shared", "hostpath", "device", "emptydir", "hostnetwork", "image"}
