"""Today's code offers all that the release did. What only a node can show is in tests/e2e/test_upgrade.py."""

import asyncio
import contextlib
import io
import json
import os
import re
import shlex
import socket
import struct
import subprocess
import sys
from pathlib import Path
from typing import Any

import pytest

import k3s_shutdownd
from k3s_shutdownd.cli.main import main
from k3s_shutdownd.cli.parser import build_parser
from k3s_shutdownd.config.files import load_config
from k3s_shutdownd.host.journal import MessageId, log_entry, use_journal
from k3s_shutdownd.model.nodes import fence_patch, lift_patch, node_from_api
from k3s_shutdownd.model.report import Entry
from k3s_shutdownd.store.checkpoint import Checkpoint
from k3s_shutdownd.store.daemon_status import read_status, write_status
from k3s_shutdownd.store.last_known import load_last_known, save_last_known
from k3s_shutdownd.store.metrics import write_metrics
from k3s_shutdownd.store.paths import Paths
from k3s_shutdownd.store.reports import Reports
from tests.released import SAMPLES, commands, lost_fields, lost_values, parse, phases, sample
from tests.unit.fakes import begin_shutdown
from tests.unit.virtual_time import in_virtual_time

ROOT = Path(__file__).parents[2]
MARKS = "k3s-shutdownd/marks"
EXCLUDE = "node.kubernetes.io/exclude-from-external-load-balancers"
# One node doesn't show them all, so these are from the release's manual.
WORDS = {
    "trigger": "logind stop-hook drain",
    "result": "clean unclean unfinished called-off observed",
    "outcome": "done skipped noted planned stopped unmounted released "
    "failed timed-out degraded overridden killed forced detached left",
    "topic": "phase pod mount volume process hook override note",
}


def printed(paths: Paths, command: str) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.suppress(SystemExit):
        main(shlex.split(command), paths)
    return out.getvalue()


def answer(paths: Paths, command: str) -> Any:
    return json.loads(printed(paths, f"{command} --json"))


