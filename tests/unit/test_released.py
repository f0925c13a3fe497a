"""Today's code offers all that the releases did. What only a node can show is in tests/e2e/test_upgrade.py."""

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
from k3s_shutdownd.cli.main import build_parser, main
from k3s_shutdownd.config.files import load_config
from k3s_shutdownd.core.report import ENTRY
from k3s_shutdownd.daemon.duties import begin_boot
from k3s_shutdownd.host.journal import MessageId, log_entry, use_journal
from k3s_shutdownd.kube.nodes import (
    CLUSTER_SHUTDOWN,
    DAEMON_STATUS,
    HAND_OVER_REQUEST,
    OFFER,
    REBOOT_REQUEST,
    cordon_patch,
    node_from_api,
    uncordon_patch,
)
from k3s_shutdownd.kube.objects import return_patch
from k3s_shutdownd.store.checkpoint import Checkpoint
from k3s_shutdownd.store.metrics import write_metrics
from k3s_shutdownd.store.paths import Paths
from k3s_shutdownd.store.reports import Reports
from k3s_shutdownd.store.run_files import (
    keep_announcement,
    load_last_known,
    load_last_seen,
    read_status,
    save_last_known,
    save_last_seen,
    standing_announcer,
    write_status,
)
from tests.released import LATEST, RELEASES, Release, commands, lost_fields, lost_values, parse, phases
from tests.unit.fakes import begin_shutdown
from tests.unit.objects import api_pod
from tests.unit.virtual_time import in_virtual_time

