"""`plan` shows what a shutdown would do now, and touches nothing."""

import argparse
import asyncio
import contextlib
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from k3s_shutdownd.cli.check import show_concerns
from k3s_shutdownd.cli.output import Cell, Style, Styled, print_json, say, table
from k3s_shutdownd.config.files import Loaded, load_config
from k3s_shutdownd.core.config import Hook
from k3s_shutdownd.core.errors import LogindError, StoreError
from k3s_shutdownd.core.report import Report, Result, Topic
from k3s_shutdownd.core.schema import Json
from k3s_shutdownd.core.text import a_few, in_words
from k3s_shutdownd.host.logind import Logind
from k3s_shutdownd.node.dry_run import DryRun, dry_run_shutdown
from k3s_shutdownd.node.machine import this_node
from k3s_shutdownd.plan.downtime import API_IS_DOWN, downtimes
from k3s_shutdownd.plan.findings import Finding, Level, note
from k3s_shutdownd.plan.not_ready import Decision
from k3s_shutdownd.plan.plan import Plan
from k3s_shutdownd.plan.pod_plan import Action, PodPlan
from k3s_shutdownd.store.paths import Paths
from k3s_shutdownd.store.reports import Reports

_PODS_NAMED = 3
_FATES = {
    Action.STAY: "stays, restarts at boot",
    Action.STOP_THEN_REPLACE: "stops, then moves",
    Action.EVICT: "is evicted",
    Action.REPLACE_AT_BOOT: "is replaced at boot",
}


@dataclass(frozen=True)
class _Row:
    tier: int
    planned: PodPlan
    grace: int

    @property
    def cut_short(self) -> bool:
        return self.grace < self.planned.pod.grace

    @property
    def grace_in_words(self) -> str:
        return f"{self.grace} of {self.planned.pod.grace} s" if self.cut_short else f"{self.grace} s"


def _rows(dry_run: DryRun) -> list[_Row]:
    pod_plans = dry_run.plan.pod_plans
    return [_Row(each.tier, pod_plans[uid], each.grace) for uid, each in dry_run.plan.seconds.items()]


def _decisions(dry_run: DryRun) -> Sequence[Decision]:
    return dry_run.plan.stop_in_place, dry_run.plan.defer_not_ready


def _hooks(dry_run: DryRun) -> list[tuple[str, Hook]]:
    config = dry_run.plan.timetable.config
    lists = {"beforeDrain": config.before_drain, "afterDrain": config.after_drain}
    return [(when, hook) for when, hooks in lists.items() for hook in hooks]


def _fate(planned: PodPlan) -> str:
    if planned.hand_over:
        return "moves once replaced" if planned.hand_over.is_orphaned else "waits for a sibling"
    return _FATES[planned.action]


def plan(arguments: argparse.Namespace, paths: Paths) -> int:
    dry_run = asyncio.run(_plan_now(paths, load_config(paths), arguments.within or math.inf, arguments.cluster))
    if arguments.json:
        print_json("Plan", _as_json(dry_run))
    else:
        show_plan(dry_run, _last_report(paths), verbose=arguments.verbose)
    return 0


def _last_report(paths: Paths) -> Report | None:
    with contextlib.suppress(StoreError):
        return Reports(paths).latest()
    return None


async def _plan_now(paths: Paths, loaded: Loaded, within: float, whole_cluster: bool) -> DryRun:
    config, caveats, limit = loaded.config, [loaded.problem] if loaded.problem else [], math.inf
    try:
        with contextlib.closing(Logind()) as connection:
            limit = await connection.delay_limit()
    except LogindError as error:
        caveats.append(f"logind's limit is unknown: {error}")
    if limit < config.total_seconds:
        caveats.append(f"logind allows only {limit:g} s of the {config.total_seconds:g} s configured; see `check`")
    if config.observe_only:
        caveats.append("observeOnly is set, so a shutdown would only record this plan")
    async with this_node(paths) as (machine, view):
        limit = min(limit, within)
        dry_run = await dry_run_shutdown(machine.fact_finder, view, config, limit=limit, whole_cluster=whole_cluster)
    return replace(dry_run, caveats=[*caveats, *dry_run.caveats])


def _as_json(dry_run: DryRun) -> Json:
    return {
        "deadline": dry_run.plan.timetable.total,
        "worstCase": dry_run.worst_case,
        "decisions": [{"setting": d.setting, "applies": d.applies, "reason": d.reason} for d in _decisions(dry_run)],
        "caveats": dry_run.caveats,
        "findings": [finding.to_json() for finding in dry_run.findings],
        "hooks": [{"when": when, "name": hook.name, "timeout": hook.timeout} for when, hook in _hooks(dry_run)],
        "services": [
            {"service": each.service, "staysUp": each.stays_up, "reason": each.reason, "cure": each.fix or None}
            for each in dry_run.plan.service_impacts
        ],
        "pods": [
            {
                "tier": row.tier,
                "namespace": row.planned.pod.namespace,
                "name": row.planned.pod.name,
                "class": row.planned.classification.pod_class.value,
                "reason": row.planned.reason,
                "method": row.planned.method.value,
                "handOver": row.planned.hand_over is not None,
                "moves": row.planned.moves,
                "advice": row.planned.advice or None,
                "after": sorted(str(dry_run.plan.pod_plans[uid].pod) for uid in row.planned.earlier),
                "givesUp": list(row.planned.gives_up),
                "priority": row.planned.pod.priority,
                "requestedGrace": row.planned.pod.grace,
                "grace": row.grace,
                "cutShort": row.cut_short,
            }
            for row in _rows(dry_run)
        ],
    }