def restore(name: str, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes((SAMPLES / name).read_bytes())


def report_file(paths: Paths) -> Path:
    return paths.state / f"reports/000001-{sample('stored-report.json')['id']}.json"


def this_process() -> dict[str, int]:
    """In place of the daemon, whose file counts only while it lives."""
    return {"pid": os.getpid(), "started": int(Path("/proc/self/stat").read_text().rpartition(") ")[2].split()[19])}


def altered(fields: dict[str, Any]) -> dict[str, Any]:
    """Each flag, number and text differs, so a reader that skips a key can't get it right by its default."""
    changes = {bool: lambda v: not v, int: lambda v: v + 1, float: lambda v: v + 1, str: lambda v: f"{v}x"}
    return {key: changes.get(type(v), lambda v: "x" if v is None else v)(v) for key, v in fields.items()}


@pytest.fixture
def drained(paths: Paths) -> Paths:
    """The files of a node that the release has drained."""
    restore("stored-report.json", report_file(paths))
    restore("progress-drained.jsonl", paths.runtime / "progress.jsonl")
    (paths.runtime / "daemon.json").write_text(json.dumps(sample("daemon.json") | this_process()))
    return paths


@pytest.mark.parametrize(
    ("new", "fields", "values"),
    [
        ({"kind": "A", "items": [{"topic": "pod", "at": 1.0, "why": None, "more": 1}], "more": 1}, 0, 0),
        ({"kind": "A", "items": [{"topic": "pod", "at": 2, "why": "x"}]}, 0, 2),
        ({"kind": "A", "items": [{"topic": "pod", "at": "1", "why": None}]}, 1, 1),
        ({"kind": "A", "items": [{"topic": "pod", "at": True, "why": None}]}, 1, 1),
        ({"kind": "A", "items": [{"topic": "pod", "at": 1}, {"topic": "mount", "why": None}]}, 1, 1),
        ({"kind": "B", "items": [{"topic": "pod", "at": 1, "why": None}]}, 1, 1),
    ],
    ids=["additions", "other values", "text for a number", "flag for a number", "moved", "renamed"],
)
def test_comparisons(new: Any, fields: int, values: int) -> None:
    """They let additions pass, and notice what is gone or of another type."""
    old = {"kind": "A", "items": [{"topic": "pod", "at": 1, "why": None}]}
    assert (len(lost_fields(old, new)), len(lost_values(old, new))) == (fields, values)


def test_entry_points() -> None:
    """The script that pip installs, `python -m` and `__version__` agree."""
    assert '\nk3s-shutdownd = "k3s_shutdownd.cli.main:main"\n' in (ROOT / "pyproject.toml").read_text()
    assert re.match(r"\d+\.\d+\.\d+", k3s_shutdownd.__version__)
    script = "import sys; from k3s_shutdownd.cli.main import main; sys.exit(main())"
    for start in (["-m", "k3s_shutdownd"], ["-c", script]):
        output = subprocess.check_output([sys.executable, *start, "--version"], cwd=ROOT, text=True)
        assert output == f"k3s-shutdownd {k3s_shutdownd.__version__}\n"
        assert subprocess.run([sys.executable, *start], cwd=ROOT, capture_output=True).returncode == 2


def test_commands_and_flags(paths: Paths) -> None:
    """Every command is there, with each flag in each spelling, and a flag that took a value still does."""

    def spellings(found: Any) -> set[tuple[str, str]]:
        return {(command, argument) for command in found for argument in found[command]["arguments"]}

    today = commands(lambda command: printed(paths, f"{command} --help"))
    assert spellings(sample("commands.json")) - spellings(today) == set()


def test_examples() -> None:
    """The command lines in the release's help are still accepted. They are only parsed, since some power off."""
    for command, shown in sample("commands.json").items():
        for line in shown["examples"]:
            assert build_parser().parse_args(shlex.split(line)).command == line.split()[0], command


def test_config(paths: Paths) -> None:
    """Every key is read as it was, and shown as it was."""
    restore("config.yaml", paths.config)
    old, new = sample("config.json"), answer(paths, "config")
    assert lost_fields(old, new) == [] and lost_values(old["values"], new["values"]) == []
    validate = f"config validate {shlex.quote(str(SAMPLES / 'config-by-priority.yaml'))}"
    assert lost_values(sample("config-validate.json"), answer(paths, validate)) == []


def test_last_good_config(paths: Paths) -> None:
    """The release's copy stands in for a broken file, hooks' commands and all, and today's copy has its keys."""
    copy = paths.state / "last-good-config.json"
    restore("config.yaml", paths.config)
    sound = load_config(paths, remember=True).config
    assert lost_values(sample("last-good-config.json"), json.loads(copy.read_text())) == []
    restore("last-good-config.json", copy)
    paths.config.write_text("broken")
    loaded = load_config(paths)
    assert loaded.problem and loaded.config == sound


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("status", "status.json"),
        ("report", "report.json"),
        ("report", "drain.json"),
        ("report --list", "report-list.json"),
    ],
)
def test_documents(drained: Paths, command: str, name: str) -> None:
    """From the release's files, a command says all that the release said."""
    assert lost_values(sample(name), answer(drained, command)) == []


def test_stored_report(drained: Paths) -> None:
    """It is saved again under the same name with nothing lost."""
    reports = Reports(drained)
    report = reports.latest()
    report_file(drained).unlink()
    reports.save(report)
    assert lost_values(sample("stored-report.json"), json.loads(report_file(drained).read_text())) == []


@pytest.mark.parametrize("key", WORDS)
def test_words_of_a_report(drained: Paths, key: str) -> None:
    """A report opens whichever trigger, result, topic or outcome it has."""
    for word in WORDS[key].split():
        old = sample("stored-report.json")
        (old if key in old else old["entries"][0])[key] = word
        report_file(drained).write_text(json.dumps(old))
        assert lost_values(old, answer(drained, "report")) == []


def test_metrics(drained: Paths) -> None:
    """From the release's files come the release's samples, with their labels and types."""
    restore("config.yaml", drained.config)
    drained.config.write_text(drained.config.read_text().replace("/run/k3s-shutdownd", str(drained.runtime)))
    write_metrics(drained, load_config(drained).config, read_status(drained), Reports(drained).latest())
    new = parse("metrics.prom", (drained.runtime / "k3s-shutdownd.prom").read_text())
    assert [each for each in sample("metrics.prom") if each not in new] == []


