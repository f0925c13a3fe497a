"""One power cycle of a node under traffic."""

import time
from dataclasses import dataclass

from tests.bench.peers import DRAIN, OURS, drain
from tests.e2e.product import locks, wait_for_pod_list, wait_protected
from tests.lab import now, traffic, wait
from tests.lab.api import url
from tests.lab.traffic_apps import SOLO, in_service, place

TIME_OFF = 3


@dataclass
class Cycle:
    outages: dict[str, float]
    errors: dict[str, dict[str, int]]
    failing: dict[str, tuple[float, float]]
    """The first and the last failure of each row that has any. This and the next two count from the command."""
    off: float
    back: float
    ready_to_signal: float | None

    def __str__(self):
        rows = [
            f"{name} {self.outages[name]:.2f} s ({first:.1f} to {last:.1f}, {self.errors[name]})"
            for name, (first, last) in self.failing.items()
        ]
        gap = "" if self.ready_to_signal is None else f", ready to signal {self.ready_to_signal:.2f} s"
        return f"off at {self.off:.1f} s, back at {self.back:.1f} s{gap}; {'; '.join(rows) or 'no failed request'}"


def power_cycle(victim, peer):
    lab = victim.lab
    place(victim)
    _wait_in_charge(victim, peer)
    (old,) = [name for pod in lab.pods(victim.name) if (name := pod["metadata"]["name"]).startswith(SOLO)]
    bystander = next(node for node in lab.nodes.values() if node is not victim)
    with traffic.sending(bystander, traffic.ROWS) as seen:
        began = now()
        if peer == DRAIN:
            drain(victim)
        victim.poweroff()
        off = now() - began
        time.sleep(TIME_OFF)
        _bring_back(victim, uncordon=peer == DRAIN)
        back = now() - began
        seen.wait_working()  # kube-proxy and Traefik hear of a ready pod a moment after we do.
    failures = {name: times for name in traffic.ROWS if (times := seen.failures(name))}
    return Cycle(
        outages=seen.outages(),
        errors={name: seen.errors(name) for name in failures},
        failing={name: (times[0] - began, times[-1] - began) for name, times in failures.items()},
        off=off,
        back=back,
        ready_to_signal=_ready_to_signal(victim, old, began) if peer == OURS else None,
    )


def _wait_in_charge(victim, peer):
    if peer == OURS:
        for node in victim.lab.nodes.values():
            wait_protected(node)
        wait_for_pod_list(victim, len(victim.lab.pods(victim.name)))
    holders = [peer] if peer in (OURS, "kubelet") else []
    wait(lambda: locks(victim) == holders, 30, f"shutdown locks of just {holders}")


def _bring_back(victim, uncordon):
    lab, booted = victim.lab, now()
    victim.boot()
    if uncordon:
        lab.wait(lambda: lab.has_reported(victim.name), 120, f"ready {victim.name}")
        lab.wait(lambda: lab.api("PATCH", url("node", victim.name), {"spec": {"unschedulable": False}}), 60, "API")
    lab.wait_schedulable(victim.name)
    lab.wait(lambda: in_service(lab, victim, booted), 180, "ready replicas of every workload", 0.25)


def _ready_to_signal(victim, old, began):
    """Negative if the old pod got its signal first, and None if either never happened."""

    def makes_ready(event):
        thing = event.get("objectRef", {})
        if thing.get("subresource") != "status" or thing["resource"] != "pods":
            return False
        conditions = event.get("requestObject", {}).get("status", {}).get("conditions") or []
        is_replacement = thing["name"].startswith(SOLO) and thing["name"] != old
        return is_replacement and any((each["type"], each.get("status")) == ("Ready", "True") for each in conditions)

    ready = [event["done"] for event in victim.lab.audit(began) if makes_ready(event)]
    signals = [at for at, who, what in victim.evidence(began) if (who, what) == (old, "signal")]
    return signals[0] - ready[0] if ready and signals else None
