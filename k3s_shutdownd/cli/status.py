"""`status`. For this node it reads only files, so it is instant and works whatever is down."""

import argparse

from k3s_shutdownd.cli.output import Cell, Style, Styled, local_time, print_json, table
from k3s_shutdownd.core.errors import StoreError
from k3s_shutdownd.core.report import Result, Trigger
from k3s_shutdownd.store.checkpoint import Checkpoint
from k3s_shutdownd.store.paths import Paths
from k3s_shutdownd.store.reports import Reports
from k3s_shutdownd.store.run_files import DaemonStatus, read_status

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
    if arguments.json:
        fields = {
            "state": state,
            "phase": phase,
            "daemonRunning": daemon is not None,
            "lockHeld": locked,
            "node": daemon and daemon.node,
            "deadline": daemon and daemon.deadline,
            "logindLimit": daemon and daemon.logind_limit,
            "waitingFor": daemon and daemon.waiting_for,
            "configProblem": daemon and daemon.config_problem,
            "lastShutdown": last and last.heading(),
        }
        print_json("Status", fields)
    else:
        rows: list[tuple[str, Cell | None]] = [
            ("State", Styled(state, Style.GOOD if state == "protected" else Style.DOUBTFUL)),
            ("Phase", phase),
            ("Next", _RESUME if state in ("drained", "drain-interrupted") else None),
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
                ("Waiting for", daemon.waiting_for),
                ("Configuration", daemon.config_problem),
            ]
        rows.append(("Last shutdown", last_line))
        table((), [(f"{name}:", value) for name, value in rows if value])
    return 0 if daemon and daemon.protection != "unprotected" else NOT_PROTECTED


def _state(daemon: DaemonStatus | None, checkpoint: Checkpoint) -> str:
    if standing := checkpoint.report:
        if standing.trigger is not Trigger.DRAIN:
            return "shutting-down"
        if standing.result is Result.UNFINISHED:
            return "draining" if checkpoint.current_phase() else "drain-interrupted"
        return "drained"
    return daemon.protection if daemon else "unprotected"
