"""A node's request for hand-overs, on its own Node. Only an administrator may change a pod's labels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from k3s_shutdownd.model.annotations import annotation_patch, read_annotation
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
    def parse(fields: Json) -> HandOverRequest:
        orphans, watched = ([str(uid) for uid in fields[key]] for key in ("orphans", "watched"))
        return HandOverRequest(str(fields["shutdownId"]), min(LONGEST, int(fields["seconds"])), orphans, watched)

    return read_annotation(annotations, REQUEST_ANNOTATION, parse)


def request_patch(request: HandOverRequest | None) -> Json:
    if request is None:
        return annotation_patch(REQUEST_ANNOTATION, None, REQUEST_LABEL)
    fields = {
        "shutdownId": request.shutdown_id,
        "seconds": round(request.seconds),
        "orphans": request.orphans,
        "watched": request.watched,
    }
    return annotation_patch(REQUEST_ANNOTATION, fields, REQUEST_LABEL)
