"""What is meant to run for good says so when it ends, and begins again."""

import asyncio

import pytest
import structlog

from k3s_shutdownd.core.errors import MountError, StoreError
from k3s_shutdownd.core.report import Result
from k3s_shutdownd.host.logind import Logind
from k3s_shutdownd.host.mounts import Mounts
from k3s_shutdownd.host.tasks import Tasks
from k3s_shutdownd.host.waiting import now
from k3s_shutdownd.kube.informer import Informer
from tests.unit.fakes import begin_shutdown, fail, hang
from tests.unit.virtual_time import in_virtual_time


def errors_in(logs):
    return [entry["event"] for entry in logs if entry["log_level"] == "error"]


@pytest.mark.parametrize("ending", [fail(KeyError("port")), lambda: asyncio.sleep(0)], ids=["fails", "returns"])
@in_virtual_time
async def test_a_task_that_ends_is_reported_and_begun_again_ever_more_slowly(ending):
    begun, failures = [], []

    async def work():
        begun.append(now())
        await ending()

    Tasks(failures.append).keep_running(work)
    await asyncio.sleep(600)
    assert 10 < len(begun) == len(failures) < 40 and begun[1] - begun[0] < 1


@in_virtual_time
async def test_an_informer_that_meets_a_bug_is_no_longer_fresh_and_lists_again():
    listings = []

    async def follow():
        listings.append(now())
        yield {"uid": len(listings)}
        await asyncio.sleep(5)
        await (fail(KeyError("spec")) if len(listings) == 1 else hang)()

    informer = Informer(follow, {})
    with structlog.testing.capture_logs() as logs:
        informer.restart()
        await informer.until(lambda: informer.problem)
        assert not informer.fresh and "KeyError" in informer.problem
        await informer.until(lambda: informer.fresh)
    assert informer.items == {"uid": 2} and len(errors_in(logs)) == 1


@in_virtual_time
async def test_saving_goes_on_after_a_failure(node, machine):
    node.add_pod("slow", exits_after=20)
    save, errors = machine.reports.save, [StoreError("no space left")] * 2

    def save_unless_full(report):
        if errors:
            raise errors.pop()
        save(report)

    machine.reports.save = save_unless_full
    with structlog.testing.capture_logs() as logs:
        begin_shutdown(node, machine)
        await asyncio.sleep(10)
    assert [report.result for report in machine.reports.saved.values()] == [Result.UNFINISHED]
    assert sum("journal only" in entry["event"] for entry in logs) == 1


async def test_a_bug_in_the_watch_on_the_bus_makes_the_daemon_take_a_new_lock():
    class Bus:
        wait_for_disconnect = staticmethod(fail(KeyError("serial")))

    logind = Logind()
    with structlog.testing.capture_logs() as logs:
        await logind._await_disconnection(Bus())
    assert logind.news.is_set() and len(errors_in(logs)) == 1


async def test_a_garbled_answer_fails_the_unmounts_under_way(monkeypatch):
    monkeypatch.setattr("k3s_shutdownd.host.mounts._CHILD_PROGRAM", "input(); print('garbled', flush=True); input()")
    with pytest.raises(MountError, match="died"):
        await asyncio.wait_for(Mounts().perform("sync", "/nowhere"), 30)
