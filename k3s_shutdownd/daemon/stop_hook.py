"""The stop hook covers a shutdown that skips logind, and one whose daemon has died midway."""

import asyncio
import time

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.errors import K3sNotFoundError
from k3s_shutdownd.core.report import Result, Trigger
from k3s_shutdownd.host.procfs import boot_id
from k3s_shutdownd.host.systemd import Systemd
from k3s_shutdownd.store.checkpoint import Checkpoint, Step
from k3s_shutdownd.store.paths import Paths
from k3s_shutdownd.store.reports import last_boot


def drain_unless_done(paths: Paths, triggered: float) -> None:
    checkpoint = Checkpoint(paths)
    is_done = checkpoint.covers_shutdown(triggered) if checkpoint.load() else _has_drained_without_checkpoint(paths)
    if (is_done or _drain_if_stopping(paths, triggered)) and checkpoint.load():
        checkpoint.note(Step.SYSTEM_STOPPED, triggered)


def _has_drained_without_checkpoint(paths: Paths) -> bool:
    """A full /run leaves no checkpoint, and then the report has to tell."""
    boot = last_boot(paths)
    drain = boot.drain if boot and boot.id == boot_id() else None
    if drain is None or drain.trigger is not Trigger.LOGIND or drain.result is Result.UNFINISHED:
        return False
    return time.time() < drain.started_at + drain.deadline + timeouts.CLAIM_LIFE


def _drain_if_stopping(paths: Paths, triggered: float) -> bool:
    if not asyncio.run(Systemd().is_stopping()):
        return False

    # These take most of a second to load, which only a drain is worth.
    from k3s_shutdownd.config.files import load_config
    from k3s_shutdownd.daemon.service import drain_while_stopping

    try:
        asyncio.run(drain_while_stopping(paths, load_config(paths).config, triggered))
    except K3sNotFoundError as error:
        print(f"Nothing to drain: {error}")
    return True
