"""The manual's recipes, with real ansible-core and real NUT."""

import json
import os
import re
import subprocess

import pytest
import yaml

from tests.e2e.product import (
    GRACEFUL,
    ROOT,
    Shutdown,
    cli_json,
    configure,
    install,
    package,
    place,
    recipe,
    reports,
    said,
)
from tests.e2e.scenes import app_and_database
from tests.lab import Lab, image, now, wait
from tests.lab.workloads import pod_spec, workload
from tests.proof import images
from tests.proof.clusters import agent_on
from tests.proof.reboots import boot_again


@pytest.fixture
def lab():
    with Lab("bookworm") as lab:
        lab.layers[-1] = images.with_nut_and_ansible()
        for name in ("server", "agent", "other"):
            lab.add(name)
        lab.start()
        yield lab


def play(lab, name, *options, **variables):
    """Returns the output, the exit code and what happened to the nodes."""
    nodes, log = list(lab.nodes.values()), lab.dir / "ansible.log"

    def is_over(_seen):
        for node in (node for node in nodes if node.is_on):
            (lab.dir / "new").write_text(json.dumps(node.entrance))
            (lab.dir / "new").replace(lab.dir / f"{node.name}.entrance")
        return ansible and ansible.poll() is not None

    hosts = {node.name: {"lab_entrance": str(lab.dir / f"{node.name}.entrance")} for node in nodes}
    common = {"ansible_connection": "lab", "ansible_become": False, "ansible_python_interpreter": "/usr/bin/python3"}
    (lab.dir / "hosts.yaml").write_text(json.dumps({"all": {"hosts": hosts, "vars": common | variables}}))
    settings = {"HOME": lab.dir / "ansible", "CONNECTION_PLUGINS": ROOT / "tests/proof/connection_plugins"}
    environment = os.environ | {f"ANSIBLE_{key}": str(value) for key, value in settings.items()} | {"LC_ALL": "C.UTF-8"}
    argv = ["ansible-playbook", "-i", lab.dir / "hosts.yaml", ROOT / f"packaging/ansible/{name}.yml", *options]
    ansible = None
    is_over(None)
    with log.open("w") as output:
        ansible = subprocess.Popen(argv, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        try:
            seen = boot_again(nodes, is_over, 900)
        finally:
            ansible.kill()
    print(log.read_text())
    return log.read_text(), ansible.wait(), seen


def changes(lab, *options, **settings):
    variables = {"k3s_shutdownd_package": str(package()), "k3s_shutdownd_config": settings}
    output, code, _ = play(lab, "install", *options, **variables)
    return code, any(map(int, re.findall(r"changed=(\d+)", output)))


def test_ansible_installs_configures_and_reboots(lab):
    server, agent, other = lab.nodes.values()
    assert changes(lab, "--check") == (0, True) and not agent.path("/usr/bin/k3s-shutdownd").exists()
    assert changes(lab, stayCordoned=True) == (0, True)
    assert changes(lab, stayCordoned=True) == changes(lab, "--check", stayCordoned=True) == (0, False)
    assert changes(lab, "--limit=agent", stayCordonned=True)[0] != 0
    assert changes(lab, "--limit=agent", observeOnly=True) == changes(lab, "--limit=other") == (0, True)
    assert cli_json(agent, "status")["state"] == "observing"
    assert play(lab, "rolling-reboot", "--check")[2].order == []

    _, code, seen = play(lab, "rolling-reboot")

    assert (code, seen.order, seen.most_out_of_service) == (0, ["server", "agent", "other"], 1)
    assert [reports(node)[-1]["result"] for node in (server, agent, other)] == ["clean", "observed", "clean"]
    for name in lab.nodes:
        lab.wait_schedulable(name, 0.5)


def test_a_ups_takes_three_nodes_down_in_order(lab):
    primary, agent, other = nodes = list(lab.nodes.values())
    install(*nodes)
    app_and_database(agent, other, flush=2.5)
    for node in nodes:
        place(lab, node, 2 - (node is primary), workload("Deployment", f"web-{node.name}", pod_spec(5)))
    primary.put("/etc/nut/ups.conf", "[ups]\ndriver = dummy-ups\nport = ups.dev\npollinterval = 1\n")
    primary.put("/etc/nut/ups.dev", "ups.status: OL\n")
    primary.put("/etc/nut/upsd.conf", f"LISTEN {primary.ip}\n")
    primary.put("/etc/nut/upsd.users", "[monitor]\npassword = lab\nactions = SET\nupsmon primary\n")
    for node in nodes:
        role, mode = ("primary", "netserver") if node is primary else ("secondary", "netclient")
        settings = recipe("A cluster on a NUT UPS") + ("FINALDELAY 5\n" if node is primary else "")
        node.put("/etc/nut/upsmon.conf", f"MONITOR ups@{primary.ip} 1 monitor lab {role}\n{settings}")
        node.put("/etc/nut/nut.conf", f"MODE={mode}\n")
    primary.sh("systemctl restart nut-driver-enumerator; systemctl restart nut-driver@ups nut-server")
    wait(lambda: "OL" in primary.sh(f"upsc ups@{primary.ip} ups.status", check=False).split(), 30, "driver", 0.5)
    for node in nodes:
        node.sh("systemctl restart nut-monitor")
    wait(
        lambda: len(primary.sh(f"upsc -c ups@{primary.ip} 2>/dev/null", check=False).split()) == 3, 30, "three monitors"
    )

    began, off = now(), {}
    primary.sh("upsmon -c fsd")
    wait(lambda: [off.setdefault(n.name, now() - began) for n in nodes if not n.is_on] and len(off) == 3, 90, "end")

    print(off, *(line for node in nodes for line in said(node, began, "-p", "info")), sep="\n")
    shutdowns = {node.name: Shutdown(node, began) for node in nodes}
    assert [each.report["result"] for each in shutdowns.values()] == ["clean"] * 3
    assert [story for each in shutdowns.values() for story in each.stories.values()] == [GRACEFUL] * 5
    assert shutdowns["agent"].times("app", "clean") < shutdowns["other"].times("db", "prestop")
    assert max(off, key=off.get) == "server" and off["server"] < 20


@pytest.fixture
def agent():
    with agent_on(image.debian("bookworm")) as agent:
        agent.lab.start()
        install(agent)
        yield agent


def test_a_database_gets_its_five_minutes(agent):
    place(agent.lab, agent, 1, workload("StatefulSet", "db", pod_spec(flush=300, grace=330)))
    configure(agent, **yaml.safe_load(recipe("A database that needs five minutes")))
    assert [pod["grace"] for pod in cli_json(agent, "plan")["pods"]] == [330]

    shutdown = Shutdown(agent, now())
    agent.poweroff("systemctl poweroff", 400)

    assert (shutdown.stories, shutdown.report["result"]) == ({"db-0": GRACEFUL}, "clean")
    assert shutdown.times("db", "clean")[0] - shutdown.times("db", "signal")[0] > 299


def test_the_timer_reboots_a_node_whose_updates_ask_for_it(agent):
    timer = "k3s-shutdownd-reboot.timer"
    agent.sh(recipe("A rolling reboot", 1))
    assert "03:30:00" in agent.sh(f"systemctl show --property=NextElapseUSecRealtime {timer}")

    # The nodes share the host's clock, so the timer is brought forward instead.
    agent.put(f"/run/systemd/system/{timer}.d/soon.conf", "[Timer]\nOnActiveSec=1\nAccuracySec=1\n")
    agent.sh(f"touch /run/reboot-required; systemctl daemon-reload; systemctl restart {timer}")
    agent.wait_off(120)

    assert [(each["action"], each["result"]) for each in reports(agent)] == [("reboot", "clean")]
