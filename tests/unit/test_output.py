"""What people read: it leads with the answer, fits the screen, and uses their words."""

import asyncio
import contextlib
import io
import re
from dataclasses import replace

import pytest

from k3s_shutdownd.cli.check import show_verdict
from k3s_shutdownd.cli.plan import show_plan
from k3s_shutdownd.cli.progress import Progress, QueueProgress
from k3s_shutdownd.cli.report import show_every_entry, show_report
from k3s_shutdownd.core.config import Config
from k3s_shutdownd.core.messages import CordonRecord, LastShutdown, PublishedStatus
from k3s_shutdownd.core.nodes import Node
from k3s_shutdownd.core.report import Result, Topic, Trigger, phase_title
from k3s_shutdownd.core.text import in_words
from k3s_shutdownd.host.waiting import now
from k3s_shutdownd.plan.findings import ok
from k3s_shutdownd.shutdown.run import Request, run_shutdown
from tests.unit.fakes import as_only_server, dry_run_on, start_server_daemon
from tests.unit.manifests import HOST_NETWORK, NOT_READY_FOR_300_S, claim, deploy, host_path, nfs
from tests.unit.samples import Terminal, report_numbered
from tests.unit.simulation import NEVER, SPARE_NODE
from tests.unit.virtual_time import in_virtual_time

JARGON = re.compile(r"\b(fence|resident|seal|sweep|deferNotReady|stopInPlace|skipped|budget)", re.IGNORECASE)
LONG = "kube-prometheus-stack-prometheus-node-exporter-with-a-suffix"


def five_pods(node):
    deploy(node, "web")
    deploy(node, "queue", kind="StatefulSet")
    deploy(node, "wiki", nfs())
    deploy(node, "postgres", claim("local-path"))
    deploy(node, "gitea", host_path("/srv/gitea"), NOT_READY_FOR_300_S)


def a_dozen_pods(node):
    five_pods(node)
    deploy(node, LONG, host_path("/var/lib/" + "deep/" * 30))
    deploy(node, "broker", HOST_NETWORK)
    deploy(node, "api", replicas=4)
    deploy(node, "logs", kind="DaemonSet")


async def start(node, scene):
    scene(node)
    start_server_daemon(node)
    await asyncio.sleep(0.01)
    node.start()


def printed(show, *arguments, **options):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        show(*arguments, **options)
    return out.getvalue()


def flat(text):
    return " ".join(text.split())


async def drain(machine, out, **options):
    with contextlib.redirect_stdout(out), Progress(**options) as progress:
        request = Request(Trigger.DRAIN, "drain", now())
        return await run_shutdown(request, machine, Config(), machine.live_view(), progress)


@pytest.mark.parametrize(("terminal", "widest"), [(None, 100), (200, 100), (80, 80), (60, 60)])
@in_virtual_time
async def test_every_line_fits(node, machine, monkeypatch, terminal, widest):
    monkeypatch.setenv("COLUMNS", str(terminal or ""))
    await start(node, a_dozen_pods)
    dry_run, progress = await dry_run_on(machine), io.StringIO()
    report = await drain(machine, progress, verbose=True)
    texts = [
        *(printed(show_plan, dry_run, verbose=verbose) for verbose in (False, True)),
        *(printed(show_verdict, dry_run.findings, verbose=verbose) for verbose in (False, True)),
        *(printed(show, report) for show in (show_report, show_every_entry)),
        progress.getvalue(),
    ]
    assert widest - 20 < max(len(line) for text in texts for line in text.splitlines()) <= widest


@in_virtual_time
async def test_plan_begins_with_what_is_down_what_moves_and_how_long(node, machine):
    await start(node, five_pods)
    dry_run = await dry_run_on(machine)
    text = printed(show_plan, dry_run)
    lead = flat(text.partition("\n\n")[0])
    marks = [
        "default/postgres will be down: its volume default/local-path is on this node.",
        "default/queue will be down while it moves",
        "default/queue, default/web, default/wiki will move to another node.",
        "and a power-off ends within 149 s.",
    ]
    assert sorted(marks, key=lead.index) == marks and "default/web will be down" not in lead
    assert not JARGON.search(text) and "deferNotReady" in printed(show_plan, dry_run, verbose=True)


@in_virtual_time
async def test_plan_and_check_agree_on_a_pod_that_stays_while_another_node_serves(node, machine):
    deploy(node, "pair", claim("local-path"), kind="StatefulSet", elsewhere=1)
    node.start()
    dry_run = await dry_run_on(machine)
    sentence = "default/pair will be down: its volume default/local-path is on this node. Its Service stays up"
    assert sentence in flat(printed(show_plan, dry_run))
    assert sentence in flat(printed(show_verdict, dry_run.findings, verbose=False))


