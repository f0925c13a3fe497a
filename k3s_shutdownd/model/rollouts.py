"""What a Deployment's spec says of how its pods may be replaced. Only a server can read it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from k3s_shutdownd.model.pods import Json


@dataclass(frozen=True)
class Rollout:
    """The defaults are those that Kubernetes fills in."""

    allows_surge: bool = True
    has_several_replicas: bool = False


Rollouts = Mapping[str, Rollout]
"""By the Deployment's `namespace/name`. One that has the defaults may be left out."""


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


def deployment_from_api(thing: Json) -> Deployment:
    metadata, spec = thing["metadata"], thing["spec"]
    # `Recreate` has no such key.
    surge = spec.get("strategy", {}).get("rollingUpdate", {}).get("maxSurge", 0)
    rollout = Rollout(int(str(surge).removesuffix("%")) > 0, spec.get("replicas", 1) > 1)
    return Deployment(metadata["namespace"], metadata["name"], metadata["uid"], rollout)