def show_plan(dry_run: DryRun, last: Report | None = None, *, verbose: bool = False) -> None:
    """It leads with what will be down, what moves and how long that takes."""
    rows = _rows(dry_run)
    _show_downtime(dry_run.plan)
    _show_moves(dry_run.plan)
    _show_time(dry_run, rows, last)
    if rows:
        say()
        if verbose:
            table(("ORDER", "POD", "PRIORITY", "GRACE", "WHAT HAPPENS", "WHY"), map(_in_full, rows))
        else:
            table(("ORDER", "WORKLOAD", "WHAT HAPPENS", "WHY"), _by_workload(rows))
    if verbose:
        _show_details(dry_run)
    _show_advice(dry_run.plan)
    concerns = [each for each in dry_run.findings if each.level is not Level.OK and not _is_about_downtime(each)]
    if concerns or dry_run.caveats:
        say()
        show_concerns([*concerns, *(note("plan", caveat) for caveat in dry_run.caveats)])


def _is_about_downtime(finding: Finding) -> bool:
    return finding.check == "room" or finding.message == API_IS_DOWN


def _show_downtime(plan: Plan) -> None:
    names_by_cause: dict[tuple[bool, str], list[str]] = defaultdict(list)
    for each in downtimes(plan.pod_plans.values(), plan.service_impacts, plan.facts):
        names_by_cause[each.lasts_until_boot, each.reason].append(each.name)
    for (lasts_until_boot, reason), names in sorted(names_by_cause.items(), key=lambda each: not each[0][0]):
        when = "" if lasts_until_boot else " while it moves" if len(names) == 1 else " while they move"
        say(Styled(f"{', '.join(names)} will be down{when}: {reason}.", Style.DOUBTFUL))
    if plan.facts.is_only_server:
        say(Styled("The API will be down during this reboot.", Style.DOUBTFUL))
    elif not names_by_cause:
        say(Styled("Nothing will be down.", Style.GOOD))


def _show_moves(plan: Plan) -> None:
    moving = (each.pod for each in plan.pod_plans.values() if each.moves and not each.pod.terminating)
    names = ", ".join(sorted({pod.workload for pod in moving if not pod.is_a_remnant}))
    say(f"{names} will move to another node." if names else "No pod will move.")


def _show_time(dry_run: DryRun, rows: Sequence[_Row], last: Report | None) -> None:
    pods = f"The pods may take up to {in_words(dry_run.worst_case)} to stop" if rows else "No pod runs here"
    has_a_precedent = last and last.result in (Result.CLEAN, Result.UNCLEAN) and last.about(Topic.POD)
    precedent = f" The last drain took {in_words(last.duration)}." if last and has_a_precedent else ""
    say(f"{pods}, and a power-off ends within {in_words(dry_run.plan.timetable.total)}.{precedent}")
    if cut := [f"{row.planned.pod} gets only {row.grace_in_words}" for row in rows if row.cut_short]:
        say(Styled(f"If every pod uses its whole grace period, {a_few(cut, _PODS_NAMED)}.", Style.DOUBTFUL))


def _by_workload(rows: Sequence[_Row]) -> list[tuple[str, ...]]:
    counts = Counter((row.tier, row.planned.pod.workload, _fate(row.planned), row.planned.reason) for row in rows)
    return [
        (str(tier or "-"), workload if count == 1 else f"{workload} ({count} pods)", fate, reason)
        for (tier, workload, fate, reason), count in counts.items()
    ]


def _in_full(row: _Row) -> tuple[Cell, ...]:
    planned, pod = row.planned, row.planned.pod
    grace = Styled(row.grace_in_words, Style.DOUBTFUL if row.cut_short else Style.PLAIN)
    return str(row.tier or "-"), str(pod), str(pod.priority), grace, _fate(planned), planned.reason


def _show_details(dry_run: DryRun) -> None:
    fates = {True: Styled("stays up", Style.GOOD), False: Styled("goes down", Style.DOUBTFUL)}
    services = [(each.service, fates[each.stays_up], each.reason) for each in dry_run.plan.service_impacts]
    hooks = [(hook.name, when, in_words(hook.timeout)) for when, hook in _hooks(dry_run)]
    settings = [(each.setting, "yes" if each.applies else "no", each.reason) for each in _decisions(dry_run)]
    tables: list[tuple[Sequence[str], Sequence[Sequence[Cell]]]] = [
        (("SERVICE", "WHAT HAPPENS", "WHY"), services),
        (("HOOK", "RUNS AS", "AT MOST"), hooks),
        (("SETTING", "APPLIES", "WHY"), settings),
    ]
    for headings, rows in tables:
        if rows:
            say()
            table(headings, rows)


def _show_advice(plan: Plan) -> None:
    for_pods = {(each.pod.workload, each.advice) for each in plan.pod_plans.values() if each.advice}
    said = {advice for _, advice in for_pods}
    lines = [f"To let {workload} move: {advice}" for workload, advice in sorted(for_pods)]
    for impact in (each for each in plan.service_impacts if each.fix and each.fix not in said):
        lines.append(f"So that no request to {impact.service} fails: {impact.fix}")
    if lines:
        say()
    for line in lines:
        say(line)
