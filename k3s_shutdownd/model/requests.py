"""A node's request for hand-overs, on its own Node. Only an administrator may change a pod's labels."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from k3s_shutdownd.model.durations import LONGEST
from k3s_shutdownd.model.pods import Json

REQUEST_ANNOTATION = "k3s-shutdownd/hand-over-request"
REQUEST_LABEL = "k3s-shutdownd/hand-over-requested"
"""So that a server's daemon needs to watch no other node."""


@dataclass(frozen=True)
class HandOverRequest:
    shutdown_id: str
    seconds: float
    """It lapses after that long, by the clock of whoever reads it."""
    orphans: Sequence[str] = ()
    """The uids of the pods to take out of their ReplicaSets."""
    watched: Sequence[str] = ()
    """The uids of those that only want to hear if no replacement can come."""


def request_among(annotations: Mapping[str, str]) -> HandOverRequest | None:
    try:
        fields = json.loads(annotations[REQUEST_ANNOTATION])
        orphans, watched = ([str(uid) for uid in fields[key]] for key in ("orphans", "watched"))
        return HandOverRequest(str(fields["shutdownId"]), min(LONGEST, int(fields["seconds"])), orphans, watched)
    except (ValueError, KeyError, TypeError, OverflowError):
        return None


def request_patch(request: HandOverRequest | None) -> Json:
    fields = request and {
        "formatVersion": 1,
        "shutdownId": request.shutdown_id,
        "seconds": round(request.seconds),
        "orphans": request.orphans,
        "watched": request.watched,
    }
    annotations = {REQUEST_ANNOTATION: fields and json.dumps(fields)}
    return {"metadata": {"labels": {REQUEST_LABEL: request and "true"}, "annotations": annotations}}
