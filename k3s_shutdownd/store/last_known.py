"""The API's last word on this node, kept in memory-backed /run for a process that starts after the API has gone."""

import contextlib
import json
from collections.abc import Iterable, Sequence

from k3s_shutdownd.host.files import replace_file
from k3s_shutdownd.model.errors import StoreError
from k3s_shutdownd.model.pods import Pod
from k3s_shutdownd.store.paths import Paths

_FORMAT_VERSION = 1


def save_last_known(paths: Paths, pods: Iterable[Pod], servers: Sequence[str]) -> None:
    document = {"formatVersion": _FORMAT_VERSION, "servers": servers, "pods": [vars(pod) for pod in pods]}
    with contextlib.suppress(StoreError):
        replace_file(paths.runtime / "pods.json", json.dumps(document))


def load_last_known(paths: Paths) -> tuple[list[Pod], list[str]]:
    try:
        document = json.loads((paths.runtime / "pods.json").read_bytes())
        return [Pod(**fields) for fields in document["pods"]], list(document["servers"])
    except (OSError, ValueError, KeyError, TypeError):
        return [], []
