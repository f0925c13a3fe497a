"""As much of PostgreSQL's wire protocol as the lab's clients need, in pods and in the tests."""

from __future__ import annotations

import socket
import struct
from collections.abc import Iterator
from typing import BinaryIO


def log_in(connection: socket.socket) -> BinaryIO:
    stream = connection.makefile("rwb")
    _exchange(stream, b"", struct.pack("!HH", 3, 0) + b"user\0postgres\0\0")
    return stream


def query(stream: BinaryIO, sql: str) -> list[list[str | None]]:
    return _exchange(stream, b"Q", sql.encode() + b"\0")


def _exchange(stream: BinaryIO, kind: bytes, body: bytes) -> list[list[str | None]]:
    """Sends one message of the wire protocol, and collects rows until the server is ready again."""
    stream.write(kind + struct.pack("!I", len(body) + 4) + body)
    stream.flush()
    rows = []
    while len(head := stream.read(5)) == 5:
        kind, length = struct.unpack("!cI", head)
        body = stream.read(length - 4)
        if kind == b"Z":
            return rows
        if kind == b"E":
            raise OSError(body.replace(b"\0", b" ").decode())
        if kind == b"D":
            rows.append(list(_columns(body[2:])))
    raise ConnectionError("PostgreSQL hung up")


def _columns(body: bytes) -> Iterator[str | None]:
    while body:
        (length,) = struct.unpack_from("!i", body)
        yield None if length < 0 else body[4 : 4 + length].decode()
        body = body[4 + max(length, 0) :]
