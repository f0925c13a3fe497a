"""Three servers and two agents, all told to reboot at once."""

from tests.e2e.product import AS_THE_TIMER_DOES, cli, install, reports
from tests.lab import Lab, traffic
from tests.lab.traffic import server_spec
from tests.lab.workloads import budget, service, workload
from tests.proof.reboots import boot_again

ROLES = {"one": "server", "two": "server", "three": "server", "four": "agent", "five": "agent"}


def test_they_go_one_at_a_time_and_nobody_notices():
    with Lab() as lab:
        nodes = [lab.add(name, role) for name, role in ROLES.items()]
        client = lab.add("client")
        lab.start()
        install(*nodes)
        lab.cordon("client")
        lab.kubectl("label", "nodes", "one", "two", "three", "node-role.kubernetes.io/etcd=true")
        lab.apply(workload("Deployment", "solo", server_spec()), service("solo"))
        lab.apply(workload("StatefulSet", "db", server_spec(startup=25), 2), budget("db", "db", maxUnavailable=1))
        lab.wait_ready(3)

        with traffic.sending(client, {"solo": traffic.http("solo")}) as requests:
            for node in nodes:
                node.sh(AS_THE_TIMER_DOES)
            seen = boot_again(nodes, lambda seen: len(seen.order) == len(nodes), 900, "db")
            assert cli(lab.nodes[seen.order[-1]], "wait")[0] == 0

        results = {node.name: [(each["action"], each.problems) for each in reports(node)] for node in nodes}
        print(seen, results, requests.sent("solo"), [round(at - requests.began, 1) for at in requests.failures("solo")])
        assert sorted(seen.order) == sorted(ROLES) and (seen.most_out_of_service, seen.fewest_replicas) == (1, 1)
        assert results == {name: [("reboot", [])] for name in ROLES}
        assert requests.errors("solo") == {}
