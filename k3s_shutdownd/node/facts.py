"""This module gathers the facts. `plan`, `check`, `observeOnly` and a shutdown all do it with `FactFinder.gather`."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.config import Config
from k3s_shutdownd.core.errors import ApiError, ApiUnavailableError, Error
from k3s_shutdownd.core.installation import Installation
from k3s_shutdownd.core.messages import Rollouts
from k3s_shutdownd.core.nodes import (
    CONTROL_PLANE_LABEL,
    TUNNEL_LABEL,
    Node,
    etcd_without,
    longest_announcement,
    offered_budgets,
    offered_rollouts,
)
from k3s_shutdownd.core.placement import ClaimedVolume
from k3s_shutdownd.core.pods import Pod
from k3s_shutdownd.core.processes import Socket
from k3s_shutdownd.core.services import Service, Webhooks, merged
from k3s_shutdownd.core.workloads import most_cautious
from k3s_shutdownd.host.deadline import Deadline
from k3s_shutdownd.host.systemd import UnitState
from k3s_shutdownd.host.waiting import all_of, first_of, now, retry_until
from k3s_shutdownd.k3s.releases import runs_on_after_term
from k3s_shutdownd.node.interfaces import Admin, Api, Mounts, Processes, Proxy, Systemd, Volumes
from k3s_shutdownd.node.inventory import Inventory, PodFinder
from k3s_shutdownd.plan import timing
from k3s_shutdownd.plan.budgets import budget_may_change_the_action, explain_refusal
from k3s_shutdownd.plan.facts import Connections, Facts
from k3s_shutdownd.plan.infrastructure import may_proxy_services
from k3s_shutdownd.plan.order import connections_among
from k3s_shutdownd.plan.timing import Timetable
from k3s_shutdownd.store.paths import Paths
from k3s_shutdownd.store.run_files import standing_announcer

T = TypeVar("T")

_AT_ONCE = 4
"""A connection for every question would cost more in handshakes than it saves."""


@dataclass(frozen=True)
class Questions:
    """Each question may go unanswered without spoiling the others."""

    deadline: Deadline
    unknowns: list[str] = field(default_factory=list)

    def briefly(self) -> "Questions":
        """Use it for a question to this machine, where a stuck disk or runtime mustn't use up the API's time."""
        return replace(self, deadline=self.deadline.within(timeouts.LOOKUP))

    async def ask(self, about: str, question: Callable[[], Awaitable[T]]) -> T | None:
        try:
            if not self.deadline.has_passed:  # Even a question that is given up at once costs a connection.
                answer = asyncio.ensure_future(retry_until(now() + self.deadline.left, question, ApiUnavailableError))
                if await self.deadline.allows(answer):
                    return answer.result()
            raise ApiError("no answer in time")
        except Error as error:
            self.unknowns.append(f"{about} are unknown ({error})")
            return None


@dataclass(frozen=True)
class Occasion:
    """This says what kind of shutdown is being planned."""

    is_cluster_going_down: bool = False
    is_a_power_off: bool = True
    """If it isn't, it is a drain, which another node's word that all are going down doesn't cover."""
    is_retiring: bool = False


