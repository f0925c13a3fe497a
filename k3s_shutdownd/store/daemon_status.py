"""What the daemon tells `status` of itself."""

import contextlib
import json
from dataclasses import dataclass

from k3s_shutdownd.host.files import replace_file
from k3s_shutdownd.host.procfs import is_alive
from k3s_shutdownd.model.processes import Process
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
    k3s_problem: str | None = None

    @property
    def protection(self) -> str:
        if self.k3s_problem or not self.lock_held:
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
        "k3s_problem": status.k3s_problem,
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
            k3s_problem=fields.get("k3s_problem"),
        )
        return status if is_alive(Process(status.pid, status.started)) else None
    return None
