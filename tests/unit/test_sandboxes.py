"""Which sandboxes a shutdown tears down, and which it leaves to the sweep."""

import json

import pytest

from k3s_shutdownd.adapters.cri.client import has_local_network
from k3s_shutdownd.model.errors import CriError
from k3s_shutdownd.model.report import Result, Trigger
from tests.unit.fakes import begin_shutdown, fail
from tests.unit.virtual_time import in_virtual_time

FLANNEL = {"type": "flannel", "delegate": {"hairpinMode": True, "isDefaultGateway": True}}


def status_with(*plugins):
    """As containerd gives it."""
    networks = [[{"type": "loopback"}], plugins]
    loaded = [{"Config": {"Plugins": [{"Source": json.dumps(plugin)} for plugin in each]}} for each in networks]
    return {"cniconfig": json.dumps({"Networks": loaded})}


@pytest.mark.parametrize(
    ("plugins", "local"),
    [
        ([FLANNEL, {"type": "portmap"}, {"type": "bandwidth"}], True),
        ([{"type": "bridge", "ipam": {"type": "host-local"}}], True),
        ([{"type": "bridge", "ipam": {"type": "dhcp"}}], False),
        ([{"type": "flannel", "ipam": {"type": "whereabouts"}}], False),
        ([{"type": "flannel", "delegate": {"type": "macvlan"}}], False),
        ([{"type": "calico"}, {"type": "portmap"}], False),
        ([{"type": "multus", "delegates": [FLANNEL]}], False),
        ([FLANNEL, {"type": "istio-cni"}], False),
        ([], False),
    ],
)
def test_local_network(plugins, local):
    """One plugin that we don't know is enough to tear everything down."""
    assert has_local_network(status_with(*plugins)) is local


@pytest.mark.parametrize(
    "info", [{}, {"cniconfig": "null"}, {"cniconfig": '{"Networks": null}'}, status_with({"delegate": 1})]
)
def test_unreadable_network(info):
    """So is a runtime that doesn't say."""
    assert not has_local_network(info)


@pytest.mark.parametrize(
    ("trigger", "faults", "torn_down"),
    [
        (Trigger.LOGIND, {}, ["sandbox of machine"]),
        (Trigger.STOP_HOOK, {}, ["sandbox of machine"]),
        (Trigger.DRAIN, {}, ["sandbox of machine", "sandbox of plain"]),
        (Trigger.LOGIND, {"cri.disposable_sandboxes": fail(CriError())}, ["sandbox of machine", "sandbox of plain"]),
    ],
)
@in_virtual_time
async def test_teardown(node, machine, trigger, faults, torn_down):
    """A sandbox is skipped only if the machine is going down, and it is known to be disposable."""
    node.add_pod("plain", None)
    node.add_pod("machine", None)
    node.disposable, node.faults = {"sandbox of plain"}, faults
    report = await begin_shutdown(node, machine, trigger=trigger)
    assert sorted(whom for _, what, whom in node.history if what == "teardown") == torn_down
    assert report.result is Result.CLEAN and not await machine.processes.scan()
