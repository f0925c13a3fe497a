"""On a node that is starved of processor time, the daemon mustn't spend what there is on itself."""

import asyncio
from unittest.mock import AsyncMock, Mock

import pytest

import k3s_shutdownd.daemon.service  # noqa: F401 - it declares every schema that a shutdown uses
from k3s_shutdownd.core import schema
from k3s_shutdownd.core.config import Config
from k3s_shutdownd.core.report import Topic, Trigger
from k3s_shutdownd.host.deadline import Deadline
from k3s_shutdownd.host.waiting import now, pause_while_busy
from k3s_shutdownd.node.facts import Questions
from k3s_shutdownd.plan.timing import Timetable
from k3s_shutdownd.shutdown.recorder import Observer
from k3s_shutdownd.shutdown.run import Request, run_shutdown
from tests.unit.fakes import begin_shutdown, hang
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


def slowed(call, seconds):
    async def slow(*arguments):
        await asyncio.sleep(seconds)
        return await call(*arguments)

    return slow


@pytest.mark.parametrize(("pod_arrives", "takes"), [(False, 3), (True, 6)])
@in_virtual_time
async def test_the_inventory_is_taken_during_the_cordon_and_again_if_a_pod_arrives(node, machine, pod_arrives, takes):
    node.add_pod("web", "DaemonSet")
    view = machine.live_view()
    view.follow_this_node()
    await view.until_fresh()
    machine.api.patch_node, machine.cri.pods = slowed(machine.api.patch_node, 3), slowed(machine.cri.pods, 3)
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
    machine.cri.pods, machine.cri.stop_container = slowed(machine.cri.pods, 3), slowed(machine.cri.stop_container, 3)
    await begin_shutdown(node, machine, limit=limit)
    assert node.story("web") == ["hook", "signal", "exited"]


@pytest.mark.parametrize("scan_takes", [2, NEVER])
@in_virtual_time
async def test_a_mount_that_is_left_is_named_however_slow_the_scans_become(node, machine, scan_takes):
    node.add_pod("writer", None, volume=True)
    node.faults = {"mounts.perform": hang}

    async def slow_down_scans():
        machine.processes.scan = slowed(machine.processes.scan, scan_takes)

    node.faults["containerd.pods_on_file"] = slow_down_scans  # The clean-up begins with that call.
    report = await begin_shutdown(node, machine, limit=40)
    assert [(each.subject, each.outcome) for each in report.about(Topic.MOUNT)] == [(node.volume_of("writer"), "left")]


def test_no_code_is_generated_once_the_schemas_are_prepared(monkeypatch):
    schema.prepare_schemas()
    schema._converter._unstructure_func.clear_cache()  # cattrs does so at each new kind of collection.
    monkeypatch.setattr(schema, "make_dict_unstructure_fn", generator := Mock())
    assert report_numbered(1).to_json()["action"] == "reboot"
    generator.assert_not_called()
