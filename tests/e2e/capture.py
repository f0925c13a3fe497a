"""Takes the latest release's samples in tests/unit/data/released from its package, on lab nodes."""

import json
import sys

from tests.e2e.conftest import layout
from tests.e2e.orphans import wait_for_orphan
from tests.e2e.product import STATE, come_back, place, wait_for_offer
from tests.e2e.releases import RUN, frozen_midway, install_afresh, released_package, tour
from tests.lab import preflight, wait
from tests.lab.traffic import server_spec
from tests.lab.workloads import service, workload
from tests.released import LATEST, commands

PRINTED = ("check", "plan", "status", "status-all", "drain", "report", "report-list", "report-observed", "commands")


def compact(text):
    """One line for each key, and for each item of a list."""

    def value(thing):
        if isinstance(thing, list) and thing:
            return "[\n" + ",\n".join(f"  {json.dumps(item)}" for item in thing) + "\n ]"
        return json.dumps(thing)

    return "{\n" + ",\n".join(f" {json.dumps(key)}: {value(each)}" for key, each in json.loads(text).items()) + "\n}\n"


def between_nodes(lab, server, agent):
    """What nodes tell each other, and the report of a boot that a power cut has ended."""
    seen = {}

    def annotation(node, name, containing=""):
        def text():
            found = lab.node(node.name)["metadata"]["annotations"].get(f"k3s-shutdownd/{name}", "")
            return containing in found and found

        seen[f"node-{name}.json"] = lab.wait(text, 30, f"annotation {name}", 0.02)

    wait_for_offer(lab)
    blocker = agent.spawn("exec systemd-inhibit --what=shutdown --who=backup sleep inf")
    waiter = agent.spawn("sleep 1; exec k3s-shutdownd reboot --yes --timeout 5s")
    annotation(agent, "reboot")
    waiter.communicate()
    blocker.kill()

    # No second pod of it can be scheduled, so the server refuses the hand-over.
    apart = [{"labelSelector": {"matchLabels": {"app": "web"}}, "topologyKey": "kubernetes.io/os"}]
    spec = server_spec() | {"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": apart}}}
    place(lab, agent, 1, workload("Deployment", "web", spec), service("web"))
    lab.wait(lambda: lab.ready_endpoints("agent"), 30, "endpoint")
    agent.sh("systemctl poweroff")
    metadata = wait_for_orphan(lab)["metadata"]
    seen["orphan.json"] = json.dumps({key: metadata[key] for key in ("labels", "annotations")})
    annotation(agent, "hand-over-request")
    annotation(server, "offer", containing="reason")
    agent.wait_off()
    come_back(lab)
    annotation(agent, "status", containing="startedAt")

    lab.wait_ready(1, "agent")
    agent.sh("k3s-shutdownd poweroff --within 60s --cluster")
    annotation(agent, "departure")
    seen["announcement.json"] = wait(lambda: server.sh(f"cat {RUN}/announcement.json", check=False), 10, "word")
    agent.wait_off()
    come_back(lab)
    agent.cut_power()
    come_back(lab)
    undrained = f"grep -l undrained {STATE}/reports/* | xargs -r cat"
    seen["report-undrained.json"] = wait(lambda: agent.sh(undrained), 20, "report of the power cut")
    return seen


def main():
    if lacks := preflight.missing():
        sys.exit(" ".join(lacks))
    lab, _ = layout("server", "agent")()
    with lab:
        server, agent, package = lab.nodes["server"], lab.nodes["agent"], released_package(lab.suite)
        lab.start()
        for node in (server, agent):
            install_afresh(node, package)
        seen = between_nodes(lab, server, agent)
        server.sh("dpkg --purge k3s-shutdownd")
        lab.clear()
        with frozen_midway(lab, agent):
            seen["progress-midway.jsonl"] = agent.read(f"{RUN}/progress.jsonl")
            agent.sh("systemctl kill --kill-who=main -s CONT k3s-shutdownd")
        lab.clear()
        come_back(lab)
        lab.clear()
        install_afresh(agent, package)
        seen["commands.json"] = json.dumps(commands(lambda command: agent.sh(f"k3s-shutdownd {command} --help")))
        seen |= tour(lab, agent)
    for name, text in seen.items():
        (LATEST.samples / name).write_text(compact(text) if name.removesuffix(".json") in PRINTED else text)


if __name__ == "__main__":
    main()
