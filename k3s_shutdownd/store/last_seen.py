"""Where k3s last ran in this boot, for when it has stopped and its containers haven't."""

import contextlib
import json

from k3s_shutdownd.host.files import replace_file
from k3s_shutdownd.model.errors import StoreError
from k3s_shutdownd.model.installation import Location
from k3s_shutdownd.store.paths import Paths

_FILE = "k3s.json"
_KEYS = ("unit", "is_server", "data_dir", "kubelet_root", "binaries")


def save_last_seen(paths: Paths, location: Location) -> None:
    with contextlib.suppress(StoreError):
        replace_file(paths.runtime / _FILE, json.dumps({"formatVersion": 1, **vars(location)}))


def load_last_seen(paths: Paths) -> Location:
    with contextlib.suppress(OSError, ValueError, AttributeError):
        fields = json.loads((paths.runtime / _FILE).read_bytes())
        return Location(*map(fields.get, _KEYS))
    return Location()
