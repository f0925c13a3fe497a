"""The reports of past shutdowns, and the note of which boot no shutdown has drained yet."""

import contextlib
import json
import re
from dataclasses import dataclass
from pathlib import Path

from k3s_shutdownd.core.errors import StoreError
from k3s_shutdownd.core.report import Report, Result
from k3s_shutdownd.host.files import cause_of, replace_file
from k3s_shutdownd.store.paths import Paths

KEPT = 50
# Numbered, not dated: an edge box often boots with the wrong time.
_NAME = re.compile(r"(\d{6,})-([0-9a-f]{32})\.json")

_BOOT_FILE = "boot.json"


class Reports:
    def __init__(self, paths: Paths) -> None:
        self._directory = paths.state / "reports"

    def files(self) -> list[Path]:
        """Newest first."""
        try:
            return sorted((f for f in self._directory.iterdir() if _NAME.fullmatch(f.name)), key=_number, reverse=True)
        except PermissionError:
            raise
        except OSError:
            return []

    def read(self, file: Path) -> Report:
        try:
            return Report.from_json(json.loads(file.read_bytes()))
        except PermissionError:
            raise
        except StoreError as error:
            raise StoreError(f"can't read {file}: {error}") from error
        except (OSError, ValueError) as error:
            raise StoreError(f"can't read {file}: {cause_of(error, 'it is damaged')}") from error

    def latest(self) -> Report | None:
        files = self.files()
        return self.read(files[0]) if files else None

    def latest_id(self) -> str | None:
        return next(map(id_of, self.files()), None)

    def find(self, shutdown_id: str) -> Report | None:
        file = self._file_of(shutdown_id)
        return self.read(file) if file else None

    def save(self, report: Report) -> None:
        """Syncs it to disk, in place of an earlier state of the same shutdown."""
        number = max(map(_number, self.files()), default=0) + 1
        file = self._file_of(report.id) or self._directory / f"{number:06}-{report.id}.json"
        replace_file(file, json.dumps(report.to_json(), indent=1) + "\n", durable=True)
        for old in self.files()[KEPT:]:
            with contextlib.suppress(OSError):
                old.unlink()

    def _file_of(self, shutdown_id: str) -> Path | None:
        return next((file for file in self.files() if id_of(file) == shutdown_id), None)


def id_of(file: Path) -> str:
    return file.stem.partition("-")[2]


def _number(file: Path) -> int:
    return int(file.name.partition("-")[0])


@dataclass(frozen=True)
class Boot:
    id: str
    drain: Report | None
    """The last one since the node was in service."""


def note_in_service(paths: Paths, boot_id: str) -> None:
    with contextlib.suppress(StoreError):
        fields = {"formatVersion": 1, "bootId": boot_id, "lastReport": Reports(paths).latest_id()}
        replace_file(paths.state / _BOOT_FILE, json.dumps(fields), durable=True)


def last_boot(paths: Paths) -> Boot | None:
    """None if that can't be told."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, StoreError):
        fields, reports = json.loads((paths.state / _BOOT_FILE).read_bytes()), Reports(paths)
        latest = reports.latest() if reports.latest_id() != fields["lastReport"] else None
        if latest and latest.boot_id != fields["bootId"] and latest.result is not Result.UNFINISHED:
            return None  # A release that keeps no such file has run since.
        counts = latest and latest.boot_id == fields["bootId"] and latest.result is not Result.CALLED_OFF
        return Boot(str(fields["bootId"]), latest if counts else None)
    return None
