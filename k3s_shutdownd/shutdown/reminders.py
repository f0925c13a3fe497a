"""Saying during a long shutdown what it waits for, so that nobody pulls the plug."""

import asyncio

from k3s_shutdownd.model.text import a_few
from k3s_shutdownd.shutdown.deadline import Deadline
from k3s_shutdownd.shutdown.pods.tracker import PodTracker
from k3s_shutdownd.shutdown.recorder import Recorder

_FIRST = 5.0
_INTERVAL = 10.0


async def keep_reminding(tracker: PodTracker, recorder: Recorder, deadline: Deadline) -> None:
    await asyncio.sleep(_FIRST)
    while True:
        stopping = sorted(str(pod) for pod in tracker.running if tracker.told_at(pod))
        cause = f"waiting for {a_few(stopping, 2)} to exit" if stopping else recorder.latest_wait
        recorder.observer.remind(f"{cause or f'in the phase {recorder.phase}'}; at most {deadline.left:.0f} s more")
        await asyncio.sleep(_INTERVAL)
