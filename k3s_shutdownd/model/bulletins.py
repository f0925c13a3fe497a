"""What each daemon says of itself on its Node, for `status --all`."""

from collections.abc import Mapping
from dataclasses import dataclass

from k3s_shutdownd.model.annotations import annotation_patch, read_annotation
from k3s_shutdownd.model.pods import Json
from k3s_shutdownd.model.report import Report, Result

BULLETIN_ANNOTATION = "k3s-shutdownd/status"


@dataclass(frozen=True)
class LastShutdown:
    id: str
    action: str
    result: Result
    started_at: float
    duration: float

    @classmethod
    def of(cls, report: Report) -> "LastShutdown":
        return cls(report.id, report.action, report.result, report.started_at, report.duration)

    def to_json(self) -> Json:
        return {
            "id": self.id,
            "action": self.action,
            "result": self.result.value,
            "startedAt": self.started_at,
            "duration": self.duration,
        }


@dataclass(frozen=True)
class Bulletin:
    version: str
    boot_id: str
    protection: str
    """`protected`, `observing` or `unprotected`. It holds only for that boot."""
    last: LastShutdown | None = None


def bulletin_among(annotations: Mapping[str, str]) -> Bulletin | None:
    def parse(fields: Json) -> Bulletin:
        last = fields["lastShutdown"]
        return Bulletin(
            str(fields["version"]),
            str(fields["bootId"]),
            str(fields["protection"]),
            last
            and LastShutdown(
                str(last["id"]),
                str(last["action"]),
                Result(last["result"]),
                float(last["startedAt"]),
                float(last["duration"]),
            ),
        )

    return read_annotation(annotations, BULLETIN_ANNOTATION, parse)


def bulletin_patch(bulletin: Bulletin | None) -> Json:
    if bulletin is None:
        return annotation_patch(BULLETIN_ANNOTATION, None)
    fields = {
        "version": bulletin.version,
        "bootId": bulletin.boot_id,
        "protection": bulletin.protection,
        "lastShutdown": bulletin.last and bulletin.last.to_json(),
    }
    return annotation_patch(BULLETIN_ANNOTATION, fields)
