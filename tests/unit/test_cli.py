import contextlib
import io
import json
import os
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import pytest

from k3s_shutdownd.cli.main import build_parser, main
from k3s_shutdownd.config.settings import describe
from k3s_shutdownd.core.config import Config
from k3s_shutdownd.core.report import Entry, Outcome, Result, Topic, Trigger
from k3s_shutdownd.core.schema import Json
from k3s_shutdownd.host.procfs import identify
from k3s_shutdownd.store.checkpoint import Checkpoint, Step
from k3s_shutdownd.store.paths import Paths
from k3s_shutdownd.store.reports import Reports
from k3s_shutdownd.store.run_files import DaemonStatus, write_status
from tests.unit.samples import HOSTILE, Terminal, report_numbered

Run = Callable[..., tuple[int, str, str]]


@pytest.fixture
def run(paths: Paths) -> Run:
    def run(*argv: str, terminal: bool = False) -> tuple[int, str, str]:
        with (
            contextlib.redirect_stdout(Terminal() if terminal else io.StringIO()) as out,
            contextlib.redirect_stderr(io.StringIO()) as err,
        ):
            try:
                code = main(argv, paths)
            except SystemExit as end:
                code = end.code
        return code, out.getvalue(), err.getvalue()

    return run


@pytest.mark.parametrize("command", ["", "status", "report", "config", "completion"])
def test_help(run: Run, command: str) -> None:
    """Help comes with examples."""
    code, out, _ = run(*command.split(), "--help")
    assert code == 0 and "examples:" in out


@pytest.mark.parametrize(
    "argv",
    ["", "bogus", "report 0", "report x", "report 1 --list", "completion csh", "config validate a b", "status --bogus"],
)
def test_wrong_usage(run: Run, argv: str) -> None:
    """Wrong usage exits with 2 and shows the right one."""
    code, out, err = run(*argv.split())
    assert code == 2 and "usage:" in out + err and max(map(len, (out + err).splitlines())) <= 100


@pytest.mark.parametrize(
    ("changes", "state", "code"),
    [
        ({}, "protected", 0),
        ({"observe_only": True}, "observing", 0),
        ({"lock_held": False}, "unprotected", 3),
        ({"k3s_problem": "k3s isn't installed"}, "unprotected", 3),
        ({"started": 0}, "unprotected", 3),
    ],
)
def test_status(run: Run, paths: Paths, changes: Json, state: str, code: int) -> None:
    """The node is protected only while a live daemon holds the lock."""
    write_status(paths, replace(DaemonStatus(os.getpid(), identify(os.getpid()).started, lock_held=True), **changes))
    words = {"protected": "is protected", "observing": "is only observed", "unprotected": "is not protected"}
    assert run("status")[0] == code and run("status")[1].startswith(f"This node {words[state]}")
    assert json.loads(run("status", "--json")[1])["state"] == state


def test_status_in_mid_reboot_names_the_pod_and_never_resume(run, paths):
    myself = identify(os.getpid())
    write_status(paths, DaemonStatus(myself.pid, myself.started, lock_held=True, waiting_for="`k3s-shutdownd resume`"))
    checkpoint = Checkpoint(paths)
    checkpoint.begin(replace(report_numbered(1, trigger=Trigger.DRAIN), result=Result.UNFINISHED), 0, 30)
    checkpoint.enter_phase("evict", 1)
    checkpoint.note(Step.WAITING, 2, value="waiting for default/db-0 to exit")
    during = run("status")[1]
    checkpoint.end(Result.CLEAN)
    assert "for default/db-0 to exit" in during and "resume" not in during + run("status")[1]


def test_status_during_a_drain(run: Run, paths: Paths) -> None:
    """A drain under way shows with its phase."""
    checkpoint = Checkpoint(paths)
    checkpoint.begin(replace(report_numbered(1, trigger=Trigger.DRAIN), result=Result.UNFINISHED), 0, 30)
    checkpoint.enter_phase("evict", 1)
    assert run("status")[1].startswith("This node is draining for its reboot: evicting pods.")
    assert {"state": "draining", "phase": "evict"}.items() <= json.loads(run("status", "--json")[1]).items()


@pytest.mark.parametrize(
    ("argv", "kind", "keys"),
    [
        (
            "status",
            "Status",
            "state phase daemonRunning lockHeld node deadline logindLimit waitingFor configProblem lastShutdown",
        ),
        ("report", "Report", "formatVersion id node bootId trigger action startedAt deadline duration result entries"),
        ("report --list", "ReportList", "items"),
        ("config", "Config", "values origins problem"),
    ],
)
def test_schema(run: Run, paths: Paths, argv: str, kind: str, keys: str) -> None:
    """Version 1 of each JSON document keeps its keys."""
    Reports(paths).save(report_numbered(1))
    document = json.loads(run(*argv.split(), "--json")[1])
    assert (document["schemaVersion"], document["kind"]) == (1, kind) and set(keys.split()) <= document.keys()


def test_history(run: Run, paths: Paths) -> None:
    """Reports count from the latest, and one that is corrupt or missing is an error that leaves the others readable."""
    assert run("report")[0] == 1
    for number in (1, 2):
        Reports(paths).save(report_numbered(number))
    Reports(paths).files()[0].write_text("{")
    assert [run("report", number)[0] for number in "123"] == [1, 0, 1]
    heading, corrupt, *_, whole = run("report", "--list")[1].splitlines()
    assert heading.index("RESULT") == corrupt.index("unreadable") == whole.index("clean")