@dataclass(frozen=True)
class FactFinder:
    installation: Installation
    paths: Paths
    api: Api
    admin: Admin | None
    proxy: Proxy | None
    pods: PodFinder
    mounts: Mounts
    volumes: Volumes
    systemd: Systemd

    def at_hand(self, occasion: Occasion) -> Facts:
        """Returns what is known without asking anyone."""
        found = self.installation
        announcer = standing_announcer(self.paths, now()) if occasion.is_a_power_off else None
        return Facts(
            is_only_server=found.runs_api and len(self.api.servers) <= 1,
            leads_controllers=found.runs_api,
            is_server=found.is_server,
            has_embedded_runtime=found.has_embedded_containerd,
            is_cluster_going_down=occasion.is_cluster_going_down or announcer is not None,
            announced_by=announcer,
            is_retiring=occasion.is_retiring,
            api_answers=False,
        )

    async def gather(
        self,
        occasion: Occasion,
        pods: Sequence[Pod],
        inventory: Awaitable[Inventory],
        api_is_lost: asyncio.Event,
        *,
        for_api: Deadline,
        for_machine: Deadline,
    ) -> Facts:
        """`pods` are as the API lists them. Questions to the API are given up once `api_is_lost` is set."""
        to_api = Questions(for_api)
        cluster, found, kubelet_runs = await asyncio.gather(
            _unless(api_is_lost, lambda: self._ask_cluster(to_api, occasion, pods)),
            inventory,
            self._kubelet_runs(_of_this_machine(for_machine, to_api)),
        )
        facts = replace(
            cluster or self.at_hand(occasion),
            kubelet_runs=kubelet_runs,
            runtime_lists_all=found.is_complete,
            proxy_stops_with_k3s=not any(map(may_proxy_services, found.running)),
        )

        # These go by the answers so far.
        questions = _of_this_machine(for_machine, to_api)
        in_doubt = [pod for pod in found.pods if facts.api_answers and budget_may_change_the_action(pod, facts)]
        connections, images, refusals = await asyncio.gather(
            self._connections(questions, found, facts.services),
            self._pinned_images(questions, facts),
            self.rehearse_evictions(in_doubt, questions.deadline),
        )
        complaints = filter(None, (node.complaint for node in facts.other_nodes or ()))
        return replace(
            facts,
            connections=connections,
            pinned_images=images,
            # A PDB that hasn't answered may refuse, and the plan for a refusal does no harm.
            refused_by_budget=frozenset(refusals),
            unknowns=[*to_api.unknowns, *complaints],
        )

    async def empty_dirs_without_files(self, questions: Questions, pods: Sequence[Pod]) -> frozenset[tuple[str, str]]:
        look = partial(self.volumes.empty_dirs_without_files, pods)
        return await questions.briefly().ask("the contents of the emptyDirs", look) or frozenset()

    async def rehearse_evictions(self, pods: Sequence[Pod], deadline: Deadline) -> dict[str, ApiError]:
        """Returns the refusals of their dry runs, by the pod's uid."""
        found: dict[str, ApiError] = {pod.uid: ApiError("no answer in time") for pod in pods}
        limit = asyncio.Semaphore(_AT_ONCE)

        async def rehearse(pod: Pod) -> None:
            eviction = partial(self.api.evict, pod, max(1, pod.grace), dry_run=True)
            async with limit:
                try:
                    await retry_until(now() + deadline.left, eviction, ApiUnavailableError)
                    del found[pod.uid]
                except ApiError as error:
                    found[pod.uid] = error

        if not deadline.has_passed:
            await deadline.allows(all_of(*map(rehearse, pods)))
        return found

    async def explain(self, pod: Pod, refusal: ApiError) -> str:
        """Says why the pod's PDB refuses, as far as the other pods of its workload show that."""
        questions = Questions(Deadline.of(Timetable(Config(), trigger=now()))).briefly()
        listed = await questions.ask("siblings", partial(self.proxy.pods_in, pod.namespace)) if self.proxy else None
        return explain_refusal(pod, refusal, listed or [pod])

    async def _ask_cluster(self, questions: Questions, occasion: Occasion, pods: Sequence[Pod]) -> Facts:
        (nodes, services, webhooks, (are_servers_known, leads)), (volumes, empty_dirs, rollouts) = await asyncio.gather(
            asyncio.gather(
                self._nodes(questions),
                self._services(questions, pods),
                self._webhooks(questions),
                self._learn_servers_and_leader(questions),
            ),
            asyncio.gather(
                self._volumes(questions, pods),
                self.empty_dirs_without_files(questions, pods),
                self._rollouts(questions, pods),
            ),
        )
        facts, name = self.at_hand(occasion), self.installation.node_name or ""
        others = None if nodes is None else [node for node in nodes if node.name != name]
        own = next((node for node in nodes or () if node.name == name), Node(name))
        peers = [node for node in others or () if node.ready and CONTROL_PLANE_LABEL in node.labels]
        sees_another_server = bool(peers) and not are_servers_known
        holds_quorum = self.installation.is_etcd_only and bool(nodes) and not etcd_without(nodes or (), name).has_quorum
        _, announcer = longest_announcement(others or () if occasion.is_a_power_off else (), time.time())
        offers = [offer for node in others or () if (offer := node.standing_offer)]
        offered = offered_rollouts(others or ())
        accounts = offered if rollouts is None else [rollouts, *offered]
        return replace(
            facts,
            api_answers=True,
            is_only_server=(facts.is_only_server and not sees_another_server) or holds_quorum,
            are_servers_known=are_servers_known,
            has_tunnel=TUNNEL_LABEL in own.labels,
            k3s_runs_on=runs_on_after_term(own.kubelet_version),
            leads_controllers=leads or holds_quorum,
            is_cluster_going_down=facts.is_cluster_going_down or announcer is not None,
            announced_by=facts.announced_by or announcer,
            can_orphan=self.admin is not None or bool(offered),
            other_nodes=others,
            services=services or (),
            services_at_start=services or (),
            are_services_known=services is not None,
            webhooks=merged(offer.webhooks for offer in offers) if webhooks is None and offers else webhooks,
            volumes=volumes,
            empty_dirs_without_files=empty_dirs,
            shared_mounts=[mount.path for mount in self.mounts.table() if mount.may_be_shared],
            rollouts=most_cautious(accounts) if accounts else None,
            budgets=offered_budgets(nodes or (), name),
        )

    async def _learn_servers_and_leader(self, questions: Questions) -> tuple[bool, bool]:
        """Returns whether the servers could be listed, and whether the controllers in charge may run here."""
        api, proxy = self.api, self.proxy
        listed = await questions.ask("the API servers", partial(proxy.api_servers, api.servers)) if proxy else None
        api.servers = listed or api.servers
        leads = self.installation.runs_api
        if self.admin and len(api.servers) > 1:
            leads = await questions.ask("the controllers' leaders", self.admin.leads_controllers) is not False
        return listed is not None, leads

    async def _nodes(self, questions: Questions) -> list[Node] | None:
        if self.proxy is None:
            questions.unknowns.append(
                "the other nodes and the Services are unknown (k3s wrote no kubeproxy.kubeconfig)"
            )
            return None
        return await questions.ask("the other nodes", self.proxy.nodes)

    async def _services(self, questions: Questions, pods: Sequence[Pod]) -> list[Service] | None:
        return await questions.ask("the Services", partial(self.proxy.services, pods)) if self.proxy else None

    async def _webhooks(self, questions: Questions) -> Webhooks | None:
        return await questions.ask("the admission webhooks", self.admin.webhooks) if self.admin else None

    async def _volumes(self, questions: Questions, pods: Sequence[Pod]) -> dict[str, ClaimedVolume]:
        limit = asyncio.Semaphore(_AT_ONCE)

        async def volume(claim: str) -> ClaimedVolume | None:
            async with limit:
                return await questions.ask(f"the limits of volume {claim}", partial(self.api.claimed_volume, claim))

        claims = sorted({claim for pod in pods if not pod.finished for claim in pod.claims})
        found = await asyncio.gather(*map(volume, claims))
        return {claim: each for claim, each in zip(claims, found, strict=True) if each}

    async def _rollouts(self, questions: Questions, pods: Sequence[Pod]) -> Rollouts | None:
        if (admin := self.admin) is None:
            return None
        limit = asyncio.Semaphore(_AT_ONCE)

        async def of(namespace: str) -> Rollouts:
            async with limit:
                return {str(each): each.rollout for each in await admin.deployments(namespace)}

        async def of_all() -> Rollouts:
            found = await asyncio.gather(*map(of, {pod.namespace for pod in pods if pod.is_of_a_deployment}))
            return {name: rollout for each in found for name, rollout in each.items()}

        return await questions.ask("the Deployments' strategies and replicas", of_all)

    async def _kubelet_runs(self, questions: Questions) -> bool:
        look = partial(state_of_k3s, self.installation, self.systemd, self.pods.processes)
        state = await questions.ask(f"the state and the processes of {self.installation.unit}", look)
        return state is not None and state.active

    async def _connections(self, questions: Questions, found: Inventory, services: Sequence[Service]) -> Connections:
        pods, processes = found.running, self.pods.processes

        async def look() -> dict[str, list[Socket]]:
            return await processes.sockets({pod.uid for pod in pods}, await processes.scan())

        sockets = await questions.ask("the pods' connections", look)
        return Connections(are_known=False) if sockets is None else connections_among(pods, sockets, services)

    async def _pinned_images(self, questions: Questions, facts: Facts) -> frozenset[str] | None:
        """The imported images matter only to a pod that might start on another node."""
        if not facts.other_nodes:
            return frozenset()
        return await questions.ask("the imported images", self.pods.cri.pinned_images)


async def state_of_k3s(installation: Installation, systemd: Systemd, processes: Processes) -> UnitState:
    """systemd takes seconds to answer on a starved node, so it is asked only if the k3s that we found has gone."""
    if (main := installation.main_process) and processes.is_alive(main):
        return UnitState("active", main.pid)
    return await systemd.unit_state(installation.unit)


def _of_this_machine(deadline: Deadline, others: Questions) -> Questions:
    return Questions(deadline.portion(timing.for_others).until(Timetable.facts_end), others.unknowns).briefly()


async def _unless(interrupted: asyncio.Event, work: Callable[[], Awaitable[T]]) -> T | None:
    if interrupted.is_set():
        return None
    result = asyncio.ensure_future(work())
    return result.result() if await first_of(result, interrupted.wait()) == 0 else None
