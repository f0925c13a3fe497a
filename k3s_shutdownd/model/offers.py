"""What a server's daemon tells the agents, on its own Node, because they may not look for themselves."""

import json
from collections.abc import Mapping
from dataclasses import dataclass

from k3s_shutdownd.model.pods import Json
from k3s_shutdownd.model.webhooks import Webhooks

OFFER_ANNOTATION = "k3s-shutdownd/offer"


@dataclass(frozen=True)
class Offer:
    boot_id: str
    """It is void after that boot."""
    webhooks: Webhooks


def offer_among(annotations: Mapping[str, str]) -> Offer | None:
    try:
        fields = json.loads(annotations[OFFER_ANNOTATION])
        return Offer(str(fields["bootId"]), {str(name): value is True for name, value in fields["webhooks"].items()})
    except (ValueError, KeyError, TypeError, AttributeError):
        return None


def offer_patch(offer: Offer | None) -> Json:
    text = offer and json.dumps({"formatVersion": 1, "bootId": offer.boot_id, "webhooks": offer.webhooks})
    return {"metadata": {"annotations": {OFFER_ANNOTATION: text}}}
