"""`make soak`: many power cycles of one agent, with faults drawn at random. The pods' own notes judge each report."""

import argparse
import contextlib
import random
import sys
import time
import traceback
from collections import Counter

from tests.e2e import scenes
from tests.e2e.product import (
    GRACEFUL,
    Shutdown,
    come_back,
    install,
    only_on,
    place,
    reports,
    said,
    wait_for_offer,
    wait_for_pod_list,
)
from tests.e2e.soak_faults import FAULTS, Cycle, can_combine
from tests.e2e.soak_scenes import SCENES
from tests.e2e.verdicts import assert_report_is_true, pod_names
from tests.lab import Lab, now, preflight, wait
from tests.lab.reset import drop_workloads
from tests.lab.workloads import pod_spec, priority_class, workload

TIERS = ("web", "db", "net")


def draw(number, dice):
    """Two faults in every fourth cycle."""
    if number % 4:
        return [dice.choice([*FAULTS, *SCENES])]
    while True:
        pair = set(dice.sample(list(FAULTS), 2))
        if can_combine(pair):
            return [fault for fault in FAULTS if fault in pair]


def start_pods(node, extra):
    tiers = (
        workload("Deployment", "web", pod_spec(0.2)),
        workload("StatefulSet", "db", pod_spec(0.2, stop_signal="INT", priorityClassName="db")),
        workload("DaemonSet", "net", pod_spec(0.2, **only_on(node)), labels={"k8s-app": "cilium"}),
    )
    place(node.lab, node, len(tiers) + len(extra), priority_class("db", 1000), *tiers, *extra)
    wait_for_pod_list(node, len(tiers) + len(extra))
    return pod_names(node)


def go_down(node, cycle, dice):
    with contextlib.ExitStack() as stack:
        phase, delay = dice.choice(scenes.PHASES), dice.choice((0, dice.uniform(0, 0.05)))
        cycle.apply(cycle.before, node, stack)
        watcher = cycle.daemon_signal and scenes.watch_for_phase(node, phase, delay, cycle.daemon_signal)
        shutdown = Shutdown(node, now())
        node.sh(cycle.command or "true")
        if cycle.midway:
            time.sleep(dice.uniform(0, 1))
            cycle.apply(cycle.midway, node, stack)
        if cycle.is_cut:
            wait(lambda: not (watcher and watcher.poll() is None and node.is_on), 120, "phase", 0.01)
            node.cut_power()
        node.wait_off(200)
    return shutdown


def assert_pods_were_spared(shutdown, pods, cycle):
    for pod in pods:
        expected, story = GRACEFUL[:2] if pod.startswith("deaf") else GRACEFUL, shutdown.stories.get(pod)
        assert story == expected or (cycle.may_lose_hooks and story == expected[1:]), (pod, story)
    ends, signals = ([shutdown.times(tier, what)[0] for tier in TIERS] for what in ("clean", "signal"))
    assert all(end <= signal for end, signal in zip(ends, signals[1:], strict=False)), "out of order"


def power_cycle(node, faults, dice):
    """Returns the report's result."""
    cycle = Cycle()
    for fault in faults:
        FAULTS[fault](cycle, dice)
    pods, earlier = start_pods(node, cycle.extra_pods), {report["id"] for report in reports(node)}
    shutdown = go_down(node, cycle, dice)
    if not cycle.is_cut:
        assert_pods_were_spared(shutdown, pods, cycle)
    drop_workloads(node.lab)  # Or they would start again, and add to their stories.
    come_back(node.lab)
    (report,) = wait(lambda: [each for each in reports(node) if each["id"] not in earlier], 10, "report")
    assert_report_is_true(shutdown, pods)
    assert report["result"] in (
        ("undrained", "unfinished", "clean", "unclean") if cycle.is_cut else ("clean", "unclean")
    )
    assert cycle.command or report["result"] == "undrained"
    return report["result"]


def run_cycle(node, faults, dice):
    """Whatever the faults, the node must return to service by itself. Returns None for a failure."""
    began = now()
    try:
        return SCENES[faults[0]](node, dice) if faults[0] in SCENES else power_cycle(node, faults, dice)
    except (AssertionError, RuntimeError, TimeoutError, ValueError):
        traceback.print_exc()
        for each in node.lab.nodes.values():
            print(f"--- {each.name}", *said(each, began, "-p", "info"), *each.evidence(began), sep="\n")
        node.cut_power()
        come_back(node.lab)
        return None
    finally:
        node.lab.clear()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cycles", type=int, nargs="?", default=200)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--only", type=int, nargs="+", metavar="N", help="run just the cycles with these numbers")
    arguments = parser.parse_args()
    if lacks := preflight.missing():
        sys.exit(" ".join(lacks))

    tried, failed, results = Counter(), Counter(), Counter()
    with Lab() as lab:
        lab.add("server")
        agent = lab.add("agent")
        lab.start()
        install(*lab.nodes.values())
        wait_for_offer(lab)
        for number in arguments.only or range(1, arguments.cycles + 1):
            dice, began = random.Random(f"{arguments.seed} {number}"), now()
            faults = draw(number, dice)
            result = run_cycle(agent, faults, dice)
            tried.update(faults)
            failed.update(() if result else faults)
            results[result or "FAILED"] += 1
            print(f"{number:3} {now() - began:3.0f} s  {result or 'FAILED':10} {'; '.join(faults)}", flush=True)

    print("\n| fault | cycles | failed |\n| --- | --- | --- |")
    for fault in (*FAULTS, *SCENES):
        print(f"| {fault} | {tried[fault]} | {failed[fault]} |")
    print(f"\n{dict(results)}")
    sys.exit(1 if failed.total() else 0)


if __name__ == "__main__":
    main()
