"""A fresh k3s install with the workloads that come with it, and pods that need them in order to stop."""

from tests.e2e.conftest import layout
from tests.e2e.product import come_back, only_on, power_off, stories, wait_for_pod_list
from tests.lab import now, shop, stock, wait
from tests.lab.pod_network import CLUSTER_DNS
from tests.lab.stock.traefik import request
from tests.lab.workloads import claim, mount, note, pod_spec, scheduling_on, service, with_node_programs, workload

# It answers with the address that it sees the client at.
SERVE = r"""
    mkdir -p /www/cgi-bin; echo hello >/www/index.html
    printf '#!/bin/sh\necho; echo $REMOTE_ADDR' >/www/cgi-bin/peer; chmod +x /www/cgi-bin/peer
    httpd -p 0.0.0.0:80 -h /www
"""
WHO_AM_I = """
import json, ssl, urllib.request as http
account = "/var/run/secrets/kubernetes.io/serviceaccount"
headers = {"Authorization": "Bearer " + open(account + "/token").read(), "Content-Type": "application/json"}
ask = http.Request("https://kubernetes.default.svc/apis/authentication.k8s.io/v1/selfsubjectreviews", b"{}", headers)
answer = http.urlopen(ask, timeout=5, context=ssl.create_default_context(cafile=account + "/ca.crt"))
print(json.load(answer)["status"]["userInfo"]["username"])
"""
ASK = f"""
    until peer=$(timeout 2 wget -qO- http://web/cgi-bin/peer); do sleep 0.2; done
    {note("seen as $peer")}
    user=$(python3 -c '{WHO_AM_I}')
    {note("known as $user")}
"""


def test_pods_reach_services_and_the_api_and_are_reached_through_traefik(lab, server, agent):
    stock.deploy(server)
    with scheduling_on(server):
        web = workload("Deployment", "web", mount(pod_spec(setup=SERVE), "/data", claim("data")))
        lab.apply(stock.local_claim("data"), web, service("web"), stock.ingress("web"))
        lab.wait(lambda: any(name.startswith("web") for name in lab.ready_endpoints("server")), 60, "endpoint")
    lab.apply(workload("Pod", "client", with_node_programs(pod_spec(setup=ASK, **only_on(agent)))))

    wait(lambda: "start" in stories(agent, 0).get("client", []), 60, "answers to the client")
    address = lab.wait(lambda: lab.get("pod", "client")["status"].get("podIP"), 30, "address of the client")
    assert stories(agent, 0)["client"] == [
        f"seen as {address}",
        "known as system:serviceaccount:default:default",
        "start",
    ]
    wait(lambda: all(request(node, "web") == (200, "hello\n") for node in (server, agent)), 30, "route to the app")
    # kube-proxy doesn't know this address of the node, so only the host port and svclb can answer.
    through_svclb = f"timeout 5 busybox wget -qO- --header 'Host: web' http://10.42.{agent.index}.1"
    assert agent.sh(through_svclb) == "hello\n"
    (volume,) = lab.get("persistentvolumes")["items"]
    (term,) = volume["spec"]["nodeAffinity"]["required"]["nodeSelectorTerms"]
    assert term["matchExpressions"][0]["values"] == ["server"]

    agent.sh(f"systemctl stop {agent.unit}")
    assert agent.sh("pgrep -c kube-proxy", check=False) == "0\n"
    assert agent.sh(through_svclb) == "hello\n" and CLUSTER_DNS in agent.sh("iptables-save")

    began = now()
    lab.kubectl("delete", "deployments", "--namespace", stock.NAMESPACE, "coredns", "traefik")
    wait(lambda: list(stories(server, began).values()) == [["signal", "clean"]] * 2, 30, "exit of both")


def assert_a_power_cycle_does_the_shop_no_harm(node):
    """Returns the node that runs the database afterwards."""
    lab = node.lab
    stock.deploy(lab.servers[0])
    scene = shop.deploy(node)
    wait_for_pod_list(node, len(lab.pods(node.name)))

    began = power_off(node).began
    come_back(lab)

    harm = scene.harm(began)
    assert harm == shop.Harm(), harm
    scene.wait_working(began)
    notes = [what for other in lab.nodes.values() for _, _, what in other.evidence(began)]
    assert [what for what in notes if what.startswith("took")] == ["took the lease from nobody"]
    calls = [call for other in dict.fromkeys([node, *lab.nodes.values()]) for call in scene.csi_calls(other, began)]
    assert calls == ["unpublish", "unstage", "stage", "publish"]
    return scene.database.node


def test_a_shop_that_moves_to_another_node_loses_nothing(agent):
    assert assert_a_power_cycle_does_the_shop_no_harm(agent) == "server"


class TestOnTheOnlyNode:
    make_lab = layout("server")

    def test_a_shop_that_has_nowhere_to_go_loses_nothing(self, server):
        assert assert_a_power_cycle_does_the_shop_no_harm(server) == "server"
