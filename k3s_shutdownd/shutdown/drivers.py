"""Having CSI drivers unpublish and unstage the volumes of stopped pods, as kubelet would if it still ran."""

import asyncio
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from k3s_shutdownd.host.waiting import all_of, now
from k3s_shutdownd.k3s.volumes import CsiMount
from k3s_shutdownd.model.errors import CsiError
from k3s_shutdownd.model.mountinfo import Mount
from k3s_shutdownd.model.pod_mounts import is_csi_mount, subpath_mounts
from k3s_shutdownd.model.report import Outcome, Topic
from k3s_shutdownd.shutdown.deadline import Deadline
from k3s_shutdownd.shutdown.machine import Machine
from k3s_shutdownd.shutdown.pods.tracker import PodTracker
from k3s_shutdownd.shutdown.recorder import Recorder
from k3s_shutdownd.shutdown.unmounting import Unmounter


class Drivers:
    def __init__(self, machine: Machine, tracker: PodTracker, unmounter: Unmounter, recorder: Recorder) -> None:
        self._machine, self._tracker, self._unmounter, self._recorder = machine, tracker, unmounter, recorder
        self._tried: set[CsiMount] = set()
        self._awaited: dict[str, str] = {}
        """By volume, what hasn't ended yet."""

    async def release_volumes(self, deadline: Deadline) -> None:
        """What this leaves mounted is for our own unmount."""
        if not any(map(is_csi_mount, self._machine.mounts.table())):
            return
        with self._recorder.despite_failure():
            if not await deadline.allows(self._release_all(deadline)):
                for volume, step in self._awaited.items():
                    self._fall_back(volume, f"{step} took too long")

    async def _release_all(self, deadline: Deadline) -> None:
        machine, self._awaited = self._machine, {"Any CSI volume": "reading kubelet's notes"}
        notes, table = await machine.volumes.csi_mounts(), machine.mounts.table()
        due = self._due(notes, {mount.path: mount for mount in table})
        self._tried.update(each for own in due.values() for each in own)
        self._awaited = dict.fromkeys(due, "unmounting its subpaths, or finding its driver,")
        if not due:
            return
        pods = {each.pod for own in due.values() for each in own if each.pod}
        subpaths = subpath_mounts(table, machine.installation.kubelet_root, pods)
        sockets, _ = await asyncio.gather(machine.csi.drivers(), self._unmounter.unmount(table, subpaths, deadline))
        await all_of(*(self._release(volume, own, sockets, table) for volume, own in due.items()))

    def _due(self, notes: Sequence[CsiMount], mounted: Mapping[str, Mount]) -> dict[str, list[CsiMount]]:
        """By volume, with the staging path last. Only some drivers mount anything at that."""
        running, due = {pod.uid for pod in self._tracker.running}, defaultdict(list)
        in_use = {each.volume for each in notes if each.pod in running}
        for each in sorted(set(notes) - self._tried, key=lambda each: (each.pod is None, each.path)):
            is_set_up = each.path in mounted or (each.pod is None and each.volume in due)
            if is_set_up and (each.pod not in running if each.pod else each.volume not in in_use):
                due[each.volume].append(each)
        return due

    async def _release(
        self, volume: str, own: Sequence[CsiMount], sockets: Mapping[str, Path], table: Sequence[Mount]
    ) -> None:
        mounts = {mount.path: mount for mount in table}
        try:
            if own[0].driver not in sockets:
                raise CsiError("its driver doesn't answer")
            if first := mounts.get(own[0].path):
                self._awaited[volume] = "flushing it"
                await self._unmounter.flush(table, first)
            self._awaited[volume] = "its driver"
            for each in own:
                await self._call(sockets[each.driver], each, mounts.get(each.path))
        except CsiError as error:
            self._fall_back(volume, str(error))
        self._awaited.pop(volume, None)

    async def _call(self, socket: Path, each: CsiMount, mount: Mount | None) -> None:
        began = now()
        await self._machine.csi.release(socket, each)
        if mount and all(other.id != mount.id for other in self._machine.mounts.table()):
            detail = f"{'unpublished' if each.pod else 'unstaged'} by {each.driver}"
            self._recorder.record(
                Topic.MOUNT, mount.path, Outcome.UNMOUNTED, detail, now() - began, fstype=mount.fstype
            )

    def _fall_back(self, volume: str, problem: str) -> None:
        self._recorder.remark(volume, f"{problem}, so it is only unmounted", Outcome.DEGRADED)
