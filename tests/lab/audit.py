"""The API servers' audit logs: what really reached the API, and in which order."""

from __future__ import annotations

import json
from datetime import datetime
from pathlib import Path
from typing import Any

from .system import from_wall_clock

LOG = "/var/log/kube-audit.log"
LAB_USER = "lab-admin"
WRITES = ["create", "update", "patch", "delete", "deletecollection"]
POLICY = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "omitStages": ["RequestReceived"],
    "rules": [
        {"level": "None", "resources": [{"group": "coordination.k8s.io"}, {"group": "authentication.k8s.io"}]},
        {"level": "None", "resources": [{"group": "", "resources": ["serviceaccounts/token"]}]},
        {"level": "Request", "verbs": WRITES, "userGroups": ["system:nodes"]},
        {"level": "Request", "verbs": WRITES, "users": ["system:admin", LAB_USER]},
        # A policy can't select by user agent, so the others' reads are dropped when the log is read.
        {"level": "Metadata", "userGroups": ["system:nodes"]},
        {"level": "Metadata", "users": ["system:admin", "system:kube-proxy"]},
    ],
}


class AuditLog:
    def __init__(self) -> None:
        self._offsets: dict[Path, int] = {}
        self._events: dict[str, dict[str, Any]] = {}  # by id, because a watch is logged when it starts and ends

    def read(self, files: list[Path]) -> list[dict[str, Any]]:
        for file in filter(Path.exists, files):
            with file.open("rb") as log:
                log.seek(self._offsets.get(file, 0))
                text = log.read()
                complete = text[: text.rfind(b"\n") + 1]
                self._offsets[file] = self._offsets.get(file, 0) + len(complete)
            for line in complete.splitlines():
                # A power cut can leave half an event at the start of the line.
                self._add(json.loads(line[line.rfind(b'{"kind":"Event","apiVersion":"audit.k8s.io') :]))
        return sorted(self._events.values(), key=lambda event: event["at"])

    def _add(self, event: dict[str, Any]) -> None:
        if event["verb"] in WRITES or event.get("userAgent", "").startswith("k3s-shutdownd"):
            times = {"at": _time(event["requestReceivedTimestamp"]), "done": _time(event["stageTimestamp"])}
            self._events[event["auditID"]] = {**event, **times}


def _time(stamp: str) -> float:
    return from_wall_clock(datetime.fromisoformat(stamp.replace("Z", "+00:00")).timestamp())
