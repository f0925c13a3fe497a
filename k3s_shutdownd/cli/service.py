"""systemd runs these two commands. Each imports only what it needs, since every power-off waits for the stop hook."""

import argparse
import time

from k3s_shutdownd.store.finished import note_stop_if_finished
from k3s_shutdownd.store.paths import Paths


def run(_arguments: argparse.Namespace, paths: Paths) -> int:
    import asyncio

    from k3s_shutdownd.daemon.service import serve

    asyncio.run(serve(paths))
    return 0


def stop_hook(_arguments: argparse.Namespace, paths: Paths) -> int:
    triggered = time.monotonic()
    if not note_stop_if_finished(paths, triggered):
        from k3s_shutdownd.daemon.stop_hook import drain_unless_done

        drain_unless_done(paths, triggered)
    return 0
