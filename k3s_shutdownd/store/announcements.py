"""Another node's word that the whole cluster is going down. It is kept here, since the API may go before we do."""

import contextlib
import json

from k3s_shutdownd.host.files import replace_file
from k3s_shutdownd.model.errors import StoreError
from k3s_shutdownd.store.paths import Paths

_FILE = "announcement.json"


def keep_announcement(paths: Paths, node: str, lapses_at: float) -> None:
    with contextlib.suppress(StoreError):
        replace_file(paths.runtime / _FILE, json.dumps({"formatVersion": 1, "node": node, "lapsesAt": lapses_at}))


def drop_announcement(paths: Paths) -> None:
    with contextlib.suppress(OSError):
        (paths.runtime / _FILE).unlink()


def standing_announcer(paths: Paths, now: float) -> str | None:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        fields = json.loads((paths.runtime / _FILE).read_bytes())
        return str(fields["node"]) if now < fields["lapsesAt"] else None
    return None
