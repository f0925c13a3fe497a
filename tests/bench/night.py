"""A whole patch night: every node is rebooted in turn, under steady requests and writes."""

import itertools
import json
import time
from collections import Counter
from dataclasses import dataclass

from k3s_shutdownd.host.journal import MessageId
from tests.bench.peers import DRAIN, KUBELET, OURS, PLAIN, drain, kubelet_drop_in
from tests.bench.power_cycle import TIME_OFF
from tests.bench.table import heading, progress, row
from tests.e2e.product import AS_THE_TIMER_DOES, install, locks, reports, wait_for_offer
from tests.lab import Lab, is_ready, now, stock, traffic, wait
from tests.lab.api import url
from tests.lab.storage import install_csi, postgres
from tests.lab.system import from_wall_clock
from tests.lab.traffic import server_spec
from tests.lab.workloads import on_node, scheduling_on, service, workload

CLUSTERS = {"1+2": 1, "3+2": 3}
"""How many servers each has, beside two agents."""
AGENTS = ("agent1", "agent2")
RATE, SLOW_START, AFTERMATH = 10, 20, 120
SERVED_ELSEWHERE = {
    "one replica": traffic.http("solo"),
    "through Traefik": traffic.ingress("solo"),
    "no probe": traffic.http("unprobed"),
    "slow pair": traffic.http("pair"),
    "DNS": traffic.dns(),
}
TARGETS = {**SERVED_ELSEWHERE, "PostgreSQL": traffic.postgres("pg")}
STRETCHES = ("until the first turn", "moving pods", "stopping the rest", "off and booting", "until the pods are back")
MOVING = ("fence", "hand over", "evict", "release volumes", "await replacements", "ask budgets")
SERVICES = {
    "default/solo": "one replica",
    "default/unprobed": "no probe",
    "default/pair": "slow pair",
    "kube-system/kube-dns": "DNS",
    "kube-system/traefik": "through Traefik",
    "default/pg": "PostgreSQL",
}


@dataclass
class Night:
    seconds: float
    """From the first command until the last node is schedulable again."""
    failed: dict[str, int]
    sent: int
    written: int
    lost: int
    recoveries: int
    """How often PostgreSQL had to recover from a crash."""
    worst_report: float | None
    """The largest difference between an outage in one of our reports and what the clients saw."""
    profile: dict[str, float]


def night(options):
    profiles = {}
    heading(
        *("cluster", "peer", *TARGETS, "requests to each", "writes lost", "crash recoveries", "night"),
        "reports off by",
    )
    for cluster, peer in itertools.product(options.clusters, (OURS, DRAIN, "kubelet", PLAIN)):
        if peer in options.peers:
            with Lab() as lab:
                seen = _one_night(lab, CLUSTERS[cluster], peer)
            row(
                *(cluster, peer, *seen.failed.values(), seen.sent, f"{seen.lost} of {seen.written}", seen.recoveries),
                *(f"{seen.seconds:.0f} s", "" if seen.worst_report is None else f"{seen.worst_report:.1f} s"),
            )
            if seen.profile:
                profiles[cluster] = seen.profile
    heading("cluster", *STRETCHES)
    for cluster, profile in profiles.items():
        row(cluster, *(f"{profile[stretch]:.0f} s" for stretch in STRETCHES))


def _one_night(lab, servers, peer):
    nodes, client = _set_up(lab, servers, peer)
    database = _deploy(lab)
    with traffic.sending(client, TARGETS, RATE) as requests, database.load(1 / RATE) as acknowledged:
        began = now()
        (_reboot_by_timer if peer == OURS else _reboot_one_by_one)(nodes, peer)
        booted = now()
        for node in nodes:
            lab.wait_schedulable(node.name)
        seconds = now() - began
        time.sleep(max(0, booted + AFTERMATH - now()))
    database.wait_up()
    for name in (name for name in TARGETS if requests.failures(name)):
        gaps = ", ".join(f"{first - began:.1f} to {last - began:.1f}" for first, last in _gaps(requests, name))
        progress(f"{peer}, {name}: {requests.errors(name)} at {gaps}")
    return Night(
        seconds,
        {name: len(requests.failures(name)) for name in TARGETS},
        requests.sent("DNS"),
        len(acknowledged),
        len(set(acknowledged) - database.rows()),
        database.log().count("automatic recovery in progress"),
        _largest_error_in_reports(nodes, requests) if peer == OURS else None,
        _profile(nodes, began, began + seconds) if peer == OURS else {},
    )


