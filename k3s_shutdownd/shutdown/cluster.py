"""This module owns the API during a shutdown: whether it can be reached, and all that we tell it."""

import asyncio
import contextlib
import math
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from typing import Any, TypeVar

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.errors import ApiError, ApiRefusedError, ApiUnavailableError
from k3s_shutdownd.core.pods import Pod
from k3s_shutdownd.core.report import Outcome, Topic
from k3s_shutdownd.core.schema import Json
from k3s_shutdownd.host.tasks import Tasks
from k3s_shutdownd.host.waiting import all_of, first_of, now, pause_while_busy, retry_until, within
from k3s_shutdownd.kube.nodes import cordon_patch
from k3s_shutdownd.node.interfaces import Api
from k3s_shutdownd.node.view import LiveView
from k3s_shutdownd.shutdown.recorder import Recorder
from k3s_shutdownd.store.checkpoint import Checkpoint, Step

T = TypeVar("T")


_POD_REQUESTS_AT_ONCE = 32
"""A connection for every pod would cost more in handshakes than it saves."""


class ApiHealth:
    """A dead API is given up soon and a slow one later. Either is taken up again when it answers."""

    def __init__(self, api: Api, on_loss: Callable[[str], None]) -> None:
        self.lost, self.reachable = asyncio.Event(), asyncio.Event()
        self.reachable.set()
        self._patience, self._impatient = timeouts.API_PATIENCE, asyncio.Event()
        self._api, self._on_loss = api, on_loss
        self._served_at, self.regained_at = now(), -math.inf
        self._problem: str | None = None

    async def call(self, request: Callable[[], Awaitable[T]], patience: float = timeouts.SLOW_CALL) -> T:
        """Tries again until it is served or refused, the API is lost, or it has served only others for too long."""
        if self.lost.is_set():
            raise ApiUnavailableError("the API is out of reach")
        answer = asyncio.ensure_future(retry_until(math.inf, lambda: self._try(request), ApiUnavailableError))
        if await first_of(answer, self.lost.wait(), self._serves_for(patience)) != 0:
            raise ApiUnavailableError(f"the API didn't serve a request in time ({self._problem or 'no answer'})")
        return answer.result()

    def monitor(self, tasks: Tasks) -> None:
        """Lets a silence run out while we are waiting for pods anyway."""
        tasks.keep_running(self._keep_probing)
        tasks.keep_running(self._keep_judging)

    async def probe(self) -> float:
        """Returns for how long the server wants to be left alone."""
        try:
            await self._try(self._api.node)
        except ApiError as error:
            return error.retry_after
        return 0

    def limit_patience(self, seconds: float) -> None:
        self._patience = min(self._patience, seconds)
        self._impatient.set()

    def give_up(self, problem: str) -> None:
        if self.reachable.is_set():
            self.mark_lost()
            self._on_loss(self._problem or problem)

    def mark_lost(self) -> None:
        self.reachable.clear()
        self.lost.set()

    async def _try(self, request: Callable[[], Awaitable[T]]) -> T:
        try:
            answer = await request()
        except ApiUnavailableError as error:
            self._problem = str(error)
            raise
        except ApiError:  # A server that says no has answered.
            self._note_service()
            raise
        self._note_service()
        return answer

    async def _serves_for(self, seconds: float) -> None:
        """An outage doesn't count, since it is no fault of the request that waits, and has a limit of its own."""
        while seconds > 0:
            await asyncio.sleep(timeouts.MOMENT)
            if now() < self._served_at + timeouts.CALL:
                seconds -= timeouts.MOMENT

    def _note_service(self) -> None:
        self._served_at, self._problem = now(), None
        if self.lost.is_set():
            self.regained_at = now()
        self.lost.clear()
        self.reachable.set()

    async def _keep_probing(self) -> None:
        while True:
            await pause_while_busy(timeouts.MOMENT)
            if now() >= self._served_at + timeouts.MOMENT:
                await asyncio.sleep(await self.probe())

    async def _keep_judging(self) -> None:
        def lost_by() -> float:
            return min(
                max(self._api.heard_at, self._served_at) + timeouts.API_SILENCE, self._served_at + self._patience
            )

        while await self.reachable.wait():
            due = lost_by()
            self._impatient.clear()
            if not await within(due - now(), self._impatient.wait()) and lost_by() <= due:
                self.give_up(f"no answer for {now() - self._served_at:.0f} s")


