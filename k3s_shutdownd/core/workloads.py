"""A server can read this of a pod's controller: how a Deployment may be rolled out, and how its replacements fare."""

from collections.abc import Sequence
from dataclasses import dataclass

from k3s_shutdownd.core.messages import Refusal, Rollout, Rollouts
from k3s_shutdownd.core.pods import Pod


def most_cautious(accounts: Sequence[Rollouts]) -> Rollouts:
    """Where servers disagree, or a Deployment changes during a drain, only what all accounts allow is evidence."""

    def of(name: str) -> Rollout:
        told = [account.get(name, Rollout()) for account in accounts]
        return Rollout(all(each.allows_surge for each in told), all(each.has_several_replicas for each in told))

    return {name: of(name) for account in accounts for name in account}


@dataclass(frozen=True)
class Deployment:
    namespace: str
    name: str
    uid: str
    rollout: Rollout

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


@dataclass(frozen=True)
class Replacements:
    """This counts the other pods of a pod's controller. Those on its own node are counted apart."""

    ready: int = 0
    """These have been ready for at least the controller's `minReadySeconds`."""
    starting: int = 0
    obstacle: Refusal | None = None
    wanted: int = 1
    """This is the controller's number of replicas. It is 0 if the controller has gone."""
    ready_here: int = 0
    """These are ready on the pod's own node. They count only once that is back."""

    @property
    def refusal(self) -> Refusal | None:
        return None if self.starting else self.obstacle

    def have_replaced(self, orphan: Pod) -> bool:
        return self.ready >= min(orphan.replaced_by, self.wanted)

    @property
    def are_complete(self) -> bool:
        return self.ready + self.ready_here >= self.wanted
