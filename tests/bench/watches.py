"""For how long Traefik goes on routing to a pod that has gone, after the only server has been off."""

import time

from tests.bench.table import heading, row
from tests.lab import Lab, is_ready, now, stock, wait
from tests.lab.traffic import server_spec
from tests.lab.workloads import scheduling_on, service, workload

REPLICAS = 6


def watches(options):
    heading("the API was away for", "each Traefik routed to the new pod after")
    with Lab() as lab:
        server, agent = lab.add("server"), lab.add("agent")
        lab.start()
        with scheduling_on(agent):
            lab.apply(workload("Deployment", "web", server_spec(0)), service("web"), stock.ingress("web"))
            stock.deploy(agent)
        lab.cordon("server")
        for seconds in options.outages:
            away, samples = after_an_outage(lab, server, agent, seconds)
            row(f"{away:.0f} s", ", ".join(f"{each:.0f}" for each in sorted(samples)) + " s")


def after_an_outage(lab, server, agent, seconds):
    def pods(app):
        own = (pod for pod in lab.pods() if pod["metadata"]["name"].startswith(f"{app}-"))
        return [pod for pod in own if is_ready(pod) and "deletionTimestamp" not in pod["metadata"]]

    def answer(traefik):
        url = f"http://{traefik['status']['podIP']}:8000"
        return agent.sh(f"timeout 0.3 busybox wget -qO- --header 'Host: web' {url}", check=False)

    # Fresh pods, since client-go forgets its pauses only after a while.
    for replicas in (0, REPLICAS):
        lab.kubectl("scale", "--namespace", stock.NAMESPACE, "deployment", "traefik", f"--replicas={replicas}")
        lab.wait(lambda replicas=replicas: len(pods("traefik")) == replicas, 120, "Traefik")
    traefiks, (old,) = pods("traefik"), pods("web")
    name, went = old["metadata"]["name"], now()
    wait(lambda: all(name in answer(each) for each in traefiks), 30, "route")

    server.cut_power()
    time.sleep(seconds)
    server.boot()
    lab.wait(lambda: lab.api("DELETE", f"/api/v1/namespaces/default/pods/{name}", {"gracePeriodSeconds": 1}), 60, "API")
    back, caught_up = now(), {}

    def all_have_caught_up():
        for index, traefik in enumerate(traefiks):
            if index not in caught_up and (said := answer(traefik)).startswith("web-") and name not in said:
                caught_up[index] = now() - back
        return len(caught_up) == REPLICAS

    wait(all_have_caught_up, 300, "new route")
    return back - went, list(caught_up.values())
