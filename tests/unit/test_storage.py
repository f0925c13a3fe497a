"""Volumes and the processes that hold them."""

import asyncio

import pytest

from k3s_shutdownd.core.errors import CsiError, SystemdError
from k3s_shutdownd.core.mounts import Mount
from k3s_shutdownd.core.report import Outcome, Result, Topic, Trigger
from tests.unit.fakes import begin_shutdown, fail, hang
from tests.unit.simulation import KUBELET_ROOT, NEVER, outcomes
from tests.unit.virtual_time import in_virtual_time


@pytest.mark.parametrize(("takes", "outcome", "wait"), [(5, Outcome.RELEASED, 10), (999, Outcome.TIMED_OUT, 41)])
@in_virtual_time
async def test_release(node, machine, takes, outcome, wait):
    """k3s stays until kubelet has unstaged an evicted pod's volume and said so, but not for good."""
    node.add_pod("database", csi=True)
    node.add_pod("driver", None, shares_mounts=True)
    node.unstaging_takes = takes
    report = await begin_shutdown(node, machine)
    assert outcomes(report, Topic.VOLUME) == {"database": outcome}
    assert node.when("stop", "k3s") == pytest.approx(wait, abs=0.5)


@in_virtual_time
async def test_volume_of_a_pod_that_outlasts_k3s(node, machine):
    """It can't be handed back, which is on the record, and its driver takes it down before stopping."""
    node.add_pod("database", csi=True, grace=1800, exits_after=100)
    node.add_pod("logs", None)
    node.add_pod("driver", None, shares_mounts=True)
    report = await begin_shutdown(node, machine)
    assert [(entry.topic, entry.subject) for entry in report.problems] == [(Topic.VOLUME, "database")]
    expected = [("exited", "database/main"), ("unstage", "database"), ("signal", "driver/main")]
    assert node.order(*expected) == expected


@in_virtual_time
async def test_the_network_outlives_the_volume_of_a_pod_that_exits_while_others_are_unmounted(node, machine):
    node.add_pod("database", None, volume=True, has_external_volumes=True, grace=1800, exits_after=105)
    node.add_pod("frozen", None, volume=True)
    node.frozen.add(node.volume_of("frozen"))
    node.add_pod("cni", None, grace=30, labels={"k8s-app": "cilium"})
    await begin_shutdown(node, machine)
    expected = [
        ("exited", "database/main"),
        ("force", node.volume_of("frozen")),
        ("unmount", node.volume_of("database")),
        ("signal", "cni/main"),
    ]
    assert node.order(*expected) == expected


@pytest.mark.parametrize(("owners", "outcome"), [(["writer"], Outcome.UNMOUNTED), ([], Outcome.DETACHED)])
@in_virtual_time
async def test_holder(node, machine, owners, outcome):
    """What a pod left behind is killed. A process of the host is only named."""
    node.add_pod("writer", None, volume=True)
    holder = node.spawn("holder", owners=owners)
    node.holders[node.volume_of("writer")] = [holder]
    report = await begin_shutdown(node, machine)
    assert list(outcomes(report, Topic.MOUNT).values()) == [outcome] and (holder.code is None) is not bool(owners)
    assert "holder[" in str(report.problems)


@in_virtual_time
async def test_writer_that_cannot_die(node, machine):
    """It holds up neither the next tier nor the deadline, and goes when its mount is aborted."""
    node.add_pod("writer", None, volume=True, exits_after=NEVER, grace=5)
    node.add_pod("later", None, priority=1)
    node.programs["writer/main"].stuck_in = node.volume_of("writer")
    node.frozen.add(node.volume_of("writer"))
    report = await begin_shutdown(node, machine)
    assert node.when("signal", "later/main") < 8 < node.when("force") <= node.when("killed", "writer/main")
    assert [*outcomes(report).values(), *outcomes(report, Topic.MOUNT).values()] == ["killed", "stopped", "forced"]


@pytest.mark.parametrize(("takes", "outcome"), [(3, Outcome.DETACHED), (NEVER, Outcome.LEFT)])
@in_virtual_time
async def test_a_frozen_mount_is_named_if_forcing_it_outlasts_our_wait(node, machine, takes, outcome):
    node.add_pod("writer", None, volume=True)
    node.add_pod("network", None, labels={"k8s-app": "cilium"}, exits_after=10)

    async def perform(action, path):
        if action == "force":
            asyncio.get_running_loop().call_later(takes, node.mounts.clear)
        await hang()

    machine.mounts.perform = perform
    report = await begin_shutdown(node, machine)
    assert [(entry.outcome, entry.facts["fstype"]) for entry in report.about(Topic.MOUNT)] == [(outcome, "ext4")]


