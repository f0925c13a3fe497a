import random
from dataclasses import replace
from typing import Any

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from k3s_shutdownd.core.mounts import Mount
from k3s_shutdownd.core.schema import Json
from k3s_shutdownd.shutdown.storage.unmounting import Unmount, order_unmounts

ROOT = Mount(1, 0, "8:1", "/", "/", "ext4", peer_group=1)


def mount(id_: int, parent: int, path: str, **fields: Any) -> Mount:
    return replace(Mount(id_, parent, f"9:{id_}", "/", path, "ext4"), **fields)


def steps(ours: list[Mount], *others: Mount) -> dict[int, Unmount]:
    return {step.mount.id: step for step in order_unmounts([ROOT, *others, *ours], ours)}


def test_nested_and_stacked() -> None:
    """A mount waits for those on it, and for no other."""
    ordered = steps([mount(2, 1, "/k/a"), mount(3, 2, "/k/a"), mount(4, 3, "/k/a/b"), mount(5, 1, "/k/ab")])
    assert {id_: step.after for id_, step in ordered.items()} == {2: {3}, 3: {4}, 4: set(), 5: set()}


def test_hidden() -> None:
    """A deeper mount waits for a shallower one that hides it."""
    assert list(steps([mount(2, 1, "/k/a/b"), mount(3, 1, "/k/a")])) == [3, 2]


@pytest.mark.parametrize("foreign", [mount(3, 1, "/k"), mount(3, 2, "/k/a")], ids=["hides", "lies on"])
def test_under_a_foreign_mount(foreign: Mount) -> None:
    """A mount whose path leads to someone else's is left."""
    ordered = steps([mount(2, 1, "/k/a")], foreign)
    assert list(ordered) == [2] and ordered[2].obstacle


def test_propagation_to_the_host() -> None:
    """A recursive bind of a host directory is made private first, so the host's disk below it stays mounted."""
    ordered = steps(
        [mount(3, 1, "/k/a", device="8:1", root="/srv", peer_group=1), mount(4, 3, "/k/a/disk", device="9:2")],
        mount(2, 1, "/srv/disk"),
    )
    assert list(ordered) == [4, 3] and ordered[4].isolate == "/k/a" and not ordered[4].may_force


def test_propagation_that_cannot_be_stopped() -> None:
    """A mount stacked on a shared bind is left, since no path leads to the bind to make it private."""
    ordered = steps(
        [mount(3, 1, "/k/a", device="8:1", root="/srv", peer_group=1), mount(4, 3, "/k/a", device="9:2")],
        mount(2, 1, "/srv"),
    )
    assert ordered[4].obstacle


def test_replicas() -> None:
    """Where kubelet's directory is a bind, each pod mount's copy at the source goes too, and the bind stays."""
    bind = mount(2, 1, "/k", device="8:1", root="/data/k", peer_group=1)
    ordered = steps([mount(3, 2, "/k/a")], bind, mount(4, 1, "/data/k/a", device="9:3"))
    assert ordered.keys() == {3, 4} and not any(step.isolate or step.obstacle for step in ordered.values())


@pytest.mark.parametrize(
    ("fields", "sync", "may_force"),
    [
        ({}, True, True),
        ({"fstype": "tmpfs"}, False, True),
        ({"device": "8:1"}, False, False),
        ({"device": "9:3"}, True, False),
    ],
)
def test_sync_and_force(fields: Json, sync: bool, may_force: bool) -> None:
    """Only disks other than the root's are synced, and only a file system that nobody else has mounted is forced."""
    step = steps([mount(2, 1, "/k/a", **fields)], mount(3, 1, "/home"))[2]
    assert (step.sync, step.may_force) == (sync, may_force)


def resolve(table: list[Mount], path: str) -> Mount:
    """Walks the path as the kernel does."""
    current, parts = ROOT, path.split("/")
    for prefix in ("/".join(parts[:end]) for end in range(2, len(parts) + 1)):
        while above := next((m for m in table if (m.parent, m.path) == (current.id, prefix)), None):
            current = above
    return current


any_path = st.lists(st.sampled_from("ab"), min_size=1, max_size=3).map(lambda parts: "/" + "/".join(parts))


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(st.lists(st.tuples(any_path, st.booleans()), max_size=12), st.booleans(), st.integers(0, 1000))
def test_any_table(mounted: list[tuple[str, bool]], all_ours: bool, seed: int) -> None:
    """In any order that the dependencies allow, each path leads to its own idle mount, and all that can go do."""
    table, ours, chance = [ROOT], [], random.Random(seed)
    for id_, (path, is_ours) in enumerate(mounted, 2):
        table.append(mount(id_, resolve(table, path).id, path))
        ours += table[-1:] if is_ours or all_ours else []
    chance.shuffle(table)
    waiting, gone = order_unmounts(table, ours), set()
    assert sorted(step.mount.id for step in waiting) == [each.id for each in ours]
    assert all(step.after <= {s.mount.id for s in waiting[:index]} for index, step in enumerate(waiting))

    def can_go(each: Mount) -> bool:
        return resolve(table, each.path) == each and all(other.parent != each.id for other in table)

    while ready := [step for step in waiting if step.after <= gone and not step.obstacle]:
        step = chance.choice(ready)
        assert can_go(step.mount)
        waiting.remove(step)
        table.remove(step.mount)
        gone.add(step.mount.id)
    assert not any(can_go(step.mount) for step in waiting)
