import math
import os
from pathlib import Path

import pytest

from k3s_shutdownd.host.logind import DROP_IN, delay_settings, limiting_file, request_delay


def put(root: Path, name: str, value: str) -> Path:
    file = root / name
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(f"[Login]\nInhibitDelayMaxSec={value}\n#InhibitDelayMaxSec=1\n")
    return file


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("30", 30), (" 30s\r", 30), ("1min 30s", 90), ("2m", 120), ("500ms", 0.5), ("1h", 3600), ("infinity", math.inf)],
)
def test_spans(root: Path, text: str, seconds: float) -> None:
    """Times are read as systemd spells them, and comments aren't."""
    put(root, "etc/systemd/logind.conf", text)
    assert [setting.seconds for setting in delay_settings()] == [seconds]


def test_precedence(root: Path) -> None:
    """Drop-ins sort by name across directories, and /etc hides a file of the same name."""
    put(root, "etc/systemd/logind.conf.d/99-mine.conf", "600")
    vendor = put(root, "usr/lib/systemd/logind.conf.d/unattended-upgrades-logind-maxdelay.conf", "30")
    assert limiting_file() == str(vendor)
    (root / "etc/systemd/logind.conf.d" / vendor.name).symlink_to(os.devnull)
    assert limiting_file().endswith("99-mine.conf")


@pytest.mark.parametrize(("theirs", "result"), [("30", 150), ("600", 600), ("infinity", math.inf)])
def test_request(root: Path, theirs: str, result: float) -> None:
    """Our drop-in wins and covers the deadline, but never lowers someone else's limit."""
    put(root, "usr/lib/systemd/logind.conf.d/unattended-upgrades-logind-maxdelay.conf", theirs)
    request_delay(900)
    request_delay(149.5)
    last = delay_settings()[-1]
    assert (last.file.name, last.seconds) == (DROP_IN, result)
