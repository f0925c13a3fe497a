"""`make demo`: one graceful power-off and return, on nodes that live in namespaces."""

import sys

from tests.e2e.product import cli, come_back, install
from tests.e2e.scenes import small_workload
from tests.lab import Lab, preflight


def step(text):
    print(f"\n== {text}", flush=True)


def show(node, arguments):
    step(f"{node.name}# k3s-shutdownd {arguments}")
    print(cli(node, arguments)[1])


def show_cluster(lab):
    columns = "POD:.metadata.name,NODE:.spec.nodeName,READY:.status.conditions[?(@.type=='Ready')].status"
    print(lab.kubectl("get", "nodes"), lab.kubectl("get", "pods", "-o", f"custom-columns={columns}"), sep="\n", end="")


def main():
    if lacks := preflight.missing():
        sys.exit("\n".join(["The demo can't run on this machine:", *(f"- {lack}" for lack in lacks)]))
    step("Booting a server and an agent. The first time, their image takes a minute or two to build.")
    with Lab() as lab:
        lab.add("server")
        agent = lab.add("agent")
        lab.start()
        step("Installing the package on the agent, and starting a few workloads there")
        install(agent)
        small_workload(lab, agent, flush=1)
        show_cluster(lab)
        show(agent, "check")
        show(agent, "plan")

        step("agent# systemctl poweroff")
        follow = "journalctl --follow --lines=1 --priority=info --output=short-precise --no-hostname -t k3s-shutdownd"
        with agent.spawn(f"exec timeout 180 {follow}") as journal:
            journal.stdout.readline()  # An old line, which shows that it follows.
            agent.sh("systemctl poweroff")
            for line in journal.stdout:
                print(line, end="", flush=True)
                if ": Finished: " in line:
                    break
            agent.wait_off()
        step("The agent is off, and its movable pods run on the server")
        lab.wait_ready(3, "server")
        show_cluster(lab)

        step("Booting the agent again")
        come_back(lab)
        lab.wait(lambda: len(lab.ready_endpoints("agent")) == 2, 60, "return of the agent's own pods")
        show_cluster(lab)
        show(agent, "report")
        show(agent, "status")


if __name__ == "__main__":
    main()
