"""`check`."""

import argparse
import asyncio

from k3s_shutdownd.cli import check_host, check_k3s
from k3s_shutdownd.cli.findings import Finding, Level, error
from k3s_shutdownd.cli.output import Cell, Style, Styled, print_json, say, table
from k3s_shutdownd.config.files import Loaded, load_config
from k3s_shutdownd.model.errors import K3sNotFoundError
from k3s_shutdownd.model.pods import Json
from k3s_shutdownd.shutdown.this_node import this_node
from k3s_shutdownd.store.paths import Paths

_STYLES = {Level.OK: Style.GOOD, Level.WARNING: Style.DOUBTFUL, Level.ERROR: Style.BAD}


def check(arguments: argparse.Namespace, paths: Paths) -> int:
    findings = asyncio.run(_examine(paths, load_config(paths)))
    safe = all(finding.level is not Level.ERROR for finding in findings)
    if arguments.json:
        print_json("Check", {"safe": safe, "findings": [_as_json(finding) for finding in findings]})
    else:
        rows: list[tuple[Cell, ...]] = []
        for finding in findings:
            rows.append((Styled(finding.level.value, _STYLES[finding.level]), finding.check, finding.message))
            if finding.fix:
                rows.append(("", "", f"Fix: {finding.fix}"))
        table((), rows)
        say()
        say(
            Styled("The next reboot is safe.", Style.GOOD)
            if safe
            else Styled("The next reboot is not safe.", Style.BAD)
        )
    return 0 if safe else 1


def _as_json(finding: Finding) -> Json:
    return {"check": finding.check, "level": finding.level.value, "message": finding.message, "fix": finding.fix}


async def _examine(paths: Paths, loaded: Loaded) -> list[Finding]:
    findings = await check_host.examine(paths, loaded)
    try:
        async with this_node(paths) as (machine, cache):
            return findings + await check_k3s.examine(machine, cache)
    except K3sNotFoundError as problem:
        return [*findings, error("k3s", str(problem), "install k3s as a system service; the daemon will find it")]
