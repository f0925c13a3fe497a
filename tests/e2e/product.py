"""The product as a user meets it on a lab node, and what the node looks like afterwards."""

import contextlib
import functools
import json
import re
import subprocess
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from tests.lab import now, wait
from tests.lab.k3s import LEASES
from tests.lab.system import side_by_side
from tests.lab.workloads import on_node

ROOT = Path(__file__).parents[2]
PYTHONS = {"bookworm": "3.11", "trixie": "3.13"}
STATE = "/var/lib/k3s-shutdownd"
DROP_IN = "/etc/k3s-shutdownd/config.yaml.d/lab.yaml"
AS_THE_TIMER_DOES = "touch /run/reboot-required; systemctl start k3s-shutdownd-reboot"
GRACEFUL = ["prestop", "signal", "clean"]
LOCKS = "busctl --json=short call org.freedesktop.login1 /org/freedesktop/login1 org.freedesktop.login1.Manager ListInhibitors"  # noqa: E501


@functools.cache
def package():
    argv = [sys.executable, "packaging/build.py", "deb", "--out", "build/lab"]
    output = subprocess.run(argv, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout
    return ROOT / output.splitlines()[-1]


def install(*nodes):
    deb = package()
    side_by_side(lambda node: node.install(deb), nodes)
    for node in nodes:
        wait_protected(node)


def _holders(node):
    return [(who, pid) for what, who, *_, pid in json.loads(node.sh(LOCKS))["data"][0] if "shutdown" in what]


def locks(node):
    """The names of the shutdown inhibitors."""
    return [who for who, _ in _holders(node)]


def wait_protected(node, timeout=60):
    def protected():
        with contextlib.suppress(RuntimeError, FileNotFoundError):
            daemon = json.loads((node.proc / "root/run/k3s-shutdownd/daemon.json").read_text())
            return daemon["node"] == node.name and ("k3s-shutdownd", daemon["pid"]) in _holders(node)
        return False

    wait(protected, timeout, f"lock on {node.name}")


def wait_for_offer(lab):
    """Until the server's daemon offers hand-overs."""
    lab.wait(lambda: "k3s-shutdownd/offer" in lab.node(lab.servers[0].name)["metadata"]["annotations"], 30, "offer")


def wait_for_pod_list(node, count):
    """The daemon leaves the list for other processes within a second of a change."""
    wait(lambda: len(json.loads(node.read("/run/k3s-shutdownd/pods.json"))["pods"]) >= count, 10, "saved pod list")


def unwrapped(text):
    """With each indented line joined to the one above, so that a test can look for a whole sentence."""
    return re.sub(r"\n {2,}(?=\S)", " ", text)


def printed(node, arguments, user="root"):
    """The exit code, and all that was printed. Whatever a command says in any test must fit 100 columns."""
    become = "" if user == "root" else f"setpriv --reuid={user} --regid=nogroup --clear-groups"
    *lines, code = node.sh(f"{become} k3s-shutdownd {arguments} 2>&1 </dev/null; echo $?").splitlines()
    if "--json" not in arguments:
        assert [line for line in lines if len(line) > 100 or re.search(r"\b(fence|seal|sweep)", line)] == []
    return int(code), "\n".join(lines)


def cli(node, arguments, user="root"):
    code, output = printed(node, arguments, user)
    return code, unwrapped(output)


def cli_json(node, arguments):
    return json.loads(node.sh(f"k3s-shutdownd {arguments} --json || true"))


def everyone(node):
    return {each["node"]: each for each in cli_json(node, "status --all")["nodes"]}


def wait_status(node, text, arguments="status"):
    wait(lambda: text in " ".join(cli(node, arguments)[1].split()), 30, f"{text!r} in {arguments}", 0.5)


def findings(node, check):
    return [finding["message"] for finding in cli_json(node, "check")["findings"] if finding["check"] == check]


def configure(node, **settings):
    def reloaded():
        return json.loads(node.read("/run/k3s-shutdownd/daemon.json"))["config_digest"] != before

    before = json.loads(node.read("/run/k3s-shutdownd/daemon.json"))["config_digest"]
    node.put(DROP_IN, json.dumps(settings))
    node.sh("systemctl reload k3s-shutdownd")
    wait(reloaded, 10, "reload")


def recipe(heading, block=0):
    manual = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    section = manual.split(f"## {heading}\n")[1].split("\n## ")[0]
    return re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)[block].replace("sudo ", "")


def said(node, since=0, *matches):
    return [entry["MESSAGE"] for entry in node.journal("SYSLOG_IDENTIFIER=k3s-shutdownd", *matches, since=since)]


def place(lab, node, count, *objects):
    """Runs the objects on this node without pinning them to it, and waits for `count` ready pods there."""
    others = [other.name for other in lab.nodes.values() if other is not node and other.is_on]
    for name in others:
        lab.cordon(name)
    lab.apply(*objects)
    lab.wait_ready(count, node.name, 90)
    wait(lambda: all_started(lab, node), 30, "start of every container")
    for name in others:
        lab.cordon(name, False)


