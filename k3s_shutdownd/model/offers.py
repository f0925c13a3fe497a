"""What a server's daemon tells the agents, on its own Node, because they may not look for themselves."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from k3s_shutdownd.model.annotations import annotation_patch, read_annotation
from k3s_shutdownd.model.pods import Json
from k3s_shutdownd.model.webhooks import Webhooks

OFFER_ANNOTATION = "k3s-shutdownd/offer"


@dataclass(frozen=True)
class Refusal:
    """Why a hand-over has ended early."""

    reason: str
    has_failed: bool = False
    """It was tried, and the replacement didn't come."""
    has_nowhere_to_go: bool = False


@dataclass(frozen=True)
class Offer:
    """It takes requests for hand-overs."""

    boot_id: str
    """It is void after that boot."""
    webhooks: Webhooks
    refusals: Mapping[str, Refusal] = field(default_factory=dict)
    """By `refusal_key`, for as long as the request stands."""


def refusal_key(shutdown_id: str, uid: str) -> str:
    return f"{shutdown_id}/{uid}"


def offer_among(annotations: Mapping[str, str]) -> Offer | None:
    def parse(fields: Json) -> Offer:
        return Offer(
            str(fields["bootId"]),
            {str(name): value is True for name, value in fields["webhooks"].items()},
            {key: Refusal(str(r["reason"]), r["failed"], r["nowhereToGo"]) for key, r in fields["refusals"].items()},
        )

    return read_annotation(annotations, OFFER_ANNOTATION, parse)


def offer_patch(offer: Offer | None) -> Json:
    if offer is None:
        return annotation_patch(OFFER_ANNOTATION, None)
    fields = {
        "bootId": offer.boot_id,
        "webhooks": offer.webhooks,
        "refusals": {
            key: {"reason": each.reason, "failed": each.has_failed, "nowhereToGo": each.has_nowhere_to_go}
            for key, each in offer.refusals.items()
        },
    }
    return annotation_patch(OFFER_ANNOTATION, fields)
