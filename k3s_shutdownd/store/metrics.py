"""This module writes the file for node-exporter's textfile collector."""

import contextlib
import math
import re
from collections import Counter
from pathlib import Path

from k3s_shutdownd import __version__
from k3s_shutdownd.core.config import Config
from k3s_shutdownd.core.messages import WaitReason
from k3s_shutdownd.core.report import GAVE_UP, Report, Result
from k3s_shutdownd.host.files import replace_file
from k3s_shutdownd.host.procfs import boot_time
from k3s_shutdownd.store.paths import Paths
from k3s_shutdownd.store.run_files import DaemonStatus

_Gauge = tuple[str, str, dict[str, float]]
"""A gauge is a name, its meaning, and the samples by their labels."""


def write_metrics(paths: Paths, config: Config, status: DaemonStatus, last: Report | None) -> None:
    file = Path(config.metrics_directory or paths.runtime, "k3s-shutdownd.prom")
    replace_file(file, render_metrics(status, last), mode=0o644)
    _link_to(file, paths.state / "metrics.prom")


def _link_to(file: Path, link: Path) -> None:
    """By this link, the unit finds the file when the daemon has died, and so does the package when it is removed."""
    with contextlib.suppress(OSError):
        if link.is_symlink() and link.readlink() != file:
            link.unlink(missing_ok=True)
        link.parent.mkdir(exist_ok=True)
        link.symlink_to(file)


def render_metrics(status: DaemonStatus, last: Report | None) -> str:
    """Labels come from our own enumerations, or are names that Kubernetes would accept."""
    # A drain that is under way, and a maintenance, keep the node out of service on purpose.
    is_pending = status.waiting_for is not None and not (status.is_draining or status.maintenance)
    gauges: list[_Gauge] = [
        ("lock_held", "Whether the daemon holds logind's delay lock.", {"": status.lock_held}),
        ("info", "The version that runs.", {f'{{version="{__version__}"}}': 1}),
        ("boot_time_seconds", "The boot in which this was written, as node-exporter dates it.", {"": boot_time()}),
        ("k3s_found", "Whether there is a k3s to drain.", {"": status.k3s_problem is None}),
        ("observe_only", "Whether a shutdown would only be recorded.", {"": status.observe_only}),
        ("deadline_seconds", "The configured time for a shutdown.", {"": status.deadline}),
        ("logind_limit_seconds", "How long logind lets a lock delay a shutdown.", {"": status.logind_limit or 0}),
        ("config_valid", "Whether the configuration files are in use.", {"": status.config_problem is None}),
        ("return_pending", "Whether the node waits to return to service.", {"": is_pending}),
        ("draining", "Whether a command is draining the node.", {"": status.is_draining}),
        ("maintenance", "Whether the node is annotated for maintenance.", {"": status.maintenance is not None}),
        *_of_reboots(status, last),
    ]
    if last:
        known = None if status.is_draining and last.result is Result.UNFINISHED else last.result
        results: dict[str, float] = {_label("result", result.value): result is known for result in Result}
        counts = Counter(f'{{topic="{e.topic.value}",outcome="{e.outcome.value}"}}' for e in last.entries)
        gauges += [
            ("last_shutdown_timestamp_seconds", "When the last shutdown began.", {"": last.started_at}),
            ("last_shutdown_duration_seconds", "How long the last shutdown took.", {"": last.duration}),
            ("last_shutdown_result", "1 for the result of the last shutdown.", results),
            ("last_shutdown_entries", "The entries in the last shutdown's report.", dict(counts)),
        ]
    lines = []
    for name, meaning, samples in gauges:
        lines += [f"# HELP k3s_shutdownd_{name} {meaning}", f"# TYPE k3s_shutdownd_{name} gauge"]
        lines += [f"k3s_shutdownd_{name}{labels} {float(value)}" for labels, value in samples.items()]
    return "\n".join(lines) + "\n"


def _of_reboots(status: DaemonStatus, last: Report | None) -> list[_Gauge]:
    required, timer = (math.nan if each is None else each for each in (status.reboot_required, status.reboot_timer))
    has_lock = status.reboot_lock is not None and status.reboot_lock == status.node
    waits: dict[str, float] = {_label("reason", each.value): each == status.reboot_waits_for for each in WaitReason}
    stragglers: dict[str, float] = {_label("workload", name): 1 for name in status.not_recovered}
    return [
        ("reboot_required", "Whether installed updates ask for a reboot.", {"": required}),
        ("reboot_timer_active", "Whether the nightly timer is on.", {"": timer}),
        ("reboot_lock_held", "Whether it is this node's turn to reboot.", {"": has_lock}),
        ("reboot_waiting", "1 for what this node's reboot waits for.", waits),
        ("reboot_failed", "Whether the last reboot gave up.", {"": bool(last and last.note(GAVE_UP))}),
        ("pods_not_recovered", "1 for each workload that hasn't recovered from the last shutdown.", stragglers),
    ]


def _label(name: str, value: str) -> str:
    harmless = re.sub(r"[^A-Za-z0-9./-]", "_", value)
    return f'{{{name}="{harmless}"}}'
