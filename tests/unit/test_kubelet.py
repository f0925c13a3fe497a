"""k3s may have to stop while kubelet is stopping a pod. Each container still gets one signal."""

import asyncio
import socket
from dataclasses import replace

import pytest

from k3s_shutdownd.core.config import Config, Switch
from k3s_shutdownd.core.pods import CRITICAL_PRIORITY
from k3s_shutdownd.core.report import Outcome, Topic, Trigger
from k3s_shutdownd.host.processes import Processes
from k3s_shutdownd.host.waiting import now, within
from k3s_shutdownd.kube.pods import pod_from_api
from k3s_shutdownd.store.checkpoint import Checkpoint
from k3s_shutdownd.store.run_files import DeadlineOverride
from tests.unit.fakes import begin_shutdown, machine_of
from tests.unit.simulation import NEVER, outcomes
from tests.unit.virtual_time import in_virtual_time

GRACEFUL = ["hook", "signal", "exited"]


def hook_of(kind, seconds):
    handlers = {"exec": {"command": ["hook"]}, "sleep": {"seconds": seconds}, "httpGet": {"port": 80}}
    return {"hook": {kind: handlers[kind]}, "hook_takes": seconds, "address": "10.42.0.2"}


@pytest.mark.parametrize("kind", ["exec", "sleep", "httpGet"])
@in_virtual_time
async def test_hook_that_was_over(node, machine, kind):
    node.add_pod("slow", grace=120, exits_after=110, **hook_of(kind, 1))
    node.add_pod("resident", None, grace=60)
    report = await begin_shutdown(node, machine)
    assert node.story("slow") == GRACEFUL and node.when("stop", "k3s") < 61 and not report.about(Topic.NOTE)


@pytest.mark.parametrize(("kind", "signal"), [("exec", 62), ("sleep", 62), ("httpGet", 91.75)])
@in_virtual_time
async def test_hook_that_outlasts_k3s(node, machine, kind, signal):
    """The signal follows as it ends, or after half the rest where we can't see that."""
    node.add_pod("slow", grace=120, **hook_of(kind, 62))
    node.add_pod("resident", None, grace=60)
    await begin_shutdown(node, machine)
    assert node.story("slow") == GRACEFUL and node.when("signal", "slow/main") == pytest.approx(signal, abs=0.2)


@in_virtual_time
async def test_hook_that_the_runtime_hides(node, machine):
    node.add_pod("machine", grace=120, hook_takes=65)
    node.add_pod("resident", None, grace=60)
    node.programs["machine/main"].process = replace(node.programs["machine/main"].process, owners=frozenset())
    spawn = node.spawn
    node.spawn = lambda name, parent=1, owners=(): spawn(name, parent)
    await begin_shutdown(node, machine)
    assert node.story("machine") == GRACEFUL


@in_virtual_time
async def test_sidecar(node, machine):
    node.add_pod("app", exits_after=22, grace=60, sidecars=["proxy"])
    node.add_pod("resident", None)
    report = await begin_shutdown(node, machine, limit=60)
    assert node.when("stop", "k3s") < node.when("exited", "app/main") == node.when("signal", "app/proxy")
    assert not report.problems


@pytest.mark.parametrize("hook_takes", [None, 1])
@in_virtual_time
async def test_hurry_before_kubelet_has_acted(node, machine, hook_takes):
    for number in range(40):
        node.add_pod(f"web{number}", hook_takes=hook_takes)
    node.kubelet_lag = 4
    asyncio.get_running_loop().call_later(
        0.5, lambda: Checkpoint(machine.paths).override_deadline(DeadlineOverride(now() + 15))
    )
    report = await begin_shutdown(node, machine)
    assert node.story("web0") == GRACEFUL[not hook_takes :] and not report.problems


@in_virtual_time
async def test_hook_that_would_outlast_the_pod(node, machine):
    """kubelet can't be hurried, so the signal before our KILL is ours."""
    node.add_pod("slow", grace=90, hook_takes=NEVER)
    node.add_pod("critical", priority=CRITICAL_PRIORITY)
    asyncio.get_running_loop().call_later(
        1, lambda: Checkpoint(machine.paths).override_deadline(DeadlineOverride(now() + 40))
    )
    await begin_shutdown(node, machine, Config(120, 30))
    assert node.story("slow") == GRACEFUL


