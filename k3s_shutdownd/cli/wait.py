"""`wait`."""

import argparse
import asyncio

from k3s_shutdownd.cli.output import say
from k3s_shutdownd.cli.progress import wait_until_clear
from k3s_shutdownd.host.waiting import now, within
from k3s_shutdownd.model.errors import Error
from k3s_shutdownd.model.timing import LOOKUP
from k3s_shutdownd.shutdown.in_service import why_not_in_service
from k3s_shutdownd.shutdown.this_node import find_installation, this_node
from k3s_shutdownd.store.paths import Paths

_POLL = 0.25


def wait(arguments: argparse.Namespace, paths: Paths) -> int:
    async def has_not_joined() -> str | None:
        found = await find_installation(paths)
        if not found.has_agent:
            raise Error("k3s runs with --disable-agent, so this machine has no Node to wait for")
        return None if found.node_name else "k3s to join its cluster"

    async def run() -> None:
        until = now() + arguments.timeout
        await wait_until_clear(has_not_joined, until, 1, " for ")
        async with this_node(paths) as (machine, cache):
            cache.restart()
            await within(LOOKUP, cache.until_fresh())
            await wait_until_clear(lambda: why_not_in_service(machine, cache), until, _POLL, " for ")

    asyncio.run(run())
    say("The node is in service.")
    return 0
