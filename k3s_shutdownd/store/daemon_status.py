"""What the daemon tells `status` and node-exporter of itself."""

import contextlib
import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from k3s_shutdownd.host.files import replace_file
from k3s_shutdownd.host.procfs import is_alive
from k3s_shutdownd.model.config import Config
from k3s_shutdownd.model.processes import Process
from k3s_shutdownd.model.report import Report, Result
from k3s_shutdownd.store.paths import Paths

_FORMAT_VERSION = 1


@dataclass
class DaemonStatus:
    pid: int
    started: int
    lock_held: bool = False
    deadline: float = 0
    logind_limit: float | None = None
    node: str | None = None
    waiting_for: str | None = None
    """Why the node isn't back in service yet."""
    config_digest: str = ""
    config_problem: str | None = None
    observe_only: bool = False

    @property
    def protection(self) -> str:
        if not self.lock_held:
            return "unprotected"
        return "observing" if self.observe_only else "protected"


def write_status(paths: Paths, status: DaemonStatus) -> None:
    fields = {
        "formatVersion": _FORMAT_VERSION,
        "pid": status.pid,
        "started": status.started,
        "lock_held": status.lock_held,
        "deadline": status.deadline,
        "logind_limit": status.logind_limit,
        "node": status.node,
        "waiting_for": status.waiting_for,
        "config_digest": status.config_digest,
        "config_problem": status.config_problem,
        "observe_only": status.observe_only,
    }
    replace_file(paths.runtime / "daemon.json", json.dumps(fields))


def read_status(paths: Paths) -> DaemonStatus | None:
    """None unless the daemon that wrote it still runs. That may be another version, with more keys or fewer."""
    with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        fields = json.loads((paths.runtime / "daemon.json").read_bytes())
        status = DaemonStatus(
            pid=fields["pid"],
            started=fields["started"],
            lock_held=fields.get("lock_held", False),
            deadline=fields.get("deadline", 0),
            logind_limit=fields.get("logind_limit"),
            node=fields.get("node"),
            waiting_for=fields.get("waiting_for"),
            config_digest=fields.get("config_digest", ""),
            config_problem=fields.get("config_problem"),
            observe_only=fields.get("observe_only", False),
        )
        return status if is_alive(Process(status.pid, status.started)) else None
    return None


def write_metrics(paths: Paths, config: Config, status: DaemonStatus, last: Report | None) -> None:
    directory = config.metrics_directory or paths.runtime
    replace_file(Path(directory, "k3s-shutdownd.prom"), render_metrics(status, last), mode=0o644)


def render_metrics(status: DaemonStatus, last: Report | None) -> str:
    """Labels come from our own enumerations alone, so no pod or mount can put text here."""
    gauges: list[tuple[str, str, dict[str, float]]] = [
        ("lock_held", "Whether the daemon holds logind's delay lock.", {"": status.lock_held}),
        ("deadline_seconds", "The configured time for a shutdown.", {"": status.deadline}),
        ("logind_limit_seconds", "How long logind lets a lock delay a shutdown.", {"": status.logind_limit or 0}),
        ("config_valid", "Whether the configuration files are in use.", {"": status.config_problem is None}),
        ("return_pending", "Whether the node waits to return to service.", {"": status.waiting_for is not None}),
    ]
    if last:
        results: dict[str, float] = {f'{{result="{result.value}"}}': result is last.result for result in Result}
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
