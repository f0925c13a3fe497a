"""Budgets that `check` rehearses, that storage has, and that `reboot` never overrides."""

import asyncio
from dataclasses import replace

import pytest

from k3s_shutdownd.core.errors import ApiRefusedError, DisruptionBudgetError
from k3s_shutdownd.core.messages import CordonRecord
from k3s_shutdownd.core.nodes import Node
from k3s_shutdownd.core.report import Outcome, Result, Topic, Trigger
from k3s_shutdownd.host.waiting import now
from k3s_shutdownd.store.checkpoint import Checkpoint, Step
from k3s_shutdownd.store.run_files import DeadlineOverride
from tests.unit.fakes import as_only_server, begin_shutdown, dry_run_on, fail, start_server_daemon
from tests.unit.simulation import LONGHORN, NEVER, SPARE_NODE, outcomes
from tests.unit.virtual_time import in_virtual_time

OSD = {"app": "rook-ceph-osd"}
GOING = replace(SPARE_NODE, cordoned=True, boot_id="b", cordon_record=CordonRecord("id", "b", cordon=True, label=True))


async def concerns(node, machine):
    node.start()
    findings = (await dry_run_on(machine)).findings
    assert [event for event in node.history if event[1] != "ready"] == []
    return [(each.check, each.level.value, each.message) for each in findings if each.level.value != "ok"]


def reboot(node, machine, patience):
    return begin_shutdown(node, machine, trigger=Trigger.DRAIN, patience=patience)


def cause(report):
    assert report.result is Result.CALLED_OFF
    return next(note.detail for note in report.about(Topic.NOTE) if note.subject == "Called off")


@pytest.mark.parametrize(
    ("labels", "level"),
    [({}, "error"), (OSD, "error"), (LONGHORN, "warning"), ({"cnpg.io/instanceRole": "primary"}, "warning")],
)
@in_virtual_time
async def test_a_refusal_is_an_error_unless_it_would_come_in_any_case(node, machine, labels, level):
    node.add_pod("db", "StatefulSet", labels=labels)
    node.budgets["db"] = NEVER
    ((check, found, message),) = await concerns(node, machine)
    assert (check, found) == ("budgets", level) and "default/db" in message


@pytest.mark.parametrize(
    ("refusal", "level"),
    [
        (DisruptionBudgetError('admission webhook "migrate" denied the request', permanent=False), "warning"),
        (ApiRefusedError(400, 'admission webhook "policy" denied the request'), "error"),
    ],
    ids=["not yet", "no"],
)
@in_virtual_time
async def test_a_webhook_s_refusal_is_an_error_unless_it_means_not_yet(node, machine, refusal, level):
    node.add_pod("db", "StatefulSet")
    node.faults["api.evict"] = fail(refusal)
    assert [each[:2] for each in await concerns(node, machine)] == [("budgets", level)]


@in_virtual_time
async def test_it_isn_t_safe_while_the_other_nodes_can_t_be_listed(node, machine):
    node.faults["proxy.nodes"] = fail(ApiRefusedError(403, "forbidden"))
    assert [each[:2] for each in await concerns(node, machine)] == [("cluster", "error")]


@in_virtual_time
async def test_no_budget_can_keep_the_only_node_from_rebooting(node, machine):
    node.add_pod("db", "StatefulSet")
    node.budgets["db"] = NEVER
    machine = as_only_server(node, machine)
    assert [each[:2] for each in await concerns(node, machine)] == [("budgets", "warning")]
    assert (await reboot(node, machine, 60)).result is Result.CLEAN


@pytest.mark.parametrize(("pods_short", "expected"), [(1, []), (2, [("budgets", "error")])])
@in_virtual_time
async def test_a_budget_that_a_hand_over_meets_is_no_concern(node, machine, pods_short, expected):
    node.control_plane.add_app("web")
    node.faults["api.evict"] = fail(DisruptionBudgetError("no", permanent=False, pods_short=pods_short))
    start_server_daemon(node)
    await asyncio.sleep(1)
    assert [each[:2] for each in await concerns(node, machine)] == expected


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        (SPARE_NODE, []),
        (GOING, [("nodes", "error"), ("room", "warning")]),
        (Node("spare"), [("nodes", "error"), ("room", "warning")]),
        (Node("spare", ready=True, cordoned=True), [("nodes", "warning"), ("room", "warning")]),
        (Node("spare", cordoned=True), [("nodes", "error"), ("room", "warning")]),
        (Node("spare", cordoned=True, maintenance="a new disk"), [("nodes", "warning"), ("room", "warning")]),
    ],
    ids=["up", "going down", "down", "out of use", "being upgraded", "under maintenance"],
)
@in_virtual_time
async def test_the_other_nodes(node, machine, other, expected):
    node.add_pod("web")
    node.other_nodes = [other]
    assert [each[:2] for each in await concerns(node, machine)] == expected


