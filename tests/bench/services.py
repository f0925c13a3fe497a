"""Many Services that leave one node at once, faster than k3s's controllers can write their slices."""

import time

from tests.bench.table import heading, row
from tests.e2e.product import come_back, install, power_off, wait_for_offer, wait_for_pod_list
from tests.lab import Lab, traffic
from tests.lab.traffic import server_spec
from tests.lab.workloads import scheduling_on, service, workload

COUNT, APPS, RATE = 100, 4, 4
FATES = {"stop in place": "DaemonSet", "are evicted": "StatefulSet", "are handed over": "Deployment"}


def services(_options):
    heading(f"the pods of {COUNT} Services", "failed requests", "of", "power-off")
    with Lab() as lab:
        server, agent = lab.add("server"), lab.add("agent")
        lab.start()
        install(server, agent)
        for fate, kind in FATES.items():
            come_back(lab)
            lab.clear()
            wait_for_offer(lab)
            targets = _deploy(lab, kind)
            with traffic.sending(server, targets, RATE) as requests:
                shutdown = power_off(agent)
                time.sleep(10)
            failed, sent = sum(len(requests.failures(name)) for name in targets), sum(map(requests.sent, targets))
            row(fate, failed, sent, f"{max(entry['at'] for entry in shutdown.report['entries']):.1f} s")


def _deploy(lab, kind):
    """Each app has one pod on the agent and, unless it is to hand over, one on the server."""
    apps = [f"app{number}" for number in range(APPS)]
    with scheduling_on(lab.nodes["agent"]):
        lab.apply(*(workload(kind, app, server_spec(0)) for app in apps))
        lab.wait_ready(APPS, "agent")
    if kind == "StatefulSet":
        with scheduling_on(lab.nodes["server"]):
            lab.apply(*(workload(kind, app, server_spec(0), 2) for app in apps))
            lab.wait_ready(APPS, "server")
    names = [f"service{number}" for number in range(COUNT)]
    for number, name in enumerate(names):
        lab.apply({**service(apps[number % APPS]), "metadata": {"name": name}})
    on_the_server = 0 if kind == "Deployment" else COUNT
    counts = [on_the_server, COUNT]
    lab.wait(lambda: [len(lab.ready_endpoints(name)) for name in lab.nodes] == counts, 60, "endpoints", 0.5)
    wait_for_pod_list(lab.nodes["agent"], APPS)
    return {name: traffic.http(name) for name in names}
