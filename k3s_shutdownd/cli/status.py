"""`status`. For this node it asks only our files and systemd, so it works whatever else is down."""

import argparse
import asyncio
import contextlib
from dataclasses import dataclass

from k3s_shutdownd.cli.output import Cell, Style, Styled, local_time, print_json, table
from k3s_shutdownd.core.errors import StoreError, SystemdError
from k3s_shutdownd.core.messages import RebootWait, WaitReason
from k3s_shutdownd.core.report import Result, Trigger
from k3s_shutdownd.core.schema import Schema, camel_case
from k3s_shutdownd.host.systemd import REBOOT_TIMER, Systemd
from k3s_shutdownd.host.updates import has_reboot_flag
from k3s_shutdownd.store.checkpoint import Checkpoint
from k3s_shutdownd.store.paths import Paths
from k3s_shutdownd.store.reports import Reports
from k3s_shutdownd.store.run_files import DaemonStatus, read_status, read_waiter

NOT_PROTECTED = 3
_RESUME = "run `k3s-shutdownd resume` to return the node to service"


def status(arguments: argparse.Namespace, paths: Paths) -> int:
    if arguments.all:
        from k3s_shutdownd.cli.status_all import show_all

        return 0 if show_all(paths, as_json=arguments.json) else NOT_PROTECTED
    daemon, checkpoint = read_status(paths), Checkpoint(paths)
    checkpoint.load()
    state, phase, locked = _state(daemon, checkpoint), checkpoint.current_phase(), bool(daemon and daemon.lock_held)
    try:
        last = Reports(paths).latest()
        last_line = f"{last.summary()}, at {local_time(last.started_at)}" if last else "none on record"
    except StoreError as error:
        last, last_line = None, str(error)
    reboots, waiting_for = _reboots(daemon, paths), _waiting_for(daemon, checkpoint)
    if arguments.json:
        fields = {
            "state": state,
            "phase": phase,
            "daemonRunning": daemon is not None,
            "lockHeld": locked,
            "node": daemon and daemon.node,
            "deadline": daemon and daemon.deadline,
            "logindLimit": daemon and daemon.logind_limit,
            "waitingFor": waiting_for,
            "configProblem": daemon and daemon.config_problem,
            "k3sProblem": daemon and daemon.k3s_problem,
            "podsNotReady": daemon and daemon.not_ready,
            "reboot": Schema[_Reboots](_Reboots).dump(reboots),
            "lastShutdown": last and last.heading(),
        }
        print_json("Status", fields)
    else:
        can_resume = state in ("drained", "drain-interrupted")
        rows: list[tuple[str, Cell | None]] = [
            ("State", Styled(state, Style.GOOD if state == "protected" else Style.DOUBTFUL)),
            ("Phase", phase),
            ("Next", _RESUME if can_resume else None),
            (
                "Daemon",
                f"running (pid {daemon.pid})" if daemon else "not running; see `systemctl status k3s-shutdownd`",
            ),
            ("Lock", "held" if locked else Styled("not held", Style.BAD)),
        ]
        if daemon:
            rows += [
                ("Node", daemon.k3s_problem or daemon.node or "none yet"),
                ("Deadline", f"{daemon.deadline:g} s (logind allows {daemon.logind_limit or 0:g} s)"),
                ("Configuration", daemon.config_problem),
                ("Pods", daemon.not_ready),
            ]
        rows += [("Waiting for", waiting_for), *reboots.rows(), ("Last shutdown", last_line)]
        table((), [(f"{name}:", value) for name, value in rows if value])
    return 0 if daemon and daemon.protection != "unprotected" else NOT_PROTECTED


@camel_case
@dataclass(frozen=True)
class _Reboots:
    required: bool | None
    timer: bool | None
    lock_holder: str | None
    waiting: RebootWait | None

    def rows(self) -> list[tuple[str, Cell | None]]:
        required = {True: "required", False: "not required", None: "unknown whether required"}[self.required]
        timer = {True: "; the timer is on", False: "; the timer is off", None: ""}[self.timer]
        is_draining = self.waiting is not None and self.waiting.reason == WaitReason.DRAIN
        return [
            ("Reboot", Styled(required + timer, Style.DOUBTFUL if self.required else Style.PLAIN)),
            ("Reboot lock", self.lock_holder and f"held by {self.lock_holder}"),
            ("Reboot waits", self.waiting.detail if self.waiting and not is_draining else None),
        ]


def _reboots(daemon: DaemonStatus | None, paths: Paths) -> _Reboots:
    """The daemon looks only twice a minute, and whoever has just turned the timer on expects to see that."""
    timer, waiter = None, read_waiter(paths)
    if daemon and daemon.reboot_timer is not None:
        with contextlib.suppress(SystemdError):
            timer = asyncio.run(Systemd().unit_state(REBOOT_TIMER)).active
    required = has_reboot_flag() or (daemon.reboot_required if daemon else None)
    return _Reboots(required, timer, daemon.reboot_lock if daemon else None, waiter.waiting if waiter else None)


def _waiting_for(daemon: DaemonStatus | None, checkpoint: Checkpoint) -> str | None:
    if checkpoint.current_phase():
        return (checkpoint.current_wait() or "").removeprefix("waiting for ") or None
    return daemon.waiting_for if daemon and not daemon.k3s_problem else None


def _state(daemon: DaemonStatus | None, checkpoint: Checkpoint) -> str:
    if daemon and daemon.k3s_problem and not checkpoint.current_phase():
        return daemon.protection  # With k3s gone, there is no drain to resume.
    if standing := checkpoint.report:
        if standing.trigger is not Trigger.DRAIN:
            return "shutting-down"
        if standing.result in (Result.UNFINISHED, Result.CALLED_OFF):
            return "draining" if checkpoint.current_phase() else "drain-interrupted"
        return "drained"
    return daemon.protection if daemon else "unprotected"