@pytest.mark.parametrize(("yields_after", "overrides"), [(10, {}), (NEVER, {"osd": Outcome.OVERRIDDEN})])
@in_virtual_time
async def test_storage_s_budget_is_asked_once_its_users_have_gone(node, machine, yields_after, overrides):
    node.add_pod("writer", "DaemonSet", csi=True, exits_after=4)
    node.add_pod("osd", labels=OSD)
    node.budgets["osd"] = yields_after
    report = await begin_shutdown(node, machine)
    assert node.when("signal", "writer/main") < 1 and outcomes(report, Topic.OVERRIDE) == overrides
    assert node.when("signal", "osd/main") == pytest.approx(min(yields_after, 24), abs=1)


@pytest.mark.parametrize("is_alone", [True, False], ids=["only node", "whole cluster"])
@in_virtual_time
async def test_storage_s_budget_isn_t_waited_for_where_it_can_t_be_met(node, machine, is_alone):
    node.add_pod("osd", labels=OSD)
    node.budgets["osd"] = NEVER
    Checkpoint(machine.paths).override_deadline(DeadlineOverride(now() + 100, cluster=not is_alone))
    report = await begin_shutdown(node, as_only_server(node, machine) if is_alone else machine)
    assert report.result is Result.CLEAN and node.elapsed < 3


@pytest.mark.parametrize("options", [{}, {"labels": OSD}, {"tolerates_cordon": True}], ids=str)
@in_virtual_time
async def test_reboot_waits_longer_than_any_shutdown_and_then_gives_the_whole_grace(node, machine, options):
    node.add_pod("vm", exits_after=25, **options)
    node.budgets["vm"] = 200
    report = await reboot(node, machine, 230)
    assert report.result is Result.CLEAN and 225 <= node.when("exited", "vm/main") < 227


@pytest.mark.parametrize("options", [{}, {"labels": OSD}, {"tolerates_cordon": True}], ids=str)
@in_virtual_time
async def test_reboot_is_called_off_by_a_budget_that_never_yields(node, machine, options):
    node.add_pod("db", **options)
    node.add_pod("shipper", "DaemonSet")
    node.budgets["db"] = NEVER
    assert "default/db" in cause(await reboot(node, machine, 100))
    assert node.story("db") == node.story("shipper") == node.times("stop") == [] and node.elapsed < 105


@pytest.mark.parametrize(
    ("others", "result"), [([], Result.CLEAN), ([Node("spare", cordoned=True)], Result.CALLED_OFF)]
)
@in_virtual_time
async def test_reboot_heeds_the_budget_of_a_pod_that_is_evicted_only_to_keep_the_api(node, machine, others, result):
    node.add_pod("operator", has_own_account=True)
    node.budgets["operator"], node.other_nodes = NEVER, others
    assert (await reboot(node, as_only_server(node, machine), 100)).result is result


@in_virtual_time
async def test_reboot_waits_for_a_replacement_no_longer_than_the_hand_over_timeout(node, machine):
    node.control_plane.add_app("web")
    node.control_plane.replacement_takes = NEVER
    start_server_daemon(node)
    await asyncio.sleep(1)
    report = await reboot(node, machine, 4 * 3600)
    assert report.result is Result.UNCLEAN and 45 <= node.elapsed < 50
    assert node.story("web") == ["signal", "exited"] and not node.objects["web"].terminating


@in_virtual_time
async def test_reboot_is_called_off_if_another_node_has_fenced_itself_too(node, machine):
    node.add_pod("web")
    node.other_nodes = [GOING]
    assert cause(await reboot(node, machine, 100)) == "spare is draining" and node.story("web") == []


@in_virtual_time
async def test_a_power_off_ends_the_patience_of_a_reboot(node, machine):
    node.add_pod("db")
    node.budgets["db"] = NEVER
    waiting = reboot(node, machine, 3000)
    await asyncio.sleep(200)
    await begin_shutdown(node, machine, limit=60)
    assert outcomes(await waiting, Topic.OVERRIDE) == {"db": Outcome.OVERRIDDEN}
    assert node.story("db") == ["signal", "exited"] and node.elapsed < 260


@pytest.mark.parametrize(("has_asked_to_reboot", "starts"), [(False, 1), (True, 0)])
@in_virtual_time
async def test_the_drain_of_a_reboot_that_has_died_is_undone(node, machine, has_asked_to_reboot, starts):
    node.add_pod("web")
    await reboot(node, machine, 100)
    if has_asked_to_reboot:
        Checkpoint(machine.paths).note(Step.REBOOT, now())
    await machine.recovery.undo_abandoned_reboot()
    assert len(node.times("start")) == starts and bool(Checkpoint(machine.paths).load()) == has_asked_to_reboot
