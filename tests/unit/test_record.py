"""What a shutdown says of itself: interrupted work, outages, and what it waits for."""

from dataclasses import replace

import pytest

from k3s_shutdownd.core.config import Config
from k3s_shutdownd.core.errors import SystemdError
from k3s_shutdownd.core.pods import Pod
from k3s_shutdownd.core.report import OUTAGE, Result, Topic, Trigger
from k3s_shutdownd.host.waiting import now
from k3s_shutdownd.kube.objects import volume_from_api
from k3s_shutdownd.plan.facts import Facts
from k3s_shutdownd.plan.plan import make_plan
from k3s_shutdownd.shutdown.recorder import Observer
from k3s_shutdownd.shutdown.run import Request, run_shutdown
from tests.unit.fakes import as_only_server, begin_shutdown, fail, start_server_daemon
from tests.unit.simulation import LONGHORN, NEVER
from tests.unit.virtual_time import in_virtual_time


def outages(report):
    notes = (note for note in report.about(Topic.NOTE) if note.subject.startswith(OUTAGE))
    return {note.subject.rpartition("/")[2]: (round(note.duration), "at least" in note.detail) for note in notes}


@in_virtual_time
async def test_each_service_that_was_down_is_timed(node, machine):
    node.control_plane.replacement_takes = 3
    node.control_plane.add_app("handed")
    node.control_plane.add_app("twin", elsewhere=1)
    node.control_plane.add_app("db", controller="StatefulSet")
    node.control_plane.add_app("local", controller="DaemonSet", exits_after=8)
    server = start_server_daemon(node)

    report = await begin_shutdown(node, machine)

    server.cancel()
    assert outages(report) == {"db": (5, False), "local": (8, True)} and report.result is Result.CLEAN


@in_virtual_time
async def test_work_that_exits_with_0_is_made_to_run_again(node, machine):
    node.add_pod("job", "Job", runs_to_completion=True)
    node.add_pod("app")

    report = await begin_shutdown(node, as_only_server(node, machine))

    assert (node.story("job")[-1], node.story("app")[-1]) == ("removed", "exited")
    assert [pod.subject for pod in report.about(Topic.POD) if "interrupted" in pod.facts.get("caveat", "")] == [
        "default/job"
    ]


@in_virtual_time
async def test_the_wait_for_a_job_is_bounded(node, machine):
    node.add_pod("job", "Job", runs_to_completion=True)
    await begin_shutdown(node, as_only_server(node, machine), Config(job_completion_timeout=20))
    assert 20 <= node.when("signal", "job/main") < 23


@pytest.mark.parametrize("can_be_set_aside", [True, False])
@in_virtual_time
async def test_a_unit_that_would_kill_the_pods_is_never_stopped_as_it_is(node, machine, can_be_set_aside):
    node.add_pod("net", "DaemonSet")
    machine.installation = replace(machine.installation, killing_lines=("KillMode= at /unit:2",))
    if not can_be_set_aside:
        node.faults["systemd.spare_children"] = fail(SystemdError("/run is full"))

    report = await begin_shutdown(node, machine)

    steps = [what for _, what, _ in node.history if what in ("override", "stop")]
    assert (steps, report.result) == (
        (["override", "stop"], Result.CLEAN) if can_be_set_aside else ([], Result.UNCLEAN)
    )
    assert node.story("net") == ["signal", "exited"]


@in_virtual_time
async def test_a_long_shutdown_says_what_it_waits_for_and_how_long_at_most(node, machine):
    node.add_pod("db", "StatefulSet", exits_after=12)
    node.budgets["db"] = NEVER
    node.start()
    observer, said = Observer(), []
    observer.remind = lambda cause, left: said.append((cause, round(left)))

    await run_shutdown(Request(Trigger.LOGIND, "reboot", now()), machine, Config(), machine.live_view(), observer)

    assert [left for _, left in said] == [144, 134, 124]
    assert "default/db may not stop yet" in said[0][0] and "waiting for default/db to exit" in said[2][0]


@in_virtual_time
async def test_a_rehearsal_of_the_whole_cluster_s_shutdown_announces_nothing(node, machine):
    node.add_pod("web")
    node.start()
    request = Request(Trigger.DRAIN, "drain", now(), 20, rehearses_cluster=True)

    report = await run_shutdown(request, machine, Config(), machine.live_view(), Observer())

    assert node.story("web") == ["signal", "exited"] and "web" in node.objects and report.deadline == 19
    assert node.object.cluster_shutdown.announced_at is None


def test_the_sandbox_of_a_pod_that_has_gone_decides_nothing():
    gone = Pod("uid", "default", "engine", None, labels=LONGHORN, dead_sandboxes=["sandbox"])
    plans = [make_plan([pod], Facts(), Config()) for pod in (gone, replace(gone, object_uid="uid"))]
    assert [plan.defer_not_ready.applies for plan in plans] == [False, True]


def test_a_volume_is_known_by_each_of_kubelet_s_names_for_it():
    source = {"csi": {"driver": "d", "volumeHandle": "a/b"}}
    volume = volume_from_api({"spec": {"volumeName": "pv"}}, {"spec": source}, driver_attaches=True)
    staged = (
        "/k/plugins/kubernetes.io/csi/d/c14cddc033f64b9dea80ea675cf280a015e672516090a5626781153dc68fea11/globalmount"
    )
    own = ["kubernetes.io/csi/d^a/b", "/k/pods/1/volumes/kubernetes.io~csi/pv/mount", staged]
    assert all(map(volume.is_meant_by, own)) and not volume.is_meant_by("/pv/pods/1/volumes/kubernetes.io~csi/other")
