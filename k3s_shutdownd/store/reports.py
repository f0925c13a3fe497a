"""This module keeps the reports of past shutdowns, and the note of which boot no shutdown has drained yet."""

import contextlib
import fcntl
import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from k3s_shutdownd.core.errors import FormatError, StoreError
from k3s_shutdownd.core.report import REPORT, Report, Result
from k3s_shutdownd.core.schema import FORMAT_VERSION, Schema, camel_case
from k3s_shutdownd.host.files import cause_of, replace_file
from k3s_shutdownd.store.paths import Paths

KEPT = 50
# Reports are numbered and not dated, since an edge box often boots with the wrong time.
_NAME = re.compile(r"(\d{6,})-([0-9a-f]{32})\.json")

_BOOT_FILE = "boot.json"


@camel_case
@dataclass(frozen=True)
class _Version:
    format_version: int


@camel_case
@dataclass(frozen=True)
class _BootNote:
    """It is written once a boot, and after a drain is undone."""

    boot_id: str
    last_report: str | None


_VERSION, _BOOT_NOTE = Schema[_Version](_Version), Schema[_BootNote](_BootNote)


class Reports:
    def __init__(self, paths: Paths) -> None:
        self._directory = paths.state / "reports"

    def files(self) -> list[Path]:
        """Returns the newest first."""
        try:
            return sorted((f for f in self._directory.iterdir() if _NAME.fullmatch(f.name)), key=_number, reverse=True)
        except PermissionError:
            raise
        except OSError:
            return []

    def read(self, file: Path) -> Report:
        try:
            text = file.read_bytes()
            if (version := _VERSION.parse(text).format_version) != FORMAT_VERSION:
                raise StoreError(f"format version {version} needs a newer k3s-shutdownd")
            return REPORT.parse(text)
        except PermissionError:
            raise
        except FormatError as error:
            raise StoreError(f"can't read {file}: it is damaged ({error})") from error
        except StoreError as error:
            raise StoreError(f"can't read {file}: {error}") from error
        except OSError as error:
            raise StoreError(f"can't read {file}: {cause_of(error, 'no cause is given')}") from error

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

    def amend(self, shutdown_id: str, change: Callable[[Report], None]) -> None:
        """Several tasks and processes may add to a report after its shutdown, so they take turns."""
        with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as stack:
            directory = os.open(self._directory, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, directory)
            fcntl.flock(directory, fcntl.LOCK_EX)
            if report := self.find(shutdown_id):
                change(report)
                self.save(report)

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
    """This is the last drain since the node was in service."""


def note_in_service(paths: Paths, boot_id: str) -> None:
    with contextlib.suppress(StoreError):
        note = _BootNote(boot_id, Reports(paths).latest_id())
        replace_file(paths.state / _BOOT_FILE, _BOOT_NOTE.render(note), durable=True)


def last_boot(paths: Paths) -> Boot | None:
    """Returns None if that can't be told."""
    with contextlib.suppress(OSError, StoreError):
        note, reports = _BOOT_NOTE.parse((paths.state / _BOOT_FILE).read_bytes()), Reports(paths)
        since = map(reports.read, takewhile(lambda file: id_of(file) != note.last_report, reports.files()))
        latest = next((report for report in since if report.boot_id == note.boot_id), None)
        return Boot(note.boot_id, latest if latest and latest.result is not Result.CALLED_OFF else None)
    return None
