"""How to take down a set of mounts, and no other."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from graphlib import TopologicalSorter

from k3s_shutdownd.core.mounts import Mount

_NOTHING_TO_FLUSH = {"devtmpfs", "hugetlbfs", "mqueue", "nsfs", "overlay", "proc", "ramfs", "sysfs", "tmpfs"}


@dataclass(frozen=True)
class Unmount:
    mount: Mount
    after: frozenset[int]
    """The mounts that lie on this one or hide it. While one of them stands, the path leads elsewhere."""
    isolate: str | None
    """A mount of ours to make private first, or the unmount would propagate to someone else's."""
    obstacle: str | None
    """Why it must be left."""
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
        sync = mount.fstype not in _NOTHING_TO_FLUSH and mount.device not in root_devices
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
        """The mounts that the kernel would unmount along with this one."""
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
        """The directory under the mount, within the file system that holds it."""
        parent = self.by_id[mount.parent]
        return parent.device, parent.root.rstrip("/") + mount.path.rstrip("/")[len(parent.path.rstrip("/")) :]


def _ancestors(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path
