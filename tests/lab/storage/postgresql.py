"""Debian's PostgreSQL on a CSI volume."""

from __future__ import annotations

import contextlib
import itertools
import socket
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, BinaryIO

from ..containers import POSTGRES_UID
from ..guest import pgwire
from ..system import wait
from ..workloads import claim, mount, note, pod_spec, with_node_programs, workload
from .csi import csi_claim

if TYPE_CHECKING:
    from ..cluster import Lab

SCRIPT = f"""
    set -e
    export PGDATA=/data/cluster
    bin=$(echo /usr/lib/postgresql/*/bin)
    exec >>/data/postgres.log 2>&1
    [ -d $PGDATA ] || $bin/initdb --no-sync --no-locale --auth=trust >/dev/null
    printf 'local all all trust\\nhost all all all trust\\n' >$PGDATA/pg_hba.conf
    {note("start")}
    exec $bin/postgres -c listen_addresses='*' -c unix_socket_directories=/data -c shared_buffers=16MB
"""


def postgres(lab: Lab, name: str = "pg", **fields: Any) -> Postgres:
    """Runs a StatefulSet on a claim of the same name, and waits until it answers. It needs `install_csi`."""
    spec = pod_spec(stop_signal="INT", securityContext={"runAsUser": POSTGRES_UID}, **fields)
    spec["containers"][0]["command"] = ["sh", "-c", SCRIPT]
    spec["containers"][0]["readinessProbe"] = {"tcpSocket": {"port": 5432}, "periodSeconds": 1}
    mount(with_node_programs(spec), "/data", claim(name))
    lab.apply(*csi_claim(name), workload("StatefulSet", name, spec))
    database = Postgres(lab, name)
    database.wait_up()
    database.query("CREATE TABLE IF NOT EXISTS rows (id bigint PRIMARY KEY)")
    return database


class Postgres:
    """A client. The server's socket lies on the volume, so it is the same whichever node runs it."""

    def __init__(self, lab: Lab, name: str) -> None:
        self._lab, self._name, self._volume = lab, name, lab.san / name
        self._ids = itertools.count()

    @property
    def node(self) -> str | None:
        return self._lab.get("pod", f"{self._name}-0").get("spec", {}).get("nodeName")

    def log(self) -> str:
        """Of all its runs."""
        return (self._volume / "postgres.log").read_text()

    def query(self, sql: str) -> list[list[str | None]]:
        """Raises OSError if the server is away or reports an error."""
        with self._connect() as stream:
            return pgwire.query(stream, sql)

    def rows(self) -> set[int]:
        return {int(row[0]) for row in self.query("SELECT id FROM rows")}

    def wait_up(self, timeout: float = 90) -> None:
        def answers() -> bool:
            with contextlib.suppress(OSError):
                return bool(self.query("SELECT 1"))
            return False

        wait(answers, timeout, "answer from PostgreSQL")

    @contextlib.contextmanager
    def load(self, pause: float = 0.005) -> Iterator[list[int]]:
        """Inserts rows until the block ends, reconnecting as needed. Yields the ids acknowledged so far."""
        acknowledged, stopped = [], threading.Event()

        def write() -> None:
            while not stopped.wait(0.05):
                with contextlib.suppress(OSError), self._connect() as stream:
                    while not stopped.wait(pause):
                        row = next(self._ids)
                        pgwire.query(stream, f"INSERT INTO rows VALUES ({row})")
                        acknowledged.append(row)

        writer = threading.Thread(target=write, daemon=True)
        writer.start()
        try:
            wait(lambda: acknowledged, 30, "first row")
            yield acknowledged
        finally:
            stopped.set()
            writer.join()

    @contextlib.contextmanager
    def _connect(self) -> Iterator[BinaryIO]:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(10)
            connection.connect(str(self._volume / ".s.PGSQL.5432"))
            with pgwire.log_in(connection) as stream:
                yield stream