def test_message_ids() -> None:
    """A saved `journalctl MESSAGE_ID=` goes on matching."""
    released = {entry["MESSAGE_ID"] for entry in sample("journal.jsonl") if "MESSAGE_ID" in entry}
    assert released - {each.value for each in MessageId} == set()


def test_journal_fields(tmp_path: Path) -> None:
    """The entries of the release's report reach the journal with the same fields, ids and priorities."""
    report, written = sample("stored-report.json"), []
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as journald:
        journald.bind(str(tmp_path / "j"))
        use_journal(str(tmp_path / "j"))
        for entry in report["entries"]:
            log_entry(report["id"], Entry.from_json(entry))
            rest, fields = journald.recv(1 << 20, socket.MSG_DONTWAIT), {}
            while rest:
                name, _, rest = rest.partition(b"\n")
                end = 8 + struct.unpack("<Q", rest[:8])[0]
                fields[name.decode()], rest = rest[8:end].decode(), rest[end + 1 :]
            written.append(fields | {"MESSAGE": ""})  # Its wording is for people, and may change.
    released = [e | {"MESSAGE": ""} for e in sample("journal.jsonl") if "PHASE" in e and report["id"] in e.values()]
    assert released and [old for old in released if not any(old.items() <= new.items() for new in written)] == []


def test_marks() -> None:
    """The release's marks are lifted, and today's are written the same way."""
    marks, metadata = sample("marks.json"), {"name": "agent", "uid": "1", "resourceVersion": "1"}
    fenced = {"labels": {EXCLUDE: "true"}, "annotations": {MARKS: (SAMPLES / "marks.json").read_text()}}
    node = node_from_api({"metadata": metadata | fenced, "spec": {"unschedulable": True}})
    lifted = {"metadata": {"annotations": {MARKS: None}, "labels": {EXCLUDE: None}}, "spec": {"unschedulable": None}}
    assert lost_values(lifted, lift_patch(node, node.marks)) == []
    patch = fence_patch(node_from_api({"metadata": metadata}), marks["shutdownId"], marks["bootId"])
    assert lost_values(marks, json.loads(patch["metadata"]["annotations"][MARKS])) == []


def pods_after_reading(paths: Paths, document: Any) -> Any:
    file = paths.runtime / "pods.json"
    file.write_text(json.dumps(document))
    known = load_last_known(paths)
    file.unlink()
    save_last_known(paths, *known)
    return json.loads(file.read_text())


def test_pod_list(paths: Paths) -> None:
    """Every key is read and written again, whatever keys a later version has added."""
    old = sample("pods.json")
    old["servers"].append("https://192.0.2.1:6443")
    old["pods"].append(altered(old["pods"][0]) | {"ports": [2049], "sidecars": ["proxy"]})
    later = old | {"more": 1, "pods": [pod | {"more": 1} for pod in old["pods"]]}
    assert lost_values(old, pods_after_reading(paths, later)) == []


def test_pod_list_with_keys_missing(paths: Paths) -> None:
    """A pod needs only its identity."""
    identity = {"uid": "1", "namespace": "default", "name": "web"}
    expected = {"servers": [], "pods": [identity | {"grace": 30, "priority": 0, "labels": {}, "object_uid": None}]}
    assert lost_values(expected, pods_after_reading(paths, {"pods": [identity]})) == []


def status_after_reading(paths: Paths, document: Any) -> Any:
    file = paths.runtime / "daemon.json"
    file.write_text(json.dumps(document))
    status = read_status(paths)
    file.unlink()
    write_status(paths, status)
    return json.loads(file.read_text())


def test_daemon_status(paths: Paths) -> None:
    """Every key is read and written again, whatever keys a later version has added."""
    for fields in (sample("daemon.json"), altered(sample("daemon.json"))):
        old = fields | this_process() | {"formatVersion": 1}
        assert lost_values(old, status_after_reading(paths, old | {"more": 1})) == []


