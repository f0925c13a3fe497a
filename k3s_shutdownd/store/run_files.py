"""By these small files under /run, our processes tell each other what they know."""

import contextlib
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from k3s_shutdownd.core.errors import FormatError, StoreError
from k3s_shutdownd.core.installation import Location
from k3s_shutdownd.core.messages import RebootWait
from k3s_shutdownd.core.pods import Pod
from k3s_shutdownd.core.processes import Process
from k3s_shutdownd.core.schema import Schema, camel_case
from k3s_shutdownd.host.files import replace_file
from k3s_shutdownd.host.procfs import is_alive
from k3s_shutdownd.plan import timing
from k3s_shutdownd.store.paths import Paths

T = TypeVar("T")


@dataclass
class DaemonStatus:
    pid: int
    started: int
    lock_held: bool = False
    deadline: float = 0
    logind_limit: float | None = None
    node: str | None = None
    waiting_for: str | None = None
    """This says why the node isn't back in service yet."""
    config_digest: str = ""
    config_problem: str | None = None
    observe_only: bool = False
    k3s_problem: str | None = None
    is_draining: bool = False
    """A command is draining the node."""
    maintenance: str | None = None
    not_ready: str | None = None
    """This says which of the pods that were ready before the last shutdown aren't again yet, and why."""
    not_recovered: Sequence[str] = ()
    """These are their workloads, once that has lasted too long."""
    reboot_required: bool | None = None
    reboot_timer: bool | None = None
    reboot_lock: str | None = None
    """This node holds the lock."""
    reboot_waits_for: str | None = None
    """This is the reason for its wait, while a `reboot` is under way here."""

    @property
    def protection(self) -> str:
        if self.k3s_problem or not self.lock_held:
            return "unprotected"
        return "observing" if self.observe_only else "protected"


@dataclass(frozen=True)
class _LastKnown:
    """This keeps the API's last word on this node, for a process that starts after the API has gone."""

    pods: Sequence[Pod]
    servers: Sequence[str]


@camel_case
@dataclass(frozen=True)
class _Announcement:
    """This is another node's word that the whole cluster is going down.

    It is kept, since the API may go before we do.
    """

    node: str
    lapses_at: float


@camel_case
@dataclass(frozen=True)
class DeadlineOverride:
    """Any process may ask with this that the shutdown finish sooner."""

    deadline: float = math.inf
    cluster: bool = False


@camel_case
@dataclass(frozen=True)
class Waiter:
    """This is the `reboot` that runs on this node."""

    pid: int
    started: int
    waiting: RebootWait | None = None

    @property
    def process(self) -> Process:
        return Process(self.pid, self.started)


@camel_case
@dataclass(frozen=True)
class ApiOutage:
    """This is the last outage of the API that the daemon has seen."""

    began_at: float
    ended_at: float | None = None

    @property
    def settled_at(self) -> float:
        """The API's other clients have their watches back by then."""
        if self.ended_at is None:
            return math.inf
        return self.ended_at + timing.for_watches_to_recover(self.ended_at - self.began_at)


@dataclass(frozen=True)
class RunFile(Generic[T]):
    name: str
    schema: Schema[T]

    def write(self, paths: Paths, value: T) -> None:
        replace_file(paths.runtime / self.name, self.schema.render(value))

    def read(self, paths: Paths) -> T | None:
        """A file that is damaged counts as absent. Only the lack of root is an error."""
        try:
            return self.schema.parse((paths.runtime / self.name).read_bytes())
        except PermissionError:
            raise
        except (OSError, FormatError):
            return None

    def remove(self, paths: Paths) -> None:
        with contextlib.suppress(OSError):
            (paths.runtime / self.name).unlink()


_DAEMON_STATUS = RunFile[DaemonStatus]("daemon.json", Schema(DaemonStatus))
_LAST_KNOWN = RunFile[_LastKnown]("pods.json", Schema(_LastKnown))
_LAST_SEEN = RunFile[Location]("k3s.json", Schema(Location))
_ANNOUNCEMENT = RunFile[_Announcement]("announcement.json", Schema(_Announcement))
DEADLINE_OVERRIDE = RunFile[DeadlineOverride]("urgency.json", Schema(DeadlineOverride))
WAITER = RunFile[Waiter]("reboot.json", Schema(Waiter))
API_OUTAGE = RunFile[ApiOutage]("api.json", Schema(ApiOutage))


def write_status(paths: Paths, status: DaemonStatus) -> None:
    _DAEMON_STATUS.write(paths, status)


def read_status(paths: Paths) -> DaemonStatus | None:
    """Returns None unless the daemon that wrote it still runs."""
    status = _DAEMON_STATUS.read(paths)
    return status if status and is_alive(Process(status.pid, status.started)) else None


def read_waiter(paths: Paths) -> Waiter | None:
    """Returns None unless that `reboot` still runs."""
    waiter = WAITER.read(paths)
    return waiter if waiter and is_alive(waiter.process) else None


def save_last_known(paths: Paths, pods: Iterable[Pod], servers: Sequence[str]) -> None:
    # An old list of containers would pass for a sign that kubelet doesn't know the newer ones.
    lasting = [replace(pod, reported=None) for pod in pods]
    with contextlib.suppress(StoreError):
        _LAST_KNOWN.write(paths, _LastKnown(lasting, servers))


def load_last_known(paths: Paths) -> tuple[list[Pod], list[str]]:
    known = _LAST_KNOWN.read(paths)
    return (list(known.pods), list(known.servers)) if known else ([], [])


def save_last_seen(paths: Paths, location: Location) -> None:
    with contextlib.suppress(StoreError):
        _LAST_SEEN.write(paths, location)


def load_last_seen(paths: Paths) -> Location:
    """Returns where k3s last ran in this boot, for when it has stopped and its containers haven't."""
    return _LAST_SEEN.read(paths) or Location()


def keep_announcement(paths: Paths, node: str, lapses_at: float) -> None:
    with contextlib.suppress(StoreError):
        _ANNOUNCEMENT.write(paths, _Announcement(node, lapses_at))


def drop_announcement(paths: Paths) -> None:
    _ANNOUNCEMENT.remove(paths)


def standing_announcer(paths: Paths, now: float) -> str | None:
    announcement = _ANNOUNCEMENT.read(paths)
    return announcement.node if announcement and now < announcement.lapses_at else None
