"""On a node that is starved of processor time, the daemon mustn't spend what there is on itself."""

import asyncio
import os
from dataclasses import replace
from unittest.mock import AsyncMock, Mock

import pytest

import k3s_shutdownd.daemon.service  # noqa: F401 - it declares every schema that a shutdown uses
from k3s_shutdownd.core import schema
from k3s_shutdownd.core.config import Config
from k3s_shutdownd.core.errors import SystemdError
from k3s_shutdownd.core.report import Topic, Trigger
from k3s_shutdownd.daemon.reboots import follow_updates
from k3s_shutdownd.daemon.state import State
from k3s_shutdownd.host.deadline import Deadline
from k3s_shutdownd.host.procfs import all_processes, identify
from k3s_shutdownd.host.systemd import UnitState
from k3s_shutdownd.host.waiting import now, pause_while_busy
from k3s_shutdownd.node.facts import Questions, state_of_k3s
from k3s_shutdownd.plan.timing import Timetable
from k3s_shutdownd.shutdown.recorder import Observer
from k3s_shutdownd.shutdown.run import Request, run_shutdown
from tests.unit.fakes import begin_shutdown, fail, hang
from tests.unit.samples import report_numbered
from tests.unit.simulation import NEVER
from tests.unit.virtual_time import in_virtual_time


def make_timers_late(seconds):
    """They are so while each turn of the event loop has much to do."""
    loop, until = asyncio.get_running_loop(), now() + seconds
    call_later = loop.call_later
    loop.call_later = lambda delay, *rest: call_later(delay + (0.3 if now() < until else 0), *rest)


@pytest.mark.parametrize(("busy_for", "pause"), [(0, 0.5), (0.1, 1.3), (1, 2.1), (100, 3.8)])
@in_virtual_time
async def test_a_chore_waits_while_the_loop_is_behind_but_not_for_good(busy_for, pause):
    make_timers_late(busy_for)
    began = now()
    await pause_while_busy(0.5)
    assert now() - began == pytest.approx(pause)


@in_virtual_time
async def test_a_question_is_not_begun_once_its_time_is_up():
    questions, question = Questions(Deadline.of(Timetable(Config(), trigger=now())).within(0)), AsyncMock()
    assert await questions.ask("the nodes", question) is None
    question.assert_not_called()
    assert questions.unknowns == ["the nodes are unknown (no answer in time)"]


def taking(seconds):
    return lambda: asyncio.sleep(seconds)


@pytest.mark.parametrize(("pod_arrives", "takes"), [(False, 3), (True, 6)])
@in_virtual_time
async def test_the_inventory_is_taken_during_the_cordon_and_again_if_a_pod_arrives(node, machine, pod_arrives, takes):
    node.add_pod("web", "DaemonSet")
    node.add_pod("agent", "DaemonSet")
    view = machine.live_view()
    view.follow_this_node()
    await view.until_fresh()
    view.pods.items = dict(reversed(view.pods.items.items()))  # A watch and a list have them in different orders.
    node.faults = {"api.patch_node": taking(3), "cri.pods": taking(3)}
    node.start()
    if pod_arrives:
        asyncio.get_running_loop().call_later(2, node.add_pod, "late")
    await run_shutdown(Request(Trigger.LOGIND, "poweroff", now()), machine, Config(), view, Observer())
    assert node.times("not ready")[0] == pytest.approx(takes, abs=0.3)
    assert bool(node.times("evict", "late")) == pod_arrives


@pytest.mark.parametrize("limit", range(36, 64, 4))
@in_virtual_time
async def test_a_slow_runtime_has_time_for_the_signal_after_a_hook_that_hangs(node, machine, limit):
    node.add_pod("web", None, grace=600, hook_takes=NEVER, exits_after=0.1)
    node.faults = {"cri.pods": taking(3), "cri.stop_container": taking(3)}
    await begin_shutdown(node, machine, limit=limit)
    assert node.story("web") == ["hook", "signal", "exited"]


@pytest.mark.parametrize("scan_takes", [2, NEVER])
@in_virtual_time
async def test_a_mount_that_is_left_is_named_however_slow_the_scans_become(node, machine, scan_takes):
    node.add_pod("writer", None, volume=True)
    node.faults = {"mounts.perform": hang}

    async def slow_down_scans():
        node.faults["processes.scan"] = taking(scan_takes)

    node.faults["containerd.pods_on_file"] = slow_down_scans  # The clean-up begins with that call.
    report = await begin_shutdown(node, machine, limit=40)
    assert [(each.subject, each.outcome) for each in report.about(Topic.MOUNT)] == [(node.volume_of("writer"), "left")]


def starve(node):
    """These are the times of a node in QEMU beside busy loops."""
    seconds = {"cri.pods": 3, "processes.scan": 1, "containerd.start": 16, "systemd": 3, "api": 2, "proxy": 2}
    node.faults = {call: taking(each) for call, each in seconds.items()}


@pytest.mark.parametrize(("limit", "has_hook"), [(30, False), (40, False), (100, True), (150, True)])
@in_virtual_time
async def test_containerd_is_started_only_if_it_can_be_up_in_time(node, machine, limit, has_hook):
    node.add_pod("writer", None, hook_takes=1, exits_after=2, volume=True)
    node.add_pod("agent", "DaemonSet", exits_after=0.5, priority=1000)
    starve(node)
    report = await begin_shutdown(node, machine, limit=limit)
    assert node.story("writer") == [*(["hook"] if has_hook else []), "signal", "exited"]
    assert node.story("agent")[-2:] == ["signal", "exited"]
    events = [("paused", "containerd"), ("signal", "writer/main")]
    assert node.order(*events) == events
    assert {each.outcome for each in report.about(Topic.MOUNT)} == {"unmounted"}
    assert ("too slow to start containerd" in str(report.problems)) != has_hook


