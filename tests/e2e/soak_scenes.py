"""The cycles of the soak that are judged by a workload's clients, and not by the order of three tiers."""

import time

from tests.e2e import orphans, sloppy
from tests.e2e.product import AS_THE_TIMER_DOES, come_back, place, reports
from tests.lab import traffic, wait
from tests.lab.traffic import server_spec
from tests.lab.workloads import service, workload

COMMANDS = ("systemctl poweroff", AS_THE_TIMER_DOES)
SHAPES_AT_ONCE = 4


def interrupt_a_hand_over(node, dice):
    orphans.interrupt_a_hand_over(node, dice.choice(orphans.MISHAPS), dice.uniform(0, 5))
    come_back(node.lab)
    orphans.assert_owned(node.lab)
    return "no orphan"


def hand_over_under_requests(node, dice):
    lab = node.lab
    place(lab, node, 1, workload("Deployment", "solo", server_spec(startup=dice.randint(0, 4))), service("solo"))
    with traffic.sending(lab.servers[0], {"solo": traffic.http("solo")}) as requests:
        node.poweroff(dice.choice(COMMANDS))
        come_back(lab)
        orphans.assert_owned(lab)
    assert not requests.failures("solo"), (requests.errors("solo"), requests.failures("solo"))
    assert not (problems := reports(node)[-1].problems), problems
    return "clean"


def reboot_sloppy_workloads(node, dice):
    command = dice.choice(COMMANDS)
    # `reboot` would wait for the Job, which never ends.
    names = [name for name in sloppy.SHAPES if (name, command) != ("job", AS_THE_TIMER_DOES)]
    clients = sloppy.deploy(node, dice.sample(names, SHAPES_AT_ONCE))
    with sloppy.writing(clients):
        time.sleep(1)
        node.poweroff(command)
        come_back(node.lab)
        for name, client in clients.items():
            wait(client.write, 120, f"write to {name} after the boot", 0.5)
    lost = {name: client.acknowledged - (client.read() or set()) for name, client in clients.items()}
    assert not any(lost.values()), lost
    orphans.assert_owned(node.lab)
    return reports(node)[-1]["result"]


SCENES = {
    "a hand-over is interrupted": interrupt_a_hand_over,
    "a hand-over under requests": hand_over_under_requests,
    "four of the twin run's workloads": reboot_sloppy_workloads,
}
