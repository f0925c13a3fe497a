"""`plan`."""

import argparse
import asyncio
import math
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

from k3s_shutdownd.cli.output import Style, Styled, print_json, say, table
from k3s_shutdownd.config.files import Loaded, load_config
from k3s_shutdownd.host.logind import Logind
from k3s_shutdownd.host.waiting import now
from k3s_shutdownd.model.config import Config
from k3s_shutdownd.model.decisions import Decision
from k3s_shutdownd.model.errors import LogindError
from k3s_shutdownd.model.plan import Plan, make_plan
from k3s_shutdownd.model.pods import Json
from k3s_shutdownd.model.situation import Situation
from k3s_shutdownd.model.stops import Stop
from k3s_shutdownd.model.tiers import Slot, order, worst_case
from k3s_shutdownd.model.timing import API_PATIENCE, Timetable
from k3s_shutdownd.shutdown.deadline import Deadline
from k3s_shutdownd.shutdown.survey import Survey
from k3s_shutdownd.shutdown.this_node import inventory_of, this_node
from k3s_shutdownd.store.paths import Paths


@dataclass(frozen=True)
class _Row:
    tier: int
    stop: Stop
    grace: int

    @property
    def cut_short(self) -> bool:
        return self.grace < self.stop.pod.grace


@dataclass(frozen=True)
class _Outlook:
    plan: Plan
    slots: Sequence[Slot]
    timetable: Timetable
    caveats: Sequence[str]

    @property
    def worst_case(self) -> float:
        """For the pods alone, with no wait for a disruption budget or a hand-over."""
        return round(max((slot.end for slot in self.slots), default=0), 3)

    @property
    def decisions(self) -> Sequence[Decision]:
        return self.plan.stop_in_place, self.plan.defer_not_ready

    def rows(self) -> Iterator[_Row]:
        for number, slot in enumerate(self.slots, 1):
            yield from (_Row(number, stop, slot.grace(stop)) for stop in slot.tier.stops)


def plan(arguments: argparse.Namespace, paths: Paths) -> int:
    outlook = asyncio.run(_look_ahead(paths, load_config(paths)))
    if arguments.json:
        print_json("Plan", _as_json(outlook))
    else:
        _show(outlook)
    return 0


async def _look_ahead(paths: Paths, loaded: Loaded) -> _Outlook:
    config, caveats, limit = loaded.config, [loaded.problem] if loaded.problem else [], math.inf
    try:
        with closing(Logind()) as connection:
            limit = await connection.delay_limit()
    except LogindError as error:
        caveats.append(f"logind's limit is unknown: {error}")
    if limit < config.total_seconds:
        caveats.append(f"logind allows only {limit:g} s of the {config.total_seconds:g} s configured; see `check`")
    async with this_node(paths) as (machine, cache):
        inventory = await inventory_of(machine, cache)
        survey = Survey(machine, Deadline.of(Timetable(Config(), trigger=now())).within(API_PATIENCE))
        situation = Situation(is_only_server=machine.is_only_server)
        if cache.pods.fresh:
            situation = await survey.cluster(inventory.pods)
            movable = [s.pod for s in make_plan(inventory.pods, situation, config).stops.values() if s.could_move]
            last = [pod for pod in movable if not all(map(situation.is_served_elsewhere, situation.services_of(pod)))]
            situation = replace(situation, rollouts=await survey.rollouts(last))
        connections = await survey.connections(inventory.running, situation.services)
        kubelet_acts = cache.pods.fresh and (await machine.systemd.unit_state(machine.installation.unit)).active
    timetable, obstacle = Timetable(config, limit, pods=len(inventory.running)), None
    if timetable.last_eviction() <= 0:
        obstacle = "the time is too short for evictions"
        caveats.append(f"{obstacle}, so the pods would stop in place")
    if not kubelet_acts:
        obstacle = "k3s or the API is down"
        caveats.append(f"{obstacle}, so this goes by the last known pods, and none would be evicted")
    if inventory.cri_problem:
        caveats.append(f"the runtime doesn't answer ({inventory.cri_problem}), so containers were found from its files")
    if config.observe_only:
        caveats.append("observeOnly is set, so a shutdown would only record this plan")
    made = make_plan(inventory.pods, replace(situation, connections=connections, obstacle=obstacle), config)
    slots = worst_case(order(made[pod] for pod in inventory.running), timetable)
    return _Outlook(made, slots, timetable, [*caveats, *survey.unknowns, *made.caveats])


def _as_json(outlook: _Outlook) -> Json:
    return {
        "deadline": outlook.timetable.total,
        "worstCase": outlook.worst_case,
        "decisions": [{"setting": d.setting, "applies": d.applies, "reason": d.reason} for d in outlook.decisions],
        "caveats": outlook.caveats,
        "services": [
            {"service": each.service, "staysUp": each.stays_up, "reason": each.reason, "cure": each.cure or None}
            for each in outlook.plan.forecasts
        ],
        "pods": [
            {
                "tier": row.tier,
                "namespace": row.stop.pod.namespace,
                "name": row.stop.pod.name,
                "class": row.stop.verdict.pod_class.value,
                "reason": row.stop.reason,
                "method": row.stop.method.value,
                "handOver": row.stop.hand_over is not None,
                "after": sorted(str(outlook.plan.stops[uid].pod) for uid in row.stop.earlier),
                "givesUp": list(row.stop.gives_up),
                "priority": row.stop.pod.priority,
                "requestedGrace": row.stop.pod.grace,
                "grace": row.grace,
                "cutShort": row.cut_short,
            }
            for row in outlook.rows()
        ],
    }


def _cells(row: _Row) -> tuple[str | Styled, ...]:
    stop, pod = row.stop, row.stop.pod
    grace = Styled(f"{row.grace}s of {pod.grace}s", Style.DOUBTFUL) if row.cut_short else f"{row.grace}s"
    method = f"hand over, {stop.method.value}" if stop.hand_over else stop.method.value
    return str(row.tier), str(pod), str(pod.priority), grace, method, stop.verdict.pod_class.value, stop.reason


def _show(outlook: _Outlook) -> None:
    rows = list(outlook.rows())
    if rows:
        table(("TIER", "POD", "PRIORITY", "GRACE", "HOW", "CLASS", "WHY"), map(_cells, rows))
        say()
    if forecasts := outlook.plan.forecasts:
        fates = {True: Styled("stays up", Style.GOOD), False: Styled("goes down", Style.DOUBTFUL)}
        table(("SERVICE", "FATE", "WHY"), [(each.service, fates[each.stays_up], str(each)) for each in forecasts])
        say()
    say(f"At worst the pods take {outlook.worst_case:.0f} s." if rows else "No pod runs here.")
    say(f"Everything ends within {outlook.timetable.total:.0f} s.")
    if cut := sum(row.cut_short for row in rows):
        say(
            Styled(f"Cut short at worst: {cut} of {len(rows)} pods.", Style.DOUBTFUL),
            " Time that a tier doesn't use passes on.",
        )
    for decision in outlook.decisions:
        say(f"{decision.setting}: {'yes' if decision.applies else 'no'} ({decision.reason})")
    for caveat in outlook.caveats:
        say(Styled("Note: ", Style.DOUBTFUL), caveat)
