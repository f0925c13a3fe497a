"""`poweroff` powers the node off within a shorter deadline, or hurries a shutdown that is under way."""

import argparse
import asyncio
import math
import time

from k3s_shutdownd.cli.output import say
from k3s_shutdownd.core.errors import StoreError, SystemdError
from k3s_shutdownd.core.report import Trigger
from k3s_shutdownd.host.systemd import Systemd
from k3s_shutdownd.store.checkpoint import Checkpoint
from k3s_shutdownd.store.paths import Paths
from k3s_shutdownd.store.run_files import DeadlineOverride

_UNDER_WAY = "A shutdown is under way already. It now keeps to this request too."


def poweroff(arguments: argparse.Namespace, paths: Paths) -> int:
    checkpoint = Checkpoint(paths)
    try:
        checkpoint.override_deadline(
            DeadlineOverride(time.monotonic() + (arguments.within or math.inf), arguments.cluster)
        )
    except StoreError as error:  # The battery is running out all the same.
        say(f"The usual deadline applies: {error}")
    say(asyncio.run(_power_off(checkpoint, Systemd())))
    return 0


async def _power_off(checkpoint: Checkpoint, systemd: Systemd) -> str:
    async def under_way() -> bool:
        standing = checkpoint.load()
        return bool(standing and standing.trigger is not Trigger.DRAIN) or await systemd.is_stopping()

    try:
        if await under_way():
            return _UNDER_WAY
        try:
            await systemd.power_off()
        except SystemdError as refusal:
            if await under_way():
                return _UNDER_WAY
            # From systemd 257 on, logind lets not even root pass a block lock unless polkit agrees.
            await systemd.power_off_without_logind()
            return f"Powering off without logind ({refusal})."
    except SystemdError:
        checkpoint.drop_deadline_override()
        raise
    return "Powering off."
