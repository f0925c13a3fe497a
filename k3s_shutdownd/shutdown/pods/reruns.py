"""Seeing that interrupted work runs again. kubelet would take an exit with 0 for success, and complete the pod."""

import asyncio

from k3s_shutdownd.model.errors import CriError
from k3s_shutdownd.model.pods import Pod
from k3s_shutdownd.model.report import Outcome
from k3s_shutdownd.shutdown.pods.tracker import PodTracker
from k3s_shutdownd.shutdown.recorder import Recorder
from k3s_shutdownd.shutdown.seams import Cri


class Reruns:
    def __init__(self, cri: Cri, tracker: PodTracker, recorder: Recorder) -> None:
        self._cri, self._tracker, self._recorder = cri, tracker, recorder

    async def ensure(self, pod: Pod) -> None:
        """With no exit on file, kubelet treats the container as it would after a power cut."""
        if self._tracker.inventory.cri_problem:
            return
        if watchers := [run.watcher for run in self._tracker[pod].told_runs]:
            await asyncio.wait(watchers)
        try:
            for container in self._tracker.interrupted_in_place(pod):
                if await self._cri.exit_code(container) == 0:
                    await self._cri.remove_container(container)
        except CriError as error:
            self._recorder.remark(str(pod), f"was interrupted, and may pass for complete ({error})", Outcome.DEGRADED)
