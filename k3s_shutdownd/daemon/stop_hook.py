"""`k3s-shutdownd stop-hook`: covers a shutdown that skips logind, and a daemon that died midway."""

from k3s_shutdownd.daemon.console import Console
from k3s_shutdownd.host.journal import use_journal
from k3s_shutdownd.host.systemd import Systemd
from k3s_shutdownd.model.config import Config
from k3s_shutdownd.model.report import Trigger
from k3s_shutdownd.shutdown.conduct import Request, conduct
from k3s_shutdownd.shutdown.this_node import this_node
from k3s_shutdownd.store.paths import Paths


async def drain_while_stopping(paths: Paths, config: Config, at: float) -> None:
    use_journal()
    request = Request(Trigger.STOP_HOOK, await Systemd().shutdown_action() or "shutdown", at)
    async with this_node(paths) as (machine, cache):
        await conduct(request, machine, config, cache, Console())
