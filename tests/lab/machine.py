"""A machine that runs systemd in namespaces: its power switch, and a shell inside it."""

from __future__ import annotations

import contextlib
import os
import shlex
import signal
import subprocess
import uuid
from pathlib import Path

from . import cgroups
from .disk import Disk
from .janitor import Janitor, destroy
from .network import Netns
from .system import now, run, wait

NAMESPACES = {"mount": "mnt", "pid": "pid", "net": "net", "uts": "uts", "ipc": "ipc", "cgroup": "cgroup"}
ENVIRONMENT = ("PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin", "HOME=/root", "LANG=C.UTF-8")


class Script(subprocess.Popen):
    def send_signal(self, sig: int) -> None:
        """Signals the script rather than nsenter, which must live to reap it: a zombie keeps a node from going off."""
        if self.poll() is None:
            with contextlib.suppress(OSError):
                for child in _children(self.pid):
                    return os.kill(child, sig)
            super().send_signal(sig)
        return None


def _children(pid: int) -> list[int]:
    return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


class Machine:
    def __init__(self, name: str, disk: Disk, netns: Netns, groups: list[Path], janitor: Janitor) -> None:
        self.name, self.disk, self.netns = name, disk, netns
        self.boot_id = ""  # of the current or the last boot
        self._groups, self._janitor = groups, janitor
        self._process: subprocess.Popen[bytes] | None = None
        self._scripts: list[Script] = []
        # /proc/<PID 1 of the node>, held open: unlike the number, it can't come to mean another process
        self._init = -1

    @property
    def is_on(self) -> bool:
        return self._process is not None and self._process.poll() is None

    @property
    def proc(self) -> Path:
        """The /proc directory of the node's systemd. Every way into the node leads through here."""
        if not self.is_on or self._init < 0:
            raise RuntimeError(f"{self.name} is not running")
        return Path(f"/proc/{os.getpid()}/fd/{self._init}")

    @property
    def processor_seconds(self) -> float:
        """Used since the last boot, by everything on the machine."""
        for group in self._groups:
            if (group / "cpuacct.usage").exists():
                return int((group / "cpuacct.usage").read_text()) / 1e9
        return int((self._groups[0] / "cpu.stat").read_text().split()[1]) / 1e6

    @property
    def console(self) -> str:
        return (self.disk.dir / "console.log").read_text()

    def confine(self, core: int) -> None:
        """To one of the host's cores, until the next boot."""
        for group in self._groups:
            cgroups.confine(group, core)

    def boot(self) -> None:
        """Returns when logind answers."""
        if self.is_on:
            raise RuntimeError(f"{self.name} is already running")
        self.cut_power()
        for group in self._groups:
            cgroups.create(group)
        self.boot_id = str(uuid.uuid4())
        settings = {
            "PATH": os.environ["PATH"] + ":/usr/sbin:/usr/bin",
            "NAME": self.name,
            "BOOT_ID": self.boot_id,
            "DIR": str(self.disk.dir),
            "LAYERS": ":".join(map(str, self.disk.layers)),
            "BINDS": "\n".join(f"{source}:{target}" for target, source in self.disk.binds.items()),
            "CGROUPS": "\n".join(map(str, self._groups)),
            "NETNS": self.netns.path,
            "JANITOR": str(self._janitor.pipe),
        }
        with (self.disk.dir / "boot.log").open("w") as log:
            self._process = subprocess.Popen(
                ["bash", Path(__file__).with_name("boot.sh")],
                env=settings,
                pass_fds=[self._janitor.pipe],
                start_new_session=True,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self._init = os.open(wait(self._find_systemd, 30, f"systemd on {self.name}", 0.02), os.O_RDONLY)
        wait((self.proc / "root/run/dbus/system_bus_socket").exists, 60, f"D-Bus on {self.name}", 0.02)
        ping = "busctl call org.freedesktop.login1 / org.freedesktop.DBus.Peer Ping && echo answers"
        wait(lambda: "answers" in self.sh(ping, check=False), 60, f"logind on {self.name}")

    def _find_systemd(self) -> Path | None:
        if not self.is_on:
            raise RuntimeError(f"{self.name} did not boot: {(self.disk.dir / 'boot.log').read_text()}")
        with contextlib.suppress(OSError):
            for child in _children(self._process.pid):
                if Path(f"/proc/{child}/comm").read_text() == "systemd\n":
                    return Path(f"/proc/{child}")
        return None

    def _enter(self, script: str) -> list[str]:
        return [*self.entrance, script]

    @property
    def entrance(self) -> list[str]:
        """A command that runs its next argument as a script inside the node, and fails once that has gone off."""
        options = [f"--{option}={self.proc}/ns/{name}" for option, name in NAMESPACES.items()]
        # nsenter forks, and would leave the script running when it is killed.
        return [
            "nsenter",
            *options,
            "/usr/bin/env",
            "-i",
            *ENVIRONMENT,
            "setpriv",
            "--pdeathsig=KILL",
            "bash",
            "-c",
        ]

    def sh(self, script: str, check: bool = True, timeout: float = 300) -> str:
        """Runs a script inside the node, and refuses if the node is off."""
        return run(*self._enter(script), check=check, timeout=timeout)

    def spawn(self, script: str) -> subprocess.Popen[str]:
        """Starts a script inside the node, with stdout and stderr on one text pipe. It ends with the node."""
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self._scripts.append(Script(self._enter(script), text=True, **pipes))
        return self._scripts[-1]

    def path(self, path: str) -> Path:
        """Where a file that the node has written lies on the host. To write one, use `put`."""
        return self.disk.path(path)

    def put(self, path: str, body: str | bytes, mode: int = 0o644) -> None:
        data = body.encode() if isinstance(body, str) else body
        if not self.is_on:
            return self.disk.put(path, data, mode)
        script = f"install -D -m {mode:o} /dev/stdin {shlex.quote('/' + path.lstrip('/'))}"
        subprocess.run(self._enter(script), input=data, check=True, timeout=60)
        return None

    def read(self, path: str) -> str:
        if not self.is_on:
            return self.disk.read(path).decode()
        try:
            return self.sh(f"cat {shlex.quote('/' + path.lstrip('/'))}")
        except RuntimeError as error:
            raise FileNotFoundError(path) from error

    def poweroff(self, command: str = "systemctl poweroff", timeout: float = 400) -> float:
        """Returns the seconds from the command until the node is off. After `reboot` it stays off, too."""
        started = now()
        self.sh(command, check=False, timeout=timeout)
        self.wait_off(timeout)
        return now() - started

    def wait_off(self, timeout: float = 400) -> None:
        def is_off() -> bool:
            # systemd's last sweep pauses every process. nsenter pauses with its script, and nobody else would wake it.
            self._scripts = [script for script in self._scripts if script.poll() is None]
            for script in self._scripts:
                os.kill(script.pid, signal.SIGCONT)
            return not self.is_on

        wait(is_off, timeout, f"power-off of {self.name}", 0.02)

    def cut_power(self) -> None:
        if self.is_on and self._init >= 0:
            self._process.kill()  # `unshare --kill-child` passes it on to PID 1, which takes all the others along
        destroy(self._groups)
        if self._process:
            self._process.wait()
        if self._init >= 0:
            os.close(self._init)
            self._init = -1
