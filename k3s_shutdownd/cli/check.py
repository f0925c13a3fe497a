"""`check`."""

import argparse
import asyncio

from k3s_shutdownd.cli.output import Style, Styled, print_json, say, show_findings
from k3s_shutdownd.cli.progress import say_waiting
from k3s_shutdownd.config.files import Loaded, load_config
from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.errors import K3sNotFoundError
from k3s_shutdownd.host.waiting import in_thread, now, wait_until_clear
from k3s_shutdownd.node.checks import examine, examine_host
from k3s_shutdownd.node.machine import this_node
from k3s_shutdownd.plan.findings import Finding, Level, error
from k3s_shutdownd.store.paths import Paths


def check(arguments: argparse.Namespace, paths: Paths) -> int:
    findings = asyncio.run(_examine_until_safe(paths, arguments.wait or 0))
    safe = all(finding.level is not Level.ERROR for finding in findings)
    if arguments.json:
        print_json("Check", {"safe": safe, "findings": [finding.to_json() for finding in findings]})
    else:
        show_findings(findings)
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
