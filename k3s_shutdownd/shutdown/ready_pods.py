"""A shutdown begins by noting which pods are ready, so that the daemon can tell when they are again."""

import asyncio
from dataclasses import dataclass, replace
from functools import partial

from k3s_shutdownd.core.errors import StoreError
from k3s_shutdownd.host.journal import log
from k3s_shutdownd.host.tasks import Tasks
from k3s_shutdownd.host.waiting import in_thread, now
from k3s_shutdownd.node.interfaces import Servers
from k3s_shutdownd.node.view import LiveView
from k3s_shutdownd.plan.way_back import ReadyBefore, ready_workloads
from k3s_shutdownd.shutdown.recorder import Recorder
from k3s_shutdownd.store.checkpoint import Checkpoint, Step
from k3s_shutdownd.store.paths import Paths
from k3s_shutdownd.store.way_back import load_ready_before, save_ready_before


@dataclass(frozen=True)
class ReadyPods:
    api: Servers
    view: LiveView
    paths: Paths
    checkpoint: Checkpoint
    recorder: Recorder
    tasks: Tasks

    def note(self) -> "asyncio.Task[None]":
        """Call it before any pod is touched. The disk is written in the background."""
        ready = ReadyBefore(
            [self.recorder.report.id], self.api.wall_clock, ready_workloads(self.view.pods.items.values())
        )
        follows_another = self.checkpoint.has(Step.READY_PODS)
        self.checkpoint.note(Step.READY_PODS, now())
        return self.tasks.start(in_thread(partial(self._save, ready, follows_another)))

    def _save(self, ready: ReadyBefore, follows_another: bool) -> None:
        """After a drain, or in a shutdown that is taken over, what counts is what was ready before all that."""
        if follows_another and (earlier := load_ready_before(self.paths)):
            ready = replace(earlier, shutdown_ids=list(dict.fromkeys([*earlier.shutdown_ids, *ready.shutdown_ids])))
        try:
            save_ready_before(self.paths, ready)
        except StoreError as error:
            log.warning(
                f"The pods won't be waited for after this shutdown: {error}", shutdown_id=ready.shutdown_ids[-1]
            )
