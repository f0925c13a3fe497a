"""What a node tells the others when the whole cluster goes down. It is the last thing that its fence writes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from k3s_shutdownd.model.annotations import annotation_patch, read_annotation
from k3s_shutdownd.model.pods import Json

DEPARTURE_ANNOTATION = "k3s-shutdownd/departure"
DEPARTURE_LABEL = "k3s-shutdownd/departing"
ANNOUNCEMENT_LIFE = 300.0


@dataclass(frozen=True)
class Departure:
    announced_at: float | None = None
    """By its wall clock, if it was told `--cluster` itself. Those that only follow don't prolong it."""
    ranks: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    """Each pod's layer and priority, by its address."""
    pairs: Sequence[tuple[str, str]] = ()
    """The addresses of each client, wherever it runs, and of its server here."""

    def announces_for(self, wall_clock: float) -> float:
        """The seconds for which other nodes' power-offs still count as part of it. A clock far off gives none."""
        if self.announced_at is None or abs(wall_clock - self.announced_at) >= ANNOUNCEMENT_LIFE:
            return 0
        return ANNOUNCEMENT_LIFE - max(0.0, wall_clock - self.announced_at)


def departure_among(annotations: Mapping[str, str]) -> Departure | None:
    def parse(fields: Json) -> Departure:
        return Departure(
            None if fields["announcedAt"] is None else float(fields["announcedAt"]),
            {address: (int(layer), int(priority)) for address, (layer, priority) in fields["ranks"].items()},
            [(str(client), str(server)) for client, server in fields["pairs"]],
        )

    return read_annotation(annotations, DEPARTURE_ANNOTATION, parse)


def departure_patch(departure: Departure | None) -> Json:
    if departure is None:
        return annotation_patch(DEPARTURE_ANNOTATION, None, DEPARTURE_LABEL)
    fields = {"announcedAt": departure.announced_at, "ranks": departure.ranks, "pairs": departure.pairs}
    return annotation_patch(DEPARTURE_ANNOTATION, fields, DEPARTURE_LABEL)
