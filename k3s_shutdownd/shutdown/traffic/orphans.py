"""For hand-overs, a server makes the orphans that cordoned nodes ask for, and gives back all others.

It goes by what stands in the API and not by what it has done, so any number of servers may run it, and may crash.
"""

import asyncio
import contextlib
import math
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.errors import ApiError, ApiRefusedError
from k3s_shutdownd.core.messages import Budget, HandOverRequest, Offer, Refusal, Rollout, answer_key
from k3s_shutdownd.core.nodes import Node
from k3s_shutdownd.core.pods import ORPHAN_LABELS, Pod
from k3s_shutdownd.core.services import WEBHOOK_KINDS, Webhooks, merged
from k3s_shutdownd.core.workloads import Deployment, Replacements
from k3s_shutdownd.host.journal import log
from k3s_shutdownd.host.waiting import all_of, first_of, now, retry_forever
from k3s_shutdownd.kube.informer import Informer
from k3s_shutdownd.kube.nodes import OFFER
from k3s_shutdownd.kube.objects import orphan_patch, return_patch
from k3s_shutdownd.node.interfaces import Admin, OwnNode
from k3s_shutdownd.node.view import LiveView, complain_once
from k3s_shutdownd.plan.evidence import why_it_runs_alone


@dataclass
class _Case:
    """We remember this of one request, by the pods' uids."""

    first_seen: float = field(default_factory=now)
    tried: set[str] = field(default_factory=set)
    """No pod is tried twice, or two servers that disagree on when the request lapses would undo each other for good."""
    stuck_since: dict[str, float] = field(default_factory=dict)
    refusals: dict[str, Refusal] = field(default_factory=dict)
    replaced: set[str] = field(default_factory=set)
    gone: set[str] = field(default_factory=set)


class OrphanController:
    def __init__(self, admin: Admin, serves: Callable[[str], bool], listen: Callable[[Pod], Awaitable[bool]]) -> None:
        """`serves` says, by a node's name, whether to take its requests. Orphans are given back in any case.

        `listen` says whether an orphan's replacements accept connections.
        """
        self.changed = asyncio.Event()
        """It is set when the answers may have changed."""
        self._admin, self._serves, self._listen = admin, serves, listen
        self._nodes = Informer[Node](admin.follow_requests, {})
        self._orphans = [Informer[Pod](partial(admin.follow_orphans, label), {}) for label in ORPHAN_LABELS]
        self._cases: dict[str, _Case] = defaultdict(_Case)

    @property
    def refusals(self) -> dict[str, Refusal]:
        cases = self._cases.items()
        return {answer_key(shutdown, uid): each for shutdown, case in cases for uid, each in case.refusals.items()}

    @property
    def replaced(self) -> frozenset[str]:
        return frozenset(answer_key(shutdown, uid) for shutdown, case in self._cases.items() for uid in case.replaced)

    async def run(self) -> None:
        informers: list[Informer[Any]] = [self._nodes, *self._orphans]
        with contextlib.ExitStack() as stack:
            for informer in informers:
                informer.restart()
                stack.callback(informer.stop)
            while True:
                changes = [informer.changed() for informer in informers]
                pause = await retry_forever(self._reconcile, lambda problem: log.debug(f"Hand-overs: {problem}"))
                await first_of(*(change.wait() for change in changes), timeout=pause)

    async def _reconcile(self) -> float:
        """Returns the seconds until it must look again. No watch tells of the replacements."""
        nodes = {node.name: node for node in self._nodes.items.values()}
        complain_once(nodes.values())
        for withdrawn in self._cases.keys() - {node.request.shutdown_id for node in nodes.values() if node.request}:
            del self._cases[withdrawn]
        requests = {name: request for name, node in nodes.items() if (request := self._request_of(node))}
        orphans = [pod for informer in self._orphans for pod in informer.items.values() if not pod.terminating]
        await all_of(
            *(self._serve(name, request) for name, request in requests.items() if self._serves(name)),
            *(self._give_back_if_due(pod) for pod in orphans if not self._is_wanted(pod, nodes.get(pod.node))),
        )
        self.changed.set()
        # No shutdown waits for an orphan to be given back.
        return timeouts.PAUSE if requests else timeouts.SETTLE if orphans else math.inf

    def _request_of(self, node: Node | None) -> HandOverRequest | None:
        request = node.standing_request if node else None
        return request if request and now() < self._cases[request.shutdown_id].first_seen + request.seconds else None

    def _is_wanted(self, orphan: Pod, node: Node | None) -> bool:
        request = self._request_of(node)
        return request is not None and orphan.uid in request.orphans

    async def _serve(self, node: str, request: HandOverRequest) -> None:
        case = self._cases[request.shutdown_id]
        if uids := {*request.orphans, *request.watched} - case.gone:
            pods = [pod for pod in await self._admin.pods_on(node) if pod.uid in uids and not pod.terminating]
            case.gone |= uids - {pod.uid for pod in pods}
            by_owner = defaultdict(list)
            for pod in pods:
                by_owner[pod.owner["uid"] if pod.owner else pod.uid].append(pod)
            await all_of(*(self._see_to(siblings, case, request) for siblings in by_owner.values()))

    async def _see_to(self, siblings: Sequence[Pod], case: _Case, request: HandOverRequest) -> None:
        replacements = await self._admin.replacements(siblings[0])
        # Each orphan needs a replacement of its own, on top of the pods that are ready elsewhere already.
        counted = max([replacements.ready, *(pod.replaced_by for pod in siblings if pod.is_orphan)])
        for pod in siblings:
            if pod.uid in request.orphans and pod.uid not in case.tried and not pod.is_orphan:
                counted += 1
                if refusal := await self._take(pod, replaced_by=counted):
                    case.refusals[pod.uid] = refusal
            elif pod.is_orphan and not replacements.wanted:  # No replacement will come, and its ReplicaSet ends it.
                await self._give_back(pod, is_replaced=True)
            else:
                self._answer(pod, replacements, case)
            case.tried.add(pod.uid)

    def _answer(self, pod: Pod, replacements: Replacements, case: _Case) -> None:
        is_replaced = pod.is_orphan and replacements.have_replaced(pod)
        case.replaced = case.replaced | {pod.uid} if is_replaced else case.replaced - {pod.uid}
        if is_replaced or (refusal := replacements.refusal) is None:
            case.stuck_since.pop(pod.uid, None)
        # The scheduler's first try may fail for a cause that is about to go.
        elif now() >= case.stuck_since.setdefault(pod.uid, now()) + timeouts.SETTLE:
            case.refusals.setdefault(pod.uid, refusal)

    async def _take(self, pod: Pod, replaced_by: int) -> Refusal | None:
        """A node may be mistaken, or run another release, so we check for ourselves that two of the pod may run."""
        try:
            deployment = await self._admin.deployment_of(pod) if pod.is_of_a_deployment else None
            if deployment is None:
                return Refusal(f"{pod.workload} isn't a Deployment, so its replacement can't start first")
            volumes = {claim: await self._admin.claimed_volume(claim) for claim in pod.claims}
            if reason := why_it_runs_alone(pod, volumes, deployment.rollout):
                return Refusal(f"it must run alone, since {reason}")
            await self._admin.patch_pod(pod, orphan_patch(pod, deployment, replaced_by))
        except ApiRefusedError as error:
            return Refusal(f"it can't be taken out of its ReplicaSet: {error}", has_failed=True)
        log.info(
            f"Took {pod} out of its ReplicaSet, since {pod.node} is going down", pod=pod.name, namespace=pod.namespace
        )
        return None

    async def _give_back_if_due(self, orphan: Pod) -> None:
        """Gives it back once it or its replacement is ready.

        Any sooner, and the ReplicaSet might delete the one that would have worked.
        """
        node = await self._admin.node(orphan.node)
        if self._is_wanted(orphan, node):  # Another server may have seen the request before we have.
            return
        with contextlib.suppress(ApiRefusedError):  # It mustn't hold up the others, and is tried again.
            replacements = await self._admin.replacements(orphan)
            # A pod on a node that has gone down still looks ready.
            is_back = node is not None and node.ready and not node.is_going_down
            are_ready = replacements.have_replaced(orphan) or (is_back and replacements.are_complete)
            is_replaced = are_ready and (not replacements.wanted or await self._listen(orphan))
            if is_replaced or (is_back and orphan.ready):
                await self._give_back(orphan, is_replaced=is_replaced)

    async def _give_back(self, orphan: Pod, *, is_replaced: bool) -> None:
        try:
            await self._admin.patch_pod(orphan, return_patch(orphan, is_replaced=is_replaced))
            log.info(f"Gave {orphan} back to its ReplicaSet", pod=orphan.name, namespace=orphan.namespace)
        except ApiRefusedError as error:
            log.debug(f"Can't give {orphan} back to its ReplicaSet: {error}")


