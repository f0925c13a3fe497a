"""Asking the API to take one pod away, and insisting if it won't."""

import asyncio
from collections.abc import Awaitable, Callable

from k3s_shutdownd.host.waiting import now
from k3s_shutdownd.model import timing
from k3s_shutdownd.model.budgets import budgets_can_be_met
from k3s_shutdownd.model.errors import ApiError, DisruptionBudgetError, PodChangedError
from k3s_shutdownd.model.report import Outcome
from k3s_shutdownd.model.stops import Action
from k3s_shutdownd.model.timing import Timetable
from k3s_shutdownd.shutdown.budgets import Budgets
from k3s_shutdownd.shutdown.cluster import Cluster
from k3s_shutdownd.shutdown.pods.schedule import Turn
from k3s_shutdownd.shutdown.recorder import Recorder
from k3s_shutdownd.shutdown.traffic import Traffic

_CHANGE_PAUSE = 0.1


class _CalledOffError(Exception):
    """The plan no longer evicts the pod."""


class Eviction:
    def __init__(
        self,
        turn: Turn,
        cluster: Cluster,
        traffic: Traffic,
        budgets: Budgets,
        recorder: Recorder,
        is_called_off: Callable[[], Awaitable[bool]],
    ) -> None:
        self._is_called_off = is_called_off
        self._turn, self._pod, self._cluster, self._recorder = turn, turn.stop.pod, cluster, recorder
        self._traffic, self._budgets, self._began = traffic, budgets, now()
        self._for_traffic = turn.wait_for_traffic().until(Timetable.last_withdrawal)
        if turn.end.timetable.config.hand_over_timeout:
            self._for_traffic = self._for_traffic.patiently()
        self.sent_at, self.grace = self._began, turn.grace()
        """Of the last request."""

    async def request(self, budget_timeout: float) -> bool:
        """Whether the pod is terminating now."""
        try:
            if not await self._evict(budget_timeout):
                await self._leave_services(asking=False)
                await self._cluster.mark_disrupted(self._pod)
                await self._cluster.delete(self._pod, self._grace_from_now)
        except _CalledOffError:
            return False
        except ApiError as error:
            if not self._cluster.cache.shows_deletion(self._pod):  # Else only the answer was lost.
                if self._cluster.is_reachable:
                    detail = f"can't be deleted ({error}), so it stops in place"
                    self._recorder.remark(str(self._pod), detail, Outcome.DEGRADED)
                return False
        return True

    async def _evict(self, budget_timeout: float) -> bool:
        """If not, the reason is on the record. That comes first, since a deletion can land unheard."""
        grace = self._turn.stop.grace
        budget = self._turn.wait(lambda left, turn: min(budget_timeout, timing.for_a_budget(left, turn, grace)))
        budget = budget.until(Timetable.last_eviction).patiently()
        lag, objection = self._turn.end.timetable.kubelet_lag, None
        while True:
            try:
                version = await self._leave_services(asking=True)
                # An answer is worth waiting for even when the budget isn't.
                answer = self._turn.wait(lambda left, turn: timing.for_an_answer(left, turn, lag))
                if await answer.allows(self._cluster.evict(self._pod, self._grace_from_now, version)):
                    return True
                break
            except PodChangedError:
                await asyncio.sleep(_CHANGE_PAUSE)
            except DisruptionBudgetError as error:
                if self._stops_either_way():
                    self._recorder.remark(str(self._pod), f"deleted, since it would stop either way ({error})")
                    return False
                objection = error
                if error.permanent or budget.has_passed:
                    break
                await self._budgets.pause_after(self._pod, error, budget)
            except ApiError as error:
                if not self._cluster.is_reachable:
                    raise
                if self._budgets.waits_out(error) and not budget.has_passed:
                    await self._budgets.pause_after(self._pod, error, budget)
                    continue
                await self._budgets.bypass(self._pod, f"can't be evicted ({error})")
                return False
        if self._cluster.cache.shows_deletion(self._pod):
            return True
        await self._go_on_if_planned()
        if objection:
            await self._budgets.override(self._pod, objection, now() - self._began)
        else:
            await self._budgets.bypass(self._pod, f"its eviction wasn't answered in {now() - self._began:.0f} s")
        return False

    def _stops_either_way(self) -> bool:
        """No wait brings a replacement for a pod with nowhere to go. Only `reboot` has the choice not to stop it."""
        has_choice = self._budgets.are_binding and budgets_can_be_met(self._traffic.situation)
        return self._turn.stop.action is Action.EVICT_FOR_API and not has_choice

    async def _leave_services(self, *, asking: bool) -> str:
        """Returns the pod's version if it is out of them, since kubelet may put it back at the last moment."""
        patience = self._for_traffic
        await self._go_on_if_planned()
        if not patience.has_passed and self._turn.stop.action.moves:
            await patience.allows(
                self._traffic.leave(self._pod, self._budgets.ask_before_withdrawal if asking else None)
            )
            await self._go_on_if_planned()
            latest = self._cluster.cache.latest(self._pod)
            if latest and not latest.ready and self._pod.uid in self._cluster.withdrawn_at:
                return latest.version
        return ""

    async def _go_on_if_planned(self) -> None:
        if await self._is_called_off():
            raise _CalledOffError

    def _grace_from_now(self) -> int:
        self.sent_at, self.grace = now(), self._turn.grace()
        return self.grace
