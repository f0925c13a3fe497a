"""What changes during a drain is a new fact, and makes a new plan."""

import asyncio
from functools import partial

import pytest

from k3s_shutdownd.core.config import Config
from k3s_shutdownd.core.errors import ApiRefusedError, ApiUnavailableError, Error
from k3s_shutdownd.core.nodes import Node
from k3s_shutdownd.core.placement import Affinity, Requirement
from k3s_shutdownd.core.pods import PodVolume, VolumeKind
from k3s_shutdownd.core.report import Result, Topic
from k3s_shutdownd.host.waiting import now
from k3s_shutdownd.store.checkpoint import Checkpoint
from k3s_shutdownd.store.run_files import DeadlineOverride
from tests.unit.cluster import BOOT_TAKES, Member, SimulatedCluster
from tests.unit.fakes import as_only_server, begin_shutdown, fail
from tests.unit.simulation import NEVER, outcomes
from tests.unit.virtual_time import in_virtual_time

SLOW = {"kind": "StatefulSet", "has_service": False, "options": {"exits_after": 10}}
LATER = {"priority": 1}
JOINING = 5
"""`reboot` gives the other nodes this long to join the queue, if a pod like the slow one has to move."""
ANYWHERE_BUT_THE_SERVER = Affinity(((Requirement(None, "NotIn", ("server",)),),))


def after(seconds, change, *arguments, **options):
    asyncio.get_running_loop().call_later(seconds, partial(change, *arguments, **options))


@pytest.mark.parametrize("at", [5, 11], ids=["before its turn", "as it leaves its Service"])
@in_virtual_time
async def test_a_pod_whose_twin_turns_unready_is_handed_over(tmp_path, at):
    cluster = SimulatedCluster(tmp_path, "server", "agent")
    cluster.deploy("slow", "agent", **SLOW)
    ours, twin = cluster.deploy("web", "agent", "server", options=LATER)
    await cluster.start()
    after(at, cluster.server.stop_serving, twin)
    report = await cluster["agent"].power_off()
    assert cluster["agent"].when("orphaned", ours) > at and cluster.fewest_serving["web"] == 1
    assert report.result is Result.CLEAN


@in_virtual_time
async def test_an_outage_is_on_the_record_if_the_twin_of_a_pod_that_cannot_be_handed_over_fails(tmp_path):
    cluster = SimulatedCluster(tmp_path, "server", "agent")
    cluster.deploy("slow", "agent", **SLOW)
    _, twin = cluster.deploy("db", "agent", "server", kind="StatefulSet", options=LATER)
    await cluster.start()
    after(5, cluster.server.stop_serving, twin)
    assert "Outage of default/db" in outcomes(await cluster["agent"].power_off(), Topic.NOTE)


@in_virtual_time
async def test_a_replacement_counts_on_a_node_that_is_uncordoned_after_ours(tmp_path):
    cluster = SimulatedCluster(tmp_path, "server", "agent", "late")
    (web,) = cluster.deploy("web", "agent")
    cluster["late"].update_node(cordoned=True)
    await cluster.start()

    # The scheduler gets to the replacement only once that node is in service.
    cluster.workloads["web"].pinned_to = "late"
    after(3, cluster["late"].update_node, cordoned=False)
    report = await cluster["agent"].power_off()
    assert [pod.node for pod in cluster.pods_of("web") if not pod.terminating] == ["late"]
    assert cluster["agent"].when("evict", web) < 11 and report.result is Result.CLEAN


@in_virtual_time
async def test_a_pod_that_had_nowhere_to_go_moves_once_a_node_is_in_service(tmp_path):
    cluster = SimulatedCluster(tmp_path, "server", "agent", "late")
    cluster.deploy("slow", "agent", **SLOW)
    (web,) = cluster.deploy("web", "agent", options=LATER | {"affinities": [ANYWHERE_BUT_THE_SERVER]})
    cluster.deploy("next", "agent", kind="StatefulSet", options=LATER)
    cluster["late"].update_node(cordoned=True)
    await cluster.start()
    after(3, cluster["late"].update_node, cordoned=False)
    await cluster["agent"].power_off()
    assert cluster["agent"].times("evict", web) and cluster.fewest_serving["web"] == 1


