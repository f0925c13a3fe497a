"""All that the plan goes by, apart from the pods and the settings. What couldn't be learnt is None or empty."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from k3s_shutdownd.core.messages import Rollout, Rollouts
from k3s_shutdownd.core.nodes import Node
from k3s_shutdownd.core.placement import ClaimedVolume
from k3s_shutdownd.core.pods import Pod
from k3s_shutdownd.core.services import Service, Webhooks


@dataclass(frozen=True)
class Connections:
    """By the pods' uids."""

    pairs: frozenset[tuple[str, str]] = frozenset()
    """A client and its server."""
    api_clients: frozenset[str] = frozenset()
    are_known: bool = True
    needs: frozenset[tuple[str, str]] = frozenset()
    """Those of the pairs that a Service has brought together. A scraper, for one, goes to each pod's own address."""

    def __or__(self, other: "Connections") -> "Connections":
        pairs, api_clients = self.pairs | other.pairs, self.api_clients | other.api_clients
        return Connections(pairs, api_clients, other.are_known, self.needs | other.needs)


@dataclass(frozen=True)
class Facts:
    is_only_server: bool = False
    leads_controllers: bool = False
    """Endpoints stand still once k3s has stopped here: for an election, or for good."""
    can_orphan: bool = False
    """This node, or a server that offers it, may take a pod out of its ReplicaSet."""
    is_cluster_going_down: bool = False
    is_retiring: bool = False
    """The node leaves the cluster for good."""
    patience: float = 0
    """For how long `reboot` may wait, on top of the usual time."""
    obstacle: str | None = None
    """Why no pod can be evicted."""
    kept: Mapping[str, str] = field(default_factory=dict)
    """By uid, why a pod that was to be evicted has to stay."""
    handed_over: frozenset[str] = frozenset()
    """The uids of the pods whose hand-over we have asked for."""
    refused_by_budget: frozenset[str] = frozenset()
    """The uids of the pods whose eviction a disruption budget would refuse."""
    other_nodes: Sequence[Node] | None = None
    services: Sequence[Service] = ()
    """Those of this node's pods, and the API's."""
    are_services_known: bool = True
    webhooks: Webhooks | None = None
    volumes: Mapping[str, ClaimedVolume] = field(default_factory=dict)
    """By the claim's `namespace/name`."""
    empty_dirs_without_files: frozenset[tuple[str, str]] = frozenset()
    """Each as a pod's uid and a volume's name."""
    shared_mounts: Sequence[str] = ()
    """Where this node has mounted file systems that other nodes may have mounted too."""
    pinned_images: frozenset[str] | None = frozenset()
    """Every name of those that k3s has imported from its images directory. None if the runtime didn't say."""
    rollouts: Rollouts | None = None
    connections: Connections = field(default_factory=Connections)

    @cached_property
    def nodes_up(self) -> frozenset[str]:
        """The others that are ready, even if cordoned."""
        return frozenset(node.name for node in self.other_nodes or () if node.ready)

    @cached_property
    def nodes_in_service(self) -> Mapping[str, Node]:
        others = () if self.is_cluster_going_down else self.other_nodes or ()
        return {node.name: node for node in others if node.ready and not node.cordoned}

    def with_news(self, survey: "Facts") -> "Facts":
        """Where a later survey found out nothing, the earlier one stands."""
        return replace(
            self,
            is_only_server=survey.is_only_server,
            leads_controllers=survey.leads_controllers,
            can_orphan=survey.can_orphan,
            other_nodes=self.other_nodes if survey.other_nodes is None else survey.other_nodes,
            services=survey.services or self.services,
            are_services_known=survey.are_services_known or bool(self.services),
            webhooks=self.webhooks if survey.webhooks is None else survey.webhooks,
            volumes={**self.volumes, **survey.volumes},
            empty_dirs_without_files=survey.empty_dirs_without_files,
            shared_mounts=survey.shared_mounts,
            rollouts=self.rollouts if survey.rollouts is None else survey.rollouts,
        )

    def rollout_of(self, pod: Pod) -> Rollout | None:
        if self.rollouts is None or not pod.is_of_a_deployment:
            return None
        return self.rollouts.get(pod.workload, Rollout())

    def is_handed_over(self, pod: Pod) -> bool:
        """Or is being. An earlier process may have begun it."""
        return pod.is_orphan or pod.uid in self.handed_over

    def has_a_ready_twin(self, pod: Pod) -> bool:
        """On another node. A node may not list other nodes' pods, so this goes by the endpoints of its Services."""

        def has_one(service: Service) -> bool:
            elsewhere = (each for each in service.endpoints if each.ready and each.node in self.nodes_in_service)
            return any(each.name.startswith(pod.name_prefix) for each in elsewhere)

        return any(map(has_one, self.services_of(pod)))

    def services_of(self, pod: Pod) -> list[Service]:
        return [service for service in self.services if service.selects(pod)]

    def is_served_elsewhere(self, service: Service) -> bool:
        """An endpoint on a cordoned node doesn't count, since that node may be going down too."""
        return service.is_served_on(self.nodes_in_service)
