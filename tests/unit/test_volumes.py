import hashlib
import json
from pathlib import Path

import pytest

from k3s_shutdownd.k3s.volumes import Volumes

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
