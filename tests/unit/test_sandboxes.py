"""Which sandboxes a shutdown tears down, and which it leaves to the sweep."""

import asyncio
import json
from dataclasses import replace

import pytest

from k3s_shutdownd.core.errors import CriError
from k3s_shutdownd.core.report import Result, Trigger
from k3s_shutdownd.runtime import cri_pb2 as wire
from k3s_shutdownd.runtime.cri import Cri, has_local_network
from k3s_shutdownd.shutdown.pods.stopper import PodStopper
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


@pytest.mark.parametrize(
    ("trigger", "faults", "torn_down"),
    [
        (Trigger.LOGIND, {}, ["sandbox of machine"]),
        (Trigger.DRAIN, {}, ["sandbox of machine", "sandbox of plain"]),
        (Trigger.DRAIN, {"cri.sandbox_address": fail(CriError())}, []),
    ],
)
@in_virtual_time
async def test_interrupted_teardown(node, machine, trigger, faults, torn_down):
    """A dead sandbox that still has its address counts like a live one, and no other costs a call to the CNI."""
    for name in ("plain", "machine", "done"):
        node.add_pod(name)
        node.sandboxes[name] = replace(node.sandboxes[name], sandboxes=[], dead_sandboxes=[f"sandbox of {name}"])
    node.addresses = {"sandbox of plain": "10.42.0.2", "sandbox of machine": "10.42.0.3"}
    node.disposable, node.faults = {"sandbox of plain"}, faults
    report = await begin_shutdown(node, machine, trigger=trigger)
    assert sorted(whom for _, what, whom in node.history if what == "teardown") == torn_down
    assert report.result is Result.CLEAN


@in_virtual_time
async def test_runtime_gets_to_file_the_exits(node, machine):
    """Or a Job that succeeded would count as failed after boot."""
    node.add_pod("batch", None)
    node.disposable, node.kernel_tells_exit_codes = {"sandbox of batch"}, True
    node.faults["cri.exit_code"] = lambda: asyncio.sleep(3)
    await begin_shutdown(node, machine)
    assert node.when("killed", "containerd") >= node.when("exited", "batch/main") + 3 and not node.times("teardown")


@in_virtual_time
async def test_pod_that_we_failed_to_stop(node, machine, monkeypatch):
    """Its sandbox is torn down after all, so that it doesn't write while its volumes go."""
    node.add_pod("writer", None, volume=True)
    node.disposable = {"sandbox of writer"}
    monkeypatch.setattr(PodStopper, "_stop_container", lambda *_: fail(CriError())())
    await begin_shutdown(node, machine)
    expected = [("teardown", "sandbox of writer"), ("killed", "writer/main"), ("unmount", node.volume_of("writer"))]
    assert node.order(*expected) == expected


async def test_disposable(tmp_path):
    """Neither a runtime class nor a default runtime other than runc is."""
    sandboxes = [
        wire.Sandbox(id="plain"),
        wire.Sandbox(id="ended", state=wire.Sandbox.NOT_READY),
        wire.Sandbox(id="class", runtime_handler="nvidia"),
        wire.Sandbox(id="machine"),
    ]
    answers = {
        "Status": wire.StatusResponse(info=status_with(FLANNEL)),
        "ListPodSandbox": wire.SandboxList(items=sandboxes),
    }

    class Answering(Cri):
        async def _call(self, method, *_):
            return answers[method]

    assert await Answering(tmp_path).disposable_sandboxes({"plain", "class"}) == {"plain", "ended"}
