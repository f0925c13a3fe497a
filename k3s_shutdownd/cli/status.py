"""`status` asks only our own files and systemd, so it works whatever else is down."""

import argparse
import asyncio
import contextlib
from dataclasses import dataclass

from k3s_shutdownd.cli.output import Cell, Style, Styled, local_time, print_json, say, table
from k3s_shutdownd.core.errors import StoreError, SystemdError
from k3s_shutdownd.core.messages import RebootWait, WaitReason
from k3s_shutdownd.core.report import Result, Trigger, phase_title
from k3s_shutdownd.core.schema import Schema, camel_case
from k3s_shutdownd.core.text import in_words
from k3s_shutdownd.host.systemd import REBOOT_TIMER, Systemd
from k3s_shutdownd.host.updates import has_reboot_flag
from k3s_shutdownd.store.checkpoint import Checkpoint
from k3s_shutdownd.store.paths import Paths
from k3s_shutdownd.store.reports import Reports
from k3s_shutdownd.store.run_files import DaemonStatus, read_status, read_waiter

NOT_PROTECTED = 3
_RESUME = "`k3s-shutdownd resume` returns it to service."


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
        say(_headline(state, daemon, checkpoint))
        rows: list[tuple[str, Cell | None]] = [
            ("Waiting", _wait_in_words(daemon, checkpoint)),
            ("Pods", daemon.not_ready if daemon else None),
            ("Configuration", daemon.config_problem if daemon else None),
            ("Warning", _why_unprotected(daemon) if state != "unprotected" and daemon is None else None),
            *reboots.rows(),
            ("Last shutdown", None if phase else last_line),
            *(_details(daemon) if arguments.verbose else ()),
        ]
        say()
        table((), [(f"{name}:", value) for name, value in rows if value])
    return 0 if daemon and daemon.protection != "unprotected" else NOT_PROTECTED


def _headline(state: str, daemon: DaemonStatus | None, checkpoint: Checkpoint) -> Styled:
    name = (daemon and daemon.node) or "This node"
    if state == "protected":
        return Styled(f"{name} is protected: it will be drained before it powers off.", Style.GOOD)
    if state == "unprotected":
        return Styled(f"{name} is not protected: {_why_unprotected(daemon)}.", Style.BAD)
    phase = f": {phase_title(current)}" if (current := checkpoint.current_phase()) else ""
    is_rebooting = checkpoint.report is not None and checkpoint.report.is_drain_for_a_reboot
    sentences = {
        "observing": "is only observed: with observeOnly, a shutdown records its plan and drains nothing.",
        "shutting-down": f"is shutting down{phase}.",
        "draining": f"is draining for its reboot{phase}." if is_rebooting else f"is draining{phase}.",
        "drained": "is drained, and about to reboot." if is_rebooting else f"is drained. {_RESUME}",
        "drain-interrupted": f"is partly drained, since its drain was interrupted. {_RESUME}",
    }
    return Styled(f"{name} {sentences[state]}", Style.DOUBTFUL)


def _why_unprotected(daemon: DaemonStatus | None) -> str:
    if daemon is None:
        return "the daemon isn't running; see `systemctl status k3s-shutdownd`"
    return daemon.k3s_problem or "the daemon holds no delay lock; see `k3s-shutdownd check`"


def _details(daemon: DaemonStatus | None) -> list[tuple[str, Cell | None]]:
    if daemon is None:
        return [("Daemon", "not running")]
    return [
        ("Daemon", f"running (pid {daemon.pid})"),
        ("Delay lock", "held" if daemon.lock_held else "not held"),
        ("Deadline", f"{in_words(daemon.deadline)}; logind allows {in_words(daemon.logind_limit or 0)}"),
    ]


def _wait_in_words(daemon: DaemonStatus | None, checkpoint: Checkpoint) -> str | None:
    """The headline has said already which phase runs, or what a drained node waits for."""
    if phase := checkpoint.current_phase():
        cause = checkpoint.current_wait()
        return cause.removeprefix("waiting ") if cause and cause != phase_title(phase) else None
    awaited = None if checkpoint.report else _waiting_for(daemon, checkpoint)
    return awaited and f"for {awaited}"


@camel_case
@dataclass(frozen=True)
class _Reboots:
    required: bool | None
    timer: bool | None
    lock_holder: str | None
    waiting: RebootWait | None

    def rows(self) -> list[tuple[str, Cell | None]]:
        required = {True: "required", False: "not required", None: "unknown whether one is required"}[self.required]
        timer = {True: "; the nightly timer is on", False: "; the nightly timer is off", None: ""}[self.timer]
        style = Style.DOUBTFUL if self.required else Style.PLAIN
        is_draining = self.waiting is not None and self.waiting.reason == WaitReason.DRAIN
        return [
            ("Reboot", None if self.waiting else Styled(required + timer, style)),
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
