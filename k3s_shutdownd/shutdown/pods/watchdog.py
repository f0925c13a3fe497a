"""This module tells a container that is slow to stop from one whose runtime hangs.

A request to stop a container ends only with its exit, so the request alone looks the same in both cases.
"""

import contextlib
from dataclasses import dataclass

from k3s_shutdownd.core.errors import CriError
from k3s_shutdownd.host.deadline import Deadline
from k3s_shutdownd.host.waiting import forever, within
from k3s_shutdownd.node.interfaces import Cri
from k3s_shutdownd.plan import timing
from k3s_shutdownd.shutdown.pods.tracked_pod import Run
from k3s_shutdownd.shutdown.pods.tracker import PodTracker

HUNG = "the runtime has stopped answering"


async def runtime_answers(cri: Cri) -> bool:
    with contextlib.suppress(CriError):
        await cri.ping()
        return True
    return False


@dataclass(frozen=True)
class RuntimeWatchdog:
    cri: Cri
    tracker: PodTracker

    async def hangs(self, run: Run, deadline: Deadline) -> None:
        """Returns only if the runtime or the container's shim is silent, and early enough to do without them."""
        if run.is_out_of_reach:
            return
        await deadline.portion(timing.before_doubting_the_runtime).reached()
        has_answered = await within(timing.for_the_runtime_to_answer(deadline.left), self._ask_shim(run))
        # While k3s stops, we have paused its containerd ourselves.
        if has_answered or not run.is_running or self.tracker.does_without_runtime:
            await forever()
        run.is_out_of_reach = True

    async def _ask_shim(self, run: Run) -> None:
        with contextlib.suppress(CriError):  # An error is an answer too.
            await self.cri.ping_shim(run.container.id)
