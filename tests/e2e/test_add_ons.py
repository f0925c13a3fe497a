"""Beside what people run on top of k3s, at k3s's own pace."""

import time

import pytest

from tests.e2e.conftest import layout
from tests.e2e.product import (
    GRACEFUL,
    Shutdown,
    cli,
    only_on,
    place,
    power_off,
    reports,
    shut_down,
    stories,
    wait_for_pod_list,
    wait_protected,
)
from tests.e2e.scenes import SERVE, UNTIL_GO, reach, start_k3s_by, watch_for_phase
from tests.lab import is_ready, now, traffic, wait
from tests.lab.add_ons import cilium, cloudnative_pg, longhorn
from tests.lab.add_ons.longhorn import INSTANCE_MANAGER, SHARE, SHARE_MANAGER, Longhorn
from tests.lab.api import url
from tests.lab.storage import csi_claim, install_csi
from tests.lab.webhook_pod import guarding
from tests.lab.workloads import EVIDENCE, claim, mount, note, pod_spec, priority_class, service, workload

pytestmark = pytest.mark.variant
make_lab = layout("server", "agent", quick=False)

POWER_OFF, REBOOT = "systemctl poweroff", "k3s-shutdownd reboot --yes --timeout 70s"


def user_of(volume, kind, **spec):
    return workload(kind, f"{volume}user", mount(pod_spec(0.5, **spec), "/data", claim(volume)))


def assert_the_share_is_served(node):
    with traffic.sending(node, {SHARE: traffic.http(SHARE)}) as requests:
        time.sleep(1)
    assert requests.sent(SHARE) and requests.errors(SHARE) == {}


@pytest.mark.parametrize("command", [POWER_OFF, REBOOT])
def test_longhorn_s_share_moves_after_its_users_and_its_budget_yields(lab, server, agent, command):
    Longhorn(agent)
    users = user_of(SHARE, "StatefulSet"), user_of("disk", "StatefulSet", **only_on(agent))
    place(lab, agent, 5, *csi_claim("disk", longhorn.DRIVER), *users)
    wait_for_pod_list(agent, 5)

    shutdown = Shutdown(agent, now())
    agent.sh(command, check=False)
    # No command may be started in a node that is going off, since systemd would leave it paused.
    wait(lambda: any(each["result"] != "unfinished" for each in reports(agent)), 70, "end")
    assert shutdown.report["result"] != "called-off", shutdown.report
    agent.wait_off(30)

    assert shutdown.report.problems == [] and shutdown.report["result"] == "clean"
    assert shutdown.times("csi", "unstage")[0] <= shutdown.times(SHARE_MANAGER, "signal")[0]
    assert shutdown.times("shareuser", "clean")[0] < shutdown.times(SHARE_MANAGER, "signal")[0]
    assert shutdown.stories[INSTANCE_MANAGER] == GRACEFUL and not lab.get("poddisruptionbudget", INSTANCE_MANAGER)
    assert_the_share_is_served(server)


def test_longhorn_s_refusal_for_pods_that_stay_is_no_override_and_no_consent(lab, server, agent):
    Longhorn(agent)
    users = (user_of(volume, "DaemonSet", **only_on(agent)) for volume in (SHARE, "disk"))
    place(lab, agent, 5, *csi_claim("disk", longhorn.DRIVER), *users)
    began = now()
    code, output = cli(agent, "reboot --yes --timeout 3s")

    shutdown = shut_down(agent)

    assert shutdown.report.problems == [] and shutdown.released_after < 10
    assert code == 1 and "last healthy replica" in output and "default/diskuser" in output
    assert min(at for at, *_ in agent.evidence(began)) > shutdown.began
    assert "last healthy replica" in shutdown.report.about("note")[f"default/{INSTANCE_MANAGER}"]["detail"]
    assert shutdown.times("csi", "unstage")[-1] <= shutdown.times(SHARE_MANAGER, "signal")[0]
    assert_the_share_is_served(server)


def test_longhorn_s_last_healthy_replica_stops_a_reboot(lab, agent):
    Longhorn(agent).has_the_last_replica = True
    began = now()

    code, output = cli(agent, "reboot --yes --timeout 15s")

    assert code == 1 and f"the PDB of default/{INSTANCE_MANAGER} refuses" in output.splitlines()[-1]
    assert INSTANCE_MANAGER not in stories(agent, began)


