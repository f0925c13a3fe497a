"""One request's trouble affects one pod, and a slow API isn't a dead one."""

import asyncio

import pytest

from k3s_shutdownd.core.errors import ApiRefusedError, ApiUnavailableError, DisruptionBudgetError
from k3s_shutdownd.core.report import Outcome, Result, Topic
from k3s_shutdownd.store.checkpoint import Checkpoint
from k3s_shutdownd.store.run_files import DeadlineOverride
from tests.unit.fakes import begin_shutdown, fail, hang
from tests.unit.simulation import NEVER, outcomes
from tests.unit.virtual_time import in_virtual_time

DENIAL = ApiRefusedError(500, 'admission webhook "guard.test" denied the request')


def fail_first(times, error):
    errors = [error] * times
    return lambda: fail(errors.pop())() if errors else asyncio.sleep(0)


@pytest.mark.parametrize("deletion_too", [False, True])
@in_virtual_time
async def test_webhook_denies_one_pod(node, machine, deletion_too):
    node.add_pod("guarded", hook_takes=1)
    node.add_pod("later", priority=1)
    node.faults["api.evict"] = fail_first(1, DENIAL)
    node.faults["api.delete"] = fail_first(deletion_too, DENIAL)
    report = await begin_shutdown(node, machine)
    assert node.story("guarded") == ["hook", "signal", "exited"] and not node.object.ready
    assert (node.when("exited", "guarded/main") <= node.when("evict", "later")) is not deletion_too
    assert {(e.topic, e.subject, "guard.test" in e.detail) for e in report.problems} == {
        (Topic.NOTE, "default/guarded", True)
    }


@in_virtual_time
async def test_one_pod_whose_requests_always_fail(node, machine):
    node.add_pod("cursed")
    node.add_pod("later", priority=1)
    node.faults["api.evict"] = lambda: (
        fail(ApiUnavailableError("500"))() if not node.times("delete") else asyncio.sleep(0)
    )
    report = await begin_shutdown(node, machine)
    assert node.times("evict", "later") and [entry.subject for entry in report.problems] == ["default/cursed"]


@in_virtual_time
async def test_budget_that_names_a_time(node, machine):
    error = DisruptionBudgetError("still being processed", permanent=False)
    error.retry_after = 10
    node.add_pod("web")
    node.faults["api.evict"] = fail_first(1, error)
    await begin_shutdown(node, machine)
    assert node.when("evict", "web") == pytest.approx(10, abs=0.1)


@pytest.mark.parametrize("trouble", ["every answer takes 2 s", "election at first", "election midway"])
@in_virtual_time
async def test_slow_api(node, machine, trouble):
    start = 0.5 if "midway" in trouble else 0

    def delay():
        return 2 if "2 s" in trouble else start + 10 - node.elapsed if node.elapsed >= start else 0

    node.add_pod("web")
    node.add_pod("database", priority=1)
    node.add_pod("resident", None)
    node.api_shakes_hands, node.faults["api"] = True, lambda: asyncio.sleep(delay())
    report = await begin_shutdown(node, machine)
    assert report.result is Result.CLEAN and len(node.times("evict")) == 2
    assert node.object.cordoned and not node.object.ready and node.times("unready", "resident")


@pytest.mark.parametrize(("shakes_hands", "all_going", "wait"), [(False, False, 7), (True, False, 15), (True, True, 7)])
@in_virtual_time
async def test_api_that_never_answers(node, machine, shakes_hands, all_going, wait):
    """It is paid for once, and reported once."""
    node.add_pod("web")
    node.add_pod("database", priority=1)
    node.api_shakes_hands, node.faults["api"] = shakes_hands, hang
    Checkpoint(machine.paths).override_deadline(DeadlineOverride(cluster=all_going))
    report = await begin_shutdown(node, machine)
    assert node.when("signal", "web/main") == pytest.approx(wait, abs=0.5) and node.elapsed < wait + 4
    assert [entry.subject for entry in report.problems] == ["API"]


@pytest.mark.parametrize("retry_after", [0, 1, 8, 60])
@in_virtual_time
async def test_throttling_that_begins_midway(node, machine, retry_after):
    """The API is blamed, and not each request that met it."""
    error = ApiUnavailableError("429")
    error.retry_after = retry_after
    node.add_pod("web")
    node.add_pod("resident", None)
    node.api_shakes_hands = True
    asyncio.get_running_loop().call_later(0.5, node.faults.update, {"api": fail(error)})
    assert [entry.subject for entry in (await begin_shutdown(node, machine)).problems] == ["API"]


