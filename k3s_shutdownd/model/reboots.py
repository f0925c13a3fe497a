"""A node's wish to reboot, on its own Node."""

from collections.abc import Mapping
from dataclasses import dataclass

from k3s_shutdownd.model.annotations import annotation_patch, read_annotation
from k3s_shutdownd.model.pods import Json
from k3s_shutdownd.model.processes import Process

REBOOT_ANNOTATION = "k3s-shutdownd/reboot"


@dataclass(frozen=True)
class RebootWish:
    boot_id: str
    waiter: Process
    claim: int = 0
    """0 while it waits. Each claim to the turn has a new number, so that nobody takes it for one that has lapsed."""


def reboot_wish_among(annotations: Mapping[str, str]) -> RebootWish | None:
    def parse(fields: Json) -> RebootWish:
        waiter = Process(int(fields["pid"]), int(fields["started"]))
        return RebootWish(str(fields["bootId"]), waiter, int(fields["claim"]))

    return read_annotation(annotations, REBOOT_ANNOTATION, parse)


def reboot_patch(wish: RebootWish | None) -> Json:
    if wish is None:
        return annotation_patch(REBOOT_ANNOTATION, None)
    fields = {
        "bootId": wish.boot_id,
        "pid": wish.waiter.pid,
        "started": wish.waiter.started,
        "claim": wish.claim,
    }
    return annotation_patch(REBOOT_ANNOTATION, fields)
