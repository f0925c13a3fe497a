"""This module holds the daemon's settings and status, and shows that status to systemd, the console and Prometheus."""

import asyncio
import contextlib
import os
import threading
from dataclasses import replace

from k3s_shutdownd.config.files import load_config
from k3s_shutdownd.core.config import Config
from k3s_shutdownd.core.errors import StoreError
from k3s_shutdownd.core.report import Report, phase_title
from k3s_shutdownd.core.text import in_words, printable
from k3s_shutdownd.host.journal import MessageId, log
from k3s_shutdownd.host.procfs import identify
from k3s_shutdownd.host.systemd import Notifier
from k3s_shutdownd.host.waiting import in_thread
from k3s_shutdownd.shutdown.recorder import Observer
from k3s_shutdownd.store.metrics import write_metrics
from k3s_shutdownd.store.paths import Paths
from k3s_shutdownd.store.reports import Reports
from k3s_shutdownd.store.run_files import DaemonStatus, write_status


class Console(Observer):
    def remind(self, cause: str, seconds_left: float) -> None:
        text = f"{cause}; at most {in_words(seconds_left)} more"
        line = f"k3s-shutdownd: draining the node, keep the power on: {printable(text)}\r\n"
        threading.Thread(target=_write, args=(line.encode(),), daemon=True).start()  # A serial line may block.


def _write(line: bytes) -> None:
    with contextlib.suppress(OSError):
        console = os.open("/dev/console", os.O_WRONLY | os.O_APPEND | os.O_NOCTTY | os.O_NONBLOCK)
        try:
            os.write(console, line)
        finally:
            os.close(console)


class State(Console):
    def __init__(self, paths: Paths, notifier: Notifier) -> None:
        myself = identify(os.getpid())
        assert myself
        self.paths, self.notifier = paths, notifier
        self.status = DaemonStatus(myself.pid, myself.started)
        self.config = Config()
        self.published = asyncio.Event()
        self.between_shutdowns = asyncio.Event()
        """Chores wait for it, since a shutdown may need all the processor time that there is."""
        self.between_shutdowns.set()
        self._complaints: dict[str, str | None] = {}
        self._metrics_are_stale = asyncio.Event()
        self._writing_metrics = asyncio.Lock()

    @property
    def shutting_down(self) -> bool:
        return not self.between_shutdowns.is_set()

    async def load_config(self) -> None:
        loaded = await in_thread(lambda: load_config(self.paths, remember=True))
        self.config = loaded.config
        self.status.config_digest = loaded.config.digest
        self.status.config_problem = loaded.problem
        self.status.deadline = loaded.config.total_seconds
        self.status.observe_only = loaded.config.observe_only
        if loaded.problem:
            log.error(loaded.problem, message_id=MessageId.AT_RISK)

    def complain(self, about: str, problem: str | None) -> None:
        """Says each thing once, however often it is found. None means that all is well again."""
        if problem and problem != self._complaints.get(about):
            log.warning(problem, message_id=MessageId.AT_RISK)
        self._complaints[about] = problem

    async def announce_last_shutdown(self) -> None:
        if last := await self.last_report():
            write = log.warning if last.result.is_troubled else log.info
            write(f"Last shutdown: {last.summary()}", shutdown_id=last.id, outcome=last.result)

    def publish(self) -> None:
        """Writes only what has changed."""
        if not self.shutting_down:
            self.notifier.status(self._summary())
            self._metrics_are_stale.set()
            self.published.set()
        try:
            write_status(self.paths, self.status)
            self.complain("status", None)
        except StoreError as error:
            self.complain("status", str(error))

    async def keep_metrics_current(self) -> None:
        while await self._metrics_are_stale.wait():
            await self.write_metrics()

    async def write_metrics(self) -> None:
        """The metrics may be on a disk, and a disk may stall."""
        async with self._writing_metrics:
            self._metrics_are_stale.clear()
            last, config, status = await self.last_report(), self.config, replace(self.status)
            try:
                await in_thread(lambda: write_metrics(self.paths, config, status, last))
                self.complain("metrics", None)
            except StoreError as error:
                self.complain("metrics", str(error))

    def phase_began(self, name: str) -> None:
        self.notifier.status(f"Draining the node: {phase_title(name)}")

    def _summary(self) -> str:
        status = self.status
        parts = ["Holding the delay lock" if status.lock_held else "Not protected: no delay lock"]
        if status.k3s_problem:
            parts.append("k3s isn't found")
        if status.observe_only:
            parts.append("observing only")
        if status.is_draining:
            parts.append("a command is draining the node")
        elif status.waiting_for and not status.k3s_problem:
            parts.append(f"waiting for {status.waiting_for}")
        if status.not_ready:
            parts.append(status.not_ready)
        if status.config_problem:
            parts.append("the configuration is broken")
        return "; ".join(parts)

    async def last_report(self) -> Report | None:
        try:
            return await in_thread(Reports(self.paths).latest)
        except StoreError as error:
            self.complain("report", str(error))
            return None
