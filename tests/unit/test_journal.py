import re
import socket
import struct
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest

from k3s_shutdownd.core.report import Entry, Outcome, Topic
from k3s_shutdownd.host.journal import MessageId, log_entry, use_journal
from tests.unit.samples import HOSTILE

Send = Callable[[Entry], dict[str, str]]


@pytest.fixture
def send(tmp_path: Path) -> Iterator[Send]:
    """Logs an entry, and reads the datagram as journald would."""

    def send(entry: Entry) -> dict[str, str]:
        log_entry("id", entry)
        rest, fields = journald.recv(1 << 20, socket.MSG_DONTWAIT), {}
        while rest:
            name, _, rest = rest.partition(b"\n")
            assert re.fullmatch(rb"[A-Z][A-Z_]*", name) and name.decode() not in fields
            end = 8 + struct.unpack("<Q", rest[:8])[0]
            fields[name.decode()], rest = rest[8:end].decode(), rest[end + 1 :]
        return fields

    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as journald:
        journald.bind(str(tmp_path / "j"))
        use_journal(str(tmp_path / "j"))
        yield send


def test_native_fields(send: Send) -> None:
    """A pod's entry can be found by shutdown, phase, namespace, pod and outcome."""
    fields = send(Entry(Topic.POD, "shop/web", Outcome.STOPPED, "evict", 3, 1.5))
    expected = {
        "SHUTDOWN_ID": "id",
        "PHASE": "evict",
        "NAMESPACE": "shop",
        "POD": "web",
        "OUTCOME": "stopped",
        "DURATION": "1.5",
        "MESSAGE_ID": MessageId.POD.value,
        "SYSLOG_IDENTIFIER": "k3s-shutdownd",
    }
    assert expected.items() <= fields.items()


@pytest.mark.parametrize(("outcome", "priority"), [(Outcome.STOPPED, "6"), (Outcome.KILLED, "4"), (Outcome.LEFT, "3")])
def test_priorities(send: Send, outcome: Outcome, priority: str) -> None:
    """The worse the outcome, the higher the priority."""
    assert send(Entry(Topic.POD, "shop/web", outcome))["PRIORITY"] == priority


@pytest.mark.parametrize("topic", Topic)
def test_hostile_names(send: Send, topic: Topic) -> None:
    """A name can't forge a field, carry an escape or make the entry too large to send."""
    fields = send(Entry(topic, HOSTILE, Outcome.KILLED, detail=HOSTILE + "x" * 500_000))
    assert fields["PRIORITY"] == "4" and all(value.isprintable() for value in fields.values())


def test_catalog() -> None:
    """The catalog explains every message id, and no other."""
    text = (Path(__file__).parents[2] / "systemd/k3s-shutdownd.catalog").read_text()
    assert set(re.findall(r"^-- (\w+)$", text, re.MULTILINE)) == {each.value for each in MessageId}
