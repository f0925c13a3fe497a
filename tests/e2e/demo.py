"""`make demo`: one graceful power-off and return, on nodes that live in namespaces."""

import sys

from tests.e2e.product import come_back, install, printed, second_lock, wait_for_pod_list
from tests.lab import Lab, now, preflight, shop, stock


def step(text):
    print(f"\n== {text}", flush=True)


def show(node, arguments):
    step(f"{node.name}# k3s-shutdownd {arguments}")
    print(printed(node, arguments)[1])


def show_cluster(lab):
    columns = "POD:.metadata.name,NODE:.spec.nodeName,READY:.status.conditions[?(@.type=='Ready')].status"
    pods = lab.kubectl("get", "pods", "--all-namespaces", "-o", f"custom-columns={columns}")
    print(lab.kubectl("get", "nodes"), pods, sep="\n", end="")


def show_harm(scene, began):
    step("What the pods themselves recorded")
    for name in ("app", "db", "operator", "shipper", "csi"):
        print(f"{name:9}", ", ".join(scene.story(name, began)))
    print()
    for kind, found in vars(scene.harm(began)).items():
        print(f"{kind.replace('_', ' '):17}", found or "none")


def main():
    if lacks := preflight.missing():
        sys.exit("\n".join(["The demo can't run on this machine:", *(f"- {lack}" for lack in lacks)]))
    step("Booting a server and an agent. The first time, their image takes a minute or two to build.")
    with Lab() as lab:
        server = lab.add("server")
        agent = lab.add("agent")
        lab.start()
        step("Starting CoreDNS and Traefik, and installing the package on the agent")
        stock.deploy(server)
        install(agent)
        step("Starting an app and its PostgreSQL, a log shipper and an operator on the agent")
        scene = shop.deploy(agent)
        wait_for_pod_list(agent, len(lab.pods("agent")))
        show_cluster(lab)
        show(agent, "check")
        show(agent, "plan")

        step("agent# systemctl poweroff")
        began = now()
        follow = "journalctl --follow --lines=1 --priority=info --output=short-precise --no-hostname -t k3s-shutdownd"
        with agent.spawn(f"exec timeout 180 {follow}") as journal:
            journal.stdout.readline()  # An old line, which shows that it follows.
            with second_lock(agent):  # Or the node may stop journalctl before it has shown the last lines.
                agent.sh("systemctl poweroff")
                for line in journal.stdout:
                    print(line, end="", flush=True)
                    if ": Finished: " in line:
                        break
            agent.wait_off()
        step("The agent is off, and its movable pods run on the server")
        scene.wait_working(began)
        show_cluster(lab)
        show_harm(scene, began)

        step("Booting the agent again")
        come_back(lab)
        lab.wait_ready(3, "agent", 60)  # The shipper, the CSI driver and svclb.
        show_cluster(lab)
        show(agent, "report")
        show(agent, "status")


if __name__ == "__main__":
    main()
