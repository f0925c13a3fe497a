"""logind, over the system bus."""

import asyncio
import contextlib
import os
import sys
from dataclasses import dataclass
from typing import Any

from k3s_shutdownd.host.causes import cause_of
from k3s_shutdownd.host.waiting import result_within
from k3s_shutdownd.model.errors import LogindError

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
_TIMEOUT = 3.0
_BUS_ERRORS = (OSError, EOFError, dbus.DBusError, dbus.AuthError, dbus.InvalidAddressError, dbus.InvalidMessageError)


@dataclass(frozen=True)
class Lock:
    who: str
    mode: str
    pid: int


class Logind:
    """Connects when it is first used, and again after the bus has gone away."""

    def __init__(self) -> None:
        self.news = asyncio.Event()
        """Set when there is reason to ask logind again. A signal alone proves nothing: anyone can send one."""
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
            reply = await result_within(_TIMEOUT, self._send(message), LogindError("logind didn't answer"))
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
        with contextlib.suppress(*_BUS_ERRORS):
            await bus.wait_for_disconnect()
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
