"""The two commands that systemd runs."""

import argparse
import time

from k3s_shutdownd.model.errors import K3sNotFoundError
from k3s_shutdownd.store.checkpoint import Checkpoint
from k3s_shutdownd.store.paths import Paths


def run(_arguments: argparse.Namespace, paths: Paths) -> int:
    import asyncio

    from k3s_shutdownd.daemon.service import serve

    asyncio.run(serve(paths))
    return 0


def stop_hook(_arguments: argparse.Namespace, paths: Paths) -> int:
    """Usually the daemon has done the work, so the heavy imports wait until we know that it hasn't."""
    triggered = time.monotonic()
    checkpoint = Checkpoint(paths)
    checkpoint.load()
    if checkpoint.covers_shutdown(triggered):
        return 0
    import asyncio

    from k3s_shutdownd.host.systemd import Systemd

    if not asyncio.run(Systemd().is_stopping()):
        return 0
    from k3s_shutdownd.config.files import load_config
    from k3s_shutdownd.daemon.stop_hook import drain_while_stopping

    try:
        asyncio.run(drain_while_stopping(paths, load_config(paths).config, triggered))
    except K3sNotFoundError as error:
        print(f"Nothing to drain: {error}")
    return 0