@pytest.mark.parametrize("request_", ["set_not_ready", "mark_disrupted", "delete"])
@pytest.mark.parametrize(("second_outage", "blamed"), [(14, []), (NEVER, ["API"])])
@in_virtual_time
async def test_request_that_meets_two_outages(node, machine, request_, second_outage, blamed):
    """Servers that stop in turn leave a quorum for a moment, which the request misses. It isn't blamed for that."""
    loop, outage = asyncio.get_running_loop(), {"api": fail(ApiUnavailableError("connection refused"))}

    def begin_outages():
        node.faults.update(outage, **{f"api.{request_}": outage["api"]})
        loop.call_later(8, node.faults.pop, "api")
        loop.call_later(9.5, node.faults.update, outage)
        loop.call_later(9.5 + second_outage, node.faults.clear)
        return outage["api"]()

    node.add_pod("web", exits_after=25)
    node.api_shakes_hands = True
    node.faults.update({f"api.{request_}": begin_outages, "api.evict": fail(DENIAL)})
    report = await begin_shutdown(node, machine)
    assert [entry.subject for entry in report.problems if "guard.test" not in entry.detail] == blamed
    assert node.story("web") == ["signal", "exited"]


@in_virtual_time
async def test_request_that_fails_while_others_are_served(node, machine):
    node.add_pod("web", exits_after=25)
    node.faults.update({"api.evict": fail(DENIAL), "api.delete": fail(ApiUnavailableError("500"))})
    report = await begin_shutdown(node, machine)
    assert node.when("signal", "web/main") == pytest.approx(20, abs=1.5)
    assert {entry.subject for entry in report.problems} == {"default/web"}


@in_virtual_time
async def test_late_fence(node, machine):
    """An API that was given up for dead still gets the cordon when it returns."""
    node.add_pod("web", exits_after=10)
    node.faults["api"] = fail(ApiUnavailableError("refused"))
    asyncio.get_running_loop().call_later(12, node.faults.clear)
    await begin_shutdown(node, machine)
    assert node.object.cordoned and not node.object.ready and node.times("unready", "web")


@pytest.mark.parametrize(("status", "times", "evicted"), [(409, 3, True), (403, 99, False)])
@in_virtual_time
async def test_refused_cordon(node, machine, status, times, evicted):
    """Without it pods could come straight back, but the rest can still be said."""
    node.add_pod("web")
    node.faults["api.patch_node"] = fail_first(times, ApiRefusedError(status, "no"))
    report = await begin_shutdown(node, machine)
    assert bool(node.times("evict")) is evicted is (report.result is Result.CLEAN) and not node.object.ready


@in_virtual_time
async def test_pod_that_hangs_in_post_start(node, machine):
    node.add_starting_pod("stuck", 0, NEVER, hook_takes=1)
    node.add_pod("later", priority=1)
    await asyncio.sleep(0.1)
    report = await begin_shutdown(node, machine)
    assert node.story("stuck") == ["started", "hook", "signal", "exited"]
    assert node.when("exited", "stuck/main") <= node.when("evict", "later") < 10
    assert outcomes(report) == {"stuck": Outcome.STOPPED, "later": Outcome.STOPPED} and not report.problems


@pytest.mark.parametrize("pace", [0.05, 0.4, 1.3])
@pytest.mark.parametrize("post_start_takes", [0, 1])
@in_virtual_time
async def test_pods_that_are_starting(node, machine, pace, post_start_takes):
    """Each has one entry, and each container that started gets its hook and its signal."""
    names = [f"pod{number}" for number in range(10)]
    for number, name in enumerate(names):
        node.add_starting_pod(name, number * pace, post_start_takes, hook_takes=0.2)
    report = await begin_shutdown(node, machine)
    entries = {entry.subject: entry for entry in report.about(Topic.POD)}
    assert len(entries) == len(report.about(Topic.POD)) == 10 and not report.problems
    for name in names:
        assert node.story(name) in ([], ["started", "hook", "signal", "exited"])
        assert entries[f"default/{name}"].detail.endswith("main exited with 0") is bool(node.story(name))
