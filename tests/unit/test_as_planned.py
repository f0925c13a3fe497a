"""Where nothing changes meanwhile, a shutdown does what `plan` said, and overrides the budgets that `check` named."""

import itertools
import random
import re
from collections import Counter

import pytest

from k3s_shutdownd.core.config import Config
from k3s_shutdownd.core.report import Topic
from k3s_shutdownd.plan.findings import Level
from k3s_shutdownd.plan.pod_plan import Action
from tests.unit import manifests
from tests.unit.cluster import SimulatedCluster
from tests.unit.fakes import dry_run_on
from tests.unit.simulation import outcomes
from tests.unit.virtual_time import in_virtual_time

SHUTDOWNS = 6
"""For each role."""
WORKLOADS = 8
ROLES = {
    "agent": (("server", "agent"), "agent"),
    "only server": (("server", "agent"), "server"),
    "single node": (("server",), "server"),
}
KINDS = {"Deployment": 10, "StatefulSet": 4, "DaemonSet": 1, None: 1}
TRAITS = [
    *[{}] * 4,
    {"has_own_account": True},
    {"hand_over": False},
    {"shares_mounts": True},
    {"requested_class": "resident"},
    {"tolerations": manifests.pod_of(manifests.NOT_READY_FOR_300_S).tolerations, "host_network": True},
]
EXPECTED = {
    "agent": {Action.STAY, Action.STOP_THEN_REPLACE, Action.HAND_OVER, Action.EVICT, "override"},
    "only server": {Action.STAY, Action.HAND_OVER, Action.EVICT, "override"},
    "single node": {Action.STAY, Action.REPLACE_AT_BOOT},
}
"""A shutdown that did nothing would agree with a plan that says nothing, so each of these has to occur."""


def populate(chance, cluster, here):
    others = [name for name in cluster.members if name != here]
    for number in range(WORKLOADS):
        (kind,) = chance.choices(list(KINDS), list(KINDS.values()))
        nodes = chance.choice([[here]] * 3 + [[here, here], [here, *others]])
        is_pinned = set(nodes) == {here} and chance.random() < 0.25
        budget = chance.choice([None, None, len(nodes), len(nodes) - 1])
        # A dry run asks for one pod at a time, so it can't see that two which get no replacement would use a budget up.
        if nodes == [here, here] and is_pinned and budget == 1:
            budget = 2
        options = {"priority": chance.choice([0, 0, 1]), "grace": chance.choice([10, 30]), **chance.choice(TRAITS)}
        cluster.deploy(
            f"app{number}",
            *nodes,
            kind=kind,
            surge=chance.random() < 0.8,
            min_available=budget,
            starts_in=1,
            pinned_to=here if is_pinned else None,
            has_service=chance.random() < 0.7,
            options={"exits_after": 0.2, **options},
        )
    for _ in range(chance.randint(0, 3)):
        cluster[here].connect(*chance.sample(sorted(cluster[here].objects), 2), through_a_service=chance.random() < 0.7)


def first(node, subject, *events):
    return min((at for event in events for at in node.times(event, subject)), default=None)


def check_pods(plan, node, report):
    entries = {entry.subject: entry for entry in report.about(Topic.POD)}
    assert entries.keys() == {str(planned.pod) for planned in plan.pod_plans.values()}
    for uid, planned in plan.pod_plans.items():
        facts, is_orphaned = entries[str(planned.pod)].facts, bool(planned.hand_over and planned.hand_over.is_orphaned)
        assert (first(node, uid, "evict", "delete") is not None) is planned.is_evicted, planned
        assert bool(node.times("orphaned", uid)) is is_orphaned, planned
        if not is_orphaned:
            assert (uid in node.objects and not node.objects[uid].terminating) is (planned.action is Action.STAY), (
                planned
            )
        assert facts["class"] == planned.classification.pod_class.value, planned
        assert plan.seconds[uid].grace <= facts["grace"] <= planned.grace, planned


def check_order(plan, node):
    for early, late in itertools.permutations(plan.pod_plans.values(), 2):
        if early.rank < late.rank or early.pod.uid in late.earlier:
            told = first(node, f"{late.pod.uid}/main", "signal", "kubelet's signal")
            assert node.when("exited", f"{early.pod.uid}/main") <= told, (early, late)


def named_by_check(dry_run):
    errors = (each for each in dry_run.findings if (each.check, each.level) == ("budgets", Level.ERROR))
    return {re.match(r"default/(\S+) would be stopped", each.message)[1] for each in errors}


@pytest.mark.parametrize("role", ROLES)
def test_a_shutdown_does_what_was_planned(tmp_path, role):
    seen = Counter()

    @in_virtual_time
    async def try_one(seed):
        chance, (names, here) = random.Random(f"{role} {seed}"), ROLES[role]
        config = Config(disruption_budget_timeout=10, hand_over_timeout=chance.choice([45, 45, 45, 0]))
        cluster, limit = SimulatedCluster(tmp_path / str(seed), *names, config=config), 5 if seed % 6 == 5 else 150
        populate(chance, cluster, here)
        node = cluster[here]
        await cluster.start()
        node.logind.limit = limit

        dry_run = await dry_run_on(node.machine, config, limit=limit)
        plan, report = dry_run.plan, await node.power_off()

        check_pods(plan, node, report)
        if limit == 150:  # Under a short one, order gives way.
            check_order(plan, node)
        assert set(outcomes(report, Topic.OVERRIDE)) == named_by_check(dry_run)
        assert ("deferNotReady" in outcomes(report, Topic.NOTE)) is plan.defer_not_ready.applies
        for impact in plan.service_impacts:
            assert cluster.fewest_serving[impact.service.removeprefix("default/")] > 0 or not impact.stays_up, impact
        seen.update(planned.action for planned in plan.pod_plans.values())
        seen.update("override" for _ in named_by_check(dry_run))

    for seed in range(SHUTDOWNS):
        try:
            try_one(seed)
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {error}") from error
    assert seen.keys() >= EXPECTED[role], seen