@pytest.mark.parametrize(
    ("who", "change", "cause"),
    [("other", {"ready": False}, "other is down"), ("agent", {"cordoned": False}, "uncordoned")],
    ids=["another node goes down", "someone uncordons it"],
)
@in_virtual_time
async def test_reboot_is_called_off_in_mid_drain(tmp_path, who, change, cause):
    cluster = SimulatedCluster(tmp_path, "server", "agent", "other")
    cluster.deploy("slow", "agent", **SLOW)
    (later,) = cluster.deploy("later", "agent", kind="StatefulSet", options=LATER)
    await cluster.start()
    agent = cluster["agent"]
    after(JOINING + 5, cluster[who].update_node, **change)
    with pytest.raises(Error, match=cause):
        await agent.run_reboot()
    assert agent.story(later) == agent.times("stop", "k3s") == agent.times("reboot") == []
    await asyncio.sleep(20)  # The lock lasts until the pod that has been evicted is ready again.
    assert agent.last_report.result is Result.CALLED_OFF and not (agent.object.cordoned or agent.object.reboot)


@in_virtual_time
async def test_a_power_off_evicts_no_more_once_someone_has_uncordoned_the_node(node, machine):
    node.add_pod("slow", exits_after=10)
    node.add_pod("later", priority=1)
    after(5, node.update_node, cordoned=False)
    await begin_shutdown(node, machine)
    assert list(node.objects) == ["later"] and node.story("later") == ["signal", "exited"]


def restart_k3s(cluster):
    agent = cluster["agent"]
    agent.end(agent.k3s, 0)
    after(15, agent.start_k3s, "k3s")


@pytest.mark.parametrize("outage", [lambda cluster: cluster.cut_off_api(15), restart_k3s], ids=["API", "k3s"])
@pytest.mark.parametrize("at", [1, 11], ids=["before their turn", "between the two"])
@pytest.mark.parametrize("how", [Member.power_off, Member.run_reboot])
@in_virtual_time
async def test_evictions_go_on_after_an_outage_and_keep_to_the_budget(tmp_path, outage, at, how):
    cluster = SimulatedCluster(tmp_path, "server", "agent")
    cluster.deploy("slow", "agent", **SLOW)
    pair = cluster.deploy("db", "agent", "agent", kind="StatefulSet", min_available=1, has_service=False, options=LATER)
    await cluster.start()
    after(at, outage, cluster)
    await how(cluster["agent"])
    assert all(cluster["agent"].times("evict", uid) for uid in pair) and cluster.fewest_serving["db"] == 1
    assert not cluster["agent"].last_report.about(Topic.OVERRIDE)


@in_virtual_time
async def test_a_hand_over_goes_on_after_an_outage(tmp_path):
    cluster = SimulatedCluster(tmp_path, "server", "agent")
    (web,) = cluster.deploy("web", "agent", starts_in=5)
    await cluster.start()
    after(1, cluster.cut_off_api, 15)
    await cluster["agent"].power_off()
    assert cluster["agent"].when("evict", web) > 16 and cluster.fewest_serving["web"] == 1


@pytest.mark.parametrize(("patience", "result"), [(0, Result.UNCLEAN), (100, Result.CALLED_OFF)])
@in_virtual_time
async def test_an_api_that_stays_away_is_waited_for_only_so_long(node, machine, patience, result):
    node.control_plane.add_app("db", 2, "StatefulSet", service=None)
    node.budgets["db2"] = NEVER
    after(1, node.faults.update, api=fail(ApiUnavailableError("refused")))
    report = await begin_shutdown(node, machine, patience=patience)
    assert report.result is result and node.elapsed == pytest.approx(patience or 30, abs=3)
    assert node.story("db2") == ([] if patience else ["signal", "exited"])


@in_virtual_time
async def test_an_outage_is_timed_through_a_loss_of_the_api(tmp_path):
    cluster = SimulatedCluster(tmp_path, "server", "agent")
    cluster.deploy("db", "agent", kind="StatefulSet", starts_in=20)
    cluster.deploy("slow", "agent", kind=None, has_service=False, options={"grace": 90, "exits_after": 60})
    await cluster.start()
    after(6, cluster.cut_off_api, 10)
    report = await cluster["agent"].power_off()
    (outage,) = [note for note in report.about(Topic.NOTE) if note.subject == "Outage of default/db"]
    assert outage.detail.endswith("until a replacement was ready") and outage.duration < 40


