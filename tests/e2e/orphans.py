"""Hand-overs that something interrupts. The daemon must be on a server too."""

import time

from tests.e2e.product import come_back, place
from tests.lab.api import url
from tests.lab.traffic import server_spec
from tests.lab.workloads import service, workload

APP = "handed"


def cut_power_and_boot(node):
    node.cut_power()
    come_back(node.lab)


def cut_power_for_good(node):
    node.cut_power()


def kill_both_daemons(node):
    for each in (*node.lab.servers, node):
        each.sh("systemctl kill --kill-who=main -s KILL k3s-shutdownd", check=False)
    node.wait_off()


def delete_the_deployment(node):
    node.lab.api("DELETE", url("deployment", APP))
    cut_power_and_boot(node)


MISHAPS = (cut_power_and_boot, kill_both_daemons, delete_the_deployment)


def interrupt_a_hand_over(node, mishap, delay=0.0):
    lab = node.lab
    place(lab, node, 1, workload("Deployment", APP, server_spec(startup=4)), service(APP))
    lab.wait(lambda: lab.ready_endpoints(node.name), 30, "endpoint")
    node.sh("systemctl poweroff")
    wait_for_orphan(lab, 10)
    time.sleep(delay)

    mishap(node)

    assert_owned(lab)
    signals = [what for *_, what in node.evidence() if what == "signal"]
    assert len(signals) == 1 or mishap is not kill_both_daemons
    if mishap is not delete_the_deployment:
        lab.wait(lambda: any(lab.ready_endpoints(each.name) for each in lab.nodes.values() if each.is_on), 30, "app")


def wait_for_orphan(lab, timeout=20):
    return lab.wait(lambda: _strays(lab), timeout, "orphan", 0.02)[0]


def assert_owned(lab):
    """Each Deployment ends with just its replicas, and no pod of one is left without its ReplicaSet."""

    def is_settled():
        owners = [_controller(pod) for pod in _live(lab)]
        replica_sets = lab.get("replicasets")["items"]
        counts = [(owners.count(each["metadata"]["name"]), each["spec"]["replicas"]) for each in replica_sets]
        return not _strays(lab) and all(have == want for have, want in counts)

    lab.wait(is_settled, 90, "return of every orphan", 0.25)


def _live(lab):
    return [pod for pod in lab.pods() if "deletionTimestamp" not in pod["metadata"]]


def _controller(pod):
    owners = pod["metadata"].get("ownerReferences", ())
    return next((owner["name"] for owner in owners if owner.get("controller")), None)


def _strays(lab):
    return [pod for pod in _live(lab) if "generateName" in pod["metadata"] and not _controller(pod)]


def ready_only_on(node):
    """A server whose replacement on any other node never gets ready."""
    spec = server_spec(startup=f"$([ $NODE = {node.name} ] && echo 0 || echo inf)")
    spec["containers"][0]["env"].append({"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}})
    return spec
