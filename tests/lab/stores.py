"""Real programs that keep numbers in a directory, each with a client that writes one and reads them all.

A client raises OSError if the program is away, or doesn't acknowledge.
"""

from __future__ import annotations

import shlex
import socket
import struct
from typing import Any, BinaryIO

from .containers import POSTGRES_UID
from .guest import pgwire
from .system import GUEST
from .workloads import Object, note, pod_spec, with_node_programs


class Store:
    stop_signal, user = "TERM", 0

    def pod(self, directory: str, port: int, **options: Any) -> Object:
        """The program is the container's main process, as in its own image. `options` are those of `pod_spec`."""
        options = {"prestop": False, "stop_signal": self.stop_signal, **options}
        spec = with_node_programs(pod_spec(securityContext={"runAsUser": self.user}, **options))
        spec["containers"][0]["command"] = ["sh", "-ec", f"{note('start')}\n{self.script(directory, port)}"]
        return spec

    def script(self, directory: str, port: int) -> str:
        raise NotImplementedError

    def write(self, connection: socket.socket, number: int) -> None:
        raise NotImplementedError

    def read(self, connection: socket.socket) -> set[int]:
        raise NotImplementedError


class PostgreSQL(Store):
    stop_signal, user = "INT", POSTGRES_UID

    def script(self, directory: str, port: int) -> str:
        return f"""
            export PGDATA={directory}/cluster PATH=$(echo /usr/lib/postgresql/*/bin):$PATH
            if [ ! -d $PGDATA ]; then
                initdb --no-sync --no-locale --auth=trust
                echo 'host all all all trust' >$PGDATA/pg_hba.conf
                echo 'CREATE TABLE rows (id bigint PRIMARY KEY)' | postgres --single
            fi
            exec postgres -h '*' -p {port} -k '' -c shared_buffers=16MB
        """

    def write(self, connection: socket.socket, number: int) -> None:
        with pgwire.log_in(connection) as stream:
            pgwire.query(stream, f"INSERT INTO rows VALUES ({number})")

    def read(self, connection: socket.socket) -> set[int]:
        with pgwire.log_in(connection) as stream:
            return {int(row) for (row,) in pgwire.query(stream, "SELECT id FROM rows")}


class SQLite(Store):
    def script(self, directory: str, port: int) -> str:
        program = shlex.quote((GUEST / "sqlite_writer.py").read_text())
        return f"exec /usr/bin/python3 -IBSc {program} {directory}/rows.db {port}"

    def write(self, connection: socket.socket, number: int) -> None:
        _expect(_ask(connection, str(number)), [b"ok"])

    def read(self, connection: socket.socket) -> set[int]:
        return set(map(int, _ask(connection, "all")))


class Redis(Store):
    """With its default settings: it saves when it stops, and otherwise after minutes."""

    def script(self, directory: str, port: int) -> str:
        return f"exec /usr/bin/redis-server --dir {directory} --port {port} --protected-mode no"

    def write(self, connection: socket.socket, number: int) -> None:
        _expect(_ask(connection, f"SADD rows {number}"), [b":1"])

    def read(self, connection: socket.socket) -> set[int]:
        # A status reply is a single line, as a list is not.
        script = "return redis.status_reply(' ' .. table.concat(redis.call('SMEMBERS', 'rows'), ' '))"
        status, *rows = _ask(connection, f'EVAL "{script}" 0')
        _expect(status, b"+")
        return set(map(int, rows))


class Mosquitto(Store):
    """Each number is a retained message. The broker saves them when it stops, and otherwise after half an hour."""

    CONNECT, CONNACK, PUBLISH, PUBACK, SUBSCRIBE = 0x10, 0x20, 0x30, 0x40, 0x82
    AT_LEAST_ONCE, RETAIN = 0x02, 0x01

    def script(self, directory: str, port: int) -> str:
        settings = f"user root,listener {port},allow_anonymous true,persistence true,persistence_location {directory}/"
        return f"echo '{settings}' | tr , '\\n' >/mosquitto.conf; exec /usr/sbin/mosquitto -c /mosquitto.conf"

    def write(self, connection: socket.socket, number: int) -> None:
        with self._log_in(connection) as stream:
            self._send(stream, self.PUBLISH | self.AT_LEAST_ONCE | self.RETAIN, _text(f"rows/{number}") + b"\0\1.")
            _expect(self._receive(stream)[0], self.PUBACK)

    def read(self, connection: socket.socket) -> set[int]:
        with self._log_in(connection) as stream:
            self._send(stream, self.SUBSCRIBE, b"\0\1" + _text("rows/#") + b"\0")
            # It comes back after all the retained messages.
            self._send(stream, self.PUBLISH, _text("rows/end") + b".")
            self._receive(stream)
            numbers = set()
            while (name := self._receive(stream)[1].partition(b"rows/")[2].removesuffix(b".")) != b"end":
                numbers.add(int(name))
            return numbers

    def _log_in(self, connection: socket.socket) -> BinaryIO:
        stream = connection.makefile("rwb")
        version, clean_session, keep_alive = 4, 2, 60
        flags = struct.pack("!BBH", version, clean_session, keep_alive)
        self._send(stream, self.CONNECT, _text("MQTT") + flags + _text(""))
        _expect(self._receive(stream), (self.CONNACK, b"\0\0"))
        return stream

    def _send(self, stream: BinaryIO, kind: int, body: bytes) -> None:
        """Every packet here is so short that its length is one byte."""
        stream.write(bytes([kind, len(body)]) + body)
        stream.flush()

    def _receive(self, stream: BinaryIO) -> tuple[int, bytes]:
        if len(head := stream.read(2)) < 2:
            raise ConnectionError("Mosquitto hung up")
        return head[0], stream.read(head[1])


def _text(text: str) -> bytes:
    return struct.pack("!H", len(text)) + text.encode()


def _ask(connection: socket.socket, line: str) -> list[bytes]:
    """Returns the words of the answer."""
    connection.sendall(f"{line}\r\n".encode())
    with connection.makefile("rb") as stream:
        answer = stream.readline()
    if not answer.endswith(b"\n"):
        raise ConnectionError("the program hung up")
    return answer.split()


def _expect(answer: object, expected: object) -> None:
    if answer != expected:
        raise OSError(f"the answer was {answer!r}")
