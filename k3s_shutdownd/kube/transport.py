"""Requests to whichever API server answers, as plain JSON. The typed client would cost 26 MB and a second."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import aiohttp
from kubernetes.aio.client import ApiClient

from k3s_shutdownd import __version__
from k3s_shutdownd.kube.credentials import last_written, open_client
from k3s_shutdownd.model.errors import ApiError, ApiRefusedError, ApiUnavailableError, DisruptionBudgetError
from k3s_shutdownd.model.pods import Json

TIMEOUT = 3.0
_WATCH_SECONDS = 120
_USER_AGENT = f"k3s-shutdownd/{__version__}"
_NETWORK_ERRORS = (aiohttp.ClientError, asyncio.TimeoutError, OSError, ValueError)
_CLOSED_MEANWHILE = (RuntimeError, AssertionError)
"""What aiohttp raises in a request whose session another request's failure has closed."""


class Transport:
    """Tries the kubeconfig's server first. After a failure it moves on to the next, with fresh credentials."""

    def __init__(self, kubeconfig: Path, other_servers: Callable[[], Sequence[str]] = tuple) -> None:
        self._kubeconfig = kubeconfig
        self._other_servers = other_servers
        self._failures = 0
        self._client: ApiClient | None = None
        self._server = ""
        self._credentials_written = 0

    @property
    def uses_own_server(self) -> bool:
        return self._client is not None and self._server == self._client.configuration.host

    async def request(self, method: str, path: str, body: Json | None = None, timeout: float = TIMEOUT) -> Json:
        async with self._response(method, path, body, timeout) as response:
            answer: Json = json.loads(await response.read())
            return answer

    async def watch(self, path: str, selector: str, version: str) -> AsyncIterator[Json]:
        """Yields events until the server ends the watch, as it does every two minutes."""
        query = {"fieldSelector": selector, "resourceVersion": version, "timeoutSeconds": _WATCH_SECONDS}
        url = f"{path}?watch=1&allowWatchBookmarks=1&{urlencode(query)}"
        async with self._response("GET", url, None, _WATCH_SECONDS + 10) as response:
            async for line in response.content:
                event = json.loads(line)
                if event["type"] == "ERROR":
                    raise ApiRefusedError(event["object"].get("code", 0), event["object"].get("message", ""))
                yield event

    async def close(self) -> None:
        if client := self._client:
            self._client = None
            await client.close()

    @contextlib.asynccontextmanager
    async def _response(self, method: str, path: str, body: Json | None, timeout: float) -> AsyncIterator[Any]:
        client = self._client or self._connect()
        server = self._server
        content_type = "application/strategic-merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Accept": "application/json", "Content-Type": content_type, "User-Agent": _USER_AGENT}
        try:
            reply = await client.call_api(method, server + path, headers, body, _request_timeout=timeout)
            async with reply.response as response:
                if response.status == 403 and last_written(self._kubeconfig, client) != self._credentials_written:
                    raise ApiUnavailableError("our credentials have been replaced")
                if response.status >= 400:
                    raise _error(response.status, await response.read())
                yield response
        except (*_NETWORK_ERRORS, *_CLOSED_MEANWHILE, ApiUnavailableError) as error:
            if client is self._client:
                self._failures += 1
                await self.close()  # Requests that hang on this server fail with it, and can try the next.
            raise ApiUnavailableError(f"{server}: {str(error) or 'no answer'}") from error

    def _connect(self) -> ApiClient:
        self._client = open_client(self._kubeconfig)
        self._credentials_written = last_written(self._kubeconfig, self._client)
        servers = [self._client.configuration.host, *self._other_servers()]
        self._server = servers[self._failures % len(servers)]
        return self._client


def _error(status: int, body: bytes) -> ApiError:
    try:
        message = str(json.loads(body)["message"])
    except (ValueError, KeyError, TypeError):
        message = body[:200].decode(errors="replace").strip()
    # A webhook may refuse an eviction in the same way, as KubeVirt's does while a machine migrates.
    if status == 429 and ("disruption budget" in message or "admission webhook" in message):
        return DisruptionBudgetError(message, permanent=False)
    if status == 500 and "more than one PodDisruptionBudget" in message:
        return DisruptionBudgetError(message, permanent=True)
    # A webhook that is down stops only the requests that it applies to.
    if (status in (401, 429) or status >= 500) and "failed calling webhook" not in message:
        return ApiUnavailableError(f"{status} {message}")
    return ApiRefusedError(status, message)