def _set_up(lab, count, peer):
    """Returns the nodes in the order of their reboots, and one more that only sends the requests."""
    servers = [lab.add(f"server{number}", "server") for number in range(1, count + 1)]
    nodes, client = [*map(lab.add, AGENTS), *servers], lab.add("client")
    for node in nodes if peer == "kubelet" else ():
        node.put(kubelet_drop_in(node), json.dumps(KUBELET))
    lab.start()
    lab.cordon("client")
    for server in servers if count > 1 else ():
        lab.api("PATCH", url("node", server.name), {"metadata": {"labels": {"node-role.kubernetes.io/etcd": "true"}}})
    if peer == OURS:
        install(*nodes)
        wait_for_offer(lab)
    return nodes, client


def _deploy(lab):
    """All begin on the first agent, and only the members of the pair are pinned."""
    first, unprobed = lab.nodes[AGENTS[0]], server_spec(startup=0)
    del unprobed["containers"][0]["readinessProbe"]
    pair, to_postgres = service("pair"), service("pg")
    pair["spec"]["selector"], to_postgres["spec"]["ports"] = {"of": "pair"}, [{"port": 5432}]
    for name in AGENTS:
        member = server_spec(SLOW_START, nodeSelector=on_node(name))
        lab.apply(workload("StatefulSet", f"pair-{name}", member, labels={"of": "pair"}))
    install_csi(lab)
    with scheduling_on(first):
        lab.apply(workload("Deployment", "solo", server_spec()), workload("Deployment", "unprobed", unprobed))
        lab.apply(service("solo"), service("unprobed"), pair, to_postgres, stock.ingress("solo"))
        database = postgres(lab)
        stock.deploy(first)
    lab.wait(lambda: all(map(is_ready, lab.pods())), 120, "ready pods", 0.5)
    return database


def _reboot_by_timer(nodes, _peer):
    for node in nodes:
        node.sh(AS_THE_TIMER_DOES)
    waiting = list(nodes)
    while waiting:
        node = wait(lambda: next((each for each in waiting if not each.is_on), None), 600, "next reboot")
        waiting.remove(node)
        time.sleep(TIME_OFF)
        node.boot()


def _reboot_one_by_one(nodes, peer):
    """Each as soon as the last is Ready again. With a drain that is kured's sequence, without its pauses."""
    for node in nodes:
        lab = node.lab
        if peer == DRAIN:
            drain(node)
        elif peer == "kubelet":
            wait(lambda node=node: "kubelet" in locks(node), 30, "kubelet's lock")
        node.poweroff("systemctl reboot")
        time.sleep(TIME_OFF)
        node.boot()
        if node is nodes[-1] and peer != DRAIN:
            return
        lab.wait(lambda node=node: node.lab.has_reported(node.name), 180, f"ready {node.name}", 0.25)
        if peer == DRAIN:
            lab.cordon(node.name, False)


def _gaps(requests, name):
    """The first and the last of each run of failures."""
    gaps = []
    for at in requests.failures(name):
        if gaps and at - gaps[-1][1] < 2:
            gaps[-1][1] = at
        else:
            gaps.append([at, at])
    return gaps


def _turns(nodes, end):
    """Each node with its report, and the time from that until the next node's."""
    own = sorted(((node, report) for node in nodes for report in reports(node)), key=lambda pair: pair[1]["startedAt"])
    starts = [from_wall_clock(report["startedAt"]) for _, report in own]
    return [(*pair, *span) for pair, span in zip(own, itertools.pairwise([*starts, end]), strict=True)]


def _profile(nodes, began, ended):
    turns, seconds = _turns(nodes, ended), Counter()
    seconds["until the first turn"] = turns[0][2] - began
    for node, report, start, end in turns:
        moving = sum(entry["duration"] for entry in report["entries"] if entry["subject"] in MOVING)
        uncordoned = node.journal(f"MESSAGE_ID={MessageId.RETURNED.value}", since=start)[0]["at"]
        seconds["moving pods"] += moving
        seconds["stopping the rest"] += report["duration"] - moving
        seconds["off and booting"] += uncordoned - start - report["duration"]
        seconds["until the pods are back"] += end - uncordoned
        progress(f"{node.name}: {report['result']} {report.problems}; {end - uncordoned:.1f} s after its uncordon")
    return seconds


def _largest_error_in_reports(nodes, requests):
    worst = 0.0
    for _, report, start, end in _turns(nodes, now()):
        for name, column in SERVICES.items():
            said = report.about("note").get(f"Outage of {name}", {}).get("duration", 0)
            seen = sum(start <= at < end for at in requests.failures(column)) / RATE
            worst = max(worst, abs(said - seen))
            if said or seen:
                progress(f"  {name}: the report says {said:.1f} s, and the clients saw {seen:.1f} s")
    return worst
