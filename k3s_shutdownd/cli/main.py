"""The entry point parses the command line, and turns an error into a sentence and an exit code.

It imports nothing heavy, so that `--help` is instant.
"""

import argparse
import importlib
import os
import re
import shutil
import sys
import textwrap
from collections.abc import Sequence
from typing import Any, NoReturn

from k3s_shutdownd import __version__
from k3s_shutdownd.core.errors import Error
from k3s_shutdownd.core.text import printable
from k3s_shutdownd.store.paths import Paths

PROGRAM = "k3s-shutdownd"

_WIDEST = 100
_DESCRIPTION = "Drains a k3s node when it powers off, and returns it to service after boot."
_EPILOG = """\
examples:
  k3s-shutdownd check                   will my next reboot be safe?
  k3s-shutdownd report                  what happened at the last one?
  k3s-shutdownd reboot                  in turn with the other nodes
  k3s-shutdownd poweroff --within 60s   for a UPS whose battery is low

exit codes:
  0 success   1 failure, or a finding that needs a fix   2 wrong usage
  3 the node isn't protected (status)   4 root is needed   130 interrupted
"""

FAILURE, USAGE, NEEDS_ROOT, INTERRUPTED = 1, 2, 4, 130


def width() -> int:
    """No line of output is longer than this."""
    return min(_WIDEST, shutil.get_terminal_size((_WIDEST, 0)).columns)


class _Formatter(argparse.RawDescriptionHelpFormatter):
    def __init__(self, prog: str) -> None:
        super().__init__(prog, width=width())


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.print_usage(sys.stderr)
        self.exit(_fail(message, USAGE))


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog=PROGRAM,
        description=textwrap.fill(_DESCRIPTION, width()),
        epilog=_EPILOG,
        formatter_class=_Formatter,
    )
    parser.add_argument("--version", action="version", version=f"{PROGRAM} {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", title="commands")

    def add(handler: str, summary: str, *examples: str, root: bool = True, json: bool = False) -> Any:
        command = commands.add_parser(
            handler.partition(":")[2].replace("_", "-"),
            help=summary,
            description=textwrap.fill(f"{summary[0].upper()}{summary[1:]}.", width()),
            epilog="examples:\n" + "\n".join(f"  {PROGRAM} {example}" for example in examples),
            formatter_class=_Formatter,
        )
        command.set_defaults(handler=handler, needs_root=root)
        if json:
            command.add_argument("--json", action="store_true", help="print JSON with a versioned schema")
        return command

    def ask_first(command: argparse.ArgumentParser) -> None:
        command.add_argument("-y", "--yes", action="store_true", help="don't ask for confirmation")

    def verbose(command: argparse.ArgumentParser, shows: str) -> None:
        command.add_argument("-v", "--verbose", action="store_true", help=f"show {shows}")

    def rehearse(command: argparse.ArgumentParser) -> None:
        command.add_argument(
            "--within", type=_duration, metavar="TIME", help="keep to this deadline, as `poweroff` would"
        )
        command.add_argument("--cluster", action="store_true", help="as if every node were going down; none is told")

    check = add("check:check", "say whether the next reboot will be safe", "check", "check --wait 10m", json=True)
    verbose(check, "the checks that pass too")
    check.add_argument("--wait", type=_duration, metavar="TIME", help="wait this long for it to be safe")
    summary = "show what a shutdown would do now, touching nothing"
    plan = add("plan:plan", summary, "plan", "plan --within 60s --cluster", json=True)
    verbose(plan, "each pod with its priority and grace, each Service, and the settings that apply")
    rehearse(plan)

    summary = "say whether this node is protected, what it is doing, and how its last shutdown went"
    status = add("status:status", summary, "status", "status --all", json=True, root=False)
    status.add_argument("--all", action="store_true", help="show every node of the cluster")
    verbose(status, "the daemon, its lock and the deadline too")

    examples = "report", "report 2 --all", "report 3f9a1c07 --check", "report --list"
    report = add("report:report", "show a past shutdown", *examples, json=True, root=False)
    which = report.add_mutually_exclusive_group()
    which.add_argument(
        "which", metavar="WHICH", nargs="?", type=_number_or_id, help="an id, or a number: 1 is the latest"
    )
    which.add_argument("--list", action="store_true", help="list the shutdowns on record")
    report.add_argument("-v", "--verbose", "--all", action="store_true", help="show every phase, mount and note")
    report.add_argument("--check", action="store_true", help="exit with 1 unless the result is clean")

    summary = "stop the pods and k3s as a shutdown does, without powering off"
    drain = add("drain:drain", summary, "drain", "drain --within 20s", "drain --yes && k3s-uninstall.sh", json=True)
    rehearse(drain)
    verbose(drain, "every phase, wait and mount")
    ask_first(drain)

    resume = add("drain:resume", "undo a drain: start k3s and uncordon the node", "resume", "resume --timeout 5m")
    resume.add_argument("--timeout", type=_duration, default=120.0, metavar="TIME", help="how long to wait (2m)")
    resume.add_argument("--marks-only", action="store_true", help="uncordon the node at once, and don't start k3s")

    summary = "wait for this node's turn, then drain and reboot it, within every PodDisruptionBudget"
    reboot = add("reboot:reboot", summary, "reboot", "reboot --if-required --yes --timeout 4h", "reboot --cancel")
    reboot.add_argument("--timeout", type=_duration, default=3600.0, metavar="TIME", help="give up after this (1h)")
    reboot.add_argument("--if-required", action="store_true", help="only if installed updates ask for a reboot")
    reboot.add_argument(
        "--drain-timeout",
        type=_duration,
        default=900.0,
        metavar="TIME",
        help="let other nodes go first if stuck this long (15m)",
    )
    reboot.add_argument("--cancel", action="store_true", help="end this node's reboot, and undo its drain")
    verbose(reboot, "every phase, wait and mount")
    ask_first(reboot)

    wait = add(
        "drain:wait", "wait until this node is in service, changing nothing", "wait", "wait --pods --timeout 30m"
    )
    wait.add_argument("--timeout", type=_duration, default=600.0, metavar="TIME", help="give up after this (10m)")
    wait.add_argument("--pods", action="store_true", help="and until the pods that were ready before are again")

    summary = "power off with a shorter deadline, or hurry a shutdown under way"
    poweroff = add("poweroff:poweroff", summary, "poweroff --within 60s", "poweroff --within 90s --cluster")
    poweroff.add_argument("--within", type=_duration, metavar="TIME", help="finish draining within this time from now")
    poweroff.add_argument("--cluster", action="store_true", help="every node is going down; tell the others")

    summary = "remove a node from the cluster for good"
    retire = add("retire:retire", summary, "retire", "retire edge-7 --kubeconfig ~/.kube/config", root=False)
    retire.add_argument("node", metavar="NODE", nargs="?", help="a dead node; by default this one, after a drain")
    retire.add_argument("--kubeconfig", metavar="FILE", help="admin credentials (default: $KUBECONFIG, or k3s's own)")
    retire.add_argument(
        "--timeout", type=_duration, default=60.0, metavar="TIME", help="how long to wait for the deletion (1m)"
    )
    ask_first(retire)

    summary = "show the effective settings, or validate them"
    config = add("config:config", summary, "config", "config validate new.yaml", json=True, root=False)
    validate = config.add_subparsers(dest="action", metavar="ACTION").add_parser(
        "validate", help="check the files", formatter_class=_Formatter
    )
    validate.add_argument("file", metavar="FILE", nargs="?", help="this one alone, instead of those in force together")
    validate.add_argument("-q", "--quiet", action="store_true", help="print only warnings and errors")
    validate.add_argument("--json", action="store_true", default=argparse.SUPPRESS, help="print its values as JSON")

    completion = add("install:completion", "print a shell's completion script", "completion bash", root=False)
    completion.add_argument("shell", choices=("bash", "zsh"))
    add("install:install", "set up the units, after installing with pip or pipx", "install")
    add("install:uninstall", "remove what `install` set up", "uninstall")
    add("service:run", "be the daemon (systemd runs this)", "run")
    add("service:stop_hook", "drain if the system is stopping (systemd runs this)", "stop-hook")
    return parser


