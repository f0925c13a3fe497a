"""The reference shutdown, by us, by kubelet's own graceful shutdown, and by `kubectl drain` with a power-off."""

import contextlib
import json
import os
import select
import time
from pathlib import Path

from tests.bench.table import progress
from tests.e2e.product import DROP_IN, GRACEFUL, cli_json, reports, stories, wait_protected
from tests.lab import now, reset, wait
from tests.lab.system import from_wall_clock
from tests.lab.workloads import REFERENCE_TIERS, deploy_reference, pod_spec, workload

OURS, DRAIN, PLAIN = "k3s-shutdownd", "kubectl drain", "plain power-off"
PEERS = {"ours": OURS, "kubelet": "kubelet", "drain": DRAIN, "plain": PLAIN}
REPLACEMENTS = ("start", "apart", "wait")
"""They start on the same cores, or on the server's own core while the agent has the other, or not at all."""
UNITS = "k3s-shutdownd k3s-shutdownd-hook"
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "shutdownGracePeriodByPodPriority": [
        {"priority": priority, "shutdownGracePeriodSeconds": 30} for priority in (0, 1000, 2_000_000_000)
    ],
}
AWAIT_EXITS = """
import os, pathlib, select, sys, time
tasks = pathlib.Path("/run/k3s/containerd/io.containerd.runtime.v2.task/k8s.io").iterdir()
chosen = [task for task in tasks if f'"POD={sys.argv[1]}' in (task / "config.json").read_text()]
pidfds = [os.pidfd_open(int((task / "init.pid").read_text())) for task in chosen]
print(len(pidfds), flush=True)
for pidfd in pidfds:
    select.select([pidfd], [], [])
print(time.time())
"""


def kubelet_drop_in(node):
    return f"{node.data_dir}/agent/etc/kubelet.conf.d/50-shutdown.conf"


def drain(node):
    node.lab.kubectl("drain", node.name, "--ignore-daemonsets", "--delete-emptydir-data")


def equip(lab, agent, peer, **settings):
    """Leaves the agent freshly booted and empty, with that peer alone in charge, and the settings that ours knows."""
    file = kubelet_drop_in(agent)
    if not agent.is_on:
        agent.boot()
    agent.sh(f"systemctl {'enable' if peer == OURS else 'disable'} {UNITS}; rm -f {file}")
    if peer == "kubelet":
        agent.put(file, json.dumps(KUBELET))
    elif peer == OURS and settings:
        known = cli_json(agent, "config")["values"]
        agent.put(DROP_IN, json.dumps({key: value for key, value in settings.items() if key in known}))
    lab.cordon("agent", False)
    reset.wipe_runtime(agent)
    lab.start()
    lab.clear()
    if peer == OURS:
        wait_protected(agent)
    elif peer == "kubelet":
        wait(lambda: "kubelet" in agent.sh("systemd-inhibit --list"), 30, "kubelet's lock")


def shut_down(lab, agent, peer, pods, replacements, profiler=None):
    """One measurement."""
    equip(lab, agent, peer, handOverTimeout="0s")  # kubelet waits for no replacement either.
    deploy_reference(lab, web=pods - 2)
    if replacements == "wait":
        _repel_replacements(lab)
    wait(lambda: sum(what == "start" for *_, what in agent.evidence()) >= pods, 60, "start of every container")
    settle()
    if replacements == "apart":
        for node, core in zip(lab.nodes.values(), sorted(os.sched_getaffinity(0)), strict=False):
            node.confine(core)
    monitor, first_tier = watch_for_signal(agent), watch_for_exits(agent, "web", pods - 2)

    with profiler or contextlib.nullcontext():
        began, used = now(), {name: node.processor_seconds for name, node in lab.nodes.items()}
        if peer == DRAIN:
            drain(agent)
        agent.poweroff()
        seconds = now() - began
        used = {name: node.processor_seconds - used[name] for name, node in lab.nodes.items()}

    sample = {"seconds": seconds, **used, **_correctness(lab, agent, began)}
    last_exit = from_wall_clock(float(first_tier.communicate()[0]))
    if peer == OURS:
        sample |= _latencies(lab, agent, began, signal_time(monitor), last_exit)
    monitor.communicate()
    agent.path(DROP_IN).unlink(missing_ok=True)
    # A kubelet that is starting a hundred replacements would need minutes to remove them.
    server = lab.servers[0]
    server.sh("pkill -STOP -x kubelet")
    reset.drop_workloads(lab)
    reset.wipe_runtime(server)
    server.boot()
    lab.wait_schedulable("server")
    if peer == OURS:
        sample["return"] = _return_latency(lab, agent)
    progress(f"{peer}, {pods} pods, {replacements}: {seconds:.1f} s")
    return sample


