"""A disk may stall, so only threads may touch one."""

import asyncio
import contextlib
import sys
import threading

import pytest

from k3s_shutdownd.core.errors import ApiUnavailableError
from k3s_shutdownd.daemon.state import State
from k3s_shutdownd.host.children import Hooks
from k3s_shutdownd.host.mounts import Mounts
from k3s_shutdownd.host.systemd import Notifier
from k3s_shutdownd.kube.transport import Transport
from k3s_shutdownd.store.reports import Reports
from tests.unit.fakes import begin_shutdown
from tests.unit.samples import report_numbered

_watchers = []
sys.addaudithook(lambda event, arguments: [watch(event, arguments) for watch in _watchers])


@pytest.fixture
def touched(paths):
    """The programs started and the test's files read during the block, each with whether the loop's thread did it."""
    seen = {}

    def watch(event, arguments):
        name = str(arguments[0]) if event in ("open", "os.listdir", "os.scandir", "subprocess.Popen") else ""
        if event == "subprocess.Popen" or (
            name.startswith(str(paths.config.parent)) and str(paths.runtime) not in name
        ):
            seen[name] = seen.get(name) or threading.current_thread() is threading.main_thread()

    @contextlib.contextmanager
    def watching():
        _watchers.append(watch)
        try:
            yield seen
        finally:
            _watchers.clear()

    return watching


async def test_daemon(paths, touched):
    paths.config.write_text(f"metricsDirectory: {paths.config.parent}/metrics")
    Reports(paths).save(report_numbered(1))
    state = State(paths, Notifier())
    with touched() as seen:
        await state.load_config()
        await state.announce_last_shutdown()
        state.publish()
        await state.write_metrics()
    assert len(seen) >= 3 and not any(seen.values())


async def test_credentials(paths, touched):
    (kubeconfig := paths.config.parent / "kubeconfig").write_text("{}")
    with touched() as seen, pytest.raises(ApiUnavailableError):
        await Transport(kubeconfig).request("GET", "/")
    assert seen == {str(kubeconfig): False}


async def test_programs(touched):
    with touched() as seen, contextlib.closing(Mounts()) as mounts:
        await asyncio.gather(Hooks().run(["true"], {}), mounts.prepare())
    assert seen == {"true": False, sys.executable: False}


async def test_shutdown(node, machine, paths, touched):
    node.add_pod("web", exits_after=0)
    node.k3s.exits_after, machine.reports = 0, Reports(paths)
    with touched() as seen:
        await begin_shutdown(node, machine)
    assert seen and not any(seen.values())
