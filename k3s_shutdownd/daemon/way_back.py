"""After a shutdown, the daemon waits until the pods that were ready before it, or their replacements, are again."""

import asyncio
import contextlib
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.errors import ApiError, ApiRefusedError, ApiUnavailableError, Error, StoreError
from k3s_shutdownd.core.pods import Pod
from k3s_shutdownd.core.report import OUTAGE, Entry, Report, Result
from k3s_shutdownd.core.services import Service, with_endpoints
from k3s_shutdownd.core.text import a_few, in_words
from k3s_shutdownd.daemon.state import State
from k3s_shutdownd.host.journal import MessageId, log
from k3s_shutdownd.host.waiting import first_of, in_thread, now, retry_forever
from k3s_shutdownd.node.hooks import notify
from k3s_shutdownd.node.interfaces import Hooks, Proxy
from k3s_shutdownd.node.inventory import PodFinder
from k3s_shutdownd.node.recovery import Recovery, amend_report
from k3s_shutdownd.node.view import LiveView
from k3s_shutdownd.plan.way_back import ReadyBefore, end_outage, ongoing_outages
from k3s_shutdownd.store.checkpoint import Checkpoint
from k3s_shutdownd.store.way_back import drop_ready_before, load_ready_before

_PODS_NAMED = 3


@dataclass(frozen=True)
class WayBack:
    proxy: Proxy
    view: LiveView
    recovery: Recovery
    pods: PodFinder
    hooks: Hooks
    state: State

    async def run(self) -> None:
        while True:
            changed = self.view.own_node.changed()
            if self._is_going_down():
                await asyncio.sleep(timeouts.MOMENT)
            elif ready := await in_thread(partial(load_ready_before, self.state.paths)):
                try:
                    await first_of(self._see_through(ready), self._next_shutdown())
                finally:
                    self._show(None, ())
            else:
                await changed.wait()

    def _is_going_down(self) -> bool:
        return self.state.shutting_down or Checkpoint(self.state.paths).load() is not None

    async def _next_shutdown(self) -> None:
        while not self._is_going_down():  # noqa: ASYNC110 - another process may begin it
            await asyncio.sleep(timeouts.PAUSE)

    async def _see_through(self, ready: ReadyBefore) -> None:
        await self._await_kubelet()
        began = now()
        while stragglers := await retry_forever(partial(self._look, ready, began), lambda _: None):
            cause = a_few(list(stragglers.values()), _PODS_NAMED)
            overdue = list(stragglers) if now() >= began + timeouts.POD_RECOVERY else []
            if overdue and not self.state.status.not_recovered:
                await self._warn(cause, ready)
            self._show(cause, overdue)
            await asyncio.sleep(timeouts.IDLE if overdue else timeouts.MOMENT)
        reports = await self._reports(ready)
        if reports and reports[-1].result is not Result.CALLED_OFF:
            log.info("The pods that were ready before the shutdown are ready again", shutdown_id=reports[-1].id)
            problems = a_few(list(map(str, reports[-1].problems)), _PODS_NAMED)
            await notify(self.hooks, self.state.config.after_return, reports[-1], problems)
        await in_thread(partial(drop_ready_before, self.state.paths, ready))

    async def _await_kubelet(self) -> None:
        """Until it has reported, pods that the reboot has ended still pass for ready."""
        view = self.view
        while True:
            await view.own_node.until(lambda: view.own_node.fresh and view.node and view.node.ready)
            with contextlib.suppress(Error):
                if not await self.recovery.why_not_reported(view, self.pods):
                    return
            await asyncio.sleep(timeouts.PAUSE)

    async def _look(self, ready: ReadyBefore, began: float) -> dict[str, str]:
        """Returns what each workload that isn't whole waits for, and ends the outages that are over."""
        if not self.view.pods.fresh:
            raise ApiUnavailableError("the pods aren't listed")
        here = list(self.view.pods.items.values())
        short = [workload for workload in ready.workloads if not ready.is_whole(workload, here)]
        pods = await self._pods_in({workload.namespace for workload in short})
        why_not_whole = partial(ready.why_not_whole, may_be_replaced=now() < began + timeouts.CONTROLLER_LAG)
        stragglers = {each.name: cause for each in short if (cause := why_not_whole(each, pods.values()))}
        for report in await self._reports(ready):
            if outages := ongoing_outages(report):
                await self._end_outages(report, outages, pods, are_pods_back=not stragglers)
        return stragglers

    async def _pods_in(self, namespaces: set[str]) -> dict[str | None, Pod]:
        """Returns the pods of these namespaces and all of this node's, by their objects' uids.

        Where we may not look, those have to do.
        """
        pods = list(self.view.pods.items.values())
        for namespace in sorted(namespaces):
            try:
                pods += await self.proxy.pods_in(namespace)
            except ApiRefusedError as error:
                self.state.complain("pods", f"Pods that have moved to other nodes aren't waited for: {error}")
        return {pod.object_uid: pod for pod in pods}

    async def _end_outages(
        self, report: Report, outages: Sequence[Entry], pods: Mapping[str | None, Pod], *, are_pods_back: bool
    ) -> None:
        names = [outage.subject.removeprefix(OUTAGE).partition("/") for outage in outages]
        services = [Service(namespace, name) for namespace, _, name in names]
        for service in with_endpoints(services, await self.proxy.slices(services)):
            # With its pods back, a Service lacks a ready endpoint only until the controller has caught up, or for good.
            # Nor has that always caught up with a pod that the boot has made unready.
            if any(uid not in pods or pods[uid].is_serving for uid in service.ready_pods) or are_pods_back:
                own = (pods[each.pod] for each in service.endpoints if each.pod in pods)
                ended_at = self._served_since([pod for pod in own if pod.is_serving], report)
                until = "it had a ready endpoint again" if service.endpoints else "its pods had gone for good"
                end = partial(end_outage, subject=f"{OUTAGE}{service}", wall_clock=ended_at, until=until)
                await amend_report(self.recovery.reports, report.id, end)

    def _served_since(self, pods: Sequence[Pod], report: Report) -> float:
        """A replacement may have got ready while this node was off. That served nobody if the API was off too."""
        since = min((pod.ready_since for pod in pods), default=0)
        took_the_api_along = self.recovery.installation.runs_api and len(self.recovery.api.servers) <= 1
        is_known = since > report.started_at and not took_the_api_along
        return max(since, report.started_at + report.duration) if is_known else time.time()

    async def _reports(self, ready: ReadyBefore) -> list[Report]:
        with contextlib.suppress(StoreError):
            return await in_thread(lambda: list(filter(None, map(self.recovery.reports.find, ready.shutdown_ids))))
        return []

    async def _warn(self, cause: str, ready: ReadyBefore) -> None:
        message = f"Pods still aren't ready {in_words(timeouts.POD_RECOVERY)} after the node's return: {cause}"
        log.warning(message, message_id=MessageId.NOT_RECOVERED, shutdown_id=ready.shutdown_ids[-1])
        with contextlib.suppress(ApiError):
            await self.recovery.api.post_event("PodsNotRecovered", message, warning=True)

    def _show(self, cause: str | None, overdue: Sequence[str]) -> None:
        status = self.state.status
        if (status.not_ready, list(status.not_recovered)) != (cause, list(overdue)):
            status.not_ready, status.not_recovered = cause, overdue
            self.state.publish()
