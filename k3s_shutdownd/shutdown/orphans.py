"""A server's part in hand-overs: it makes the orphans that fenced nodes ask for, and gives back all others.

It goes by what stands in the API and not by what it has done, so any number of servers may run it, and may crash.
"""

import asyncio
import contextlib
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from k3s_shutdownd.host.journal import log
from k3s_shutdownd.host.retrying import retry_forever
from k3s_shutdownd.host.waiting import all_of, first_of, now
from k3s_shutdownd.kube.informer import Informer
from k3s_shutdownd.model.errors import ApiRefusedError
from k3s_shutdownd.model.nodes import Node
from k3s_shutdownd.model.offers import Refusal, refusal_key
from k3s_shutdownd.model.orphans import objection_to_orphaning, orphan_patch, return_patch
from k3s_shutdownd.model.pods import Pod
from k3s_shutdownd.model.requests import HandOverRequest
from k3s_shutdownd.shutdown.seams import Admin

_POLL = 1.0
_OBSTACLE_PATIENCE = 2.0
"""The scheduler's first try may fail for a cause that is about to go."""


@dataclass
class _Case:
    """What we remember of one request, by the pods' uids."""

    first_seen: float = field(default_factory=now)
    tried: set[str] = field(default_factory=set)
    """Never twice, or two servers that disagree on when it lapses would undo each other for good."""
    stuck_since: dict[str, float] = field(default_factory=dict)
    refusals: dict[str, Refusal] = field(default_factory=dict)
    gone: set[str] = field(default_factory=set)


class OrphanController:
    def __init__(self, admin: Admin, serves: Callable[[str], bool]) -> None:
        """`serves` says, by a node's name, whether to take its requests. Orphans are given back in any case."""
        self.changed = asyncio.Event()
        """Set when the refusals may have."""
        self._admin, self._serves = admin, serves
        self._nodes, self._orphans = Informer[Node](admin.follow_requests, {}), Informer[Pod](admin.follow_orphans, {})
        self._cases: dict[str, _Case] = defaultdict(_Case)

    @property
    def refusals(self) -> dict[str, Refusal]:
        cases = self._cases.items()
        return {refusal_key(shutdown, uid): each for shutdown, case in cases for uid, each in case.refusals.items()}

    async def run(self) -> None:
        with contextlib.ExitStack() as stack:
            for informer in (self._nodes, self._orphans):
                informer.restart()
                stack.callback(informer.stop)
            while True:
                changes = self._nodes.changed(), self._orphans.changed()
                is_busy = await retry_forever(self._reconcile, lambda problem: log.debug(f"Hand-overs: {problem}"))
                await first_of(*(change.wait() for change in changes), timeout=_POLL if is_busy else math.inf)

    async def _reconcile(self) -> bool:
        nodes = {node.name: node for node in self._nodes.items.values()}
        for withdrawn in self._cases.keys() - {node.request.shutdown_id for node in nodes.values() if node.request}:
            del self._cases[withdrawn]
        requests = {name: request for name, node in nodes.items() if (request := self._request_of(node))}
        orphans = [pod for pod in self._orphans.items.values() if not pod.terminating]
        await all_of(
            *(self._serve(name, request) for name, request in requests.items() if self._serves(name)),
            *(self._give_back(pod) for pod in orphans if not self._is_wanted(pod, nodes.get(pod.node))),
        )
        self.changed.set()
        return bool(requests or orphans)

    def _request_of(self, node: Node | None) -> HandOverRequest | None:
        request = node.standing_request if node else None
        return request if request and now() < self._cases[request.shutdown_id].first_seen + request.seconds else None

    def _is_wanted(self, orphan: Pod, node: Node | None) -> bool:
        if request := self._request_of(node):
            return orphan.uid in request.orphans and orphan.uid not in self._cases[request.shutdown_id].refusals
        return False

    async def _serve(self, node: str, request: HandOverRequest) -> None:
        case = self._cases[request.shutdown_id]
        if uids := {*request.orphans, *request.watched} - case.refusals.keys() - case.gone:
            pods = [pod for pod in await self._admin.pods_on(node) if pod.uid in uids and not pod.terminating]
            case.gone |= uids - {pod.uid for pod in pods}
            await all_of(*(self._see_to(pod, case, is_to_be_orphaned=pod.uid in request.orphans) for pod in pods))

    async def _see_to(self, pod: Pod, case: _Case, *, is_to_be_orphaned: bool) -> None:
        if is_to_be_orphaned and pod.uid not in case.tried:
            if not pod.is_orphan and (refusal := await self._take(pod)):
                case.refusals[pod.uid] = refusal
            case.tried.add(pod.uid)
        elif (refusal := (await self._admin.replacements(pod)).refusal) is None:
            case.stuck_since.pop(pod.uid, None)
        elif now() >= case.stuck_since.setdefault(pod.uid, now()) + _OBSTACLE_PATIENCE:
            case.refusals[pod.uid] = refusal

    async def _take(self, pod: Pod) -> Refusal | None:
        try:
            volumes = {claim: await self._admin.claimed_volume(claim) for claim in pod.claims}
            if objection := objection_to_orphaning(pod, volumes, await self._admin.rollout(pod)):
                return Refusal(objection.reason)
            await self._admin.patch_pod(pod, orphan_patch(pod))
        except ApiRefusedError as error:
            return Refusal(f"it can't be taken out of its ReplicaSet: {error}", has_failed=True)
        log.info(
            f"Took {pod} out of its ReplicaSet, since {pod.node} is going down", pod=pod.name, namespace=pod.namespace
        )
        return None

    async def _give_back(self, orphan: Pod) -> None:
        # Another server may have seen the request before we have.
        if not self._is_wanted(orphan, await self._admin.node(orphan.node)):
            try:
                is_replaced = (await self._admin.replacements(orphan)).ready > 0
                await self._admin.patch_pod(orphan, return_patch(orphan, is_replaced=is_replaced))
                log.info(f"Gave {orphan} back to its ReplicaSet", pod=orphan.name, namespace=orphan.namespace)
            except ApiRefusedError as error:  # It mustn't hold up the others, and is tried again.
                log.debug(f"Can't give {orphan} back to its ReplicaSet: {error}")
