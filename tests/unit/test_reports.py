import json
from dataclasses import replace
from pathlib import Path

import pytest

from k3s_shutdownd.core.errors import StoreError
from k3s_shutdownd.core.report import Entry, Outcome, Topic
from k3s_shutdownd.store.paths import Paths
from k3s_shutdownd.store.reports import KEPT, Reports
from tests.unit.samples import HOSTILE, report_numbered


def test_format_version_1(paths: Paths) -> None:
    """A report that the first release wrote opens with nothing lost."""
    file = Path(__file__).parent / "data/report-v1.json"
    assert Reports(paths).read(file).to_json() == json.loads(file.read_text()) | {"byTimer": False}


def test_saving_again(paths: Paths) -> None:
    """A later state of a shutdown replaces the earlier one."""
    reports, later = Reports(paths), report_numbered(1, Entry(Topic.MOUNT, HOSTILE, Outcome.LEFT))
    reports.save(report_numbered(1))
    reports.save(later)
    assert len(reports.files()) == 1 and reports.find(later.id) == later


def test_bounded_history(paths: Paths) -> None:
    """The oldest reports go, even if the clock ran backwards, and no file that isn't ours does."""
    reports, directory = Reports(paths), paths.state / "reports"
    directory.mkdir(parents=True)
    foreign = [directory / name for name in ("000000-notes.json", f"000000-{'0' * 32}.json.bak")]
    for file in foreign:
        file.touch()
    for number in range(KEPT + 2):
        reports.save(replace(report_numbered(number), started_at=1e9 - number))
    assert [int(reports.read(file).id, 16) for file in reports.files()] == list(range(KEPT + 1, 1, -1))
    assert all(file.exists() for file in foreign)


@pytest.mark.parametrize("content", [b"", b"\0\xff", b"[]", b'{"formatVersion": 1}', b'{"formatVersion": 2}'])
def test_corrupt_report(paths: Paths, content: bytes) -> None:
    """A corrupt or newer report gives our own error, and doesn't keep the next from being saved."""
    reports = Reports(paths)
    reports.save(report_numbered(1))
    reports.files()[0].write_bytes(content)
    with pytest.raises(StoreError):
        reports.latest()
    reports.save(report_numbered(2))
    assert reports.latest() == report_numbered(2)
