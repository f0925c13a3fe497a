"""`check` says whether the next reboot will be safe, and touches nothing."""

import argparse
import asyncio
from collections import defaultdict
from collections.abc import Sequence

from k3s_shutdownd.cli.output import Style, Styled, print_json, say, table
from k3s_shutdownd.cli.progress import say_waiting
from k3s_shutdownd.config.files import Loaded, load_config
from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.errors import K3sNotFoundError
from k3s_shutdownd.core.text import counted
from k3s_shutdownd.host.waiting import in_thread, now, wait_until_clear
from k3s_shutdownd.node.checks import examine, examine_host
from k3s_shutdownd.node.machine import this_node
from k3s_shutdownd.plan.findings import Finding, Level, error
from k3s_shutdownd.store.paths import Paths

_LABELS = {
    Level.ERROR: Styled("Error:   ", Style.BAD),
    Level.WARNING: Styled("Warning: ", Style.DOUBTFUL),
    Level.OK: Styled("Note:    "),
}


def check(arguments: argparse.Namespace, paths: Paths) -> int:
    findings = asyncio.run(_examine_until_safe(paths, arguments.wait or 0))
    if arguments.json:
        print_json("Check", {"safe": _is_safe(findings), "findings": [finding.to_json() for finding in findings]})
    else:
        show_verdict(findings, verbose=arguments.verbose)
    return 0 if _is_safe(findings) else 1


def _is_safe(findings: Sequence[Finding]) -> bool:
    return all(finding.level is not Level.ERROR for finding in findings)


def show_verdict(findings: Sequence[Finding], *, verbose: bool) -> None:
    concerns = [each for each in findings if each.level is not Level.OK or each.is_worth_a_note]
    passed = [each for each in findings if each not in concerns]
    if _is_safe(findings):
        warnings = sum(each.level is Level.WARNING for each in findings)
        caveat = f", with {counted(warnings, 'warning')}" if warnings else ""
        say(Styled(f"The next reboot is safe{caveat}.", Style.GOOD))
    else:
        say(Styled("The next reboot is not safe.", Style.BAD))
    if concerns:
        say()
        show_concerns(concerns)
        say()
    if verbose:
        table((), [(Styled("ok", Style.GOOD), each.check, each.message) for each in passed])
    elif passed:
        say(f"{counted(len(passed), 'other check' if concerns else 'check')} passed; --verbose lists them.")


def show_concerns(findings: Sequence[Finding]) -> None:
    """Errors come first, and findings that have the same fix share its line."""
    by_fix: dict[tuple[Level, str | None], list[Finding]] = defaultdict(list)
    for finding in sorted(findings, key=lambda each: list(_LABELS).index(each.level)):
        by_fix[finding.level, finding.fix].append(finding)
    for (level, fix), group in by_fix.items():
        for finding in group:
            say(finding.message, label=_LABELS[level])
        if fix:
            say(fix, label="    Fix: ")


async def _examine_until_safe(paths: Paths, seconds: float) -> list[Finding]:
    findings: list[Finding] = []

    async def first_error() -> str | None:
        findings[:] = await _examine(paths, await in_thread(lambda: load_config(paths)))
        return next((each.message for each in findings if each.level is Level.ERROR), None)

    await wait_until_clear(first_error, now() + seconds, timeouts.SETTLE, say_waiting)
    return findings


async def _examine(paths: Paths, loaded: Loaded) -> list[Finding]:
    try:
        async with this_node(paths) as (machine, view):
            return await examine(machine.fact_finder, view, loaded)
    except K3sNotFoundError as problem:
        missing = error("k3s", str(problem), "install k3s as a system service; the daemon will find it")
        return [*await examine_host(paths, loaded), missing]
