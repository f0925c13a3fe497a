"""What a server's daemon tells the agents, on its own Node, because they may not look for themselves."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from k3s_shutdownd.model.annotations import annotation_patch, read_annotation
from k3s_shutdownd.model.pods import Json
from k3s_shutdownd.model.rollouts import Rollout, Rollouts
from k3s_shutdownd.model.webhooks import Webhooks

OFFER_ANNOTATION = "k3s-shutdownd/offer"


@dataclass(frozen=True)
class Refusal:
    """Why a hand-over has ended early."""

    reason: str
    has_failed: bool = False
    """It was tried, and the replacement didn't come."""


@dataclass(frozen=True)
class Offer:
    """It takes requests for hand-overs."""

    boot_id: str
    """It is void after that boot."""
    webhooks: Webhooks
    rollouts: Rollouts | None = None
    """None in the offer of a release that would start a second pod without asking whether it must run alone."""
    refusals: Mapping[str, Refusal] = field(default_factory=dict)
    """By `answer_key`, for as long as the request stands."""
    replaced: frozenset[str] = frozenset()
    """The `answer_key` of each orphan whose replacement is ready now."""


def answer_key(shutdown_id: str, uid: str) -> str:
    return f"{shutdown_id}/{uid}"


def offer_among(annotations: Mapping[str, str]) -> Offer | None:
    def parse(fields: Json) -> Offer:
        return Offer(
            str(fields["bootId"]),
            {str(name): value is True for name, value in fields["webhooks"].items()},
            _rollouts_from(fields["deployments"]) if "deployments" in fields else None,
            {key: Refusal(str(each["reason"]), each["failed"]) for key, each in fields["refusals"].items()},
            frozenset(map(str, fields.get("replaced", ()))),
        )

    return read_annotation(annotations, OFFER_ANNOTATION, parse)


def offer_patch(offer: Offer | None) -> Json:
    if offer is None:
        return annotation_patch(OFFER_ANNOTATION, None)
    rollouts = offer.rollouts or {}
    fields = {
        "bootId": offer.boot_id,
        "webhooks": offer.webhooks,
        "deployments": {
            "noSurge": sorted(name for name, each in rollouts.items() if not each.allows_surge),
            "severalReplicas": sorted(name for name, each in rollouts.items() if each.has_several_replicas),
        },
        # Format 1 has `nowhereToGo`: the pod is not to be evicted. That holds after every refusal.
        "refusals": {
            key: {"reason": each.reason, "failed": each.has_failed, "nowhereToGo": True}
            for key, each in offer.refusals.items()
        },
        "replaced": sorted(offer.replaced),
    }
    return annotation_patch(OFFER_ANNOTATION, fields)


def _rollouts_from(fields: Json) -> Rollouts:
    no_surge, several = set(fields["noSurge"]), set(fields["severalReplicas"])
    return {name: Rollout(name not in no_surge, name in several) for name in no_surge | several}
