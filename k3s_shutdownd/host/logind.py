"""This module speaks to logind over the system bus, and keeps our drop-in among its configuration files."""

import asyncio
import contextlib
import math
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.errors import LogindError
from k3s_shutdownd.host.files import cause_of, replace_file
from k3s_shutdownd.host.tasks import log_failure
from k3s_shutdownd.host.waiting import in_thread, result_within

if sys.version_info >= (3, 15):  # dbus-next can't be imported there. dbus-fast is its fork, with the same interface.
    import dbus_fast as dbus
    from dbus_fast.aio import MessageBus
else:
    import dbus_next as dbus
    from dbus_next.aio import MessageBus

INHIBITOR_NAME = "k3s-shutdownd"
_BUS = "org.freedesktop.DBus"
_LOGIND = "org.freedesktop.login1"
_MANAGER = f"{_LOGIND}.Manager"
_MATCHES = (
    f"type='signal',sender='{_LOGIND}',interface='{_MANAGER}',member='PrepareForShutdown'",
    f"type='signal',sender='{_LOGIND}',interface='{_MANAGER}',member='PrepareForShutdownWithMetadata'",
    f"type='signal',sender='{_BUS}',member='NameOwnerChanged',arg0='{_LOGIND}'",
)
_BUS_ERRORS = (OSError, EOFError, dbus.DBusError, dbus.AuthError, dbus.InvalidAddressError, dbus.InvalidMessageError)

DROP_IN = "zz-k3s-shutdownd.conf"
_DIRECTORIES = ("/usr/lib/systemd", "/usr/local/lib/systemd", "/run/systemd", "/etc/systemd")  # Later ones win.
_SETTING = re.compile(r"^[ \t]*InhibitDelayMaxSec[ \t]*=[ \t]*(.*?)\s*$", re.MULTILINE)
_SPAN = re.compile(r"([\d.]+)\s*([a-z]*)")
_UNITS = {"us": 1e-6, "ms": 1e-3, "m": 60, "h": 3600, "d": 86400, "w": 604800}


@dataclass(frozen=True)
class Lock:
    who: str
    mode: str
    pid: int


