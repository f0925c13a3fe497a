"""`poweroff`."""

import argparse
import asyncio
import math
import time

from k3s_shutdownd.adapters.paths import Paths
from k3s_shutdownd.adapters.progress import Progress, Urgency
from k3s_shutdownd.adapters.systemd import Systemd
from k3s_shutdownd.cli.output import say
from k3s_shutdownd.model.errors import StoreError, SystemdError
from k3s_shutdownd.model.report import Trigger


def poweroff(arguments: argparse.Namespace, paths: Paths) -> int:
    progress = Progress(paths)
    try:
        progress.hurry(Urgency(time.monotonic() + (arguments.within or math.inf), arguments.cluster))
    except StoreError as error:  # The battery is running out all the same.
        say(f"The usual deadline applies: {error}")
    say(asyncio.run(_power_off(progress, Systemd())))
    return 0


async def _power_off(progress: Progress, systemd: Systemd) -> str:
    async def under_way() -> bool:
        standing = progress.load()
        return bool(standing and standing.trigger is not Trigger.DRAIN) or await systemd.is_stopping()

    try:
        if not await under_way():
            await systemd.power_off()
            return "Powering off."
    except SystemdError:
        if not await under_way():
            progress.calm()
            raise
    return "A shutdown is under way already. It now keeps to this request too."
