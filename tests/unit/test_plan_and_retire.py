"""What `plan` and `retire` tell a user about the pods of a simulated node."""

import asyncio
import json
import re

import pytest

from k3s_shutdownd.cli.plan import _as_json, show_plan
from k3s_shutdownd.node.retire import data_to_be_lost
from tests.unit.fakes import as_only_server, dry_run_on, start_server_daemon
from tests.unit.manifests import (
    HOST_NETWORK,
    claim,
    deploy,
    empty_dir,
    expendable,
    host_path,
    nfs,
    safe_to_evict,
)
from tests.unit.simulation import SPARE_NODE
from tests.unit.virtual_time import in_virtual_time


async def outlook_of_an_agent(node, machine):
    deploy(node, "web")
    deploy(node, "db", nfs())
    deploy(node, "queue", kind="StatefulSet")
    deploy(node, "files", host_path("/srv/files"), replicas=2)
    deploy(node, "broker", HOST_NETWORK)
    start_server_daemon(node)
    await asyncio.sleep(0.01)
    node.start()
    return await dry_run_on(machine)


@in_virtual_time
async def test_plan_gives_each_pod_s_fate_and_each_workload_s_advice_once(node, machine, capsys):
    show_plan(await outlook_of_an_agent(node, machine))
    _, pods, advice = capsys.readouterr().out.split("\n\n")
    fates = {cells[1]: cells[2] for line in pods.splitlines() if (cells := re.split(r"\s{2,}", line))[0].isdecimal()}
    assert fates == {
        "default/web": "moves once replaced",
        "default/queue": "is evicted",
        "default/db": "stops, then moves",
        **dict.fromkeys(("default/broker", "default/files (2 pods)"), "stays, restarts at boot"),
    }
    assert "the hostPath /srv/files" in " ".join(pods.split()) and "must run alone" in pods
    broker, files = (" ".join(each.split()) for each in re.split(r"\n(?=To let )", advice))
    assert re.fullmatch("To let default/broker move: if .*, annotate it with k3s-shutdownd/class: movable", broker)
    assert re.fullmatch('To let default/files move: if .*/safe-to-evict-local-volumes: "data"', files)


@in_virtual_time
async def test_plan_s_json_says_which_pods_move(node, machine):
    document = json.loads(json.dumps(_as_json(await outlook_of_an_agent(node, machine))))
    assert {pod["name"]: (pod["method"], pod["moves"], bool(pod["advice"])) for pod in document["pods"]} == {
        **dict.fromkeys(("web", "queue"), ("evict", True, False)),
        "db": ("in place", True, False),
        **dict.fromkeys(("broker", "files", "files2"), ("in place", False, True)),
    }
    assert [each["service"] for each in document["services"] if each["staysUp"]] == ["default/web"]


@pytest.mark.parametrize("runs_on_the_node", [True, False])
@in_virtual_time
async def test_retire_lists_the_data_that_will_be_lost(node, machine, runs_on_the_node):
    deploy(node, "db", claim("local-path"), safe_to_evict("true"), kind="StatefulSet")
    deploy(node, "files", host_path("/srv/files"), empty_dir("/index", name="index"))
    deploy(node, "proxy", empty_dir("/data"), empty_dir("/tmp", name="tmp"))
    deploy(node, "bare", claim("host-pv"), kind=None)
    deploy(node, "waived", empty_dir(), expendable("data"))
    deploy(node, "replica", empty_dir(), elsewhere=1)
    deploy(node, "remote", claim("block"), nfs())
    deploy(node, "logs", host_path("/var/log"), kind="DaemonSet")
    node.volumes_with_files = {("files", "index"), ("proxy", "tmp"), ("waived", "data"), ("replica", "data")}
    admin = as_only_server(node, machine).admin
    node.other_nodes, admin.nodes = [SPARE_NODE], machine.proxy.nodes
    assert await data_to_be_lost(admin, "edge", machine.volumes if runs_on_the_node else None) == [
        "default/bare loses the hostPath /srv/pv behind the claim default/host-pv.",
        "default/db loses the volume default/local-path.",
        "default/files loses the hostPath /srv/files and the files in the emptyDir at /index.",
        # From another node, nothing shows that it is empty.
        *([] if runs_on_the_node else ["default/proxy loses the files in the emptyDir at /data."]),
    ]