ROOT = Path(__file__).parents[2]
MARKS = "k3s-shutdownd/marks"
EXCLUDE = "node.kubernetes.io/exclude-from-external-load-balancers"
# One node doesn't show them all, so these are from the releases' manuals.
WORDS = {
    "trigger": "logind stop-hook drain none",
    "result": "clean unclean unfinished called-off observed undrained",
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


def restore(release: Release, name: str, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes((release.samples / name).read_bytes())


def report_file(release: Release, paths: Paths) -> Path:
    return paths.state / f"reports/000001-{release.sample('stored-report.json')['id']}.json"


def this_process() -> dict[str, int]:
    """In place of the daemon, whose file counts only while it lives."""
    return {"pid": os.getpid(), "started": int(Path("/proc/self/stat").read_text().rpartition(") ")[2].split()[19])}


def altered(fields: dict[str, Any]) -> dict[str, Any]:
    """Each flag, number and text differs, so a reader that skips a key can't get it right by its default."""
    changes = {bool: lambda v: not v, int: lambda v: v + 1, float: lambda v: v + 1, str: lambda v: f"{v}x"}
    return {key: changes.get(type(v), lambda v: "x" if v is None else v)(v) for key, v in fields.items()}


@pytest.fixture(params=RELEASES, ids=str)
def release(request: pytest.FixtureRequest) -> Release:
    return request.param


@pytest.fixture
def drained(release: Release, paths: Paths) -> Paths:
    """The files of a node that the release has drained."""
    restore(release, "stored-report.json", report_file(release, paths))
    restore(release, "progress-drained.jsonl", paths.runtime / "progress.jsonl")
    (paths.runtime / "daemon.json").write_text(json.dumps(release.sample("daemon.json") | this_process()))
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


def test_commands_and_flags(release: Release, paths: Paths) -> None:
    """Every command is there, with each flag in each spelling, and a flag that took a value still does."""

    def spellings(found: Any) -> set[tuple[str, str]]:
        return {(command, argument) for command in found for argument in found[command]["arguments"]}

    today = commands(lambda command: printed(paths, f"{command} --help"))
    assert spellings(release.sample("commands.json")) - spellings(today) == set()


def test_examples(release: Release) -> None:
    """The command lines in the release's help are still accepted. They are only parsed, since some power off."""
    for command, shown in release.sample("commands.json").items():
        for line in shown["examples"]:
            assert build_parser().parse_args(shlex.split(line)).command == line.split()[0], command


def test_config(release: Release, paths: Paths) -> None:
    """Every key is read as it was, and shown as it was."""
    restore(release, "config.yaml", paths.config)
    old, new = release.sample("config.json"), answer(paths, "config")
    assert lost_fields(old, new) == [] and lost_values(old["values"], new["values"]) == []
    validate = f"config validate {shlex.quote(str(release.samples / 'config-by-priority.yaml'))}"
    assert lost_values(release.sample("config-validate.json"), answer(paths, validate)) == []


def test_last_good_config(release: Release, paths: Paths) -> None:
    """The release's copy stands in for a broken file, hooks' commands and all, and today's copy has its keys."""
    copy = paths.state / "last-good-config.json"
    restore(release, "config.yaml", paths.config)
    sound = load_config(paths, remember=True).config
    assert lost_values(release.sample("last-good-config.json"), json.loads(copy.read_text())) == []
    restore(release, "last-good-config.json", copy)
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
def test_documents(release: Release, drained: Paths, command: str, name: str) -> None:
    """From the release's files, a command says all that the release said."""
    assert lost_values(release.sample(name), answer(drained, command)) == []


def test_stored_report(release: Release, drained: Paths) -> None:
    """It is saved again under the same name with nothing lost."""
    reports = Reports(drained)
    report = reports.latest()
    report_file(release, drained).unlink()
    reports.save(report)
    assert (
        lost_values(release.sample("stored-report.json"), json.loads(report_file(release, drained).read_text())) == []
    )


@pytest.mark.parametrize("key", WORDS)
def test_words_of_a_report(release: Release, drained: Paths, key: str) -> None:
    """A report opens whichever trigger, result, topic or outcome it has."""
    for word in WORDS[key].split():
        old = release.sample("stored-report.json")
        (old if key in old else old["entries"][0])[key] = word
        report_file(release, drained).write_text(json.dumps(old))
        assert lost_values(old, answer(drained, "report")) == []


def test_metrics(release: Release, drained: Paths, monkeypatch: pytest.MonkeyPatch) -> None:
    """From the release's files and its boot come the release's samples, with their labels and types."""
    values = {each["metric"]: each["value"] for each in release.sample("metrics.prom")}
    monkeypatch.setattr(
        "k3s_shutdownd.store.metrics.boot_time", lambda: values.get("k3s_shutdownd_boot_time_seconds", 0)
    )
    restore(release, "config.yaml", drained.config)
    drained.config.write_text(drained.config.read_text().replace("/run/k3s-shutdownd", str(drained.runtime)))
    write_metrics(drained, load_config(drained).config, read_status(drained), Reports(drained).latest())
    text = (drained.runtime / "k3s-shutdownd.prom").read_text()
    new = parse("metrics.prom", text.replace(f'"{k3s_shutdownd.__version__}"', f'"{release.version}"'))
    assert [each for each in release.sample("metrics.prom") if each not in new] == []


def test_message_ids(release: Release) -> None:
    """A saved `journalctl MESSAGE_ID=` goes on matching."""
    released = {entry["MESSAGE_ID"] for entry in release.sample("journal.jsonl") if "MESSAGE_ID" in entry}
    assert released - {each.value for each in MessageId} == set()


def test_journal_fields(release: Release, tmp_path: Path) -> None:
    """The entries of the release's report reach the journal with the same fields, ids and priorities."""
    report, written = release.sample("stored-report.json"), []
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as journald:
        journald.bind(str(tmp_path / "j"))
        use_journal(str(tmp_path / "j"))
        for entry in report["entries"]:
            log_entry(report["id"], ENTRY.load(entry))
            rest, fields = journald.recv(1 << 20, socket.MSG_DONTWAIT), {}
            while rest:
                name, _, rest = rest.partition(b"\n")
                end = 8 + struct.unpack("<Q", rest[:8])[0]
                fields[name.decode()], rest = rest[8:end].decode(), rest[end + 1 :]
            written.append(fields | {"MESSAGE": ""})  # Its wording is for people, and may change.
    released = [
        e | {"MESSAGE": ""} for e in release.sample("journal.jsonl") if "PHASE" in e and report["id"] in e.values()
    ]
    assert released and [old for old in released if not any(old.items() <= new.items() for new in written)] == []


def test_marks(release: Release) -> None:
    """The release's marks are lifted, and today's are written the same way."""
    marks, metadata = release.sample("marks.json"), {"name": "agent", "uid": "1", "resourceVersion": "1"}
    fenced = {"labels": {EXCLUDE: "true"}, "annotations": {MARKS: (release.samples / "marks.json").read_text()}}
    node = node_from_api({"metadata": metadata | fenced, "spec": {"unschedulable": True}})
    lifted = {"metadata": {"annotations": {MARKS: None}, "labels": {EXCLUDE: None}}, "spec": {"unschedulable": None}}
    assert lost_values(lifted, uncordon_patch(node, node.cordon_record)) == []
    patch = cordon_patch(node_from_api({"metadata": metadata}), marks["shutdownId"], marks["bootId"])
    assert lost_values(marks, json.loads(patch["metadata"]["annotations"][MARKS])) == []


def pods_after_reading(paths: Paths, document: Any) -> Any:
    file = paths.runtime / "pods.json"
    file.write_text(json.dumps(document))
    known = load_last_known(paths)
    file.unlink()
    save_last_known(paths, *known)
    return json.loads(file.read_text())


def test_pod_list(release: Release, paths: Paths) -> None:
    """Every key is read and written again, whatever keys a later version has added."""
    old = release.sample("pods.json")
    old["servers"].append("https://192.0.2.1:6443")
    old["pods"].append(altered(old["pods"][0]) | {"ports": [2049], "sidecars": ["proxy"]})
    later = old | {"more": 1, "pods": [pod | {"more": 1} for pod in old["pods"]]}
    assert lost_values(old, pods_after_reading(paths, later)) == []


def status_after_reading(paths: Paths, document: Any) -> Any:
    file = paths.runtime / "daemon.json"
    file.write_text(json.dumps(document))
    status = read_status(paths)
    file.unlink()
    write_status(paths, status)
    return json.loads(file.read_text())


def test_daemon_status(release: Release, paths: Paths) -> None:
    """Every key is read and written again, whatever keys a later version has added."""
    for fields in (release.sample("daemon.json"), altered(release.sample("daemon.json"))):
        old = fields | this_process() | {"formatVersion": 1}
        assert lost_values(old, status_after_reading(paths, old | {"more": 1})) == []


@pytest.mark.parametrize("text", ["[]", "null", '{"pods": [1]}', '{"pods": [{}]}', '{"pods": 1}'])
def test_files_of_another_shape(paths: Paths, text: str) -> None:
    """They count as absent."""
    for name in ("pods.json", "daemon.json"):
        (paths.runtime / name).write_text(text)
    assert load_last_known(paths) == ([], []) and read_status(paths) is None


def test_urgency(release: Release, paths: Paths) -> None:
    """The release's request to hurry is read, and passed on in the same form."""
    file, checkpoint = paths.runtime / "urgency.json", Checkpoint(paths)
    restore(release, "urgency.json", file)
    urgency = checkpoint.deadline_override()
    file.unlink()
    checkpoint.override_deadline(urgency)
    assert lost_values(release.sample("urgency.json"), json.loads(file.read_text())) == []


@pytest.mark.parametrize("name", ["progress-midway.jsonl", "progress-drained.jsonl"])
def test_progress(release: Release, paths: Paths, name: str) -> None:
    """It gives back the report as far as it had come."""
    restore(release, name, paths.runtime / "progress.jsonl")
    first, *lines = release.sample(name)
    old = first["begin"] | {"entries": [line["entry"] for line in lines if "entry" in line]}
    old["result"] = lines[-1].get("end", "unfinished")
    del old["duration"]
    assert lost_values(old, Checkpoint(paths).load().to_json()) == []


def test_status_midway(release: Release, paths: Paths) -> None:
    """The phase shows for as long as the process that entered it lives."""
    lines = release.sample("progress-midway.jsonl")
    for line in lines:
        if line.get("step") == "phase":
            line["value"] |= this_process()
    (paths.runtime / "progress.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert lost_values({"state": "shutting-down", "phase": "stop residents"}, answer(paths, "status")) == []


@in_virtual_time
async def test_phases(release: Release, node: Any, machine: Any) -> None:
    """A shutdown has each of the release's phases, under its name and in its order."""
    node.add_pod("web")
    released, report = phases(release.sample("drain.json")), await begin_shutdown(node, machine)
    assert [phase for phase in phases(report.to_json()) if phase in released] == released


def progress_on_the_simulated_node(release: Release) -> str:
    """The midway sample with the simulation's clock and ids, as if the daemon had died a second ago."""
    text, lines = (release.samples / "progress-midway.jsonl").read_text(), release.sample("progress-midway.jsonl")
    subjects = {line["step"]: line["subject"] for line in lines if "step" in line}
    for step, simulated in (("left-to-kubelet", "web"), ("stopping", "net"), ("signal", "net/main")):
        text = text.replace(subjects[step], simulated)
    lines = [line for line in parse("progress.jsonl", text) if line.get("step") != "containerd"]
    shift = asyncio.get_running_loop().time() - 1 - max(line.get("at", 0) for line in lines)
    shifted = [line | {key: line[key] + shift for key in ("at", "started") if key in line} for line in lines]
    return "\n".join(map(json.dumps, shifted))


@in_virtual_time
async def test_taking_over(release: Release, node: Any, machine: Any, paths: Paths) -> None:
    """The release's shutdown is finished under its id, and its hook and signal aren't repeated."""
    # The simulation saw neither. A second hook would time out, and only a second signal could spare `net` the kill.
    node.add_pod("net", None, grace=60, hook_takes=600, exits_after=1)
    node.add_pod("cni", None, labels={"k8s-app": "cilium"})
    (paths.runtime / "progress.jsonl").write_text(progress_on_the_simulated_node(release))
    first, *lines = release.sample("progress-midway.jsonl")
    earlier = [line["entry"] for line in lines if "entry" in line]

    report = (await begin_shutdown(node, machine)).to_json()

    assert lost_values({"id": first["begin"]["id"], "entries": earlier}, report) == []
    later = [(e["subject"], e["outcome"]) for e in report["entries"][len(earlier) :] if e["topic"] in ("pod", "hook")]
    assert later == [("default/net", "killed"), ("default/cni", "stopped")]


def node_with(name: str) -> Any:
    annotations = {f"k3s-shutdownd/{name}": (LATEST.samples / f"node-{name}.json").read_text()}
    return node_from_api(
        {"metadata": {"name": "agent", "uid": "1", "resourceVersion": "1", "annotations": annotations}}
    )


@pytest.mark.parametrize(
    ("name", "write_again", "label"),
    [
        ("status", lambda node: DAEMON_STATUS.patch(node.daemon_status), None),
        ("reboot", lambda node: REBOOT_REQUEST.patch(node.reboot), None),
        ("offer", lambda node: OFFER.patch(node.offer), None),
        ("hand-over-request", lambda node: HAND_OVER_REQUEST.patch(node.request), "k3s-shutdownd/hand-over-requested"),
        ("departure", lambda node: CLUSTER_SHUTDOWN.patch(node.cluster_shutdown), "k3s-shutdownd/departing"),
    ],
)
def test_annotations_on_a_node(name: str, write_again: Any, label: str | None) -> None:
    """Each is read, and written again with every key and value, and with the label that goes with it."""
    written = write_again(node_with(name))["metadata"]
    text = written["annotations"][f"k3s-shutdownd/{name}"]
    assert lost_values(LATEST.sample(f"node-{name}.json"), json.loads(text)) == []
    assert written["labels"] == ({label: "true"} if label else {})


def test_pod_that_was_handed_over() -> None:
    """It is known for one, and can be given back to its ReplicaSet."""
    metadata = LATEST.sample("orphan.json")
    pod = api_pod(owner=None, **metadata)
    patch = return_patch(pod, is_replaced=False)["metadata"]
    assert pod.is_orphan and patch["ownerReferences"] == [json.loads(metadata["annotations"]["k3s-shutdownd/owner"])]
    assert patch["labels"]["pod-template-hash"] == metadata["labels"]["k3s-shutdownd/pod-template-hash"]


def test_where_k3s_was_seen(paths: Paths) -> None:
    restore(LATEST, "k3s.json", file := paths.runtime / "k3s.json")
    location = load_last_seen(paths)
    file.unlink()
    save_last_seen(paths, location)
    assert lost_values(LATEST.sample("k3s.json"), json.loads(file.read_text())) == []


def test_announcement(paths: Paths) -> None:
    old = LATEST.sample("announcement.json")
    restore(LATEST, "announcement.json", file := paths.runtime / "announcement.json")
    assert [standing_announcer(paths, old["lapsesAt"] + offset) for offset in (-1, 1)] == [old["node"], None]
    file.unlink()
    keep_announcement(paths, old["node"], old["lapsesAt"])
    assert lost_values(old, json.loads(file.read_text())) == []


def test_boot_without_a_drain(paths: Paths) -> None:
    """The release's note of a boot makes the report that the release would have made."""
    restore(LATEST, "boot.json", file := paths.state / "boot.json")
    report = begin_boot(paths, "agent", "next")
    assert report.boot_id == LATEST.sample("boot.json")["bootId"]
    assert lost_fields(LATEST.sample("report-undrained.json"), report.to_json()) == []
    assert lost_fields(LATEST.sample("boot.json"), json.loads(file.read_text())) == []


def test_documented_names() -> None:
    """No one run shows all that the release's manual names, so each is looked for in the code and in today's manual."""
    code = "".join(file.read_text() for file in (ROOT / "k3s_shutdownd").rglob("*.py"))
    manual = "".join(file.read_text() for file in (ROOT / "docs").rglob("*.md"))
    names = [name for listed in LATEST.sample("names.json").values() for name in listed]
    assert [name for name in names if f'"{name}"' not in code] == []
    assert [name for name in names if name.removeprefix("k3s-shutdownd/") not in manual] == []
