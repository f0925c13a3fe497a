"""Finding out what the plan goes by. Each question may go unanswered without spoiling the others."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.errors import ApiError, ApiUnavailableError, Error
from k3s_shutdownd.core.messages import Rollouts
from k3s_shutdownd.core.nodes import Node, etcd_without, offered_rollouts
from k3s_shutdownd.core.placement import ClaimedVolume
from k3s_shutdownd.core.pods import Pod
from k3s_shutdownd.core.services import Service, Webhooks, merged
from k3s_shutdownd.core.workloads import most_cautious
from k3s_shutdownd.host.deadline import Deadline
from k3s_shutdownd.host.waiting import all_of, now, retry_until
from k3s_shutdownd.node.machine import Machine
from k3s_shutdownd.plan.dependencies import connections_among
from k3s_shutdownd.plan.facts import Connections, Facts

T = TypeVar("T")

_AT_ONCE = 4


@dataclass
class Survey:
    machine: Machine
    deadline: Deadline
    unknowns: list[str] = field(default_factory=list)
    """What couldn't be found out, and why."""

    async def cluster(self, pods: Sequence[Pod]) -> Facts:
        (others, services, webhooks, leads), (volumes, empty_dirs, rollouts) = await asyncio.gather(
            asyncio.gather(self._other_nodes(), self._services(pods), self._webhooks(), self._leads_controllers()),
            asyncio.gather(self._volumes(pods), self.empty_dirs_without_files(pods), self._rollouts(pods)),
        )
        offers = [offer for node in others or () if (offer := node.standing_offer)]
        offered = offered_rollouts(others or ())
        accounts = offered if rollouts is None else [rollouts, *offered]
        return Facts(
            is_only_server=self.machine.is_only_server,
            leads_controllers=leads,
            can_orphan=self.machine.admin is not None or bool(offered),
            other_nodes=others,
            services=services or (),
            are_services_known=services is not None,
            webhooks=merged(offer.webhooks for offer in offers) if webhooks is None and offers else webhooks,
            volumes=volumes,
            empty_dirs_without_files=empty_dirs,
            shared_mounts=[mount.path for mount in self.machine.mounts.table() if mount.may_be_shared],
            rollouts=most_cautious(accounts) if accounts else None,
        )

    async def connections(self, pods: Sequence[Pod], services: Sequence[Service]) -> Connections:
        uids = {pod.uid for pod in pods}
        sockets = await self._ask("the pods' connections", lambda: self.machine.processes.sockets(uids))
        return Connections(are_known=False) if sockets is None else connections_among(pods, sockets, services)

    async def empty_dirs_without_files(self, pods: Sequence[Pod]) -> frozenset[tuple[str, str]]:
        look = partial(self.machine.volumes.empty_dirs_without_files, pods)
        return await self._briefly()._ask("the contents of the emptyDirs", look) or frozenset()

    async def pinned_images(self) -> frozenset[str] | None:
        return await self._briefly()._ask("the imported images", self.machine.cri.pinned_images)

    async def spent_jobs(self, pods: Sequence[Pod]) -> list[Pod]:
        """Those whose Job has no retry left. Only a server can tell."""
        if (admin := self.machine.admin) is None:
            return []
        jobs = [pod for pod in pods if pod.controller == "Job"]
        return [pod for pod in jobs if await self._ask(f"the retries of {pod}", partial(admin.is_last_try, pod))]

    async def server_count(self) -> int:
        await self._ask("the API servers", self.machine.api.learn_servers)
        return len(self.machine.api.servers)

    async def own_node(self) -> Node | None:
        return await self._ask("this node's own marks", self.machine.api.node)

    async def refusals(self, pods: Sequence[Pod]) -> dict[str, ApiError]:
        """Of a dry-run eviction, by the pod's uid."""
        found: dict[str, ApiError] = {pod.uid: ApiError("no answer in time") for pod in pods}
        limit = asyncio.Semaphore(_AT_ONCE)

        async def rehearse(pod: Pod) -> None:
            eviction = partial(self.machine.api.evict, pod, max(1, pod.grace), dry_run=True)
            async with limit:
                try:
                    await retry_until(now() + self.deadline.left, eviction, ApiUnavailableError)
                    del found[pod.uid]
                except ApiError as error:
                    found[pod.uid] = error

        await self.deadline.allows(all_of(*map(rehearse, pods)))
        return found

    async def _leads_controllers(self) -> bool:
        admin = self.machine.admin
        if admin is None or self.machine.is_only_server:
            return self.machine.is_only_server or self.machine.installation.runs_api
        return await self._ask("the controllers' leaders", admin.leads_controllers) is not False

    async def _other_nodes(self) -> list[Node] | None:
        if (proxy := self.machine.proxy) is None:
            self.unknowns.append("the other nodes and the Services are unknown (k3s wrote no kubeproxy.kubeconfig)")
            return None
        if (nodes := await self._ask("the other nodes", proxy.nodes)) is None:
            return None
        name = self.machine.installation.node_name or ""
        self.machine.holds_quorum = not etcd_without(nodes, name).has_quorum
        return [node for node in nodes if node.name != name]

    async def _services(self, pods: Sequence[Pod]) -> list[Service] | None:
        proxy = self.machine.proxy
        return await self._ask("the Services", lambda: proxy.services(pods)) if proxy else None

    async def _webhooks(self) -> Webhooks | None:
        return await self._ask("the admission webhooks", self.machine.admin.webhooks) if self.machine.admin else None

    async def _volumes(self, pods: Sequence[Pod]) -> dict[str, ClaimedVolume]:
        limit = asyncio.Semaphore(_AT_ONCE)

        async def volume(claim: str) -> ClaimedVolume | None:
            async with limit:
                return await self._ask(f"the limits of volume {claim}", lambda: self.machine.api.claimed_volume(claim))

        claims = sorted({claim for pod in pods if not pod.finished for claim in pod.claims})
        found = await asyncio.gather(*map(volume, claims))
        return {claim: each for claim, each in zip(claims, found, strict=True) if each}

    async def _rollouts(self, pods: Sequence[Pod]) -> Rollouts | None:
        if (admin := self.machine.admin) is None:
            return None
        limit = asyncio.Semaphore(_AT_ONCE)

        async def of(namespace: str) -> Rollouts:
            async with limit:
                return {str(each): each.rollout for each in await admin.deployments(namespace)}

        async def of_all() -> Rollouts:
            found = await asyncio.gather(*map(of, {pod.namespace for pod in pods if pod.is_of_a_deployment}))
            return {name: rollout for each in found for name, rollout in each.items()}

        return await self._ask("the Deployments' strategies and replicas", of_all)

    def _briefly(self) -> "Survey":
        """For a question to this machine, where a stuck disk or runtime mustn't use up the API's time."""
        return replace(self, deadline=self.deadline.within(timeouts.LOOKUP))

    async def _ask(self, about: str, question: Callable[[], Awaitable[T]]) -> T | None:
        answer = asyncio.ensure_future(retry_until(now() + self.deadline.left, question, ApiUnavailableError))
        try:
            if await self.deadline.allows(answer):
                return answer.result()
            raise ApiError("no answer in time")
        except Error as error:
            self.unknowns.append(f"{about} are unknown ({error})")
            return None
