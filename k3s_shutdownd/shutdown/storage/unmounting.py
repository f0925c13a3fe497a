"""This module takes down a set of mounts and no other: independent ones at once, gently first, and in time."""

import asyncio
import contextlib
import errno
import signal
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from graphlib import TopologicalSorter

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.errors import MountError
from k3s_shutdownd.core.mounts import Mount
from k3s_shutdownd.core.processes import Process
from k3s_shutdownd.core.report import Outcome, Topic
from k3s_shutdownd.host.deadline import Deadline
from k3s_shutdownd.host.mounts import MountAction
from k3s_shutdownd.host.waiting import all_of, now
from k3s_shutdownd.node.interfaces import Mounts, Processes
from k3s_shutdownd.node.inventory import identifiers
from k3s_shutdownd.plan import timing
from k3s_shutdownd.shutdown.pods.tracker import PodTracker
from k3s_shutdownd.shutdown.recorder import Recorder

_NOT_MOUNTED = (errno.EINVAL, errno.ENOENT)
UNANSWERED = "time ran out while its file system didn't answer"


@dataclass(frozen=True)
class Unmount:
    mount: Mount
    after: frozenset[int]
    """These mounts lie on this one or hide it. While one of them stands, the path leads elsewhere."""
    isolate: str | None
    """This mount of ours is made private first, or the unmount would propagate to someone else's."""
    obstacle: str | None
    """This says why it must be left."""
    sync: bool
    may_force: bool
    """Forcing aborts the whole file system, so all its mounts must be ours."""


def order_unmounts(table: Sequence[Mount], chosen: Iterable[Mount]) -> list[Unmount]:
    """Each step comes after those that it depends on, and is independent of all the others."""
    tree = _Tree(table)
    ours = tree.with_replicas({mount.id for mount in chosen})
    shared_devices = {mount.device for mount in table if mount.id not in ours}
    # systemd syncs the root file system later, and it may hold much that has nothing to do with pods.
    root_devices = {mount.device for mount in table if mount.path == "/"}
    blockers = {id_: frozenset(m.id for m in tree.children[id_]) | tree.covers[id_] for id_ in sorted(ours)}
    steps = []
    for id_ in TopologicalSorter({id_: after & ours for id_, after in blockers.items()}).static_order():
        mount = tree.by_id[id_]
        isolate = obstacle = None
        if foreign := blockers[id_] - ours:
            obstacle = f"{tree.by_id[min(foreign)].path} is mounted over it"
        elif twin := next((twin for twin in tree.twins(mount) if twin.id not in ours), None):
            isolate = tree.by_id[mount.parent].path
            if isolate == mount.path:  # No path leads to the mount underneath.
                isolate, obstacle = None, f"unmounting it would also unmount {twin.path}"
        sync = mount.needs_flushing and mount.device not in root_devices
        steps.append(Unmount(mount, blockers[id_] & ours, isolate, obstacle, sync, mount.device not in shared_devices))
    return steps


class _Tree:
    def __init__(self, table: Sequence[Mount]) -> None:
        self.by_id = {mount.id: mount for mount in table}
        self.children: dict[int, list[Mount]] = defaultdict(list)
        self._masters = {m.peer_group: m.master_group for m in table if m.peer_group and m.master_group}
        self._by_place: dict[tuple[str, str], list[Mount]] = defaultdict(list)
        for mount in table:
            if self._has_parent(mount):
                self.children[mount.parent].append(mount)
                self._by_place[self._place(mount)].append(mount)
        self._top_down = [mount for mount in self.by_id.values() if not self._has_parent(mount)]
        self.covers: dict[int, frozenset[int]] = {mount.id: frozenset() for mount in self._top_down}
        for parent in self._top_down:
            self._top_down.extend(self.children[parent.id])
            siblings = {child.path: child.id for child in self.children[parent.id]}
            for child in self.children[parent.id]:
                hiding = {siblings[path] for path in _ancestors(child.path) if path in siblings}
                self.covers[child.id] = self.covers[parent.id] | hiding

    def with_replicas(self, chosen: set[int]) -> set[int]:
        """Where kubelet's directory is visible at two paths, the kernel shows each pod mount at both."""
        ours = chosen & self.covers.keys()
        outermost = [self.by_id[id_] for id_ in ours if self.by_id[id_].parent not in ours]
        replicas = {twin.id for mount in outermost for twin in self.twins(mount)} - ours
        for mount in self._top_down:
            if mount.parent in replicas:
                replicas.add(mount.id)
        return ours | replicas

    def twins(self, mount: Mount) -> Iterator[Mount]:
        """Yields the mounts that the kernel would unmount along with this one."""
        if self._has_parent(mount) and (group := self.by_id[mount.parent].peer_group):
            for other in self._by_place[self._place(mount)]:
                if other.id != mount.id and self._receives_from(self.by_id[other.parent], group):
                    yield other

    def _receives_from(self, mount: Mount, group: int) -> bool:
        master, seen = mount.master_group, set()
        while master and master != group and master not in seen:
            seen.add(master)
            master = self._masters.get(master)
        return group in (mount.peer_group, master)

    def _has_parent(self, mount: Mount) -> bool:
        return mount.parent != mount.id and mount.parent in self.by_id

    def _place(self, mount: Mount) -> tuple[str, str]:
        """Returns the directory under the mount, within the file system that holds it."""
        parent = self.by_id[mount.parent]
        return parent.device, parent.root.rstrip("/") + mount.path.rstrip("/")[len(parent.path.rstrip("/")) :]