@in_virtual_time
async def test_three_nodes_that_reboot_at_once_take_turns_and_keep_their_services_up(tmp_path):
    cluster = SimulatedCluster(tmp_path, "server", "a", "b")
    cluster.deploy("web", "a")
    cluster.deploy("db", "a", "b", kind="StatefulSet", min_available=1)
    await cluster.start()
    await asyncio.gather(*(member.run_reboot() for member in cluster.members.values()))
    await asyncio.sleep(2 * BOOT_TAKES)
    assert [(each.boots, each.object.cordoned, each.object.reboot) for each in cluster.members.values()] == [
        (1, False, None)
    ] * 3
    assert cluster.most_down == 1 and cluster.fewest_serving == {"web": 1, "db": 1}
    assert {each.last_report.result for each in cluster.members.values()} == {Result.CLEAN}


@pytest.mark.parametrize("how", [Member.power_off, Member.run_reboot])
@in_virtual_time
async def test_the_evictions_wait_for_a_k3s_that_restarts_before_they_begin(tmp_path, how):
    cluster = SimulatedCluster(tmp_path, "server", "agent", config=Config(job_completion_timeout=5))
    cluster.deploy("job", "agent", kind=None, has_service=False, options={"runs_to_completion": True})
    cluster.deploy("db", "agent", "agent", kind="StatefulSet", min_available=1, has_service=False)
    await cluster.start()
    after(2, restart_k3s, cluster)
    await how(cluster["agent"])
    assert len(cluster["agent"].times("evict")) == 2 and cluster.fewest_serving["db"] == 1


@in_virtual_time
async def test_a_request_for_a_hand_over_outlasts_an_outage(tmp_path):
    cluster = SimulatedCluster(tmp_path, "server", "agent")
    cluster.deploy("web", "agent")
    await cluster.start()
    agent = cluster["agent"]

    async def lose_the_api_once_the_node_is_excluded():
        if agent.object.excluded:
            del agent.faults["api.patch_node"]
            cluster.cut_off_api(10)
            raise ApiUnavailableError("refused")

    agent.faults["api.patch_node"] = lose_the_api_once_the_node_is_excluded
    await agent.power_off()
    assert agent.when("orphaned") > 10 and cluster.fewest_serving["web"] == 1


@in_virtual_time
async def test_no_late_hand_over_begins_for_a_pod_whose_empty_dir_has_filled(tmp_path):
    cluster = SimulatedCluster(tmp_path, "server", "agent", "late")
    volumes = [PodVolume("data", VolumeKind.EMPTY_DIR, mount_paths=["/data"])]
    cluster.deploy("slow", "agent", **SLOW)
    (app,) = cluster.deploy(
        "app", "agent", options=LATER | {"affinities": [ANYWHERE_BUT_THE_SERVER], "volumes": volumes}
    )
    cluster.deploy("next", "agent", kind="StatefulSet", options=LATER)
    cluster["late"].update_node(cordoned=True)
    await cluster.start()
    after(2, cluster["agent"].volumes_with_files.add, (app, "data"))
    after(3, cluster["late"].update_node, cordoned=False)
    await cluster["agent"].power_off()
    assert [(pod.uid, pod.is_orphan) for pod in cluster.pods_of("app")] == [(app, False)]


@pytest.mark.parametrize("broken", ["systemd.unit_state", "proxy.follow"])
@in_virtual_time
async def test_reboot_is_called_off_if_it_cannot_ask_or_cannot_see(node, machine, broken):
    node.add_pod("job", None, runs_to_completion=True)
    node.add_pod("web")
    after(1, node.faults.update, {broken: fail(ApiUnavailableError("no answer"))})
    report = await begin_shutdown(node, machine, Config(job_completion_timeout=5), patience=100)
    assert report.result is Result.CALLED_OFF and not node.times("stop", "k3s")


@in_virtual_time
async def test_a_server_waits_for_the_other_cordons_even_if_its_first_list_of_the_nodes_fails(node, machine):
    node.other_nodes, node.faults["proxy.nodes"] = [Node("agent", ready=True)], fail(ApiRefusedError(500, "no"))
    Checkpoint(machine.paths).override_deadline(DeadlineOverride(now() + 100, cluster=True))
    node.faults["api.set_not_ready"] = lambda: asyncio.sleep(0.05)
    await begin_shutdown(node, as_only_server(node, machine))
    assert node.when("stop", "k3s") == pytest.approx(20, abs=1)