def _repel_replacements(lab):
    """By a pod's anti-affinity. If the server were cordoned, we would evict nothing, and there would be none."""
    apps = {"matchExpressions": [{"key": "app", "operator": "In", "values": REFERENCE_TIERS}]}
    terms = [{"labelSelector": apps, "topologyKey": "kubernetes.io/hostname"}]
    affinity = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}}
    lab.apply(workload("Pod", "repellent", pod_spec(nodeName="server", affinity=affinity)))
    lab.wait_ready(1, "server")


def settle():
    """Until kubelet and containerd have finished starting the pods."""

    def ticks():
        fields = list(map(int, Path("/proc/stat").read_text().split()[1:9]))
        return fields[3] + fields[4], sum(fields)

    def quiet():
        before = ticks()
        time.sleep(1)
        idle, total = (after - earlier for after, earlier in zip(ticks(), before, strict=True))
        return idle > 0.6 * total

    wait(quiet, 120, "quiet machine", 0)


def watch_for_signal(node):
    """A newer busctl doesn't say when it has begun to listen, so it is sent a signal until it prints one."""
    matches = "--match member=PrepareForShutdown --match member=Probe"
    monitor = node.spawn(f"exec busctl monitor --json=short {matches} 2>/dev/null")

    def has_heard():
        node.sh("busctl emit / lab.Bench Probe")
        return select.select([monitor.stdout], [], [], 0.1)[0]

    wait(has_heard, 10, "signal at the monitor")
    return monitor


def watch_for_exits(node, prefix, count):
    """It prints when the last of those pods' processes has exited, which under load is well after their last note."""
    node.put("/run/await_exits.py", AWAIT_EXITS)
    watcher = node.spawn(f"exec nice -n -20 python3 /run/await_exits.py {prefix}")
    assert int(watcher.stdout.readline()) == count
    return watcher


def signal_time(monitor):
    message = next(m for m in map(json.loads, monitor.stdout) if m.get("member") == "PrepareForShutdown")
    return from_wall_clock(message["timestamp-realtime"] / 1e6)


def _correctness(lab, agent, began):
    told = stories(agent, began)

    def in_order(earlier, later):
        ends, starts = (
            [at for at, who, _ in agent.evidence(began) if who.startswith(tier)] for tier in (earlier, later)
        )
        return max(ends, default=0) <= min(starts, default=0)

    agent_off = now()
    wait(lambda: not lab.ready_endpoints("agent") or now() > agent_off + 3, 10, "endpoints")
    return {
        "graceful": sum(story == GRACEFUL for story in told.values()),
        "in order": in_order(*REFERENCE_TIERS[:2]) and in_order(*REFERENCE_TIERS[1:]),
        "ready endpoints": len(lab.ready_endpoints("agent")),
        "dead objects": sum(
            pod["status"]["phase"] in ("Failed", "Succeeded") or "deletionTimestamp" in pod["metadata"]
            for pod in lab.pods("agent")
        ),
    }


def _ours(lab, since):
    return [event for event in lab.audit(since) if event["userAgent"].startswith("k3s-shutdownd")]


def _latencies(lab, agent, began, signalled, last_exit):
    ours = _ours(lab, began)
    not_ready = next(event for event in ours if event["requestURI"] == "/api/v1/nodes/agent/status")
    next_tier = next(event for event in ours if event["requestURI"].endswith("/db-0/eviction"))
    phases = reports(agent)[-1].about("phase")
    return {
        **{f"phase {name}": phase["duration"] for name, phase in phases.items()},
        "fence": not_ready["done"] - signalled,
        "tier gap": next_tier["at"] - last_exit,
    }


def _return_latency(lab, agent):
    booted = now()
    lab.start()
    ready = next(e for e in lab.audit(booted) if "KubeletReady" in str(e.get("requestObject")))
    lifted = next(e for e in _ours(lab, booted) if "unschedulable" in str(e.get("requestObject")))
    return lifted["done"] - ready["done"]