class Cluster:
    def __init__(self, api: Api, view: LiveView, checkpoint: Checkpoint, recorder: Recorder) -> None:
        self.view = view
        self.lost_at = -math.inf
        self._has_cordoned = False
        self.going_down = asyncio.Event()
        """It is set once the whole cluster is known to be going down."""
        self.is_announcer = self._may_go = False
        self.was_told_by = ""
        self.marked_not_ready_at: dict[str, float] = {}
        self._api, self._checkpoint, self._recorder = api, checkpoint, recorder
        self._health = ApiHealth(api, self._record_loss)
        self._watchers, self._messages = Tasks(recorder.record_failure), Tasks(recorder.record_failure)
        self._pod_requests = asyncio.Semaphore(_POD_REQUESTS_AT_ONCE)
        self._is_open = self._has_ended = self._is_excluded = False
        self._boot_id = ""
        if checkpoint.has(Step.API_ENDED):
            self._health.mark_lost()

    @property
    def is_reachable(self) -> bool:
        return self._health.reachable.is_set()

    @property
    def is_going_down(self) -> bool:
        return self.going_down.is_set()

    @property
    def is_cordoned(self) -> bool:
        """We have cordoned the node, and nobody has uncordoned it since."""
        if self._has_cordoned and self.view.own_node.fresh and self.view.node:
            self._has_cordoned = self.view.node.cordoned
        return self._has_cordoned

    @property
    def regained_at(self) -> float:
        return self._health.regained_at

    @property
    def is_lost(self) -> asyncio.Event:
        return self._health.lost

    async def lost(self) -> None:
        await self._health.lost.wait()

    async def regained(self) -> None:
        await self._health.reachable.wait()

    def open(self) -> None:
        if not self._is_open:
            self._is_open = True
            self._health.monitor(self._watchers)

    def expect_every_node_to_go(self, told_by: str | None) -> None:
        """`told_by` is the node that has announced it, if this one wasn't given `--cluster` itself."""
        if told_by and self.was_told_by:
            return
        if told_by:
            self.was_told_by = told_by
            self._recorder.remark("Cluster", f"{told_by} has announced that every node is going down")
        self.is_announcer |= told_by is None
        self.going_down.set()
        # An API that stalls now has lost its quorum, and holds no election.
        self._health.limit_patience(timeouts.API_SILENCE)

    def expect_api_to_go(self) -> None:
        self._may_go = True
        self._health.limit_patience(timeouts.ANNOUNCED_SILENCE)

    def give_up(self, problem: str) -> None:
        """Gives the API up until it answers again."""
        self._health.give_up(problem)

    async def try_again(self) -> None:
        if not (self.is_reachable or self._has_ended):
            await self._health.probe()

    def end(self) -> None:
        """The API goes with k3s, which is no fault."""
        self._has_ended = True
        self._checkpoint.note(Step.API_ENDED, now())
        self.close()

    def close(self) -> None:
        self._health.mark_lost()
        self._watchers.cancel()
        self._messages.cancel()

    def tell(self, message: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        """Sends the message in the background. The last phase waits for it."""
        return self._messages.start(message)

    async def all_told(self) -> None:
        await first_of(self._messages.finish(), self.lost())

    async def insist(self, message: Callable[[], Awaitable[None]]) -> None:
        """Tries again through any outage, for as long as the shutdown lasts."""
        while True:
            await self._health.reachable.wait()
            with contextlib.suppress(ApiUnavailableError):
                return await message()
            await asyncio.sleep(timeouts.MOMENT)

    async def cordon(self, boot_id: str) -> None:
        try:
            await self._mark(boot_id, exclude=False)
            self._has_cordoned, self._boot_id = True, boot_id
        except ApiRefusedError as error:
            self._recorder.remark("Cordon", f"refused ({error}); the pods stop in place", Outcome.DEGRADED)
        # What the view knew before would pass for an uncordon.
        self.view.own_node.restart()

    async def exclude_from_load_balancers(self) -> None:
        if self.is_cordoned and not self._is_excluded:
            with self.despite_failure():
                await self._mark(self._boot_id, exclude=True)
                self._is_excluded = True

    async def annotate(self, patch: Json) -> None:
        with self.despite_failure():
            await self._health.call(lambda: self._api.patch_node(patch))

    async def insist_on_annotating(self, patch: Json) -> None:
        with self.despite_failure():
            await self.insist(lambda: self._health.call(lambda: self._api.patch_node(patch)))

    def keep_lease(self) -> None:
        """Renews the node's lease once kubelet has gone.

        The control plane would take the node for dead, and start deleting its pods.
        """

        async def renew() -> None:
            while True:
                await asyncio.sleep(timeouts.KUBELET_CYCLE)
                with contextlib.suppress(ApiError):
                    await self._health.call(self._api.renew_lease)

        if not self._has_ended:
            self._watchers.keep_running(renew)

    async def list_pods(self) -> None:
        """Lists them anew, since a watch may have died without a sign."""
        pods = self.view.pods
        pods.restart()
        if await first_of(pods.until(lambda: pods.fresh), self.lost(), timeout=timeouts.API_PATIENCE) != 0:
            raise ApiUnavailableError(pods.problem or "it lists no pods")

    async def hold_not_ready(self) -> None:
        """kubelet writes Ready=True over ours every 10 s."""
        with self.despite_failure():
            await self._health.call(self._api.set_not_ready)
        self._watchers.keep_running(self._keep_not_ready)

    async def announce_not_ready(self) -> None:
        """Leaves a Ready=False that stands as it is, with its transition time."""
        with self.despite_failure():
            if (await self._health.call(self._api.node)).ready:
                await self._health.call(self._api.set_not_ready)

    async def mark_all_not_ready(self, pods: Iterable[Pod]) -> None:
        """Once Ready=False has come from outside, the control plane never marks the node's pods unready by itself."""

        current = (pod for pod in filter(None, map(self.view.latest, pods)) if not (pod.terminating or pod.finished))
        # kubelet may have undone an earlier one.
        await all_of(
            *(self.mark_not_ready(pod) for pod in current if pod.ready or pod.uid not in self.marked_not_ready_at)
        )

    async def mark_not_ready(self, pod: Pod) -> None:
        with self.despite_failure():
            await self._for_pod(lambda: self._api.mark_unready(pod))
            self.marked_not_ready_at[pod.uid] = now()

    async def mark_not_ready_again(self, pod: Pod) -> None:
        """Makes one try, even while the only server's k3s is exiting."""
        with contextlib.suppress(ApiError):
            await self._api.mark_unready(pod)
            self.marked_not_ready_at[pod.uid] = now()

    async def mark_disrupted(self, pod: Pod) -> None:
        """This lets a Job's failure policy tell a shutdown from a fault, as it can after an eviction."""
        with self.despite_failure():
            await self._for_pod(lambda: self._api.mark_disrupted(pod))

    async def evict(self, pod: Pod, grace: Callable[[], int], version: str) -> None:
        """The grace is worked out as the request leaves. The caller bounds the wait."""
        await self._for_pod(lambda: self._api.evict(pod, grace(), version=version), math.inf)

    async def rehearse_eviction(self, pod: Pod) -> None:
        await self._for_pod(lambda: self._api.evict(pod, pod.grace, dry_run=True), math.inf)

    async def delete(self, pod: Pod, grace: Callable[[], int]) -> None:
        await self._for_pod(lambda: self._api.delete(pod, grace()))

    async def remove_object(self, pod: Pod) -> None:
        if pod.controller == "Job" and not pod.finished:  # Its controller waits for a final phase.
            await self._for_pod(lambda: self._api.mark_failed(pod))
        await self._for_pod(lambda: self._api.delete(pod, 0))

    def post_event(self, reason: str, message: str, *, warning: bool = False) -> None:
        async def post() -> None:
            with contextlib.suppress(ApiError):
                await self._for_pod(lambda: self._api.post_event(reason, message, warning=warning))

        self.tell(post())

    @contextlib.contextmanager
    def despite_failure(self) -> Iterator[None]:
        with self._recorder.despite_failure():
            try:
                yield
            except ApiError:
                if self.is_reachable:  # The API's loss is on the record already.
                    raise

    async def _mark(self, boot_id: str, *, exclude: bool) -> None:
        async def mark() -> None:
            try:
                node = await self._api.node()
                await self._api.patch_node(cordon_patch(node, self._recorder.report.id, boot_id, exclude=exclude))
            except ApiRefusedError as error:
                raise ApiUnavailableError(str(error)) if error.status == 409 else error from None

        await self._health.call(mark)

    async def _for_pod(self, request: Callable[[], Awaitable[None]], patience: float = timeouts.SLOW_CALL) -> None:
        async with self._pod_requests:
            await self._health.call(request, patience)

    async def _keep_not_ready(self) -> None:
        nodes = self.view.own_node

        def is_ready() -> bool:
            return bool(nodes.fresh and self.view.node and self.view.node.ready)

        while True:
            await nodes.until(is_ready)
            with self.despite_failure():
                await self.insist(lambda: self._health.call(self._api.set_not_ready))
            await within(timeouts.MOMENT, nodes.until(lambda: not is_ready()))

    def _record_loss(self, problem: str) -> None:
        self.lost_at = now()
        self._checkpoint.note(Step.API_ENDED, now())
        if self._may_go:
            self._recorder.remark("API", "it has gone with the cluster, as announced")
        elif not self._recorder.has(Topic.NOTE, "API"):
            detail = f"out of reach ({problem}); a pod that can't wait for it stops in place"
            self._recorder.remark("API", detail, Outcome.DEGRADED)
