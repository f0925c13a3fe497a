"""This module makes unary gRPC calls over a unix socket."""

from pathlib import Path
from typing import TypeVar

from google.protobuf.message import Message
from grpclib.client import Channel
from grpclib.const import Cardinality, Status
from grpclib.exceptions import GRPCError, ProtocolError, StreamTerminatedError

from k3s_shutdownd.core.errors import Error
from k3s_shutdownd.host.files import cause_of
from k3s_shutdownd.host.waiting import result_within

Reply = TypeVar("Reply", bound=Message)


class UnixChannel:
    def __init__(self, socket: Path, peer: str, error: type[Error]) -> None:
        self._socket, self._peer, self._error = socket, peer, error
        self._channel: Channel | None = None

    async def call(self, path: str, request: Message, reply: type[Reply], timeout: float) -> Reply:
        """What is gone already gives an empty reply: for a shutdown, that is no failure."""
        method = path.rpartition("/")[2]
        silence = self._error(f"{self._peer} didn't answer {method} within {timeout:.0f} s")
        try:
            return await result_within(timeout, self._exchange(path, request, reply), silence)
        except GRPCError as error:
            if error.status is Status.NOT_FOUND:
                return reply()
            raise self._error(f"{method}: {error.message}") from error
        except (FileNotFoundError, ConnectionRefusedError) as error:
            raise self._error(f"nothing listens on {self._socket}") from error
        except (OSError, StreamTerminatedError, ProtocolError) as error:
            raise self._error(f"{method}: {cause_of(error, f'{self._peer} hung up')}") from error

    def close(self) -> None:
        if self._channel:
            self._channel.close()
            self._channel = None

    async def _exchange(self, path: str, request: Message, reply: type[Reply]) -> Reply:
        self._channel = self._channel or Channel(path=str(self._socket))
        async with self._channel.request(path, Cardinality.UNARY_UNARY, type(request), reply) as stream:
            await stream.send_message(request, end=True)
            return await stream.recv_message() or reply()
