"""The connections to one API server, made with the credentials as they were at one time."""

import asyncio
import contextlib
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from urllib.parse import urlsplit

import aiohttp

from k3s_shutdownd.host.waiting import first_of, in_thread
from k3s_shutdownd.kube.credentials import last_written, open_client
from k3s_shutdownd.model.pods import Json

_HEAD_START = 1.5


class Session:
    def __init__(self, kubeconfig: Path, other_servers: Sequence[str], choice: int) -> None:
        """Reads files, so it is for a thread to call."""
        self._kubeconfig, self._client = kubeconfig, open_client(kubeconfig)
        self._credentials_written = last_written(kubeconfig, self._client)
        self._closed = asyncio.Event()
        self._responses: weakref.WeakSet[aiohttp.ClientResponse] = weakref.WeakSet()
        self.servers: list[str] = list(dict.fromkeys([self._client.configuration.host, *other_servers]))
        self.server = self.servers[choice % len(self.servers)]

    async def send(
        self, method: str, path: str, headers: Mapping[str, str], body: Json | None, timeout: float
    ) -> aiohttp.ClientResponse:
        call = self._client.call_api(method, self.server + path, headers, body, _request_timeout=timeout)
        reply = asyncio.ensure_future(call)
        if await first_of(self._closed.wait(), reply) == 0:
            await self._client.close()  # The call may have opened it again.
            raise aiohttp.ClientConnectionError("given up after another request had failed")
        response: aiohttp.ClientResponse = reply.result().response
        self._responses.add(response)
        return response

    async def credentials_were_replaced(self) -> bool:
        return await in_thread(lambda: last_written(self._kubeconfig, self._client)) != self._credentials_written

    async def live_server(self) -> str:
        """The first to complete a handshake. Never returns if none does."""
        return self.servers[await first_of(*map(self._shake_hands, self.servers)) or 0]

    async def close(self) -> None:
        """Closing the client alone would leave those waiting who connect, or who read a watch."""
        self._closed.set()
        for response in list(self._responses):
            response.close()
        await self._client.close()

    async def _shake_hands(self, server: str) -> None:
        """An agent's proxy takes any connection, so only TLS shows that a server is behind it."""
        await asyncio.sleep(0 if server == self.server else _HEAD_START)
        url = urlsplit(server)
        tls = self._client.rest_client.ssl_context if url.scheme == "https" else None
        while True:
            with contextlib.suppress(OSError):
                _, writer = await asyncio.open_connection(url.hostname, url.port or 443, ssl=tls)
                return writer.transport.abort()
            await asyncio.sleep(_HEAD_START)
