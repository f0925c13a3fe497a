"""A dry run says what a shutdown would do now, and whether the cluster can spare the node. It touches nothing."""

import asyncio
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.config import Config
from k3s_shutdownd.core.errors import ApiError, DisruptionBudgetError
from k3s_shutdownd.core.pods import Pod
from k3s_shutdownd.host.deadline import Deadline
from k3s_shutdownd.host.waiting import all_of, now
from k3s_shutdownd.node.facts import FactFinder, Occasion, Questions
from k3s_shutdownd.node.interfaces import Admin
from k3s_shutdownd.node.inventory import Inventory
from k3s_shutdownd.node.view import LiveView
from k3s_shutdownd.plan import timing
from k3s_shutdownd.plan.budgets import SWITCHING_OVER, is_budgeted, is_switching_over, refused_by_budget
from k3s_shutdownd.plan.downtime import downtimes
from k3s_shutdownd.plan.findings import Finding, examine_budgets, examine_moves, examine_nodes, examine_pods
from k3s_shutdownd.plan.plan import Plan, make_plan
from k3s_shutdownd.plan.timing import Timetable


@dataclass(frozen=True)
class DryRun:
    plan: Plan
    inventory: Inventory
    caveats: Sequence[str]
    findings: Sequence[Finding]

    @property
    def worst_case(self) -> float:
        """Counts the pods alone, with no wait for a PDB or a hand-over."""
        return round(max((slot.end for slot in self.plan.slots), default=0), 3)


async def dry_run_shutdown(
    finder: FactFinder,
    view: LiveView,
    config: Config,
    *,
    limit: float = math.inf,
    whole_cluster: bool = False,
    deadline: Deadline | None = None,
) -> DryRun:
    """`limit` is that of the shutdown, and `deadline` that of this look at it."""
    deadline = deadline or Deadline.of(Timetable(Config(), trigger=now()))
    api_is_lost = asyncio.Event()
    if not await _list_pods(view, deadline.portion(timing.for_others).within(timeouts.CALL)):
        api_is_lost.set()
    listed = list(view.pods.items.values())
    taking = asyncio.ensure_future(finder.pods.take_inventory(listed))
    facts = await finder.gather(
        Occasion(is_cluster_going_down=whole_cluster),
        listed,
        taking,
        api_is_lost,
        for_api=deadline.portion(timing.for_gathering),
        for_machine=deadline,
    )
    inventory, questions = taking.result(), Questions(deadline.portion(timing.for_gathering))

    # A shutdown learns this as it evicts each pod, or is about to stop it.
    asks_cluster = facts.api_answers and not whole_cluster
    budgeted = list(filter(is_budgeted, inventory.pods)) if asks_cluster else []
    refusals = await finder.rehearse_evictions(budgeted, questions.deadline)

    facts = replace(
        facts,
        is_cordoned=facts.api_answers,
        timetable=Timetable(config, limit, pods=len(inventory.running)),
        refused_by_budget=facts.refused_by_budget | refused_by_budget(refusals),
    )
    plan = make_plan(inventory.pods, facts, config)
    refusals = await _in_full(finder, plan, refusals)
    findings = await _examine_cluster(finder, plan, refusals, questions) if asks_cluster else []
    last_tries = await _last_tries(finder.admin, inventory.running, questions) if facts.api_answers else []
    findings += examine_pods(inventory.running, last_tries)
    caveats = [*_caveats(plan, inventory), *facts.unknowns, *questions.unknowns, *plan.caveats]
    return DryRun(plan, inventory, caveats, findings)


async def _list_pods(view: LiveView, deadline: Deadline) -> bool:
    """If the API doesn't answer soon, the view keeps the last known pods."""
    if view.has_joined:
        view.pods.restart()
        await deadline.allows(view.pods.until(lambda: view.pods.fresh))
    return view.pods.fresh


async def _in_full(finder: FactFinder, plan: Plan, refusals: Mapping[str, ApiError]) -> dict[str, ApiError]:
    """Returns the refusals with their causes, and adds those that a dry run for one pod can't show."""
    excess = {uid: each.overdraws for uid, each in plan.pod_plans.items() if each.overdraws}
    excess |= {uid: SWITCHING_OVER for uid, each in plan.pod_plans.items() if is_switching_over(each.pod)}
    found: dict[str, ApiError] = {uid: DisruptionBudgetError(text, permanent=False) for uid, text in excess.items()}

    async def explain(uid: str, refusal: ApiError) -> None:
        if isinstance(refusal, DisruptionBudgetError):
            message = await finder.explain(plan.pod_plans[uid].pod, refusal)
            refusal = DisruptionBudgetError(message, permanent=refusal.permanent, pods_short=refusal.pods_short)
        found[uid] = refusal

    await all_of(*(explain(uid, refusal) for uid, refusal in refusals.items()))
    return found


async def _examine_cluster(
    finder: FactFinder, plan: Plan, refusals: Mapping[str, ApiError], questions: Questions
) -> list[Finding]:
    pod_plans, node = list(plan.pod_plans.values()), await questions.ask("this node's own annotations", finder.api.node)
    running = [planned for planned in pod_plans if planned.pod.containers]
    return [
        *examine_budgets(pod_plans, plan.facts, refusals),
        *examine_nodes(node, running, plan.facts, len(finder.api.servers), may_list=finder.proxy is not None),
        *examine_moves(downtimes(pod_plans, plan.service_impacts, plan.facts)),
    ]


async def _last_tries(admin: Admin | None, pods: Sequence[Pod], questions: Questions) -> list[Pod]:
    """Returns the pods whose Job has no retry left. Only a server can tell."""
    if admin is None:
        return []
    jobs = [pod for pod in pods if pod.controller == "Job"]
    return [pod for pod in jobs if await questions.ask(f"the retries of {pod}", partial(admin.is_last_try, pod))]


def _caveats(plan: Plan, inventory: Inventory) -> Iterator[str]:
    if announcer := plan.facts.announced_by:
        yield f"{announcer} has announced that every node is going down, and a power-off would count as part of that"
    if not plan.facts.api_answers:
        yield "k3s or the API is down, so this goes by the last known pods, and none would be evicted"
    elif plan.obstacle:
        yield f"the pods would stop in place: {plan.obstacle}"
    if inventory.cri_problem:
        yield f"the runtime doesn't answer ({inventory.cri_problem}), so containers were found from its files"
