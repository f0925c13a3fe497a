"""This note says which pods were ready as a shutdown began. It stands until they are ready again."""

import contextlib

from k3s_shutdownd.core.errors import FormatError
from k3s_shutdownd.core.schema import Schema
from k3s_shutdownd.host.files import replace_file
from k3s_shutdownd.plan.way_back import ReadyBefore
from k3s_shutdownd.store.paths import Paths

_FILE = "ready.json"
_SCHEMA = Schema[ReadyBefore](ReadyBefore)


def save_ready_before(paths: Paths, ready: ReadyBefore) -> None:
    replace_file(paths.state / _FILE, _SCHEMA.render(ready), durable=True)


def load_ready_before(paths: Paths) -> ReadyBefore | None:
    """A note that is damaged counts as absent."""
    with contextlib.suppress(OSError, FormatError):
        return _SCHEMA.parse((paths.state / _FILE).read_bytes())
    return None


def drop_ready_before(paths: Paths, ready: ReadyBefore) -> None:
    """Removes the note, unless another shutdown has written its own since."""
    if load_ready_before(paths) == ready:
        (paths.state / _FILE).unlink(missing_ok=True)