def _ancestors(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path


@dataclass
class Trouble:
    """This says why a mount wasn't taken down, so that the clean-up can name it."""

    mount: Mount
    cause: str = ""
    is_unanswered: bool = False
    """A call for it never returned. It may leave the table all the same, with its writes unflushed."""


class Unmounter:
    def __init__(self, mounts: Mounts, processes: Processes, tracker: PodTracker, recorder: Recorder) -> None:
        self.troubles: dict[str, Trouble] = {}
        """The keys are the mounts' paths."""
        self.unmounted: list[Mount] = []
        """They are in the order in which they went."""
        self._mounts, self._processes, self._tracker, self._recorder = mounts, processes, tracker, recorder

    async def unmount(self, table: Sequence[Mount], chosen: Sequence[Mount], deadline: Deadline) -> None:
        round_ = _Round(self._mounts, self._processes, self._tracker, self._recorder, self.troubles, deadline)
        await round_.run(table, chosen)
        self.unmounted += round_.unmounted

    async def flush(self, table: Sequence[Mount], mount: Mount) -> None:
        """Flushes a mount that someone else is about to take down."""
        if any(step.sync for step in order_unmounts(table, [mount])):
            await _flush(self._mounts, mount, self._recorder)


class _Round:
    def __init__(
        self,
        mounts: Mounts,
        processes: Processes,
        tracker: PodTracker,
        recorder: Recorder,
        troubles: dict[str, Trouble],
        deadline: Deadline,
    ) -> None:
        self._mounts, self._processes = mounts, processes
        self._tracker, self._recorder, self._troubles, self._deadline = tracker, recorder, troubles, deadline
        # A slow flush can't be told from a dead server, so both get this long.
        self._patience = deadline.portion(timing.for_a_slow_mount).within(
            deadline.timetable.config.cleanup_grace_period
        )
        self.unmounted: list[Mount] = []
        self._gone: dict[int, asyncio.Future[bool]] = {}
        self._syncs: dict[str, asyncio.Future[None]] = {}

    async def run(self, table: Sequence[Mount], chosen: Sequence[Mount]) -> None:
        for step in order_unmounts(table, chosen):
            self._gone[step.mount.id] = asyncio.ensure_future(self._take_down(step))
        try:
            await self._deadline.allows(all_of(*self._gone.values()))
        finally:
            for sync in self._syncs.values():
                sync.cancel()
            for gone in self._gone.values():
                gone.cancel()

    async def _take_down(self, step: Unmount) -> bool:
        path = step.mount.path
        can_be_reached = all([await self._gone[other] for other in step.after])
        trouble = self._troubles.setdefault(path, Trouble(step.mount))
        if not can_be_reached:
            trouble.cause = "another mount is still on top of it"
            return False
        began, was_unanswered = now(), trouble.is_unanswered
        trouble.cause = UNANSWERED if step.sync else "time ran out"
        if step.sync:
            trouble.mount, trouble.is_unanswered = step.mount, True
        try:
            if step.obstacle:
                raise MountError(step.obstacle)
            if step.isolate and not await self._in_time("isolate", step.isolate, self._limit()):
                raise MountError(f"{step.isolate} doesn't answer, and unmounting would reach beyond it")
            outcome, detail = await self._unmount(step)
        except MountError as error:
            trouble.cause = str(error)
            if error.code != errno.ETIMEDOUT:
                trouble.is_unanswered = was_unanswered
            # Propagation or kubelet was quicker. The clean-up checks that against the table.
            return error.code in _NOT_MOUNTED
        self._troubles.pop(path, None)
        self.unmounted.append(step.mount)
        self._recorder.record(Topic.MOUNT, path, outcome, detail, now() - began, fstype=step.mount.fstype)
        return True

    async def _unmount(self, step: Unmount) -> tuple[Outcome, str]:
        if step.sync and not await self._limit().allows(asyncio.shield(self._sync(step.mount))):
            return await self._force(step)
        busy = self._patience.within(timeouts.LOOKUP)
        while True:
            try:
                # With nothing to flush it can't be frozen, and is slow only because the node is.
                if not step.sync:
                    await self._mounts.perform("unmount", step.mount.path)
                elif not await self._in_time("unmount", step.mount.path, self._limit()):
                    return await self._force(step)
                return Outcome.UNMOUNTED, ""
            except MountError as error:
                if error.code != errno.EBUSY:
                    raise
            holders = await self._end_holders(step.mount)
            if busy.has_passed:
                names = ", ".join(map(str, holders)) or "something that isn't a process"
                return await self._detach(step, f"busy, held by {names}")
            await asyncio.sleep(timeouts.POLL)

    def _sync(self, mount: Mount) -> "asyncio.Future[None]":
        if mount.device not in self._syncs:
            self._syncs[mount.device] = asyncio.ensure_future(_flush(self._mounts, mount, self._recorder))
        return self._syncs[mount.device]

    async def _end_holders(self, mount: Mount) -> list[Process]:
        """Kills what is left of stopped pods, and returns the others: the host's processes are never ours to end."""
        others, still_running = [], identifiers(self._tracker.running)
        for process in await self._processes.holders(mount.path):
            if process.owners & still_running:
                raise MountError(f"held by {process}, whose pod has yet to stop")
            if process.owners & self._tracker.owned:
                self._processes.signal(process, signal.SIGKILL)
                self._recorder.record(
                    Topic.PROCESS, str(process), Outcome.KILLED, f"left by a pod, and holding {mount.path}"
                )
                await self._deadline.moment().allows(self._processes.exited([process]))
            else:
                others.append(process)
        return others

    async def _force(self, step: Unmount) -> tuple[Outcome, str]:
        why = "frozen: its file system didn't answer in time"
        # The first try aborts the calls that are stuck, our own among them, and they keep it busy for a moment.
        for _ in range(2 if step.may_force else 0):
            with contextlib.suppress(MountError):
                if await self._in_time("force", step.mount.path, self._last_resort()):
                    return Outcome.FORCED, why
            await asyncio.sleep(timeouts.GLANCE)
        try:
            return await self._detach(step, why)
        except MountError as error:
            if error.code not in _NOT_MOUNTED:
                raise
            # The kernel takes a mount out of the table first, and only then waits for its server.
            return Outcome.DETACHED, why

    async def _detach(self, step: Unmount, why: str) -> tuple[Outcome, str]:
        if not await self._in_time("detach", step.mount.path, self._last_resort()):
            raise MountError(f"{why}; not even a lazy detach returned", errno.ETIMEDOUT)
        return Outcome.DETACHED, why

    async def _in_time(self, action: MountAction, path: str, deadline: Deadline) -> bool:
        return await deadline.allows(self._mounts.perform(action, path))

    def _last_resort(self) -> Deadline:
        return self._deadline.portion(timing.for_others).moment()

    def _limit(self) -> Deadline:
        """A mount that had to wait for a frozen one still gets a moment of its own."""
        moment = self._deadline.moment()
        return self._deadline.until(lambda _: max(self._patience.at, moment.at))


async def _flush(mounts: Mounts, mount: Mount, recorder: Recorder) -> None:
    """Unmounting flushes nothing while another namespace holds a copy of the mount."""
    try:
        await mounts.perform("sync", mount.path)
    except MountError as error:
        if error.code in (errno.EIO, errno.ENOSPC, errno.EDQUOT, errno.ENOTCONN, errno.ESTALE):
            recorder.remark(mount.path, f"writes may be lost ({error})", Outcome.FAILED)