@in_virtual_time
async def test_volume_of_a_pod_that_outlasts_the_network(node, machine):
    """The sweep would give a slow flush much less time."""
    node.add_pod("writer", None, csi=True, grace=120, exits_after=110)
    node.add_pod("network", None, labels={"k8s-app": "cilium"})
    report = await begin_shutdown(node, machine)
    assert node.when("exited", "network/main") < node.when("exited", "writer/main")
    assert [(entry.phase, entry.outcome) for entry in report.about(Topic.MOUNT)] == [
        ("stop infrastructure", "unmounted")
    ]


@in_virtual_time
async def test_driver_gets_its_calls(node, machine):
    node.add_pod("database", None, csi=True)
    node.add_pod("driver", None, shares_mounts=True)
    report = await begin_shutdown(node, machine)
    calls = [("sync", node.volume_of("database")), ("unpublish", "database"), ("unstage", "database")]
    expected = [("exited", "database/main"), *calls, ("signal", "driver/main")]
    assert node.order(*expected) == expected and not report.problems and not node.times("unmount")


@pytest.mark.parametrize("call", ["csi.drivers", "csi.release", "volumes.csi_mounts"])
@pytest.mark.parametrize("fault", [hang, fail(CsiError("no"))], ids=["hangs", "fails"])
@in_virtual_time
async def test_driver_that_fails(node, machine, call, fault):
    """Our own unmount follows while the driver still runs, and the report isn't clean."""
    node.add_pod("database", None, csi=True)
    node.add_pod("driver", None, shares_mounts=True)
    node.faults[call] = fault
    report = await begin_shutdown(node, machine)
    assert node.when("unmount", node.volume_of("database")) <= node.when("signal", "driver/main") < 35
    assert [entry.topic for entry in report.problems] == [Topic.NOTE]


def add_token(node, pod, number):
    path = f"{KUBELET_ROOT}/pods/{pod}/volumes/kubernetes.io~projected/token"
    node.mounts.append(Mount(number, 1, f"0:{number}", "/", path, "tmpfs"))
    return path


@pytest.mark.parametrize("trigger", [Trigger.LOGIND, Trigger.DRAIN])
@in_virtual_time
async def test_before_a_power_off_systemd_is_made_to_notice_the_unmounts(node, machine, trigger):
    """It is given the last mount that went, but never a volume, whose umount may have a helper that hangs."""
    node.add_pod("web", None)
    node.add_pod("database", None, volume=True)
    node.frozen.add(node.volume_of("database"))
    tokens = [add_token(node, "web", 901), add_token(node, "database", 902)]
    await begin_shutdown(node, machine, trigger=trigger)
    assert node.when("unmount", tokens[0]) <= node.when("unmount", tokens[1]) < node.when("force")
    given = [path for _, what, path in node.history if what == "systemd unmounts"]
    assert given == ([tokens[1]] if trigger is Trigger.LOGIND else [])


@in_virtual_time
async def test_systemd_is_not_given_a_path_at_which_something_is_still_mounted(node, machine):
    node.add_pod("web", None)
    gone, covered = add_token(node, "web", 901), add_token(node, "other", 902)
    perform = machine.mounts.perform

    async def uncover_another(action, path):
        if path == covered and node.times("unmount", covered):
            await hang()
        await perform(action, path)
        if path == covered:
            node.mounts.append(Mount(903, 1, "0:903", "/", covered, "tmpfs"))

    machine.mounts.perform = uncover_another
    await begin_shutdown(node, machine)
    assert [path for _, what, path in node.history if what == "systemd unmounts"] == [gone]


@pytest.mark.parametrize("fault", [hang, fail(SystemdError("not loaded"))], ids=["silent", "up to date"])
@in_virtual_time
async def test_a_systemd_that_takes_no_notice_of_the_unmounts_is_no_fault(node, machine, fault):
    node.add_pod("web", None)
    token = add_token(node, "web", 901)
    node.faults["systemd.notice_unmounts"] = fault
    report = await begin_shutdown(node, machine)
    assert report.result is Result.CLEAN and node.elapsed < node.when("unmount", token) + 1
