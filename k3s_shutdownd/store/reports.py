"""The reports of past shutdowns, on disk."""

import contextlib
import json
import re
from pathlib import Path

from k3s_shutdownd.host.causes import cause_of
from k3s_shutdownd.host.files import replace_file
from k3s_shutdownd.model.errors import StoreError
from k3s_shutdownd.model.report import Report
from k3s_shutdownd.store.paths import Paths

KEPT = 50
# Numbered, not dated: an edge box often boots with the wrong time.
_NAME = re.compile(r"(\d{6,})-([0-9a-f]{32})\.json")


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
