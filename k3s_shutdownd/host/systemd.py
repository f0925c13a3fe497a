"""This module speaks to PID 1 through systemctl, which reaches it even while D-Bus is down."""

import contextlib
import math
import os
import re
import socket
import subprocess
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.errors import SystemdError
from k3s_shutdownd.core.text import printable
from k3s_shutdownd.host.files import replace_file
from k3s_shutdownd.host.waiting import in_thread, result_within

HOOK_UNIT = "k3s-shutdownd-hook.service"
REBOOT_TIMER = "k3s-shutdownd-reboot.timer"
ROOM_TO_RELOAD = 16 * 2**20
"""With less room in /run, systemd refuses a daemon-reload."""
_FINAL_TARGET = re.compile(r"\b(poweroff|reboot|halt|kexec|soft-reboot|exit)\.target\s+start\b")

_PINGS_PER_PERIOD = 3

SYSTEMD_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

PROPERTIES = (
    *("Id", "LoadState", "ActiveState", "MainPID", "UnitFileState", "Type"),
    *("ExecStartEx", "Environment", "EnvironmentFiles", "UnsetEnvironment", "WorkingDirectory"),
    *("KillMode", "ExecStop", "ExecStopPost", "FragmentPath", "DropInPaths"),
)

# An argument's line ends are printed as they are, so only a known name begins a property.
_NEXT_PROPERTY = rf"(?=(?:{'|'.join(PROPERTIES)})=)"
_COMMAND = re.compile(r"\{ path=(.*?) ; argv\[\]=(.*) ; flags=([^;]*) ; start_time=", re.DOTALL)
_ASSIGNMENT = re.compile(r'"((?:\\.|[^"\\])*)"|([^ ]+)')
_ESCAPES = dict(zip("abfnrtv", "\a\b\f\n\r\t\v", strict=True))


@dataclass(frozen=True)
class ServiceUnit:
    """This is a unit as `systemctl show` prints it: drop-ins are merged and specifiers expanded, but not variables."""

    name: str
    load_state: str
    active_state: str
    main_pid: int
    is_enabled: bool
    is_oneshot: bool
    program: str
    arguments: str = field(repr=False)
    """They are joined by spaces, with no quotes to tell where each ends.

    Like the environment, they may hold secrets.
    """
    expands_variables: bool
    environment: dict[str, str] = field(repr=False)
    """It lacks what the environment files add."""
    environment_files: list[str]
    working_directory: str
    unset: list[str] = field(repr=False)
    """These names, or whole assignments, are taken out of the environment last."""
    stop_settings: list[str]
    """These settings make stopping the unit do more than end its main process."""
    files: list[str]
    """These are the unit's own file and its drop-ins, in the order in which they apply."""


def parse_services(output: str) -> list[ServiceUnit]:
    """Returns each service once, though systemctl prints a unit for every name and pattern that leads to it."""
    services = [_parse_service(block) for block in re.split(rf"\n\n{_NEXT_PROPERTY}", output.strip("\n")) if block]
    return list({service.name: service for service in services}.values())


def stop_settings_among(values: Mapping[str, str]) -> list[str]:
    kill_mode = ["KillMode"] if values.get("KillMode") in ("control-group", "mixed") else []
    return kill_mode + [name for name in ("ExecStop", "ExecStopPost") if values.get(name)]


def _parse_service(block: str) -> ServiceUnit:
    values: dict[str, str] = defaultdict(str)
    files = []
    for line in re.split(rf"\n{_NEXT_PROPERTY}", block):
        name, _, value = line.partition("=")
        values[name] = value
        if name == "EnvironmentFiles" and value:
            files.append(value.rpartition(" (ignore_errors=")[0])
    command = _COMMAND.match(values["ExecStartEx"])
    program, argv, flags = command.groups() if command else ("", "", "")
    # argv begins with the program's path, or with another name to run under.
    arguments = argv[len(program) + 1 :] if argv.startswith(f"{program} ") else argv.partition(" ")[2]
    return ServiceUnit(
        name=values["Id"],
        load_state=values["LoadState"],
        active_state=values["ActiveState"],
        main_pid=int(values["MainPID"] or 0),
        is_enabled=values["UnitFileState"].startswith("enabled"),
        is_oneshot=values["Type"] == "oneshot",
        program=program,
        arguments=arguments,
        expands_variables="no-env-expand" not in flags,
        environment=_environment(values["Environment"]),
        environment_files=files,
        working_directory=values["WorkingDirectory"].removeprefix("!") or "/",  # "!" says that it may be missing.
        unset=_split_words(values["UnsetEnvironment"]),
        stop_settings=stop_settings_among(values),
        files=[values["FragmentPath"], *_split_words(values["DropInPaths"])],
    )


def _environment(text: str) -> dict[str, str]:
    return {name: value for name, _, value in (word.partition("=") for word in _split_words(text))}


def _split_words(text: str) -> list[str]:
    """The quoting looks like a shell's, but has C's escapes too, which shlex would leave in."""
    return [bare or re.sub(r"\\([0-7]{3}|.)", _unescape, quoted) for quoted, bare in _ASSIGNMENT.findall(text)]


def _unescape(escape: re.Match[str]) -> str:
    return chr(int(escape[1], 8)) if len(escape[1]) > 1 else _ESCAPES.get(escape[1], escape[1])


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
        """The unit is running, starting, or between two crashes."""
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

    async def notice_unmounts(self, latest: str) -> None:
        """Makes systemd read the mount table, by having it stop the unit of a mount that has just gone.

        After a burst of changes it ignores the table for a second, except when an umount of its own exits.
        """
        await self._run("stop", "--no-block", "--", latest)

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

    async def power_off_without_logind(self) -> None:
        """Units still stop in order, so the stop hook drains the node."""
        await self._run("start", "--no-block", "--job-mode=replace-irreversibly", "poweroff.target")

    async def reboot(self) -> None:
        await self._run("reboot")

    async def _show(self, properties: str, *unit: str) -> dict[str, str]:
        lines = (await self._run("show", f"--property={properties}", *unit)).splitlines()
        return {key: value for key, _, value in (line.partition("=") for line in lines)}

    async def _run(self, *arguments: str, timeout: float = timeouts.CALL) -> str:
        # It runs in a thread, since starting a program reads a disk.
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
