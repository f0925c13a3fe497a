"""A runtime that takes a request and doesn't act on it mustn't cost a container its signal."""

import asyncio

import pytest

from k3s_shutdownd.core.errors import CriError
from tests.unit.fakes import begin_shutdown, hang
from tests.unit.virtual_time import in_virtual_time


@pytest.mark.parametrize("grace", [5, 10, 30, 1800])
@pytest.mark.parametrize("hook_takes", [None, 0.1])
@in_virtual_time
async def test_a_container_gets_term_in_good_time(node, machine, grace, hook_takes):
    node.add_pod("db", None, grace=grace, hook_takes=hook_takes, exits_after=min(grace / 4, 20))
    node.faults = dict.fromkeys(["cri.execute", "cri.stop_container", "cri.ping_shim"], hang)
    report = await begin_shutdown(node, machine)
    assert node.story("db") == ["signal", "exited"]
    assert "the runtime has stopped answering" in str(report.problems)


@in_virtual_time
async def test_a_request_that_is_slow_to_fail_is_followed_by_term(node, machine):
    async def fail_slowly():
        await asyncio.sleep(1)
        raise CriError("runc didn't start")

    node.add_pod("db", None, exits_after=3)
    node.faults = {"cri.stop_container": fail_slowly}
    report = await begin_shutdown(node, machine)
    assert node.story("db") == ["signal", "exited"]
    assert "runc didn't start" in str(report.problems)


@pytest.mark.parametrize("answer_takes", [0, 4])
@in_virtual_time
async def test_a_slow_container_keeps_its_hook_and_gets_one_signal(node, machine, answer_takes):
    node.add_pod("db", None, grace=60, hook_takes=25, exits_after=30)
    node.faults = {"cri.ping_shim": lambda: asyncio.sleep(answer_takes)}
    report = await begin_shutdown(node, machine)
    assert node.story("db") == ["hook", "signal", "exited"]
    assert report.result == "clean"