@pytest.mark.parametrize("terminal", [False, True])
def test_escapes(run: Run, paths: Paths, monkeypatch: pytest.MonkeyPatch, terminal: bool) -> None:
    """Colour appears only on a terminal, and no name brings an escape or a line of its own."""
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    Reports(paths).save(report_numbered(1, Entry(Topic.MOUNT, HOSTILE, Outcome.LEFT, detail=HOSTILE)))
    plain, colours = re.subn(r"\x1b\[\d+m", "", run("report", terminal=terminal)[1])
    assert bool(colours) is terminal and "PRIORITY=0" in plain
    assert all(line.isprintable() and not line.startswith("PRIORITY") for line in plain.split("\n"))


def test_config(run: Run, paths: Paths) -> None:
    """Each value shows with its origin, and a hook's arguments never do."""
    paths.config.write_text(
        "shutdownGracePeriod: 90\nhooks:\n  beforeDrain:\n  - {name: a, command: [/bin/a, s3cret]}\n"
    )
    code, out, _ = run("config")
    assert code == 0 and re.search(r"^shutdownGracePeriod +/.* 1m30s$", out, re.MULTILINE)
    assert json.loads(run("config", "--json")[1])["origins"]["shutdownGracePeriod"] == f"{paths.config}:1"
    assert "s3cret" not in out + run("config", "--json")[1] + run("config", "validate", str(paths.config), "--json")[1]


def test_broken_config(run: Run, paths: Paths) -> None:
    """A mistake gives exit code 1 and one sentence with the place and the nearest key."""
    paths.config.write_text("\nstayCordonned: true\n")
    for code, _, err in (run("config"), run("config", "validate", str(paths.config))):
        assert code == 1 and err.count("k3s-shutdownd:") == 1 and f"{paths.config}:2" in err and "stayCordoned" in err


@pytest.mark.parametrize("name", ["absent.yaml", "run"])
def test_nothing_to_validate(run: Run, tmp_path: Path, name: str) -> None:
    """A missing file or a directory is not a valid configuration."""
    assert run("config", "validate", str(tmp_path / name))[0] == 1


@pytest.mark.parametrize("shell", ["bash", "zsh"])
def test_completion(run: Run, shell: str) -> None:
    """The completion script knows the commands and their options."""
    code, out, _ = run("completion", shell)
    assert code == 0 and "retire" in out and "--within" in out


def busy_report():
    long = "kube-system/" + "a-very-long-name-" * 14 + "x2b4q"
    return report_numbered(
        0xABCDEF << 104,
        Entry(Topic.POD, "default/web", Outcome.STOPPED, at=2, duration=2, facts={"method": "evicted"}),
        Entry(Topic.POD, long, Outcome.KILLED, at=8, duration=4, detail="was killed at its limit " * 9),
        Entry(Topic.NOTE, "Outage of default/db", Outcome.NOTED, at=8, duration=3, detail="3.0 s"),
        Entry(Topic.MOUNT, "/k/pods/1/volumes/pv/mount", Outcome.UNMOUNTED, at=8, facts={"claim": "default/data"}),
        *(Entry(Topic.MOUNT, f"/run/k3s/sandbox{number}/shm", Outcome.UNMOUNTED, at=8) for number in range(40)),
    )


def test_a_report_fits_100_columns_and_leads_with_what_matters(run, paths):
    Reports(paths).save(replace(busy_report(), result=Result.UNCLEAN))
    text = run("report")[1]
    marks = ["unclean", "killed", "default/db: 3.0 s", "|======== ", "=|", "default/data", "40 other"]
    assert sorted(marks, key=text.index) == marks and max(map(len, text.splitlines())) <= 100
    assert "sandbox7" not in text and "sandbox7" in run("report", "--all")[1]


def test_a_report_is_found_by_its_id_and_can_be_checked(run, paths):
    unclean = replace(busy_report(), result=Result.UNCLEAN)
    for each in (unclean, report_numbered(1), report_numbered(2)):
        Reports(paths).save(each)
    for name in (unclean.id, "ABCDEF", f"SHUTDOWN_ID={unclean.id}", "3"):
        assert unclean.id in run("report", name)[1] and run("report", name, "--check")[0] == 1
    assert run("report", "--check")[0] == run("report", "--list", "--check")[0] == 0
    assert "several" in run("report", "0000")[2] and "none" in run("report", "ffff")[2]


def test_one_of_a_thing_is_singular():
    assert "(1 pod, 1 problem)" in report_numbered(1, Entry(Topic.POD, "a", Outcome.KILLED)).summary()


def test_validate_without_a_file_checks_the_files_together(run, paths):
    paths.config.write_text("shutdownGracePeriod: 1m\n")
    assert run("config", "validate")[0] == 0
    paths.config.with_suffix(".yaml.d").mkdir()
    (paths.config.with_suffix(".yaml.d") / "a.yaml").write_text("shutdownGracePeriodCriticalPods: 90s\n")
    assert run("config", "validate")[0] == 1


def test_the_man_page_has_every_command_option_and_key():
    page = (Path(__file__).parents[2] / "packaging/k3s-shutdownd.8").read_text().replace("\\-", "-")
    commands = build_parser()._subparsers._group_actions[0].choices
    options = {
        name
        for each in commands.values()
        for action in each._actions
        for name in action.option_strings[-2:]
        if name.startswith("--")
    }
    assert [word for word in (*commands, *options, *describe(Config())) if word not in page] == []