class Logind:
    """It connects when it is first used, and again after the bus has gone away."""

    def __init__(self) -> None:
        self.news = asyncio.Event()
        """It is set when there is reason to ask logind again. A signal alone proves nothing: anyone can send one."""
        self._bus: MessageBus | None = None
        self._disconnection: asyncio.Future[None] | None = None
        self._owner: str | None = None
        self._announced_action: str | None = None
        self._lock: int | None = None
        self._lock_is_stale = False

    @property
    def holds_lock(self) -> bool:
        return self._lock is not None and not self._lock_is_stale

    async def take_lock(self) -> None:
        """Lets go of an older lock only once the new one is held."""
        reply = await self._call(_MANAGER, "Inhibit", "shutdown", INHIBITOR_NAME, "Stopping pods gracefully", "delay")
        self.release_lock()
        self._lock, self._lock_is_stale = reply.unix_fds[reply.body[0]], False
        os.set_inheritable(self._lock, False)  # A child with a copy would keep the lock after we release it.

    def release_lock(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    async def preparing_for_shutdown(self) -> bool:
        return bool(await self._property("PreparingForShutdown"))

    async def delay_limit(self) -> float:
        return int(await self._property("InhibitDelayMaxUSec")) / 1e6

    async def request_delay(self, seconds: float) -> float:
        """Writes our drop-in, which logind reads at its next reload. Returns the limit that it asks for."""
        return await in_thread(lambda: request_delay(seconds))

    async def limiting_file(self) -> str:
        return await in_thread(limiting_file)

    async def power_key_action(self) -> str:
        return str(await self._property("HandlePowerKey"))

    async def shutdown_action(self) -> str | None:
        """Versions before 255 don't announce it, but most of them keep it as the scheduled action."""
        return self._announced_action or (await self._property("ScheduledShutdown"))[0] or None

    async def shutdown_inhibitors(self) -> list[Lock]:
        rows = (await self._call(_MANAGER, "ListInhibitors")).body[0]
        return [Lock(who, mode, pid) for what, who, _, mode, _, pid in rows if "shutdown" in what.split(":")]

    def close(self) -> None:
        if bus := self._bus:
            self._bus = None
            with contextlib.suppress(OSError):
                bus.disconnect()

    async def _property(self, name: str) -> Any:
        return (await self._call("org.freedesktop.DBus.Properties", "Get", _MANAGER, name)).body[0].value

    async def _call(self, interface: str, member: str, *arguments: str) -> Any:
        message = dbus.Message(
            _LOGIND, "/org/freedesktop/login1", interface, member, signature="s" * len(arguments), body=list(arguments)
        )
        try:
            reply = await result_within(timeouts.LOOKUP, self._send(message), LogindError("logind didn't answer"))
        except _BUS_ERRORS as error:
            self.close()
            raise LogindError(f"can't use the system bus: {cause_of(error, 'it closed the connection')}") from error
        if reply is None or reply.message_type is dbus.MessageType.ERROR:
            raise LogindError(
                f"logind refused {member}: {reply.body[0] if reply and reply.body else 'no reason given'}"
            )
        self._owner = reply.sender
        return reply

    async def _send(self, message: dbus.Message) -> Any:
        return await (self._bus or await self._connect()).call(message)

    async def _connect(self) -> MessageBus:
        bus = await MessageBus(bus_type=dbus.BusType.SYSTEM, negotiate_unix_fd=True).connect()
        bus.add_message_handler(self._on_message)
        for rule in _MATCHES:
            await bus.call(dbus.Message(_BUS, "/org/freedesktop/DBus", _BUS, "AddMatch", signature="s", body=[rule]))
        self._bus = bus
        self._disconnection = asyncio.ensure_future(self._await_disconnection(bus))
        return bus

    async def _await_disconnection(self, bus: MessageBus) -> None:
        """However the wait ends, the daemon connects again and takes a new lock."""
        try:
            await bus.wait_for_disconnect()
        except _BUS_ERRORS:
            pass
        except Exception as error:  # noqa: BLE001 - it is reported, with its traceback
            log_failure(error)
        if self._bus is bus:
            self.close()
        self._lock_is_stale = True
        self.news.set()

    def _on_message(self, message: dbus.Message) -> None:
        if message.message_type is dbus.MessageType.METHOD_RETURN:
            return
        for descriptor in message.unix_fds:  # Nobody should send us any, and the library never closes them.
            os.close(descriptor)
        if message.sender == _BUS and message.member == "NameOwnerChanged":
            self._owner, self._lock_is_stale = message.body[2], True
            self.news.set()
        elif message.sender == self._owner and message.message_type is dbus.MessageType.SIGNAL:
            if message.member == "PrepareForShutdownWithMetadata":
                action = message.body[1].get("type")
                self._announced_action = action.value if action else None
            self.news.set()


@dataclass(frozen=True)
class DelaySetting:
    file: Path
    seconds: float


def delay_settings() -> list[DelaySetting]:
    """Returns every file that sets the limit, in the order in which logind reads them. The last one wins."""
    main = [file for directory in _DIRECTORIES if (file := Path(directory, "logind.conf")).exists()][-1:]
    drop_ins = {file.name: file for d in _DIRECTORIES for file in Path(d, "logind.conf.d").glob("*.conf")}
    settings = []
    for file in (*main, *(drop_ins[name] for name in sorted(drop_ins))):
        with contextlib.suppress(OSError, ValueError):
            if values := _SETTING.findall(file.read_text(errors="replace")):
                settings.append(DelaySetting(file, _parse_span(values[-1])))
    return settings


def limiting_file() -> str:
    settings = delay_settings()
    return str(settings[-1].file) if settings else "logind's default"


def request_delay(seconds: float) -> float:
    """Asks for at least `seconds`, and never for less than another file did. Returns what it asked for."""
    others = [setting.seconds for setting in delay_settings() if setting.file.name != DROP_IN][-1:]
    wanted = max([seconds, *others])
    value = "infinity" if wanted == math.inf else math.ceil(wanted)
    text = f"# Written by k3s-shutdownd, to cover its deadline.\n[Login]\nInhibitDelayMaxSec={value}\n"
    replace_file(Path("/run/systemd/logind.conf.d", DROP_IN), text, mode=0o644)
    return wanted


def _parse_span(text: str) -> float:
    if text == "infinity":
        return math.inf
    return sum(float(count) * (_UNITS.get(unit[:2]) or _UNITS.get(unit[:1], 1)) for count, unit in _SPAN.findall(text))
