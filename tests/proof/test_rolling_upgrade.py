"""A running cluster goes from the last release to the work tree one node at a time, with a reboot after each."""

from tests.e2e import sloppy
from tests.e2e.orphans import assert_owned
from tests.e2e.product import cli, cli_json, package, place, reports, wait_for_offer, wait_protected
from tests.e2e.releases import released_package
from tests.lab import Lab, traffic, wait
from tests.lab.traffic import server_spec
from tests.lab.workloads import service, workload
from tests.released import LATEST

STORES = ["shared", "stateful", "hostpath", "emptydir"]


def versions(node):
    return {each["node"]: each["version"] for each in cli_json(node, "status --all")["nodes"] if each["version"]}


def test_no_request_fails_and_no_write_is_lost():
    with Lab() as lab:
        nodes = [lab.add("server"), lab.add("one", "agent"), lab.add("two", "agent")]
        client = lab.add("client")
        lab.start()
        lab.cordon("client")
        for node in nodes:
            node.install(released_package(lab.suite))
            wait_protected(node)
        wait_for_offer(lab)
        # So that the new version has an old report to open.
        nodes[-1].poweroff("systemctl reboot")
        lab.start()
        place(lab, nodes[0], 1, workload("Deployment", "solo", server_spec()), service("solo"))
        stores = sloppy.deploy(nodes[1], STORES)
        lab.cordon("client")

        with traffic.sending(client, {"solo": traffic.http("solo")}) as requests, sloppy.writing(stores):
            for upgraded, node in enumerate(nodes, 1):
                node.install(package())
                wait_protected(node)
                wait_for_offer(lab)
                node.poweroff("k3s-shutdownd reboot --yes", 400)
                node.boot()
                assert cli(node, "wait --pods")[0] == 0
                # The last node still runs the release, until its own turn.
                old = [name for name, version in versions(nodes[-1]).items() if version == LATEST.version]
                assert old == [each.name for each in nodes[upgraded:]]

        for name, store in stores.items():
            wait(store.write, 60, f"write to {name}", 0.5)
        assert {name: store.acknowledged - store.read() for name, store in stores.items()} == {n: set() for n in STORES}
        assert requests.errors("solo") == {}
        assert [report.problems for node in nodes for report in reports(node)] == [[]] * 4
        assert "reboot of two" in cli(nodes[-1], "report 2")[1]
        assert_owned(lab)