def test_the_queue_says_each_cause_once(capsys):
    queue = QueueProgress(verbose=False)
    for cause in ("a1 is draining", "a1 is still recovering: a, b", "a1 is still recovering: b", "a2 is draining"):
        queue.waits(cause)
    assert [line.split()[1:4:2] for line in capsys.readouterr().err.splitlines()] == [
        ["a1", "draining"],
        ["a1", "still"],
        ["a2", "draining"],
    ]


@in_virtual_time
async def test_check_gives_the_verdict_and_what_needs_attention_and_counts_the_rest(node, machine):
    deploy(node, "postgres", claim("local-path"))
    machine = as_only_server(node, machine)
    node.other_nodes = [SPARE_NODE]
    node.start()
    findings = [ok("lock", "the daemon holds the lock"), *(await dry_run_on(machine)).findings]
    assert printed(show_verdict, findings, verbose=False).splitlines() == [
        "The next reboot is safe, with 1 warning.",
        "",
        "Warning: default/postgres will be down: its volume default/local-path is on this node",
        "    Fix: none is safe, so reboot when it may be down",
        "Note:    the API will be down during this reboot",
        "",
        "3 other checks passed; --verbose lists them.",
    ]
    assert "the daemon holds the lock" in printed(show_verdict, findings, verbose=True)


@in_virtual_time
async def test_a_drain_of_five_pods_takes_25_lines_at_most(node, machine):
    await start(node, five_pods)
    report = await drain(machine, out := io.StringIO())
    text = out.getvalue()
    assert len(text.splitlines()) <= 23, "`drain` adds two lines"
    assert len(re.findall(r"s  (?:evicted|stopped) default/", text)) == 5
    assert report.note("deferNotReady") and not JARGON.search(text + printed(show_report, report))
    assert [each.subject for each in report.about(Topic.PHASE) if phase_title(each.subject) == each.subject] == []


@in_virtual_time
async def test_a_terminal_shows_what_goes_on_and_keeps_only_what_happened(node, machine, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    node.add_pod("db", "StatefulSet", exits_after=12)
    node.start()
    await drain(machine, out := Terminal())
    kept = [line.rpartition("\r\x1b[K")[2] for line in out.getvalue().split("\n")]
    assert "  11 s  evicting pods: waiting for default/db to exit ..." in out.getvalue()
    assert "  12 s  evicted default/db in 12 s" in kept and kept[-1] == "" and "waiting" not in "".join(kept)


@in_virtual_time
async def test_a_pipe_hears_once_of_a_long_wait_and_of_every_problem(node, machine):
    node.add_pod("db", "StatefulSet", exits_after=NEVER)
    node.start()
    await drain(machine, out := io.StringIO())
    assert out.getvalue().count("waiting for default/db to exit") == 1 and "default/db killed" in out.getvalue()


@pytest.mark.parametrize(
    ("trigger", "by_timer", "who"),
    [
        (Trigger.LOGIND, False, "logind"),
        (Trigger.STOP_HOOK, False, "systemd, without logind"),
        (Trigger.DRAIN, False, "a command"),
        (Trigger.DRAIN, True, "the timer"),
    ],
)
def test_a_report_says_who_started_it(trigger, by_timer, who):
    report = replace(report_numbered(1, trigger=trigger), by_timer=by_timer)
    assert f"started by {who}\n" in printed(show_report, report)
    assert report.opening == f"Draining the node for a reboot, started by {who}"


@pytest.mark.parametrize(
    ("last", "is_unreachable", "stage"),
    [
        (("earlier", "reboot", Result.CLEAN), False, "draining"),
        (("earlier", "reboot", Result.CLEAN), True, "off"),
        (("this", "drain", Result.CLEAN), False, "drained"),
        (("this", "drain", Result.UNCLEAN), True, "drained"),
        (("this", "drain", Result.CALLED_OFF), False, "partly drained"),
        (("this", "reboot", Result.CLEAN), False, "rebooting"),
        (("this", "reboot", Result.CLEAN), True, "off"),
        (("this", "poweroff", Result.CLEAN), False, "off"),
    ],
)
def test_a_node_that_is_going_down_is_draining_drained_or_off(last, is_unreachable, stage):
    status = PublishedStatus("1", "boot", "protected", LastShutdown(*last, 0, 0))
    record = CordonRecord("this", "boot", cordon=True, label=True)
    node = Node("a1", boot_id="boot", cordon_record=record, daemon_status=status, is_unreachable=is_unreachable)
    assert node.absence == f"a1 is {stage}" and replace(node, boot_id="next").stage is None


def test_times_have_one_form():
    times = 0, 0.04, 0.44, 0.96, 3.7, 14.4, 150, 180, 245, 3600, 14525
    assert ", ".join(map(in_words, times)) == "0 s, 0 s, 0.4 s, 1 s, 4 s, 14 s, 150 s, 3 min, 4 min 5 s, 1 h, 4 h 2 min"
