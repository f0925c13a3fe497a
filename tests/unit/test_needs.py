"""Which connections keep a pod in place for its client, and which only order pods."""

import pytest

from k3s_shutdownd.core.config import Config
from k3s_shutdownd.core.nodes import Node
from k3s_shutdownd.core.processes import Socket
from k3s_shutdownd.core.services import with_endpoints
from k3s_shutdownd.kube.objects import service_from_api, slice_from_api
from k3s_shutdownd.plan.facts import Facts
from k3s_shutdownd.plan.order import connections_among
from k3s_shutdownd.plan.plan import make_plan
from tests.unit.manifests import HERE, annotated, pod_of

CLIENT, POD_IP, CLUSTER_IP = ("10.42.0.2", 40000), "10.42.0.3", "10.43.0.9"
PORTS = {"postgres": 5432, "http-metrics": 9187}


def service(cluster_ip, ports=PORTS, selects="db"):
    listed = [{"name": name, "port": port} for name, port in ports.items()]
    spec = {"selector": {"app": selects}, "clusterIP": cluster_ip, "clusterIPs": [cluster_ip], "ports": listed}
    endpoint = {"addresses": [POD_IP], "nodeName": HERE, "targetRef": {"uid": selects, "name": selects}}
    metadata = {"namespace": "default", "name": "db", "labels": {"kubernetes.io/service-name": "db"}}
    own = slice_from_api({"metadata": metadata, "ports": listed or None, "endpoints": [endpoint]})
    return with_endpoints([service_from_api({"metadata": metadata, "spec": spec})], [own])


def stop_of_the_server(services, dialled, client, **facts):
    pods = [client, pod_of(kind="StatefulSet", name="db")]
    sockets = {
        client.uid: [Socket(CLIENT, dialled, was_accepted=False)],
        "db": [Socket((POD_IP, dialled[1]), CLIENT, was_accepted=True)],
    }
    found = connections_among(pods, sockets, services)
    facts = Facts(other_nodes=[Node("other", ready=True)], services=services, connections=found, **facts)
    return make_plan(pods, facts, Config()).pod_plans["db"]


CONNECTIONS = {
    "through a Service": (service(CLUSTER_IP), (CLUSTER_IP, 5432), True),
    "past a Service": (service(CLUSTER_IP), (POD_IP, 5432), False),
    "a headless Service's port": (service("None"), (POD_IP, 5432), True),
    "its port for metrics": (service("None"), (POD_IP, 9187), False),
    "a port that it doesn't name": (service("None"), (POD_IP, 8080), False),
    "a headless Service that names no port": (service("None", {}), (POD_IP, 5432), True),
    "another pod's headless Service": (service("None", selects="cache"), (POD_IP, 5432), False),
    "no Service": ([], (POD_IP, 9187), False),
}


@pytest.mark.parametrize(("services", "dialled", "is_a_need"), CONNECTIONS.values(), ids=CONNECTIONS)
def test_only_a_need_keeps_a_pod_in_place(services, dialled, is_a_need):
    stop = stop_of_the_server(services, dialled, pod_of(kind="DaemonSet"))
    assert (not stop.is_evicted, "its client default/app stops in place" in stop.reason) == (is_a_need, is_a_need)


def test_any_connection_orders_pods_of_one_phase():
    stop = stop_of_the_server([], (POD_IP, 9187), pod_of(kind="StatefulSet"))
    assert stop.is_evicted and stop.earlier == {"app"}


def test_the_annotation_makes_a_need_of_any_connection():
    client = pod_of(annotated("k3s-shutdownd/stop-before", "db"), kind="DaemonSet")
    assert not stop_of_the_server([], (POD_IP, 9187), client).is_evicted


def test_without_the_services_every_connection_is_a_need():
    stop = stop_of_the_server([], (POD_IP, 9187), pod_of(kind="DaemonSet"), are_services_known=False)
    assert "its client default/app stops in place" in stop.reason
