"""A server of the default lab with an agent of another make, and the round that each such agent must pass."""

import contextlib
import re

from tests.e2e.product import come_back, said, shut_down, wait_protected
from tests.e2e.scenes import TIERS, small_workload
from tests.lab import Lab


@contextlib.contextmanager
def agent_on(*layers, kubernetes="1.34", **options):
    """Yields the agent, still off. The last layer is its root file system."""
    with Lab("bookworm", kubernetes) as lab:
        lab.add("server")
        lab.layers = [lab.layers[0], *layers]
        agent = lab.add("agent", **options)
        try:
            yield agent
        except Exception:
            with contextlib.suppress(RuntimeError, StopIteration):
                print(*said(agent, 0, "-p", "info"), sep="\n")
            raise


def versions(node):
    """As the running kubelet and systemd give them."""
    info = node.lab.node(node.name)["status"]["nodeInfo"]
    return {
        "system": info["osImage"],
        "systemd": re.match(r"\d+", node.sh("systemctl show -P Version"))[0],
        "containerd": info["containerRuntimeVersion"].removeprefix("containerd://"),
        "kubelet": info["kubeletVersion"].removeprefix("v"),
        "Python": node.sh("/proc/$(systemctl show -P MainPID k3s-shutdownd)/exe -V").split()[-1],
    }


def assert_orderly_shutdown_and_return(node):
    """Returns the report."""
    lab = node.lab
    wait_protected(node)
    small_workload(lab, node)

    shutdown = shut_down(node)

    shutdown.assert_in_order(*TIERS)
    report = shutdown.report
    assert [report.pod(name)["facts"]["method"] for name in ("db", "net", "cni")] == ["evicted", "in place", "in place"]
    assert (report["result"], report.problems, shutdown.leftovers) == ("clean", [], [])
    assert lab.node(node.name)["spec"]["unschedulable"]

    come_back(lab)

    def serving():
        return [name.split("-")[0] for name in lab.ready_endpoints(node.name)] == ["cni", "net"]

    lab.wait(serving, 60, "return of the residents")
    return report
