import hashlib
import json
import os
from pathlib import Path

import pytest

from k3s_shutdownd.core.processes import Process
from k3s_shutdownd.runtime.volumes import Volumes
from tests.unit.manifests import empty_dir, host_path, pod_of

CSI = "plugins/kubernetes.io/csi"
MOUNTED = "pods/uid/volumes/kubernetes.io~csi/pv"


def put_notes(directory: Path) -> Path:
    directory.mkdir(parents=True)
    (directory / "vol_data.json").write_text(
        json.dumps({"driverName": "driver", "volumeHandle": "h", "specVolID": "pv"})
    )
    return directory / "vol_data.json"


@pytest.mark.parametrize(
    "staging", [f"{CSI}/driver/{hashlib.sha256(b'h').hexdigest()}", f"{CSI}/pv/pv"], ids=["new", "old"]
)
async def test_set_up_until_unstaged(tmp_path: Path, staging: str) -> None:
    """A volume counts as set up until kubelet has both unpublished and unstaged it."""
    volumes, notes = Volumes(tmp_path), [put_notes(tmp_path / MOUNTED), put_notes(tmp_path / staging)]
    (volume,) = await volumes.of_pods(["uid"])
    for file in notes:
        assert await volumes.is_set_up(volume)
        file.unlink()
    assert not await volumes.is_set_up(volume)


async def test_names(tmp_path: Path) -> None:
    """Raw block and in-tree volumes are found under the names that the Node's volumesInUse has."""
    put_notes(tmp_path / CSI / "volumeDevices/pv/data")
    for directory in ("volumeDevices/kubernetes.io~csi/pv", "volumes/kubernetes.io~iscsi/disk"):
        (tmp_path / "pods/uid" / directory).mkdir(parents=True)
    found = await Volumes(tmp_path).of_pods(["uid"])
    for name, count in (("csi/driver^h", 1), ("iscsi/portal:iqn:0", 1), ("csi/driver^h2", 0)):
        assert sum(volume.is_among([f"kubernetes.io/{name}"]) for volume in found) == count


async def test_unreadable_notes(tmp_path: Path) -> None:
    """Half-written notes and a pod without a directory give no volume and no error."""
    put_notes(tmp_path / MOUNTED).write_text('{"driverN')
    assert await Volumes(tmp_path).of_pods(["uid", "absent"]) == []


async def test_an_inline_volume_is_never_unpublished(tmp_path):
    for name, mode in (("scratch", "Ephemeral"), ("data", "Persistent")):
        directory = tmp_path / "pods/uid/volumes/kubernetes.io~csi" / name
        directory.mkdir(parents=True)
        notes = {"driverName": "driver", "volumeHandle": name, "volumeLifecycleMode": mode}
        (directory / "vol_data.json").write_text(json.dumps(notes))
    assert [each.handle for each in await Volumes(tmp_path).csi_mounts()] == ["data"]


def put_nested_file(top):
    (top / ".hidden/wal").mkdir(parents=True)
    (top / ".hidden/wal/0001").write_text("row")


def put_links(top):
    (top.parent / "elsewhere").mkdir()
    (top.parent / "elsewhere/file").write_text("row")
    for name, target in {"file": "../elsewhere/file", "directory": "../elsewhere", "loop": ".", "dead": "x"}.items():
        (top / name).symlink_to(target)


CONTENTS = {
    "nothing": (lambda top: None, False),
    "directories": (lambda top: (top / "a/b").mkdir(parents=True), False),
    "a pipe": (lambda top: os.mkfifo(top / "pipe"), False),
    "links": (put_links, False),
    "an empty file": (lambda top: (top / "initialised").touch(), True),
    "a nested file": (put_nested_file, True),
    "a directory that can't be read": (Path.rmdir, True),
}


@pytest.mark.parametrize(("fill", "may_hold_data"), CONTENTS.values(), ids=CONTENTS)
async def test_only_regular_files_are_data_in_an_empty_dir(tmp_path, fill, may_hold_data):
    directory = tmp_path / "pods/app/volumes/kubernetes.io~empty-dir"
    for name in ("data", "unused"):
        (directory / name).mkdir(parents=True)
    fill(directory / "data")
    pod = pod_of(empty_dir(), empty_dir(name="unused"), host_path("/srv", name="host"))
    expected = {("app", "unused")} if may_hold_data else {("app", "unused"), ("app", "data")}
    assert await Volumes(tmp_path).empty_dirs_without_files([pod]) == expected


@pytest.mark.parametrize(
    ("owner", "works_in", "may_hold_data"),
    [("app", "data", True), ("app", "data/db", True), ("app", "database", False), ("other", "data", False)],
)
async def test_an_empty_dir_that_the_pod_works_in_may_get_its_first_file_at_the_end(
    tmp_path, monkeypatch, owner, works_in, may_hold_data
):
    for directory in ("pods/app/volumes/kubernetes.io~empty-dir/data", works_in):
        (tmp_path / directory).mkdir(parents=True)
    monkeypatch.chdir(tmp_path / works_in)
    this_process = Process(os.getpid(), 0, "redis", 1, frozenset({owner}))
    monkeypatch.setattr("k3s_shutdownd.runtime.volumes.all_processes", lambda: [this_process])
    found = await Volumes(tmp_path).empty_dirs_without_files([pod_of(empty_dir(f"{tmp_path}/data/"))])
    assert found == (set() if may_hold_data else {("app", "data")})