@pytest.mark.parametrize("name", ["agent", "server"])
def test_cloudnative_pg_switches_over_before_its_primary_is_signalled(lab, name):
    node, other = sorted(lab.nodes.values(), key=lambda each: each.name != name)
    operator = cloudnative_pg.CloudNativePG(node, other)
    wait_for_pod_list(node, 1)

    shutdown = power_off(node)

    assert operator.promoted_at and operator.promoted_at < shutdown.times(cloudnative_pg.PRIMARY, "signal")[0]
    assert shutdown.report.problems == [] and shutdown.stories[cloudnative_pg.PRIMARY] == ["signal", "clean"]
    assert other.sh(f"timeout 2 busybox wget -qO- {operator.address}").strip() == cloudnative_pg.REPLICA


def test_a_driver_that_needs_the_only_server_s_api_costs_a_note(lab, server):
    driver = "local.csi.openebs.io"
    install_csi(lab, name=driver, **only_on(server))
    user = user_of("disk", "StatefulSet", teardown="echo kept >/data/canary", **only_on(server))
    place(lab, server, 2, *csi_claim("disk", driver), user)

    shutdown = shut_down(server)

    assert (shutdown.report.problems, shutdown.leftovers) == ([], [])
    assert any("can't get the volume's object" in each["detail"] for each in shutdown.report.about("note").values())
    assert (lab.san / "disk/canary").read_text() == "kept\n"


def test_a_proxy_that_outlives_k3s_still_leads_to_a_pod_that_has_no_standby(lab, agent):
    start_k3s_by(agent, "/usr/local/bin/k3s agent --disable-kube-proxy")
    wait_protected(agent)
    store = workload("StatefulSet", "store", pod_spec(setup=SERVE, priorityClassName="db", **only_on(agent)))
    lab.apply(priority_class("db", 1000), cilium.agent_on(agent), store, service("store"))
    fetch = f"timeout 2 wget -qO- {lab.get('service', 'store')['spec']['clusterIP']}/name"
    client = pod_spec(2, setup=f"until {fetch}; do sleep 0.2; done", teardown=f"{fetch} && {{ {note('flushed')}; }}")
    place(lab, agent, 3, workload("Pod", "client", client))

    shutdown = shut_down(agent)

    assert shutdown.stories["client"] == ["prestop", "signal", "flushed", "clean"]
    assert shutdown.report.problems == []
    lab.wait(lambda: not lab.ready_endpoints("agent"), 5, "withdrawal of the endpoint")


def test_deletions_that_a_webhook_behind_the_tunnel_guards_are_done_before_k3s_stops(lab, agent):
    start_k3s_by(agent, "/usr/local/bin/k3s agent --egress-selector-mode=pod")
    wait_protected(agent)
    lab.kubectl("label", "node", "agent", "egress.k3s.io/cluster=true")
    try:
        with guarding(agent, "DELETE", "pods", strategy={"type": "Recreate"}):
            place(lab, agent, 4, workload("StatefulSet", "db", pod_spec(0.5), 3, podManagementPolicy="Parallel"))
            shutdown = shut_down(agent)
            assert shutdown.report.problems == []
            assert [pod["metadata"]["labels"]["app"] for pod in lab.pods("agent")] == ["gate"]
    finally:
        lab.kubectl("label", "node", "agent", "egress.k3s.io/cluster-")


def test_no_container_is_signalled_twice_while_kubelet_runs_on(lab, server):
    """One pod's hook ends in that time, and someone deletes another."""
    server.sh(f"rm -f {EVIDENCE}/go")
    hooked = workload("StatefulSet", "hooked", pod_spec(4, grace=60, prestop=UNTIL_GO))
    place(lab, server, 2, hooked, workload("Pod", "deleted", pod_spec(4)))
    watcher, shutdown = watch_for_phase(server, "stop k3s", delay=0.8), Shutdown(server, now())

    server.sh("k3s-shutdownd poweroff --within 45s")
    reach(watcher)
    server.path(f"{EVIDENCE}/go").touch()
    lab.api("DELETE", url("pod", "deleted"))

    server.wait_off(60)
    assert shutdown.stories == {"hooked-0": GRACEFUL, "deleted": GRACEFUL}


def test_a_pod_that_kubelet_marks_ready_while_it_runs_on_is_marked_again(lab, server, agent):
    lab.apply(workload("DaemonSet", "web", traffic.server_spec(0)), service("web"))
    lab.wait_ready(2)
    (own,) = (pod["metadata"]["name"] for pod in lab.pods("server"))
    watcher = watch_for_phase(server, "stop k3s", delay=0.8)

    with traffic.sending(agent, {"web": traffic.http("web")}) as requests:
        server.sh(POWER_OFF)
        reach(watcher)
        assert not is_ready(lab.get("pod", own))
        # kubelet does this every 10 s.
        lab.api("PATCH", f"{url('pod', own)}/status", {"status": {"conditions": [{"type": "Ready", "status": "True"}]}})
        server.wait_off(60)
        time.sleep(2)

    assert requests.errors("web") == {}
