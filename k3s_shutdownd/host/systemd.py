"""PID 1, through systemctl, which reaches it even while D-Bus is down."""

import contextlib
import math
import os
import re
import shutil
import socket
import subprocess
from dataclasses import dataclass
from pathlib import Path

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.errors import Error, SystemdError
from k3s_shutdownd.core.text import printable
from k3s_shutdownd.host.files import cause_of, replace_file
from k3s_shutdownd.host.services import PROPERTIES, ServiceUnit, parse_services, stop_settings_among
from k3s_shutdownd.host.waiting import in_thread, result_within

HOOK_UNIT = "k3s-shutdownd-hook.service"
ROOM_TO_RELOAD = 16 * 2**20
"""With less room in /run, systemd refuses a daemon-reload."""
_FINAL_TARGET = re.compile(r"\b(poweroff|reboot|halt|kexec|soft-reboot|exit)\.target\s+start\b")

_PINGS_PER_PERIOD = 3

_FLAGS = ("/run/reboot-required", "/run/reboot-needed")
"""Debian's, and SUSE's."""

SYSTEMD_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


@dataclass(frozen=True)
class UnitState:
    state: str
    main_pid: int
    has_job: bool = False

    @property
    def active(self) -> bool:
        return self.state == "active"

    @property
    def wanted(self) -> bool:
        """Running, starting, or between two crashes."""
        return self.state in ("active", "activating", "reloading")


class Systemd:
    async def is_stopping(self) -> bool:
        return (await self._show("SystemState")).get("SystemState") == "stopping"

    async def shutdown_action(self) -> str | None:
        match = _FINAL_TARGET.search(await self._run("list-jobs", "--no-legend", "--full"))
        return match[1] if match else None

    async def unit_state(self, unit: str) -> UnitState:
        values = await self._show("ActiveState,MainPID,Job", unit)
        return UnitState(values.get("ActiveState", ""), int(values.get("MainPID", 0)), bool(values.get("Job")))

    async def services(self, *patterns: str) -> list[ServiceUnit]:
        """A glob matches only the units that systemd has in memory. A plain name makes it load the unit."""
        return parse_services(await self._run("show", "--all", f"--property={','.join(PROPERTIES)}", "--", *patterns))

    async def ordered_after(self, unit: str) -> list[str]:
        return (await self._show("After", unit)).get("After", "").split()

    async def start(self, unit: str) -> None:
        await self._run("start", "--no-block", unit)

    async def stop(self, unit: str) -> None:
        await self._run("stop", "--no-block", unit)

    async def disable(self, unit: str) -> None:
        await self._run("disable", "--no-reload", unit)

    async def spare_children(self, unit: str) -> None:
        """Makes stopping it end its main process and do nothing else, until the next boot."""
        text = "# Written by k3s-shutdownd for a shutdown.\n[Service]\nKillMode=process\nExecStop=\nExecStopPost=\n"
        replace_file(_override_of(unit), text, mode=0o644)
        await self._run("daemon-reload", timeout=timeouts.SLOW_CALL)
        if left := stop_settings_among(await self._show("KillMode,ExecStop,ExecStopPost", unit)):
            raise SystemdError(f"a later drop-in sets {left[0]} again")

    async def restore_stop_settings(self, unit: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            _override_of(unit).unlink()
            await self._run("daemon-reload", timeout=timeouts.SLOW_CALL)

    async def arm_stop_hook(self) -> None:
        """The hook is ordered after k3s for the sake of stopping. At start it mustn't wait: k3s may never be ready."""
        await self._run("start", "--no-block", "--job-mode=ignore-dependencies", HOOK_UNIT)

    async def reload_logind(self) -> None:
        """A restart would end graphical sessions. Newer versions spell the option --kill-whom, and take this too."""
        await self._run("kill", "--signal=HUP", "--kill-who=main", "systemd-logind.service")

    async def power_off(self) -> None:
        # A UPS can't wait for block inhibitors or logged-in users. Delay locks still hold.
        await self._run("poweroff", "--ignore-inhibitors")

    async def reboot(self) -> None:
        await self._run("reboot")

    async def _show(self, properties: str, *unit: str) -> dict[str, str]:
        lines = (await self._run("show", f"--property={properties}", *unit)).splitlines()
        return {key: value for key, _, value in (line.partition("=") for line in lines)}

    async def _run(self, *arguments: str, timeout: float = timeouts.CALL) -> str:
        # In a thread, since starting a program reads a disk.
        argv = ["systemctl", "--no-pager", *arguments]
        run = in_thread(lambda: subprocess.run(argv, capture_output=True, timeout=timeout, check=False))
        silence = SystemdError(f"systemctl {arguments[0]} didn't answer within {timeout:g} s")
        try:
            done = await result_within(timeout, run, silence)
        except subprocess.TimeoutExpired:
            raise silence from None
        except OSError as error:
            raise SystemdError(f"can't run systemctl: {error.strerror}") from error
        if done.returncode:
            raise SystemdError(f"systemctl {arguments[0]}: {' '.join(done.stderr.decode(errors='replace').split())}")
        return done.stdout.decode(errors="replace")


def _override_of(unit: str) -> Path:
    """The last file by name wins, and a tilde sorts after all the rest of ASCII."""
    return Path(f"/run/systemd/system/{unit}.d/~k3s-shutdownd.conf")


class Notifier:
    def __init__(self) -> None:
        # Taken out of the environment, or containerd and the operator's hooks would speak in our name.
        address = os.environ.pop("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self.ping_interval = int(os.environ.pop("WATCHDOG_USEC", "0")) / 1e6 / _PINGS_PER_PERIOD or math.inf

    def ready(self) -> None:
        self._send("READY=1")

    def alive(self) -> None:
        self._send("WATCHDOG=1")

    def status(self, text: str) -> None:
        self._send(f"STATUS={printable(text)}")

    def _send(self, message: str) -> None:
        if self._address:
            with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                sender.sendto(message.encode(), socket.MSG_DONTWAIT, self._address)


def is_reboot_required() -> bool:
    if any(Path(flag).exists() for flag in _FLAGS):
        return True
    if not (program := shutil.which("needs-restarting")):
        return False
    try:
        done = subprocess.run([program, "--reboothint"], capture_output=True, timeout=timeouts.CHORE, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Error(f"can't tell whether a reboot is required: {cause_of(error, 'no answer')}") from error
    return done.returncode == 1 and b"Reboot is required" in done.stdout  # It exits with 1 when it fails, too.
