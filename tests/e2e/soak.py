"""`make soak`: many power cycles of one agent, each with a fault drawn at random."""

import argparse
import contextlib
import random
import sys
import time
import traceback
from collections import Counter
from signal import SIGKILL, SIGSTOP

from tests.e2e import orphans, scenes
from tests.e2e.product import come_back, install, power_off, said, shutting_down, wait_protected
from tests.e2e.scenes import API_FAULTS, PHASES, TIERS, assert_nothing_repeated, reach, watch_for_phase
from tests.lab import Lab, now, preflight


def orderly(node, before=None, midway=None, delay=0.0):
    with contextlib.ExitStack() as stack:
        if before:
            stack.enter_context(before(node) or contextlib.nullcontext())
        with shutting_down(node) as shutdown:
            if midway:
                time.sleep(delay)
                stack.enter_context(midway(node))
    shutdown.assert_in_order(*TIERS)
    assert shutdown.leftovers == [] and set(shutdown.report.problems) <= {("note", "API", "degraded")}


def restart_bus(node):
    node.sh("systemctl restart dbus; systemctl restart systemd-logind")
    wait_protected(node)


def daemon_killed(node, dice):
    watcher = watch_for_phase(node, dice.choice(PHASES), dice.choice((0, dice.uniform(0, 0.05))), SIGKILL)
    shutdown = power_off(node)
    watcher.communicate()
    assert_nothing_repeated(shutdown)


def logind_skipped(node, _dice):
    shutdown = power_off(node, "systemctl start --no-block poweroff.target")
    shutdown.assert_in_order(*TIERS)
    assert shutdown.report.problems == []


def power_cut(node, dice):
    watcher = watch_for_phase(node, dice.choice(PHASES), signal=SIGSTOP)
    node.sh("systemctl poweroff")
    reach(watcher)
    node.cut_power()


HAND_OVER = "a hand-over is interrupted"
FAULTS = {
    "API fails from the start": lambda node, dice: orderly(node, before=dice.choice(list(API_FAULTS.values()))),
    "API fails midway": lambda node, dice: orderly(
        node, midway=dice.choice(list(API_FAULTS.values())), delay=dice.uniform(0, 2)
    ),
    "k3s stopped or crashing": lambda node, dice: orderly(node, dice.choice((scenes.stop_k3s, scenes.crash_loop_k3s))),
    "D-Bus and logind restarted": lambda node, _: orderly(node, restart_bus),
    "daemon killed": daemon_killed,
    "logind skipped": logind_skipped,
    "power cut": power_cut,
    HAND_OVER: lambda node, dice: orphans.interrupt_a_hand_over(node, dice.choice(orphans.MISHAPS), dice.uniform(0, 5)),
}


def cycle(lab, node, fault, dice):
    """Whatever the fault, the node must return to service by itself."""
    began = now()
    try:
        if fault != HAND_OVER:
            scenes.small_workload(lab, node)
        FAULTS[fault](node, dice)
        come_back(lab)
        orphans.assert_owned(lab)
    except (AssertionError, TimeoutError):
        traceback.print_exc()
        print(*said(node, began, "-p", "info"), sep="\n")
        node.cut_power()
        come_back(lab)
        return False
    finally:
        lab.clear()
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cycles", type=int, nargs="?", default=50)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    if lacks := preflight.missing():
        sys.exit(" ".join(lacks))
    dice, tried, failed = random.Random(arguments.seed), Counter(), Counter()
    with Lab() as lab:
        lab.add("server")
        agent = lab.add("agent")
        lab.start()
        install(*lab.nodes.values())
        for number in range(1, arguments.cycles + 1):
            fault = dice.choice(list(FAULTS))
            passed = cycle(lab, agent, fault, dice)
            tried[fault] += 1
            failed[fault] += not passed
            print(f"{number:3} {'ok    ' if passed else 'FAILED'} {fault}", flush=True)
    print("\n| fault | cycles | failed |\n| --- | --- | --- |")
    for fault in FAULTS:
        print(f"| {fault} | {tried[fault]} | {failed[fault]} |")
    sys.exit(1 if failed.total() else 0)


if __name__ == "__main__":
    main()
