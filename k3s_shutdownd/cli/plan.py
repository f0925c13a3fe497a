"""`plan`."""

import argparse
import asyncio
import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace

from k3s_shutdownd.cli.output import Style, Styled, print_json, say, show_findings, table
from k3s_shutdownd.config.files import Loaded, load_config
from k3s_shutdownd.core.config import Hook
from k3s_shutdownd.core.errors import LogindError
from k3s_shutdownd.core.pods import Json
from k3s_shutdownd.core.text import counted
from k3s_shutdownd.host.logind import Logind
from k3s_shutdownd.node.dry_run import Outlook, look_ahead
from k3s_shutdownd.node.inventory import inventory_of
from k3s_shutdownd.node.machine import this_node
from k3s_shutdownd.plan.findings import Level
from k3s_shutdownd.plan.not_ready import Decision
from k3s_shutdownd.plan.pod_plan import Action, Stop
from k3s_shutdownd.store.paths import Paths

_FATES = {
    Action.STAY: "stops in place",
    Action.STOP_THEN_REPLACE: "stops, then moves",
    Action.EVICT: "moves",
    Action.EVICT_FOR_API: "is replaced at boot",
}


@dataclass(frozen=True)
class _Row:
    tier: int
    stop: Stop
    grace: int

    @property
    def cut_short(self) -> bool:
        return self.grace < self.stop.pod.grace


def _rows(outlook: Outlook) -> list[_Row]:
    slots = enumerate(outlook.slots, 1)
    return [_Row(number, stop, slot.grace(stop)) for number, slot in slots for stop in slot.tier.stops]


def _decisions(outlook: Outlook) -> Sequence[Decision]:
    return outlook.plan.stop_in_place, outlook.plan.defer_not_ready


def _hooks(outlook: Outlook) -> list[tuple[str, Hook]]:
    config = outlook.timetable.config
    lists = {"beforeDrain": config.before_drain, "afterDrain": config.after_drain}
    return [(when, hook) for when, hooks in lists.items() for hook in hooks]


def _fate(stop: Stop) -> str:
    if stop.hand_over:
        return "hands over, then moves" if stop.is_evicted else "hands over, then stops"
    return _FATES[stop.action]


def plan(arguments: argparse.Namespace, paths: Paths) -> int:
    outlook = asyncio.run(_look_ahead(paths, load_config(paths), arguments.within or math.inf, arguments.cluster))
    if arguments.json:
        print_json("Plan", _as_json(outlook))
    else:
        _show(outlook)
    return 0


async def _look_ahead(paths: Paths, loaded: Loaded, within: float, whole_cluster: bool) -> Outlook:
    config, caveats, limit = loaded.config, [loaded.problem] if loaded.problem else [], math.inf
    try:
        with closing(Logind()) as connection:
            limit = await connection.delay_limit()
    except LogindError as error:
        caveats.append(f"logind's limit is unknown: {error}")
    if limit < config.total_seconds:
        caveats.append(f"logind allows only {limit:g} s of the {config.total_seconds:g} s configured; see `check`")
    if config.observe_only:
        caveats.append("observeOnly is set, so a shutdown would only record this plan")
    async with this_node(paths) as (machine, cache):
        inventory = await inventory_of(machine, cache)
        outlook = await look_ahead(
            machine,
            inventory,
            config,
            api_answers=cache.pods.fresh,
            limit=min(limit, within),
            whole_cluster=whole_cluster,
        )
    return replace(outlook, caveats=[*caveats, *outlook.caveats])


def _as_json(outlook: Outlook) -> Json:
    return {
        "deadline": outlook.timetable.total,
        "worstCase": outlook.worst_case,
        "decisions": [{"setting": d.setting, "applies": d.applies, "reason": d.reason} for d in _decisions(outlook)],
        "caveats": outlook.caveats,
        "findings": [finding.to_json() for finding in outlook.findings],
        "hooks": [{"when": when, "name": hook.name, "timeout": hook.timeout} for when, hook in _hooks(outlook)],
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
                "moves": row.stop.moves,
                "advice": row.stop.advice or None,
                "after": sorted(str(outlook.plan.stops[uid].pod) for uid in row.stop.earlier),
                "givesUp": list(row.stop.gives_up),
                "priority": row.stop.pod.priority,
                "requestedGrace": row.stop.pod.grace,
                "grace": row.grace,
                "cutShort": row.cut_short,
            }
            for row in _rows(outlook)
        ],
    }


def _cells(row: _Row) -> tuple[str | Styled, ...]:
    stop, pod = row.stop, row.stop.pod
    grace = Styled(f"{row.grace}s of {pod.grace}s", Style.DOUBTFUL) if row.cut_short else f"{row.grace}s"
    return str(row.tier), str(pod), str(pod.priority), grace, _fate(stop), stop.reason


def _show(outlook: Outlook) -> None:
    rows = _rows(outlook)
    if rows:
        table(("TIER", "POD", "PRIORITY", "GRACE", "FATE", "WHY"), map(_cells, rows))
        say()
    if advice := sorted({(row.stop.pod.workload, row.stop.advice) for row in rows if row.stop.advice}):
        for workload, annotation in advice:
            say(f"To let {workload} move: {annotation}")
        say()
    if hooks := _hooks(outlook):
        table(("HOOK", "RUNS AS", "AT MOST"), [(hook.name, when, f"{hook.timeout:g}s") for when, hook in hooks])
        say()
    if forecasts := outlook.plan.forecasts:
        fates = {True: Styled("stays up", Style.GOOD), False: Styled("goes down", Style.DOUBTFUL)}
        table(("SERVICE", "FATE", "WHY"), [(each.service, fates[each.stays_up], str(each)) for each in forecasts])
        say()
    if concerns := [finding for finding in outlook.findings if finding.level is not Level.OK]:
        show_findings(concerns)
        say()
    say(f"At worst the pods take {outlook.worst_case:.0f} s." if rows else "No pod runs here.")
    say(f"Everything ends within {outlook.timetable.total:.0f} s.")
    if cut := sum(row.cut_short for row in rows):
        say(
            Styled(f"Cut short at worst: {cut} of {counted(len(rows), 'pod')}.", Style.DOUBTFUL),
            " Time that a tier doesn't use passes on.",
        )
    for decision in _decisions(outlook):
        say(f"{decision.setting}: {'yes' if decision.applies else 'no'} ({decision.reason})")
    for caveat in outlook.caveats:
        say(Styled("Note: ", Style.DOUBTFUL), caveat)
