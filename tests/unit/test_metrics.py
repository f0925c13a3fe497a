import re
from dataclasses import replace
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from k3s_shutdownd.core.config import Config
from k3s_shutdownd.core.report import Entry, Outcome, Report, Result, Topic
from k3s_shutdownd.store.metrics import render_metrics, write_metrics
from k3s_shutdownd.store.paths import Paths
from k3s_shutdownd.store.run_files import DaemonStatus
from tests.unit.samples import HOSTILE, report_numbered

STATUS = DaemonStatus(1, 1, lock_held=True, deadline=150, logind_limit=30, config_problem=HOSTILE, waiting_for=HOSTILE)
STATUS.not_ready, STATUS.not_recovered, STATUS.reboot_waits_for = HOSTILE, ['default/d"b\n'], "gate"
LAST = replace(report_numbered(1, *[Entry(Topic.POD, HOSTILE, Outcome.KILLED, at=4)] * 2), result=Result.UNCLEAN)


def samples(last: Report | None) -> dict[tuple[str, ...], float]:
    families = text_string_to_metric_families(render_metrics(STATUS, last))
    return {(s.name.removeprefix("k3s_shutdownd_"), *s.labels.values()): s.value for f in families for s in f.samples}


def test_values() -> None:
    """Prometheus reads the daemon's state and the last result, and no name from a pod."""
    expected = {
        ("lock_held",): 1,
        ("config_valid",): 0,
        ("reboot_waiting", "gate"): 1,
        ("reboot_waiting", "hold"): 0,
        ("pods_not_recovered", "default/d_b_"): 1,
        ("logind_limit_seconds",): 30,
        ("last_shutdown_duration_seconds",): 4,
        ("last_shutdown_result", "unclean"): 1,
        ("last_shutdown_result", "clean"): 0,
        ("last_shutdown_entries", "pod", "killed"): 2,
    }
    assert expected.items() <= samples(LAST).items()
    assert "forged" not in render_metrics(STATUS, LAST)


def test_no_shutdown_yet() -> None:
    """Before the first shutdown there is no result to alert on."""
    assert not [key for key in samples(None) if key[0].startswith("last_")]


def test_alerts() -> None:
    """Every metric that the example alerts use exists."""
    used = set(re.findall(r"k3s_shutdownd_(\w+)", (Path(__file__).parents[2] / "packaging/alerts.yaml").read_text()))
    assert used and used <= {key[0] for key in samples(LAST)}


def test_file(paths: Paths) -> None:
    """node-exporter may read the file, and it isn't written again while nothing changes."""
    file, stats = paths.runtime / "k3s-shutdownd.prom", []
    for _ in range(2):
        write_metrics(paths, Config(), STATUS, LAST)
        stats.append(file.stat())
    assert stats[0].st_mode & 0o004 and stats[0].st_ino == stats[1].st_ino