@pytest.mark.parametrize("cause", ["starved", "silent runtime"])
@in_virtual_time
async def test_pods_that_no_inventory_has_seen_in_time_are_left_to_systemd(node, machine, cause):
    node.add_pod("writer", None, volume=True)
    node.add_pod("db", "StatefulSet", csi=True)
    if cause == "starved":
        starve(node)
    node.faults["cri.pods"] = taking(5)
    mounts = list(node.mounts)
    report = await begin_shutdown(node, machine, limit=5)
    await asyncio.sleep(1)
    assert {name for name, each in node.programs.items() if each.is_doomed} <= {"k3s", "containerd"}
    assert node.mounts == mounts
    assert {each.outcome for each in report.about(Topic.MOUNT)} == {"left"}
    assert report.result == "unclean"


@in_virtual_time
async def test_a_container_that_starts_after_the_last_inventory_is_left_to_systemd(node, machine):
    node.add_pod("slow", None, exits_after=10)
    asyncio.get_running_loop().call_later(8, node.add_pod, "late", None)
    report = await begin_shutdown(node, machine)
    await asyncio.sleep(1)
    assert (node.story("slow"), node.story("late")) == (["signal", "exited"], [])
    assert not node.programs["shim of late"].is_doomed
    assert [str(each) for each in report.problems] == [
        "Clean-up: left to systemd, since no stop signal has reached default/late"
    ]


@in_virtual_time
async def test_a_pod_is_signalled_directly_while_its_runtime_is_paused(node, machine):
    node.add_pod("web", None, exits_after=0.1)

    async def hang_while_paused():
        if node.times("paused") and node.k3s.code is None:
            await hang()

    node.k3s.exits_after = NEVER
    # A slow daemon-reload uses up most of the wait for containerd, and the wait for k3s's exit outlasts the rest.
    machine.installation = replace(machine.installation, killing_lines=("KillMode= at /unit:2",))
    node.faults = {"systemd.spare_children": taking(5.5), "systemd.stop": hang, "cri": hang_while_paused}
    await begin_shutdown(node, machine, limit=14)
    assert node.when("paused") < node.when("signal", "web/main") < node.when("killed", "k3s")
    assert node.story("web") == ["signal", "exited"]


@in_virtual_time
async def test_k3s_has_gone_before_anything_is_unmounted_however_soon_the_pods_exit(node, machine):
    node.add_pod("writer", None, exits_after=0.1, volume=True)
    starve(node)
    await begin_shutdown(node, machine, limit=40)
    assert node.when("exited", "writer/main") < node.when("exited", "k3s") <= node.times("unmount")[0]


@in_virtual_time
async def test_systemd_isn_t_asked_about_a_k3s_that_is_known_to_run(node, machine):
    node.add_pod("web", exits_after=1)
    machine.installation = replace(machine.installation, main_process=node.k3s.process)
    node.faults = {"systemd.unit_state": hang, "systemd.is_stopping": fail(SystemdError("no answer"))}
    report = await begin_shutdown(node, machine)
    assert node.when("evict", "web") < node.when("stop", "k3s") and report.result == "clean"


@in_virtual_time
async def test_systemd_is_asked_once_that_k3s_has_gone(node, machine):
    found = replace(machine.installation, main_process=node.k3s.process)
    node.end(node.k3s)
    assert not (await state_of_k3s(found, machine.systemd, machine.processes)).active


@in_virtual_time
async def test_a_hook_that_has_no_time_is_not_begun_and_is_on_the_record(node, machine):
    node.add_pod("web", None, grace=600, hook_takes=1, exits_after=0.1)
    node.faults = {"cri.pods": taking(3)}
    report = await begin_shutdown(node, machine, limit=12)
    assert node.story("web") == ["signal", "exited"]
    assert [each.detail for each in report.about(Topic.HOOK)] == ["no time was left for it"]


@in_virtual_time
async def test_a_chore_rests_during_a_shutdown(machine, monkeypatch):
    monkeypatch.setattr("k3s_shutdownd.daemon.reboots.needs_restarting", lambda: None)
    state, systemd = State(machine.paths, Mock()), AsyncMock()
    systemd.unit_state.return_value = UnitState("inactive", 0)
    state.between_shutdowns.clear()
    chore = asyncio.ensure_future(follow_updates(systemd, state))
    await asyncio.sleep(100)
    systemd.unit_state.assert_not_called()
    state.between_shutdowns.set()
    await asyncio.sleep(1)
    systemd.unit_state.assert_called_once()
    chore.cancel()


def test_a_scan_misses_no_process():
    def looking_at_each():
        return {each for name in os.listdir("/proc") if name.isdigit() and (each := identify(int(name)))}  # noqa: PTH208

    before, scan, after = looking_at_each(), set(all_processes()), looking_at_each()
    assert identify(os.getpid()) in before & after <= scan


def test_no_code_is_generated_once_the_schemas_are_prepared(monkeypatch):
    schema.prepare_schemas()
    schema._converter._unstructure_func.clear_cache()  # cattrs does so at each new kind of collection.
    monkeypatch.setattr(schema, "make_dict_unstructure_fn", generator := Mock())
    assert report_numbered(1).to_json()["action"] == "reboot"
    generator.assert_not_called()