@pytest.mark.parametrize(
    ("controller", "kind", "result"),
    [
        (None, "exec", "unclean"),
        (None, "sleep", "unclean"),
        ("ReplicaSet", "exec", "unclean"),
        ("ReplicaSet", "sleep", "unclean"),
        ("ReplicaSet", "httpGet", "clean"),  # We can't tell kubelet's request from a client's, so this is only noted.
    ],
)
@pytest.mark.parametrize(("grace", "limit", "needs"), [(600, 150, 9), (600, 60, 9), (30, 30, 3)])
@in_virtual_time
async def test_a_long_hook_pays_for_a_grace_that_is_cut_short(
    node, machine, controller, kind, result, grace, limit, needs
):
    node.add_pod("worker", controller, grace=grace, exits_after=needs, **hook_of(kind, grace - needs))
    report = await begin_shutdown(node, machine, limit=limit)
    assert node.story("worker")[-2:] == ["signal", "exited"] and node.story("worker").count("signal") == 1
    assert report.result == result and (report.problems or report.about(Topic.NOTE))


@pytest.mark.parametrize(("controller", "whose"), [("ReplicaSet", "kubelet's "), (None, "")])
@pytest.mark.parametrize(("grace", "hook_takes"), [(30, 29), (110, 108), (600, 105)])
@in_virtual_time
async def test_a_hook_that_fits_is_left_whole(node, machine, controller, whose, grace, hook_takes):
    node.add_pod("worker", controller, grace=grace, exits_after=0.5, hook_takes=hook_takes)
    report = await begin_shutdown(node, machine)
    took = node.when(f"{whose}signal", "worker/main") - node.when(f"{whose}hook", "worker/main")
    assert took == pytest.approx(hook_takes, abs=0.1)
    assert node.story("worker") == GRACEFUL and not report.problems


@pytest.mark.parametrize(("controller", "signal"), [("ReplicaSet", "kubelet's signal"), (None, "signal")])
@in_virtual_time
async def test_a_sidecar_is_not_hurried_like_a_hook(node, machine, controller, signal):
    node.add_pod("app", controller, grace=600, exits_after=114, hook_takes=1, sidecars=["proxy"])
    await begin_shutdown(node, machine)
    assert node.when("exited", "app/main") <= node.when(signal, "app/proxy")


@in_virtual_time
async def test_kill_without_an_exit_code_after_a_takeover(node, machine):
    node.add_pod("deaf", grace=10, exits_after=NEVER)
    node.faults["cri.exit_code"] = lambda: asyncio.sleep(99)
    await within(3, begin_shutdown(node, machine))
    await asyncio.sleep(0.01)
    report = await begin_shutdown(node, machine_of(node, machine.paths), trigger=Trigger.STOP_HOOK)
    assert outcomes(report) == {"deaf": Outcome.KILLED}


@in_virtual_time
async def test_terminating_pod_whose_object_goes(node, machine):
    node.add_pod("first", terminating=True, exits_after=NEVER, grace=5, container_names=["main", "unborn"])
    node.add_pod("second", terminating=True, priority=1)
    asyncio.get_running_loop().call_later(1, node.delete, "second", 0)
    await begin_shutdown(node, machine, Config(stop_in_place=Switch.ALWAYS))
    assert node.story("second") == ["signal", "exited"]


def test_kubelet_reports_every_kind_of_container():
    kinds = ("initContainerStatuses", "containerStatuses", "ephemeralContainerStatuses")
    status = {kind: [{"name": kind, "containerID": f"containerd://{kind}"}, {"name": "waiting"}] for kind in kinds}
    thing = {"metadata": {"uid": "a", "namespace": "a", "name": "a"}, "spec": {"containers": []}, "status": status}
    assert pod_from_api(thing).reported == list(kinds)


def test_open_connection():
    with socket.create_server(("127.0.0.1", 0)) as server:
        assert not Processes().is_connected(*server.getsockname())
        with socket.create_connection(server.getsockname()):
            assert Processes().is_connected(*server.getsockname())
