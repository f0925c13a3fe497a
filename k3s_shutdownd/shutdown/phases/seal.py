"""The last words to the cluster, and the last lines of the record."""

import contextlib

from k3s_shutdownd.host.waiting import all_of, within
from k3s_shutdownd.model.errors import ApiError
from k3s_shutdownd.model.report import Outcome, Topic
from k3s_shutdownd.shutdown.context import Shutdown, Skipped
from k3s_shutdownd.shutdown.deletions import complete_deletions
from k3s_shutdownd.shutdown.hand_over import announce_not_ready, ensure_not_ready, withdraw_endpoints
from k3s_shutdownd.store.checkpoint import Step

_LAST_TRY = 1.0


async def seal(shutdown: Shutdown) -> Skipped:
    await within(shutdown.phase_time_left / 4, shutdown.endings.finish())
    _record_unwatched_exits(shutdown)
    if not shutdown.api.is_open and not shutdown.machine.is_only_server:
        with contextlib.suppress(ApiError):
            if await within(min(_LAST_TRY, shutdown.phase_time_left / 2), ensure_not_ready(shutdown)):
                shutdown.api.reopen()  # It is back, and nobody else would withdraw our endpoints.
    if shutdown.api.is_open:
        await within(0.9 * shutdown.phase_time_left, _tell_cluster(shutdown))
    return None


async def _tell_cluster(shutdown: Shutdown) -> None:
    await shutdown.errands.finish()
    await announce_not_ready(shutdown)
    await all_of(withdraw_endpoints(shutdown, list(shutdown.mirror.pods.items.values())), complete_deletions(shutdown))


def _record_unwatched_exits(shutdown: Shutdown) -> None:
    """Pods that exited between one process's death and the next one's start."""
    checkpoint = shutdown.checkpoint
    recorded = {entry.subject for entry in shutdown.report.about(Topic.POD)}
    for step in (Step.LEFT_TO_KUBELET, Step.STOPPING):
        for uid, fields in checkpoint.values(step).items():
            if fields["name"] not in recorded and (checkpoint.time_of(step, uid) or 0) >= checkpoint.started:
                recorded.add(fields["name"])
                shutdown.record(Topic.POD, fields["name"], Outcome.STOPPED, "told to stop; its exit wasn't observed")
