"""The released package, and scenes that play the same way on it and on the work tree's."""

import contextlib
import functools
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.e2e.product import (
    DROP_IN,
    PYTHONS,
    ROOT,
    STATE,
    cli_json,
    configure,
    only_on,
    place,
    shutting_down,
    wait_for_pod_list,
    wait_protected,
)
from tests.lab import now, wait
from tests.lab.storage import csi_claim, install_csi
from tests.lab.workloads import EVIDENCE, SAN, budget, claim, mount, pod_spec, workload
from tests.released import LATEST, parse

RUN = "/run/k3s-shutdownd"
MARKS = "k3s-shutdownd/marks"


@functools.cache
def released_package(suite, release=LATEST):
    """Built once, by the release's own scripts."""
    commit = release.commit
    package = ROOT / f"build/lab/released-{commit[:7]}-py{PYTHONS[suite]}.deb"
    if package.exists():
        return package
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
    if archive.returncode:
        raise RuntimeError(
            f"The released commit {commit[:7]} can't be read ({archive.stderr.decode().strip()}). "
            "The upgrade tests need a full clone; in a shallow one, run `git fetch --unshallow`."
        )
    dependencies = ROOT / "build/packaging"
    for directory in (dependencies, package.parent):
        directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=package.parent) as source:
        subprocess.run(["tar", "-xC", source], input=archive.stdout, check=True)
        Path(source, "build").mkdir()
        Path(source, "build/packaging").symlink_to(dependencies)
        argv = [sys.executable, "packaging/build.py", "deb", "--python", PYTHONS[suite]]
        output = subprocess.run(argv, cwd=source, check=True, stdout=subprocess.PIPE, text=True).stdout
        return Path(output.splitlines()[-1]).rename(package)


def install_afresh(node, package):
    """So that no file is left from another version."""
    node.sh("dpkg --purge k3s-shutdownd")
    node.install(package)
    wait_protected(node)


def progress(node):
    return parse("progress.jsonl", node.sh(f"cat {RUN}/progress.jsonl 2>/dev/null; true"))


def tour(lab, node):
    """Makes the installed version put out every kind of document, and returns their texts by the samples' names."""
    seen, began = {}, now()

    def ask(name, arguments):
        seen[name] = node.sh(f"k3s-shutdownd {arguments} --json || true")

    def copy(name, path):
        seen[name] = node.read(path)

    _one_of_each_topic(lab, node)
    node.put(DROP_IN, (LATEST.samples / "config.yaml").read_text())
    node.sh("systemctl restart k3s-shutdownd")
    wait_protected(node)
    ask("config.json", "config")
    copy("last-good-config.json", f"{STATE}/last-good-config.json")
    copy("pods.json", f"{RUN}/pods.json")
    copy("k3s.json", f"{RUN}/k3s.json")
    copy("boot.json", f"{STATE}/boot.json")
    node.put("/run/by-priority.yaml", (LATEST.samples / "config-by-priority.yaml").read_text())
    ask("config-validate.json", "config validate /run/by-priority.yaml")

    # A broken file fills the fields that are null on a sound node. The last good values stay in force.
    node.put(DROP_IN, "stayCordonned: true\n")
    ask("check.json", "check")
    ask("status-all.json", "status --all")
    ask("plan.json", "plan")
    ask("drain.json", "drain --yes")
    node.sh("systemctl restart k3s-shutdownd")
    wait(lambda: "resume" in (cli_json(node, "status")["waitingFor"] or ""), 20, "wait for `resume`", 0.2)
    ask("status.json", "status")
    ask("report.json", "report")
    ask("report-list.json", "report --list")
    copy("stored-report.json", f"{STATE}/reports/000001-{json.loads(seen['report.json'])['id']}.json")
    copy("progress-drained.jsonl", f"{RUN}/progress.jsonl")
    copy("daemon.json", f"{RUN}/daemon.json")
    copy("metrics.prom", f"{RUN}/k3s-shutdownd.prom")
    seen["marks.json"] = lab.node(node.name)["metadata"]["annotations"][MARKS]
    resumed = now()
    node.sh("k3s-shutdownd resume")

    wait(lambda: any(what == "start" for *_, what in node.evidence(resumed)), 60, "pod to observe")
    configure(node, observeOnly=True)
    with shutting_down(node, "k3s-shutdownd poweroff --within 60s --cluster") as shutdown:
        shutdown.await_release()
        copy("urgency.json", f"{RUN}/urgency.json")
        ask("report-observed.json", "report")
        seen["journal.jsonl"] = _one_of_each_form(node.journal("SYSLOG_IDENTIFIER=k3s-shutdownd", since=began))
        node.cut_power()  # Or systemd would wait for the pods that were only observed.
    return seen


def _one_of_each_topic(lab, node):
    """A volume, a budget that never yields, a preStop hook that fails, and a process that outlives its pod."""
    install_csi(lab, **only_on(node))
    database = workload("Deployment", "db", mount(pod_spec(), "/data", claim("data")))
    place(lab, node, 3, *csi_claim("data"), database, workload("Pod", "resident", pod_spec(prestop="exit 1")))
    lab.apply(budget("db", "db", minAvailable=1))
    lab.wait(lambda: lab.get("poddisruptionbudget", "db")["status"]["currentHealthy"], 20, "budget")
    uid = lab.get("pod", "resident")["metadata"]["uid"].replace("-", "_")
    node.sh(f"systemd-run -q -u stray --slice=kubepods-besteffort-pod{uid}.slice sleep inf")
    wait_for_pod_list(node, 3)


def _one_of_each_form(entries):
    forms = {}
    for entry in entries:
        if entry["_TRANSPORT"] == "journal":
            ours = {name: entry[name] for name in sorted(entry) if name[0].isupper()}
            forms.setdefault((ours.get("MESSAGE_ID"), *ours), ours)
    return "".join(f"{json.dumps(entry)}\n" for entry in forms.values())


@contextlib.contextmanager
def frozen_midway(lab, node):
    """A power-off whose daemon stands still: `web` is gone, `net` has had hook and signal, and `cni` is untouched.

    `net` exits when the block ends.
    """
    configure(node, hooks={"beforeDrain": [{"name": "count", "command": f"echo ran >>{SAN}/hook"}]})
    held = pod_spec(grace=60, teardown="until [ -e /evidence/go ]; do sleep 0.1; done")
    cni = workload("Pod", "cni", pod_spec(), labels={"k8s-app": "cilium"})
    place(lab, node, 3, workload("Deployment", "web", pod_spec()), workload("Pod", "net", held), cni)
    wait_for_pod_list(node, 3)

    def signalled():
        return any((line.get("step"), line.get("value")) == ("signal", "finished") for line in progress(node))

    node.sh(f"rm -f {EVIDENCE}/go")
    with shutting_down(node) as shutdown:
        wait(signalled, 60, "signal to the resident")
        node.sh("systemctl kill --kill-who=main -s STOP k3s-shutdownd")
        yield shutdown
        node.sh(f"touch {EVIDENCE}/go")
        wait(lambda: shutdown.report["result"] != "unfinished", 60, "end of the sequence")
