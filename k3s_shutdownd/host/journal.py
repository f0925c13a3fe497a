"""The audit trail goes through structlog to journald's native protocol."""

import socket
import struct
import sys
from collections.abc import Mapping
from enum import Enum
from pathlib import Path
from typing import Any

import structlog

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.report import Entry, Outcome, Topic
from k3s_shutdownd.core.text import printable

_SOCKET = "/run/systemd/journal/socket"
_PRIORITIES = {"error": 3, "warning": 4, "info": 6, "debug": 7}
_LONGEST_VALUE = 16_000

log: structlog.typing.FilteringBoundLogger = structlog.get_logger()


class MessageId(str, Enum):
    """systemd/k3s-shutdownd.catalog explains each."""

    PROTECTED = "6b0f3c1e9a7d4e52b8c4d1f07a93e601"
    AT_RISK = "d47a82c5f0b14c39a6e1937b5c28f402"
    STARTED = "1c9e5b73a2d84f60b7f3e48a0d6c5103"
    PHASE = "8f24d6a1c7e94b08953ab2e6f1407d04"
    POD = "3a71e0d94c5b4f86a2d8c6135e9b7f05"
    MOUNT = "b5c83f2760ae4d91874f0a9d3e1c6206"
    OVERRIDE = "e92d40b7185f4a63bc07d5e8a41f3907"
    DETAIL = "47f6a9c30e824db5916be27c8d05a308"
    FINISHED = "a03b7e58d9614c27b4e5f96c20d78109"
    RETURNED = "5de1c8946f3a47b0ac72083b9e64d50a"
    UNDRAINED = "c7e2b05a94d1483fa6b8103d5f97e20b"
    REBOOT_FAILED = "2f8d61b4c05e4a97b3d7e19a6c40f50c"
    NOT_RECOVERED = "91a4e7d03b6c42f8a5c1d84e7f23b60d"


_MESSAGE_IDS = {
    Topic.PHASE: MessageId.PHASE,
    Topic.POD: MessageId.POD,
    Topic.MOUNT: MessageId.MOUNT,
    Topic.OVERRIDE: MessageId.OVERRIDE,
}


def log_entry(shutdown_id: str, entry: Entry) -> None:
    fields: dict[str, object] = {
        **entry.facts,
        "phase": entry.phase,
        "outcome": entry.outcome,
        "duration": entry.duration,
    }
    if entry.topic in (Topic.POD, Topic.OVERRIDE):
        fields["namespace"], _, fields["pod"] = entry.subject.partition("/")
    elif entry.topic not in (Topic.PHASE, Topic.NOTE):
        fields[entry.topic.value] = entry.subject
    write = log.error if entry.outcome in (Outcome.FAILED, Outcome.LEFT) else log.warning
    if entry.outcome.is_clean:
        write = log.debug if entry.topic is Topic.MOUNT else log.info
    write(str(entry), message_id=_MESSAGE_IDS.get(entry.topic, MessageId.DETAIL), shutdown_id=shutdown_id, **fields)


def journal_is_persistent() -> bool:
    """journald leaves this flag once it has moved its files from /run to the disk."""
    return Path("/run/systemd/journal/flushed").exists() and not any(Path("/run/log/journal").glob("*/system.journal"))


def use_journal(address: str = _SOCKET) -> None:
    writer = _JournalWriter(address)
    structlog.configure(
        processors=[structlog.processors.format_exc_info, _to_fields],
        logger_factory=lambda *_: writer,
    )


def _to_fields(_: object, level: str, event: Mapping[str, Any]) -> dict[str, str]:
    fields = {"PRIORITY": str(_PRIORITIES[level]), "SYSLOG_IDENTIFIER": "k3s-shutdownd"}
    for key, value in event.items():
        if value is not None:
            text = str(value.value if isinstance(value, Enum) else value)[:_LONGEST_VALUE]
            fields["MESSAGE" if key == "event" else key.upper()] = text if key == "exception" else printable(text)
    return fields


class _JournalWriter:
    def __init__(self, address: str) -> None:
        self._address = address
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._patient = True

    def _write(self, **fields: str) -> None:
        # With a length before it, no value can end early and start a field of its own.
        values = ((name.encode(), value.encode(errors="backslashreplace")) for name, value in fields.items())
        datagram = b"".join(name + b"\n" + struct.pack("<Q", len(value)) + value + b"\n" for name, value in values)
        try:
            # A journald that hangs may cost one wait, but not one for every entry.
            self._socket.settimeout(timeouts.POLL if self._patient else 0)
            self._socket.connect(self._address)
            self._socket.send(datagram)
            self._patient = True
        except (FileNotFoundError, ConnectionError, PermissionError):
            print(fields["MESSAGE"], file=sys.stderr)
        except OSError:
            self._patient = False

    error = warning = info = debug = _write