def _number_or_id(text: str) -> int | str:
    """An id may be cut short, or spelled as journalctl's match."""
    if re.fullmatch(r"[1-9][0-9]{0,2}", text):
        return int(text)
    if found := re.fullmatch(r"(?:shutdown_id=)?([0-9a-f]{4,32})", text.strip().lower().replace("-", "")):
        return found[1]
    raise argparse.ArgumentTypeError(f"{text!r} is neither a number from 1 up nor a shutdown's id")


def _duration(text: str) -> float:
    from k3s_shutdownd.core.text import parse_duration

    try:
        seconds = parse_duration(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error
    if seconds < 1:
        raise argparse.ArgumentTypeError("must be at least 1s")
    return seconds


def main(argv: Sequence[str] | None = None, paths: Paths = Paths()) -> int:  # noqa: B008 - it is frozen
    parser = build_parser()
    arguments = parser.parse_args(argv)
    if arguments.command is None:
        parser.print_help()
        return USAGE
    try:
        if arguments.needs_root and os.geteuid() != 0:
            raise PermissionError
        # It is imported only now, so that no command pays for another's libraries.
        module, _, function = arguments.handler.partition(":")
        code: int = getattr(importlib.import_module(f"k3s_shutdownd.cli.{module}"), function)(arguments, paths)
        sys.stdout.flush()
        return code
    except PermissionError as error:
        if os.geteuid() == 0:
            return _fail(str(error), FAILURE)
        return _fail(f"`{arguments.command}` needs root; run it with sudo", NEEDS_ROOT)
    except Error as error:
        return _fail(str(error), FAILURE)
    except KeyboardInterrupt:
        return _fail("interrupted", INTERRUPTED)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # The flush at exit would fail too.
        return FAILURE


def _fail(message: str, code: int) -> int:
    text = textwrap.fill(f"{PROGRAM}: {printable(message)}", width(), subsequent_indent="  ", break_on_hyphens=False)
    print(text, file=sys.stderr)
    return code
