"""The requests that a node's power cycle costs, with each peer in charge."""

import json
import statistics
from datetime import datetime

from tests.bench.peers import DRAIN, KUBELET, OURS, PLAIN, kubelet_drop_in
from tests.bench.power_cycle import TIME_OFF, power_cycle
from tests.bench.table import heading, progress, row
from tests.e2e.product import package
from tests.lab import Lab, etcd, now, traffic
from tests.lab.system import from_wall_clock, side_by_side
from tests.lab.traffic_apps import in_service

VICTIMS = {"agent": "an agent", "server": "the only server", "leader": "the leader of three servers"}
ORDER = (OURS, DRAIN, PLAIN, "kubelet")
"""kubelet comes last, because it takes a reboot to switch it on or off."""
CAPTION = f"""\
Seconds' worth of failed requests, as the median and (the worst) of {{runs}}. Each column gets {traffic.RATE} requests a
second from a node that stays up, from before the command until the node is schedulable again and every workload has its
replicas ready. The node is booted {TIME_OFF} s after it has gone off, so what is down while it is off would be down for
longer on real hardware. "Ready to signal" is from the one-replica app's replacement being ready to the old pod's
signal."""


def outage(options):
    print(CAPTION.format(runs=f"{options.runs} run{'s' * (options.runs > 1)}"))
    heading("node", "peer", *traffic.ROWS, "power-off", "ready to signal")
    for kind in options.victims:
        with Lab() as lab:
            _set_up(lab, kind)
            for peer in [peer for peer in ORDER if peer in options.peers]:
                _compare(lab, kind, peer, options.runs)


def _set_up(lab, kind):
    roles = dict.fromkeys(("one", "two", "three"), "server") if kind == "leader" else {"server": None, "agent": None}
    for name, role in roles.items():
        lab.add(name, role)
    lab.start()
    traffic.deploy(_victim(lab, kind))


def _compare(lab, kind, peer, runs):
    cycles = []
    if peer == OURS:
        deb = package()
        side_by_side(lambda node: node.install(deb), lab.nodes.values())
    elif peer == "kubelet":
        _switch_on_kubelet(lab, lab.servers if kind == "leader" else [lab.nodes[kind]])
    for run in range(1, runs + 1):
        victim = _victim(lab, kind)
        also = ", which also leads the schedulers" * (kind == "leader" and _holder(lab, "kube-scheduler") is victim)
        cycles.append(power_cycle(victim, peer))
        progress(f"{VICTIMS[kind]}{also}, {peer}, run {run}: {cycles[-1]}")
    outages = (_summary([cycle.outages[name] for cycle in cycles], 2) for name in traffic.ROWS)
    gaps = [cycle.ready_to_signal for cycle in cycles if cycle.ready_to_signal is not None]
    row(VICTIMS[kind], peer, *outages, _summary([cycle.off for cycle in cycles], 1), _summary(gaps, 1))
    if peer == OURS:
        side_by_side(lambda node: node.sh("dpkg --remove k3s-shutdownd"), lab.nodes.values())


def _summary(values, digits):
    return f"{statistics.median(values):.{digits}f} ({max(values):.{digits}f})" if values else ""


def _switch_on_kubelet(lab, nodes):
    for node in nodes:
        node.put(kubelet_drop_in(node), json.dumps(KUBELET))
    # After a mere restart of k3s, pods may turn unready at any moment. After a boot it shows when they have settled.
    for node in nodes:
        node.cut_power()
    booted = now()
    lab.start()
    lab.wait(lambda: all(in_service(lab, node, booted) for node in nodes), 180, "ready pods after the boot", 0.25)


def _victim(lab, kind):
    """The controllers' lease can't be moved without a restart, so the lead of etcd follows it."""
    if kind != "leader":
        return lab.nodes[kind]
    server = _holder(lab, "kube-controller-manager")
    if etcd.leader(lab) is not server:
        etcd.make_leader(server)
    return server


def _holder(lab, lease):
    """A holder renews every 2 s, so an older lease is that of a process that has gone."""

    def live():
        spec = lab.get("lease", lease, "kube-system").get("spec", {})
        renewed = spec and from_wall_clock(datetime.fromisoformat(spec["renewTime"].replace("Z", "+00:00")).timestamp())
        return spec and renewed > now() - 2.5 and lab.nodes[spec["holderIdentity"].partition("_")[0]]

    return lab.wait(live, 60, f"live holder of {lease}", 0.25)