class OfferKeeper:
    def __init__(self, api: OwnNode, admin: Admin, view: LiveView, orphans: OrphanController, boot_id: str) -> None:
        self._api, self._view, self._orphans, self._boot_id = api, view, orphans, boot_id
        self._webhooks = [Informer[Webhooks](partial(admin.follow_webhooks, kind), {}) for kind in WEBHOOK_KINDS]
        self._deployments = Informer[Deployment](admin.follow_deployments, {})
        self._budgets = Informer[Budget | None](admin.follow_budgets, {})

    async def run(self) -> None:
        informers = self._informers
        with contextlib.ExitStack() as stack:
            for informer in informers:
                informer.restart()
                stack.callback(informer.stop)
            while True:
                self._orphans.changed.clear()
                changes = [
                    self._orphans.changed,
                    self._view.own_node.changed(),
                    *(each.changed() for each in informers),
                ]
                await retry_forever(self._publish, lambda _: None)
                await first_of(*(change.wait() for change in changes))

    @property
    def _informers(self) -> list[Informer[Any]]:
        return [self._deployments, self._budgets, *self._webhooks]

    async def _publish(self) -> None:
        node = self._view.node
        if node and self._view.own_node.fresh and all(each.fresh for each in self._informers):
            webhooks = merged(each for informer in self._webhooks for each in informer.items.values())
            deployments = self._deployments.items.values()
            rollouts = {str(each): each.rollout for each in deployments if each.rollout != Rollout()}
            budgets = tuple(sorted(filter(None, self._budgets.items.values()), key=repr))
            offer = Offer(self._boot_id, webhooks, rollouts, self._orphans.refusals, self._orphans.replaced, budgets)
            if node.offer != offer:
                await self._api.patch_node(OFFER.patch(offer))


async def retract_offer(api: OwnNode, view: LiveView) -> None:
    if view.node and view.node.offer:
        with contextlib.suppress(ApiError):
            await api.patch_node(OFFER.patch(None))