def test_daemon_status_with_keys_missing(paths: Paths) -> None:
    """A daemon that doesn't say that it holds the lock is running, and protects nothing."""
    (paths.runtime / "daemon.json").write_text(json.dumps(this_process()))
    expected = {"daemonRunning": True, "lockHeld": False, "state": "unprotected", "node": None}
    assert lost_values(expected, answer(paths, "status")) == []


@pytest.mark.parametrize("text", ["[]", "null", '{"pods": [1]}', '{"pods": [{}]}', '{"pods": 1}'])
def test_files_of_another_shape(paths: Paths, text: str) -> None:
    """They count as absent."""
    for name in ("pods.json", "daemon.json"):
        (paths.runtime / name).write_text(text)
    assert load_last_known(paths) == ([], []) and read_status(paths) is None


def test_urgency(paths: Paths) -> None:
    """The release's request to hurry is read, and passed on in the same form."""
    file, checkpoint = paths.runtime / "urgency.json", Checkpoint(paths)
    restore("urgency.json", file)
    urgency = checkpoint.urgency()
    file.unlink()
    checkpoint.hurry(urgency)
    assert lost_values(sample("urgency.json"), json.loads(file.read_text())) == []


@pytest.mark.parametrize("name", ["progress-midway.jsonl", "progress-drained.jsonl"])
def test_progress(paths: Paths, name: str) -> None:
    """It gives back the report as far as it had come."""
    restore(name, paths.runtime / "progress.jsonl")
    first, *lines = sample(name)
    old = first["begin"] | {"entries": [line["entry"] for line in lines if "entry" in line]}
    old["result"] = lines[-1].get("end", "unfinished")
    del old["duration"]
    assert lost_values(old, Checkpoint(paths).load().to_json()) == []


def test_status_midway(paths: Paths) -> None:
    """The phase shows for as long as the process that entered it lives."""
    lines = sample("progress-midway.jsonl")
    for line in lines:
        if line.get("step") == "phase":
            line["value"] |= this_process()
    (paths.runtime / "progress.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert lost_values({"state": "shutting-down", "phase": "stop residents"}, answer(paths, "status")) == []


@in_virtual_time
async def test_phases(node: Any, machine: Any) -> None:
    """A shutdown has each of the release's phases, under its name and in its order."""
    node.add_pod("web")
    released, report = phases(sample("drain.json")), await begin_shutdown(node, machine)
    assert [phase for phase in phases(report.to_json()) if phase in released] == released


def progress_on_the_simulated_node() -> str:
    """The midway sample with the simulation's clock and ids, as if the daemon had died a second ago."""
    text, lines = (SAMPLES / "progress-midway.jsonl").read_text(), sample("progress-midway.jsonl")
    subjects = {line["step"]: line["subject"] for line in lines if "step" in line}
    for step, simulated in (("left-to-kubelet", "web"), ("stopping", "net"), ("signal", "net/main")):
        text = text.replace(subjects[step], simulated)
    lines = [line for line in parse("progress.jsonl", text) if line.get("step") != "containerd"]
    shift = asyncio.get_running_loop().time() - 1 - max(line.get("at", 0) for line in lines)
    shifted = [line | {key: line[key] + shift for key in ("at", "started") if key in line} for line in lines]
    return "\n".join(map(json.dumps, shifted))


@in_virtual_time
async def test_taking_over(node: Any, machine: Any, paths: Paths) -> None:
    """The release's shutdown is finished under its id, and its hook and signal aren't repeated."""
    # The simulation saw neither. A second hook would time out, and only a second signal could spare `net` the kill.
    node.add_pod("net", None, grace=60, hook_takes=600, exits_after=1)
    node.add_pod("cni", None, labels={"k8s-app": "cilium"})
    (paths.runtime / "progress.jsonl").write_text(progress_on_the_simulated_node())
    first, *lines = sample("progress-midway.jsonl")
    earlier = [line["entry"] for line in lines if "entry" in line]

    report = (await begin_shutdown(node, machine)).to_json()

    assert lost_values({"id": first["begin"]["id"], "entries": earlier}, report) == []
    later = [(e["subject"], e["outcome"]) for e in report["entries"][len(earlier) :] if e["topic"] in ("pod", "hook")]
    assert later == [("default/net", "killed"), ("default/cni", "stopped")]
