"""What the daemon and the commands cost."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from tests.bench.peers import equip
from tests.e2e.product import shutting_down, wait_for_pod_list
from tests.lab.api import url
from tests.lab.workloads import deploy_reference, pod_spec, workload

TIME_COMMAND = """
import statistics, subprocess, sys, time
def once():
    began = time.perf_counter()
    subprocess.run(["k3s-shutdownd", sys.argv[1]], stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - began
print(statistics.median(once() for _ in range(int(sys.argv[2]))))
"""


def _daemon(node, file):
    return node.sh(f"cat /proc/$(systemctl show -P MainPID k3s-shutdownd)/{file}")


def megabytes(node, field):
    (line,) = [line for line in _daemon(node, "status").splitlines() if line.startswith(field)]
    return int(line.split()[1]) * 1024 / 1e6


def _processor_seconds(node):
    return sum(map(int, _daemon(node, "stat").rpartition(")")[2].split()[11:15])) / 100


def command_seconds(node, command, runs=21):
    node.put("/run/time.py", TIME_COMMAND)
    return float(node.sh(f"python3 /run/time.py {command} {runs}"))


def empty_node_seconds(lab, agent, runs):
    def once():
        equip(lab, agent, "k3s-shutdownd")
        return agent.poweroff()

    return statistics.median(once() for _ in range(runs))


def at_rest(node, seconds):
    """Megabytes resident, and the share of a core."""
    before = _processor_seconds(node)
    time.sleep(seconds)
    return megabytes(node, "VmRSS"), (_processor_seconds(node) - before) / seconds


def idle(lab, agent, seconds):
    """`at_rest` with 110 pods, which it leaves running."""
    equip(lab, agent, "k3s-shutdownd")
    deploy_reference(lab, web=108)
    time.sleep(10)
    return at_rest(agent, seconds)


def _pods_without_containers(lab, agent, count):
    equip(lab, agent, "k3s-shutdownd")
    agent.sh("pkill -STOP -x kubelet")
    pods = [workload("Pod", f"pod-{number}", pod_spec(nodeName="agent")) for number in range(count)]
    for pod in pods:
        pod["metadata"]["annotations"] |= {"k3s-shutdownd/class": "movable"}
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lab.apply, pods))
    wait_for_pod_list(agent, count)


def growth(lab, agent, changes=10_000):
    """Megabytes resident after the first tenth of the changes to 110 pods, and after all of them."""

    def change(number):
        lab.api("PATCH", url("pod", f"pod-{number % 110}"), {"metadata": {"labels": {"turn": str(number)}}})

    _pods_without_containers(lab, agent, 110)
    sizes = []
    with ThreadPoolExecutor(4) as pool:
        for numbers in (range(changes // 10), range(changes // 10, changes)):
            list(pool.map(change, numbers))
            sizes.append(megabytes(agent, "VmRSS"))
    agent.cut_power()
    lab.clear()
    return sizes


def scale(lab, agent, count):
    """The drain's seconds, the daemon's peak megabytes, and its API requests a pod."""
    _pods_without_containers(lab, agent, count)
    with shutting_down(agent) as shutdown:
        shutdown.await_release()
        peak = megabytes(agent, "VmHWM")
    assert (shutdown.report.problems, lab.pods("agent")) == ([], [])
    requests = [event for event in lab.audit(shutdown.began) if event["userAgent"].startswith("k3s-shutdownd")]
    return shutdown.report["duration"], peak, len(requests) / count
