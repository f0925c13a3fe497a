"""Which boot has pods that no shutdown has drained yet. It is written once a boot, and after a drain is undone."""

import contextlib
import json
from dataclasses import dataclass

from k3s_shutdownd.host.files import replace_file
from k3s_shutdownd.model.errors import StoreError
from k3s_shutdownd.model.report import Report, Result
from k3s_shutdownd.store.paths import Paths
from k3s_shutdownd.store.reports import Reports

_FILE = "boot.json"


@dataclass(frozen=True)
class Boot:
    id: str
    drain: Report | None
    """The last one since the node was in service."""


def note_in_service(paths: Paths, boot_id: str) -> None:
    with contextlib.suppress(StoreError):
        fields = {"formatVersion": 1, "bootId": boot_id, "lastReport": Reports(paths).latest_id()}
        replace_file(paths.state / _FILE, json.dumps(fields), durable=True)


def last_boot(paths: Paths) -> Boot | None:
    """None if that can't be told."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, StoreError):
        fields, reports = json.loads((paths.state / _FILE).read_bytes()), Reports(paths)
        latest = reports.latest() if reports.latest_id() != fields["lastReport"] else None
        if latest and latest.boot_id != fields["bootId"] and latest.result is not Result.UNFINISHED:
            return None  # A release that keeps no such file has run since.
        counts = latest and latest.boot_id == fields["bootId"] and latest.result is not Result.CALLED_OFF
        return Boot(str(fields["bootId"]), latest if counts else None)
    return None
