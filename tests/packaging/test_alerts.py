"""The example alerts, evaluated by promtool on what the daemon really writes."""

import json
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from k3s_shutdownd.core.report import GAVE_UP, Entry, Outcome, Result, Topic
from k3s_shutdownd.host.procfs import boot_time
from k3s_shutdownd.store.metrics import render_metrics
from k3s_shutdownd.store.run_files import DaemonStatus
from tests.lab import image
from tests.unit.samples import report_numbered

ALERTS = Path(__file__).parents[2] / "packaging/alerts.yaml"
NAMES = [rule["alert"] for rule in yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]]
SOUND = DaemonStatus(1, 1, lock_held=True, deadline=150, logind_limit=150)
MINUTES = 1500


def case(alert, result=Result.CLEAN, *, minutes=MINUTES, booted_later=0, entries=(), **changes):
    last = replace(report_numbered(1, *entries), result=result, started_at=80_000)
    metrics = render_metrics(replace(SOUND, **changes), last)
    return pytest.param(alert, metrics, minutes, booted_later, id=str(alert))


CASES = [
    case(None),
    case("K3sShutdownUnprotected", lock_held=False),
    case("K3sShutdownWithoutK3s", k3s_problem="k3s isn't installed"),
    case("K3sShutdownOnlyObserves", observe_only=True),
    case("K3sShutdownMetricsStale", booted_later=600),
    case("K3sShutdownMetricsGone K3sShutdownMetricsAbsent", minutes=60),
    case("K3sShutdownTimeCapped", logind_limit=5),
    case("K3sShutdownConfigBroken", config_problem="a typo"),
    case("K3sShutdownUnclean", Result.UNCLEAN),
    case("K3sBootEndedWithoutDrain", Result.UNDRAINED),
    case("K3sNodeNotBackInService", waiting_for="the API"),
    case("K3sPodsNotRecovered", not_recovered=["default/db"]),
    case("K3sRebootOverdue", reboot_required=True),
    case("K3sRebootFailed", Result.CALLED_OFF, entries=[Entry(Topic.NOTE, GAVE_UP, Outcome.FAILED)]),
    case(None, Result.CALLED_OFF),
    case(None, Result.UNFINISHED, is_draining=True, waiting_for="`k3s-shutdownd resume`"),
    case(None, maintenance="a new disk", waiting_for="the annotation to be removed"),
]


def unpack_promtool(directory):
    """Installing it would start a server. Older systems have it in that server's package."""
    directory.mkdir()
    script = "{ apt-get download promtool || apt-get download prometheus; } && dpkg-deb --extract *.deb ."
    subprocess.run(script, shell=True, cwd=directory, check=True)


def series(sample, minutes):
    name, value = sample.rsplit(" ", 1)
    labelled = name.replace("{", '{instance="edge",') if "{" in name else f'{name}{{instance="edge"}}'
    return {"series": labelled, "values": f"{value}+0x{minutes}"}


@pytest.mark.parametrize(("expected", "metrics", "minutes", "booted_later"), CASES)
def test_just_these_alerts_fire(tmp_path, expected, metrics, minutes, booted_later):
    inputs = [series(line, minutes) for line in metrics.splitlines() if not line.startswith("#")]
    inputs.append(series(f"node_boot_time_seconds {boot_time() + booted_later}", MINUTES))
    firing = [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in (expected or "").split()]
    query = {"expr": 'count by (alertname) (ALERTS{alertstate="firing"})', "eval_time": f"{MINUTES}m"}
    test = {"interval": "1m", "input_series": inputs, "promql_expr_test": [{**query, "exp_samples": firing}]}
    (tmp_path / "test.yaml").write_text(
        json.dumps({"rule_files": [str(ALERTS)], "evaluation_interval": "5m", "tests": [test]})
    )

    promtool = image.cached("promtool", unpack_promtool) / "usr/bin/promtool"
    done = subprocess.run([promtool, "test", "rules", tmp_path / "test.yaml"], capture_output=True, text=True)

    assert done.returncode == 0, done.stdout + done.stderr


def test_every_alert_has_a_case():
    assert sorted(name for each in CASES for name in (each.values[0] or "").split()) == sorted(NAMES)
