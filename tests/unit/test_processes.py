import asyncio
import os
import re
import shutil
import signal
import subprocess
from collections.abc import Iterator
from pathlib import Path

import pytest

from k3s_shutdownd.core.processes import Process, k3s_and_runtimes, leaders, owners_in
from k3s_shutdownd.host.processes import Processes
from k3s_shutdownd.host.procfs import holds, identify, is_alive


@pytest.fixture
def child(tmp_path: Path) -> Iterator[subprocess.Popen[bytes]]:
    """A `cat` under a name that imitates the fields of /proc/pid/stat."""
    program = tmp_path / "a) Z 1 (b"
    program.symlink_to(shutil.which("cat"))
    (tmp_path / "volume").mkdir()
    with subprocess.Popen(
        ["cat"], executable=program, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=tmp_path / "volume", bufsize=0
    ) as started:
        started.stdin.write(b"x")
        started.stdout.read(1)
        yield started


def test_identity(child: subprocess.Popen[bytes]) -> None:
    """A process's name can't confuse its other fields."""
    process = identify(child.pid)
    assert (process.name, process.parent) == ("a) Z 1 (b", os.getpid())


@pytest.mark.parametrize("lacking", [None, "os.pidfd_open", "signal.pidfd_send_signal"])
async def test_signal_and_wait(child: subprocess.Popen[bytes], lacking, monkeypatch) -> None:
    """The wait ends when the process exits, even while it is a zombie, and in a Python without pidfds too."""
    if lacking:
        monkeypatch.delattr(lacking, raising=False)
    process = identify(child.pid)
    waiting = asyncio.ensure_future(Processes().exited([process]))
    await asyncio.sleep(0)
    assert not waiting.done()
    Processes().signal(process, signal.SIGTERM)
    await asyncio.wait_for(waiting, 30)
    assert not is_alive(process) and child.wait() == -signal.SIGTERM


async def test_reused_pid(child: subprocess.Popen[bytes]) -> None:
    """A process that has taken over a pid is neither signalled nor waited for."""
    predecessor = Process(child.pid, identify(child.pid).started - 1)
    Processes().signal(predecessor, signal.SIGKILL)
    await asyncio.wait_for(Processes().exited([predecessor]), 30)
    child.stdin.close()
    assert child.wait() == 0


@pytest.mark.parametrize(("script", "code"), [("exit 3", 3), ("kill -TERM $$", 143)])
async def test_exit_code(script: str, code: int) -> None:
    """It is told once the parent has reaped the process, by a kernel that can."""
    shell = await asyncio.create_subprocess_shell(f"read _; {script}", stdin=subprocess.PIPE)
    watch = asyncio.ensure_future(Processes().exit_code(identify(shell.pid)))
    await asyncio.sleep(0)
    await shell.communicate(b"\n")
    kernel = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    is_told = kernel >= (6, 15) and hasattr(os, "pidfd_open")
    assert await asyncio.wait_for(watch, 30) in ([code] if is_told else [code, None])


@pytest.mark.parametrize("leads", [True, False])
def test_niceness(leads: bool) -> None:
    """Only a process that leads its own group is touched, and not one that has taken over its pid."""
    ours = os.getpriority(os.PRIO_PROCESS, 0)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=leads) as cat:
        process = identify(cat.pid)
        assert Processes().set_niceness(Process(cat.pid, process.started - 1), 19) is None
        assert Processes().set_niceness(process, 19) == (ours if leads else None)
        assert os.getpriority(os.PRIO_PROCESS, cat.pid) == (19 if leads else ours)


def test_holding(child: subprocess.Popen[bytes], tmp_path: Path) -> None:
    """A process holds the directory that it works in, but not one whose name begins alike."""
    assert [holds(identify(child.pid), str(tmp_path / name)) for name in ("volume", "vol")] == [True, False]


UID, ID = "0b6d1c1e-7a52-4c0e-9d55-3f1f6f1f2a10", "ab" * 32


@pytest.mark.parametrize(
    ("cgroup", "owners"),
    [
        (f"0::/kubepods/burstable/pod{UID}/{ID}", {UID, ID}),
        (f"0::/kubepods.slice/kubepods-pod{UID.replace('-', '_')}.slice/cri-containerd-{ID}.scope", {UID, ID}),
        ("0::/system.slice/podman.service", set()),
    ],
)
def test_owners(cgroup: str, owners: set[str]) -> None:
    """Both cgroup drivers' paths give the pod and the container."""
    assert owners_in(cgroup) == owners


def test_leaders() -> None:
    """A container's main process comes before one that was started in it later, and their children don't count."""
    first, its_child, executed = Process(900, 1, parent=5), Process(901, 2, parent=900), Process(10, 3, parent=5)
    assert leaders([executed, its_child, first]) == (first, executed)


@pytest.mark.parametrize(("parent", "k3s"), [(10, [10]), (11, [11, 10])], ids=["plain", "forked by --log"])
def test_k3s_and_runtimes(parent: int, k3s: list[int]) -> None:
    """k3s is the unit's main process and whichever child of it runs containerd; another containerd isn't its."""
    main, ours = Process(10, 0, "k3s", 1), Process(20, 0, "containerd", parent)
    others = [Process(11, 0, "exe", 10), Process(12, 0, "iptables", 10), Process(30, 0, "containerd", 1)]
    found, runtimes = k3s_and_runtimes(main, [main, ours, *others])
    assert ([process.pid for process in found], runtimes) == (k3s, [ours])


@pytest.mark.parametrize("has_containerd", [True, False])
def test_k3s_is_found_behind_any_wrapper(has_containerd: bool) -> None:
    shell, sudo, k3s = Process(10, 0, "sh", 1), Process(11, 0, "sudo", 10), Process(12, 0, "k3s-agent", 11)
    runtimes = [Process(13, 0, "containerd", 12)] * has_containerd
    nested = [Process(14, 0, "containerd-shim", 13), Process(15, 0, "k3s-server", 14)]
    assert k3s_and_runtimes(shell, [shell, sudo, k3s, *runtimes, *nested]) == ([k3s, shell], runtimes)
