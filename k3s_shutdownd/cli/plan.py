"""`plan`."""

import argparse
import asyncio
import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

from k3s_shutdownd.cli.output import Style, Styled, print_json, say, table
from k3s_shutdownd.config.files import load_config
from k3s_shutdownd.host.logind import Logind
from k3s_shutdownd.model.budget import Budget, budget_for
from k3s_shutdownd.model.classes import PodClass
from k3s_shutdownd.model.errors import LogindError
from k3s_shutdownd.model.plan import Stop, Tier, plan_within
from k3s_shutdownd.model.pods import Json
from k3s_shutdownd.shutdown.decisions import Decision, defer_not_ready, stop_in_place
from k3s_shutdownd.shutdown.this_node import survey, this_node
from k3s_shutdownd.store.paths import Paths


@dataclass(frozen=True)
class _Outlook:
    tiers: Sequence[Tier]
    budget: Budget
    evicting: bool
    decisions: Sequence[Decision]
    caveats: Sequence[str]

    @property
    def worst_case(self) -> float:
        """For the pods alone, with no wait for a disruption budget."""
        return sum(tier.limit for tier in self.tiers)

    def method(self, stop: Stop) -> str:
        return "evict" if self.evicting and stop.verdict.pod_class is PodClass.MOVABLE else "in place"


def plan(arguments: argparse.Namespace, paths: Paths) -> int:
    outlook = asyncio.run(_look_ahead(paths))
    if arguments.json:
        print_json("Plan", _as_json(outlook))
    else:
        _show(outlook)
    return 0


async def _look_ahead(paths: Paths) -> _Outlook:
    loaded = load_config(paths)
    config, caveats, limit = loaded.config, [loaded.problem] if loaded.problem else [], math.inf
    try:
        with closing(Logind()) as connection:
            limit = await connection.delay_limit()
    except LogindError as error:
        caveats.append(f"logind's limit is unknown: {error}")
    if limit < config.total_seconds:
        caveats.append(f"logind allows only {limit:g} s of the {config.total_seconds:g} s configured; see `check`")
    async with this_node(paths) as (machine, mirror):
        stock = await survey(machine, mirror)
        in_place = await stop_in_place(config, machine)
        kubelet_acts = mirror.pods.fresh and (await machine.systemd.unit_state(machine.installation.unit)).active
    if not kubelet_acts:
        caveats.append("k3s or the API is down, so this goes by the last known pods, and none would be evicted")
    if stock.cri_problem:
        caveats.append(f"the runtime doesn't answer ({stock.cri_problem}), so containers were found from its files")
    if config.observe_only:
        caveats.append("observeOnly is set, so a shutdown would only record this plan")
    budget = budget_for(config, limit)
    decisions = (in_place, defer_not_ready(config, stock.pods.values()))
    return _Outlook(
        plan_within(stock.running, config, budget), budget, kubelet_acts and not in_place.applies, decisions, caveats
    )


def _as_json(outlook: _Outlook) -> Json:
    return {
        "deadline": outlook.budget.total,
        "worstCase": outlook.worst_case,
        "decisions": [vars(decision) for decision in outlook.decisions],
        "caveats": outlook.caveats,
        "pods": [
            {
                "tier": number,
                "namespace": stop.pod.namespace,
                "name": stop.pod.name,
                "class": tier.pod_class.value,
                "reason": stop.verdict.reason,
                "method": outlook.method(stop),
                "priority": stop.pod.priority,
                "requestedGrace": stop.pod.grace,
                "grace": stop.grace,
                "cutShort": stop.cut_short,
            }
            for number, tier in enumerate(outlook.tiers, 1)
            for stop in tier.stops
        ],
    }


def _show(outlook: _Outlook) -> None:
    stops = [(number, stop) for number, tier in enumerate(outlook.tiers, 1) for stop in tier.stops]
    rows = [
        (
            str(number),
            str(stop.pod),
            str(stop.pod.priority),
            Styled(f"{stop.grace}s of {stop.pod.grace}s", Style.DOUBTFUL) if stop.cut_short else f"{stop.grace}s",
            outlook.method(stop),
            stop.verdict.pod_class.value,
            stop.verdict.reason,
        )
        for number, stop in stops
    ]
    if rows:
        table(("TIER", "POD", "PRIORITY", "GRACE", "HOW", "CLASS", "WHY"), rows)
        say()
    say(f"At worst the pods take {outlook.worst_case:.0f} s." if rows else "No pod runs here.")
    say(f"Everything ends within {outlook.budget.total:.0f} s.")
    if cut := sum(stop.cut_short for _, stop in stops):
        say(
            Styled(f"Cut short at worst: {cut} of {len(stops)} pods.", Style.DOUBTFUL),
            " Time that a tier doesn't use passes on.",
        )
    for decision in outlook.decisions:
        say(f"{decision.setting}: {'yes' if decision.applies else 'no'} ({decision.reason})")
    for caveat in outlook.caveats:
        say(Styled("Note: ", Style.DOUBTFUL), caveat)