def all_started(lab, node):
    """A shell is ready a moment before it has set its traps."""
    started = {who.split("/")[0] for _, who, what in node.evidence() if what == "start"}
    running = [pod for pod in lab.pods(node.name) if pod["status"]["phase"] == "Running"]
    return all(pod["metadata"]["name"] in started for pod in running)


def only_on(node):
    return {"nodeSelector": on_node(node.name)}


def rather_on(node):
    """For a pod that starts there at a moment of the test's choosing, and could run elsewhere."""
    here = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node.name]}]}
    wish = [{"weight": 100, "preference": here}]
    return {"affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": wish}}}


def stories(node, since):
    """What each container went through, in order."""
    told = defaultdict(list)
    for _, who, what in node.evidence(since):
        told[who].append(what)
    return dict(told)


def times(node, since, prefix, what):
    found = [at for at, who, happened in node.evidence(since) if who.startswith(prefix) and happened == what]
    assert found, f"no {what} of {prefix}"
    return found


def assert_stopped_in_order(node, since, *tiers):
    """Every container got its hook and its signal once and exited by itself, each tier after the one before."""
    told = stories(node, since)
    assert {who: story for who, story in told.items() if story != GRACEFUL} == {}
    assert {who.split("-")[0] for who in told} == set(tiers)
    for earlier, later in zip(tiers, tiers[1:], strict=False):  # noqa: RUF007
        assert max(times(node, since, earlier, "clean")) <= min(times(node, since, later, "prestop"))


def leftovers(node):
    """Shims, container processes and pod mounts, as the node's own tools see them."""
    root = node.sh(f"realpath {node.kubelet_root}").strip()
    processes = "ps -e -o stat=,args=,cgroup:500= | grep -v '^Z' | grep -E '[k]ubepods|[c]ontainerd.* /run/k3s/'"
    mounts = f"cut -d' ' -f5 /proc/1/mountinfo | grep -E '^({root}/(pods|plugins)/|/run/k3s/|/run/netns/)'"
    return node.sh(f"{processes}; {mounts}; true").splitlines()


def leases(node, directory=LEASES):
    """The pod addresses that the CNI has given out and not had back."""
    return {name for name in node.sh(f"ls {directory}/cbr0").split() if name[0].isdigit()}


class Report(dict):
    def about(self, topic):
        return {entry["subject"]: entry for entry in self["entries"] if entry["topic"] == topic}

    def pod(self, name):
        (entry,) = [entry for subject, entry in self.about("pod").items() if subject.startswith(f"default/{name}")]
        return entry

    @property
    def problems(self):
        clean = ("done", "skipped", "noted", "planned", "stopped", "unmounted", "released")
        return [(e["topic"], e["subject"], e["outcome"]) for e in self["entries"] if e["outcome"] not in clean]


def reports(node):
    """Oldest first."""
    return [Report(json.loads(file.read_text())) for file in sorted(node.path(f"{STATE}/reports").glob("0*.json"))]


@dataclass
class Shutdown:
    node: object
    began: float
    released_after: float = 0
    leftovers: list | None = None

    @property
    def report(self):
        return reports(self.node)[-1]

    @property
    def stories(self):
        return stories(self.node, self.began)

    def times(self, prefix, what):
        return times(self.node, self.began, prefix, what)

    def assert_in_order(self, *tiers):
        assert_stopped_in_order(self.node, self.began, *tiers)

    def await_release(self, timeout=200):
        if self.leftovers is None:
            wait(lambda: "k3s-shutdownd" not in locks(self.node), timeout, "release of the lock", 0.15)
            self.released_after, self.leftovers = now() - self.began, leftovers(self.node)


@contextlib.contextmanager
def second_lock(node):
    """Keeps the node up after the daemon has let go, so that a test can look around."""
    holder = node.spawn("exec systemd-inhibit --what=shutdown --mode=delay --who=witness sleep inf")
    try:
        wait(lambda: "witness" in locks(node), 10, "second lock", 0.02)
        yield
    finally:
        holder.kill()
        holder.communicate()


@contextlib.contextmanager
def shutting_down(node, command="systemctl poweroff"):
    """The block runs while the daemon works, or after `await_release` in the moment before the node goes off."""
    with second_lock(node):
        shutdown = Shutdown(node, now())
        node.sh(command)
        yield shutdown
        shutdown.await_release()
    node.wait_off(120)


def shut_down(node, command="systemctl poweroff"):
    with shutting_down(node, command) as shutdown:
        return shutdown


def power_off(node, command="systemctl poweroff"):
    """With no second lock, as it really happens."""
    shutdown = Shutdown(node, now())
    node.poweroff(command, 200)
    return shutdown


def come_back(lab):
    off = [node for node in lab.nodes.values() if not node.is_on]
    lab.start()
    for node in off:
        if node.path("/usr/bin/k3s-shutdownd").is_file():
            wait_protected(node)
