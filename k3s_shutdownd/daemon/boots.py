"""Noticing that the last boot ended without a drain."""

import contextlib
import time
import uuid

from k3s_shutdownd.host.journal import MessageId, log
from k3s_shutdownd.model.errors import StoreError
from k3s_shutdownd.model.report import Entry, Outcome, Report, Result, Topic, Trigger
from k3s_shutdownd.store.boots import last_boot, note_in_service
from k3s_shutdownd.store.paths import Paths
from k3s_shutdownd.store.reports import Reports

_DETAIL = "it ended without a drain, as after a power cut, a crash or a forced reboot; no pod was told to stop"


def begin_boot(paths: Paths, node: str, boot_id: str) -> Report | None:
    """Returns the report that it has made for the last boot, if any. Reads and writes the disk."""
    last, report = last_boot(paths), None
    if last and last.id == boot_id:
        return None
    if last and last.drain is None:
        entries = [Entry(Topic.NOTE, "Last boot", Outcome.FAILED, detail=_DETAIL)]
        report = Report(
            uuid.uuid4().hex, node, last.id, Trigger.NONE, "unknown", time.time(), 0, Result.UNDRAINED, entries
        )
        log.warning(str(entries[0]), message_id=MessageId.UNDRAINED, shutdown_id=report.id, outcome=report.result)
        with contextlib.suppress(StoreError):
            Reports(paths).save(report)
    note_in_service(paths, boot_id)
    return report
