"""`plan` and `check`, which touch nothing."""

import argparse
import asyncio
import math
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

from k3s_shutdownd.cli.output import Cell, Style, Styled, print_json, say, table
from k3s_shutdownd.cli.progress import say_waiting
from k3s_shutdownd.config.files import Loaded, load_config
from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.config import Hook
from k3s_shutdownd.core.errors import K3sNotFoundError, LogindError
from k3s_shutdownd.core.schema import Json
from k3s_shutdownd.core.text import counted
from k3s_shutdownd.host.logind import Logind
from k3s_shutdownd.host.waiting import in_thread, now, wait_until_clear
from k3s_shutdownd.node.checks import examine, examine_host
from k3s_shutdownd.node.dry_run import DryRun, dry_run_shutdown
from k3s_shutdownd.node.machine import this_node
from k3s_shutdownd.plan.findings import Finding, Level, error
from k3s_shutdownd.plan.not_ready import Decision
from k3s_shutdownd.plan.pod_plan import Action, PodPlan
from k3s_shutdownd.store.paths import Paths

_FATES = {
    Action.STAY: "stops in place",
    Action.STOP_THEN_REPLACE: "stops, then moves",
    Action.EVICT: "moves",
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
        return "hands over, then moves" if planned.is_evicted else "hands over, then stops"
    return _FATES[planned.action]


def plan(arguments: argparse.Namespace, paths: Paths) -> int:
    dry_run = asyncio.run(_plan_now(paths, load_config(paths), arguments.within or math.inf, arguments.cluster))
    if arguments.json:
        print_json("Plan", _as_json(dry_run))
    else:
        _show_plan(dry_run)
    return 0


async def _plan_now(paths: Paths, loaded: Loaded, within: float, whole_cluster: bool) -> DryRun:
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


def _cells(row: _Row) -> tuple[str | Styled, ...]:
    planned, pod = row.planned, row.planned.pod
    grace = Styled(f"{row.grace}s of {pod.grace}s", Style.DOUBTFUL) if row.cut_short else f"{row.grace}s"
    return str(row.tier or "-"), str(pod), str(pod.priority), grace, _fate(planned), planned.reason


def _show_plan(dry_run: DryRun) -> None:
    rows = _rows(dry_run)
    if rows:
        table(("TIER", "POD", "PRIORITY", "GRACE", "FATE", "WHY"), map(_cells, rows))
        say()
    if advice := sorted({(row.planned.pod.workload, row.planned.advice) for row in rows if row.planned.advice}):
        for workload, annotation in advice:
            say(f"To let {workload} move: {annotation}")
        say()
    if hooks := _hooks(dry_run):
        table(("HOOK", "RUNS AS", "AT MOST"), [(hook.name, when, f"{hook.timeout:g}s") for when, hook in hooks])
        say()
    if service_impacts := dry_run.plan.service_impacts:
        fates = {True: Styled("stays up", Style.GOOD), False: Styled("goes down", Style.DOUBTFUL)}
        table(("SERVICE", "FATE", "WHY"), [(each.service, fates[each.stays_up], str(each)) for each in service_impacts])
        say()
    if concerns := [finding for finding in dry_run.findings if finding.level is not Level.OK]:
        _show_findings(concerns)
        say()
    say(f"At worst the pods take {dry_run.worst_case:.0f} s." if rows else "No pod runs here.")
    say(f"Everything ends within {dry_run.plan.timetable.total:.0f} s.")
    if cut := sum(row.cut_short for row in rows):
        say(
            Styled(f"Cut short at worst: {cut} of {counted(len(rows), 'pod')}.", Style.DOUBTFUL),
            " Time that a tier doesn't use passes on.",
        )
    for decision in _decisions(dry_run):
        say(f"{decision.setting}: {'yes' if decision.applies else 'no'} ({decision.reason})")
    for caveat in dry_run.caveats:
        say(Styled("Note: ", Style.DOUBTFUL), caveat)


def check(arguments: argparse.Namespace, paths: Paths) -> int:
    findings = asyncio.run(_examine_until_safe(paths, arguments.wait or 0))
    safe = all(finding.level is not Level.ERROR for finding in findings)
    if arguments.json:
        print_json("Check", {"safe": safe, "findings": [finding.to_json() for finding in findings]})
    else:
        _show_findings(findings)
        say()
        say(
            Styled("The next reboot is safe.", Style.GOOD)
            if safe
            else Styled("The next reboot is not safe.", Style.BAD)
        )
    return 0 if safe else 1


async def _examine_until_safe(paths: Paths, seconds: float) -> list[Finding]:
    findings: list[Finding] = []

    async def first_error() -> str | None:
        findings[:] = await _examine(paths, await in_thread(lambda: load_config(paths)))
        return next((f"{each.check}: {each.message}" for each in findings if each.level is Level.ERROR), None)

    await wait_until_clear(first_error, now() + seconds, timeouts.SETTLE, say_waiting)
    return findings


async def _examine(paths: Paths, loaded: Loaded) -> list[Finding]:
    try:
        async with this_node(paths) as (machine, view):
            return await examine(machine.fact_finder, view, loaded)
    except K3sNotFoundError as problem:
        missing = error("k3s", str(problem), "install k3s as a system service; the daemon will find it")
        return [*await examine_host(paths, loaded), missing]


def _show_findings(findings: Iterable[Finding]) -> None:
    styles = {Level.OK: Style.GOOD, Level.WARNING: Style.DOUBTFUL, Level.ERROR: Style.BAD}
    rows: list[tuple[Cell, ...]] = []
    for finding in findings:
        rows.append((Styled(finding.level.value, styles[finding.level]), finding.check, finding.message))
        if finding.fix:
            rows.append(("", "", f"Fix: {finding.fix}"))
    table((), rows)
