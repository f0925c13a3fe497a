"""The facts are all that the plan goes by, apart from the pods and the settings.

What couldn't be learnt is None or empty.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from k3s_shutdownd.core.messages import Budget, Rollout, Rollouts
from k3s_shutdownd.core.nodes import Node
from k3s_shutdownd.core.placement import ClaimedVolume
from k3s_shutdownd.core.pods import Pod
from k3s_shutdownd.core.services import Service, Webhooks
from k3s_shutdownd.plan.pod_plan import PodPlan
from k3s_shutdownd.plan.timing import Timetable


@dataclass(frozen=True)
class Connections:
    """Pods are named here by their uids."""

    pairs: frozenset[tuple[str, str]] = frozenset()
    """Each pair is a client and the pod that it is connected to."""
    api_clients: frozenset[str] = frozenset()
    are_known: bool = True
    needs: frozenset[tuple[str, str]] = frozenset()
    """A Service has brought these pairs together. A scraper, for one, goes to each pod's own address."""

    def __or__(self, other: "Connections") -> "Connections":
        pairs, api_clients = self.pairs | other.pairs, self.api_clients | other.api_clients
        return Connections(pairs, api_clients, other.are_known, self.needs | other.needs)


@dataclass(frozen=True)
class Facts:
    # These say what stops with k3s on this node. kubelet always does.
    is_only_server: bool = False
    """The API stops with k3s here, be it as the only server or as the member without which etcd has no quorum."""
    leads_controllers: bool = False
    """The controllers stop with k3s here. Endpoints then stand still, for an election or for good."""
    is_server: bool = False
    has_embedded_runtime: bool = True
    proxy_stops_with_k3s: bool = True
    """The proxy's rules then stand still, so pods here go on reaching a pod that is marked not ready afterwards."""
    has_tunnel: bool = False
    """The API server reaches a webhook on this node through k3s."""
    k3s_runs_on: bool = False
    """After its TERM, flannel and kubelet last until the datastore has stopped."""

    # These say what kind of shutdown it is.
    is_cluster_going_down: bool = False
    announced_by: str | None = None
    """This other node has said so."""
    is_retiring: bool = False
    """The node leaves the cluster for good."""
    timetable: Timetable | None = None
    now: float = 0
    """This time is on the timetable's clock."""

    # An eviction needs these.
    api_answers: bool = True
    """The API did answer when the facts were gathered. Without it, most of those about the cluster are missing."""
    kubelet_runs: bool = True
    is_cordoned: bool = True
    runtime_lists_all: bool = True
    """Every container that runs is accounted for."""
    can_orphan: bool = False
    """This node, or a server that offers it, may take a pod out of its ReplicaSet."""

    # These describe the cluster.
    other_nodes: Sequence[Node] | None = None
    are_servers_known: bool = True
    """If they aren't, they are counted by their Nodes, which misses one that runs no agent."""
    services: Sequence[Service] = ()
    """These are the Services of this node's pods, and the API's."""
    are_services_known: bool = True
    webhooks: Webhooks | None = None
    volumes: Mapping[str, ClaimedVolume] = field(default_factory=dict)
    """The keys are the claims' `namespace/name`."""
    rollouts: Rollouts | None = None
    budgets: Sequence[Budget] | None = None
    """These PDBs wouldn't let all of their pods go at once."""
    refused_by_budget: frozenset[str] = frozenset()
    """A dry run has shown the eviction of the pods with these uids to be refused, or hasn't shown it to be allowed."""

    # These describe this machine.
    empty_dirs_without_files: frozenset[tuple[str, str]] = frozenset()
    """Each is given as a pod's uid and a volume's name."""
    shared_mounts: Sequence[str] = ()
    """At these paths, this node has mounted file systems that other nodes may have mounted too."""
    pinned_images: frozenset[str] | None = frozenset()
    """These are all the names of the images that k3s has imported from its images directory.

    It is None if the runtime didn't say.
    """
    connections: Connections = field(default_factory=Connections)

    unknowns: Sequence[str] = ()
    """Each sentence names a thing that couldn't be found out, and the cause."""

    # These say what has happened since the shutdown began. Pods are named by their uids.
    services_at_start: Sequence[Service] = ()
    evicted: Mapping[str, PodPlan] = field(default_factory=dict)
    """The pods that we have evicted keep these plans."""
    handed_over: frozenset[str] = frozenset()
    """We have asked for these pods' hand-overs."""
    held_by_budget: frozenset[str] = frozenset()
    """These pods' evictions have been tried, and refused."""
    kept: Mapping[str, str] = field(default_factory=dict)
    """This says why a pod that was to be evicted has to stay."""
    obstacle: str | None = None
    """This says why the evictions have ended."""

    @cached_property
    def nodes_up(self) -> frozenset[str]:
        """Returns the other nodes that are ready, even if they are cordoned."""
        return frozenset(node.name for node in self.other_nodes or () if node.ready)

    @cached_property
    def nodes_in_service(self) -> Mapping[str, Node]:
        others = () if self.is_cluster_going_down else self.other_nodes or ()
        return {node.name: node for node in others if node.ready and not node.cordoned}

    def with_news(self, news: "Facts") -> "Facts":
        """Takes in facts that were gathered again. Where that found out nothing, what was known stands."""
        here = replace(
            self,
            kubelet_runs=news.kubelet_runs,
            proxy_stops_with_k3s=news.proxy_stops_with_k3s,
            # A client that has been signalled may have hung up, and still have its last write to make.
            connections=self.connections | news.connections,
            unknowns=news.unknowns,
            is_cluster_going_down=self.is_cluster_going_down or news.is_cluster_going_down,
            announced_by=self.announced_by or news.announced_by,
        )
        if not news.api_answers:
            return here
        return replace(
            here,
            api_answers=True,
            is_only_server=news.is_only_server,
            leads_controllers=news.leads_controllers,
            has_tunnel=self.has_tunnel or news.has_tunnel,
            k3s_runs_on=self.k3s_runs_on or news.k3s_runs_on,
            can_orphan=news.can_orphan,
            other_nodes=self.other_nodes if news.other_nodes is None else news.other_nodes,
            services=news.services or self.services,
            services_at_start=news.services or self.services,
            are_services_known=news.are_services_known or bool(self.services),
            webhooks=self.webhooks if news.webhooks is None else news.webhooks,
            volumes={**self.volumes, **news.volumes},
            rollouts=self.rollouts if news.rollouts is None else news.rollouts,
            budgets=self.budgets if news.budgets is None else news.budgets,
            refused_by_budget=news.refused_by_budget,
            empty_dirs_without_files=news.empty_dirs_without_files,
            shared_mounts=news.shared_mounts,
            pinned_images=news.pinned_images,
        )

    def rollout_of(self, pod: Pod) -> Rollout | None:
        if self.rollouts is None or not pod.is_of_a_deployment:
            return None
        return self.rollouts.get(pod.workload, Rollout())

    def is_handed_over(self, pod: Pod) -> bool:
        """It is also true while the hand-over is under way. An earlier process may have begun it."""
        return pod.is_orphan or pod.uid in self.handed_over

    def has_a_ready_twin(self, pod: Pod) -> bool:
        """Says whether another node has a ready pod of the same workload.

        A node may not list other nodes' pods, so this goes by the endpoints of its Services.
        """

        def has_one(service: Service) -> bool:
            elsewhere = (each for each in service.endpoints if each.ready and each.node in self.nodes_in_service)
            return any(each.name.startswith(pod.name_prefix) for each in elsewhere)

        return any(map(has_one, self.services_of(pod)))

    def services_of(self, pod: Pod) -> list[Service]:
        return [service for service in self.services if service.selects(pod)]

    def is_served_elsewhere(self, service: Service) -> bool:
        """An endpoint on a cordoned node doesn't count, since that node may be going down too."""
        return service.is_served_on(self.nodes_in_service)

    def is_covered_elsewhere(self, pod: Pod) -> bool:
        """The pod has Services, and another node serves each of them."""
        services = self.services_of(pod)
        return bool(services) and all(map(self.is_served_elsewhere, services))
