"""What a shutdown would do now, and whether the cluster can spare the node. It touches nothing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.config import Config
from k3s_shutdownd.host.deadline import Deadline
from k3s_shutdownd.host.waiting import now
from k3s_shutdownd.node.facts import Survey
from k3s_shutdownd.node.inventory import Inventory
from k3s_shutdownd.node.machine import Machine
from k3s_shutdownd.plan.budgets import is_budgeted, refused_by_budget
from k3s_shutdownd.plan.facts import Facts
from k3s_shutdownd.plan.findings import Finding, examine_budgets, examine_nodes, examine_pods
from k3s_shutdownd.plan.plan import Plan, make_plan
from k3s_shutdownd.plan.tiers import Slot, order, worst_case
from k3s_shutdownd.plan.timing import Timetable


@dataclass(frozen=True)
class DryRun:
    plan: Plan
    slots: Sequence[Slot]
    timetable: Timetable
    caveats: Sequence[str]
    findings: Sequence[Finding]

    @property
    def worst_case(self) -> float:
        """For the pods alone, with no wait for a disruption budget or a hand-over."""
        return round(max((slot.end for slot in self.slots), default=0), 3)


async def dry_run_shutdown(
    machine: Machine,
    inventory: Inventory,
    config: Config,
    *,
    api_answers: bool,
    limit: float = math.inf,
    whole_cluster: bool = False,
) -> DryRun:
    survey = Survey(machine, Deadline.of(Timetable(Config(), trigger=now())).within(timeouts.API_PATIENCE))
    facts = await survey.cluster(inventory.pods) if api_answers else Facts(machine.is_only_server)
    connections = await survey.connections(inventory.running, facts.services)
    timetable, obstacle, caveats = Timetable(config, limit, pods=len(inventory.running)), None, []
    if timetable.last_eviction() <= 0:
        obstacle = "the time is too short for evictions"
        caveats.append(f"{obstacle}, so the pods would stop in place")
    if not (api_answers and (await machine.systemd.unit_state(machine.installation.unit)).active):
        obstacle = "k3s or the API is down"
        caveats.append(f"{obstacle}, so this goes by the last known pods, and none would be evicted")
    if inventory.cri_problem:
        caveats.append(f"the runtime doesn't answer ({inventory.cri_problem}), so containers were found from its files")
    asks_cluster = api_answers and not whole_cluster
    refusals = await survey.refusals(list(filter(is_budgeted, inventory.running))) if asks_cluster else {}
    facts = replace(
        facts,
        connections=connections,
        obstacle=obstacle,
        is_cluster_going_down=whole_cluster,
        refused_by_budget=refused_by_budget(refusals),
        pinned_images=await survey.pinned_images() if facts.other_nodes else frozenset(),
    )
    plan = make_plan(inventory.pods, facts, config)
    pod_plans, findings = [plan[pod] for pod in inventory.running], []
    if asks_cluster:
        node, servers = await survey.own_node(), await survey.server_count()
        findings += examine_budgets(pod_plans, facts, refusals)
        findings += examine_nodes(node, pod_plans, facts, servers, may_list=machine.proxy is not None)
    findings += examine_pods(inventory.running, await survey.spent_jobs(inventory.running) if api_answers else ())
    slots = worst_case(order(pod_plans), timetable)
    return DryRun(plan, slots, timetable, [*caveats, *survey.unknowns, *plan.caveats], findings)
