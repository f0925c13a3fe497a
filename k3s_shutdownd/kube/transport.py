"""Requests go to whichever API server answers, as plain JSON. The typed client would cost 26 MB and a second."""

import asyncio
import base64
import contextlib
import json
import math
import os
import re
import ssl
import tempfile
import weakref
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO
from urllib.parse import urlencode, urlsplit

import aiohttp
from kubernetes.aio.client.configuration import Configuration
from kubernetes.aio.client.rest import RESTClientObject

from k3s_shutdownd import __version__
from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.errors import ApiError, ApiRefusedError, ApiUnavailableError, ConfigError, DisruptionBudgetError
from k3s_shutdownd.core.schema import Json
from k3s_shutdownd.host.files import cause_of
from k3s_shutdownd.host.waiting import first_of, in_thread, now, pause_while_busy, result_within, within
from k3s_shutdownd.host.yaml_files import read_mapping

_OPEN_FILES = "/proc/self/fd"

_USER_AGENT = f"k3s-shutdownd/{__version__}"
_NETWORK_ERRORS = (aiohttp.ClientError, asyncio.TimeoutError, OSError, ValueError)
_CLOSED_MEANWHILE = (RuntimeError, AssertionError)
"""aiohttp raises these in a request whose session another request's failure has closed."""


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
        call = self._client.request(method, self.server + path, headers, body, _request_timeout=timeout)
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
        """Returns the first server to complete a handshake. It never returns if none does."""
        return self.servers[await first_of(*map(self._shake_hands, self.servers)) or 0]

    async def close(self) -> None:
        """Closing the client alone would leave those waiting who connect, or who read a watch."""
        self._closed.set()
        for response in list(self._responses):
            response.close()
        await self._client.close()

    async def _shake_hands(self, server: str) -> None:
        """An agent's proxy takes any connection, so only TLS shows that a server is behind it."""
        if server != self.server:
            await pause_while_busy(timeouts.ANNOUNCED_SILENCE)
        url = urlsplit(server)
        tls = self._client.ssl_context if url.scheme == "https" else None
        while True:
            with contextlib.suppress(OSError):
                _, writer = await asyncio.open_connection(url.hostname, url.port or 443, ssl=tls)
                return writer.transport.abort()
            await asyncio.sleep(timeouts.ANNOUNCED_SILENCE)


def open_client(kubeconfig: Path) -> RESTClientObject:
    """Reads every file anew, because k3s reissues its certificates at each start. Call it in a thread.

    The library's own loader would copy embedded keys to temporary files, and fail on a full disk.
    """
    try:
        document = read_mapping(kubeconfig)
        context = _named(document, "context", document["current-context"])
        cluster, user = _named(document, "cluster", context["cluster"]), _named(document, "user", context["user"])
        with (
            _file(cluster, "certificate-authority", kubeconfig) as authority,
            _file(user, "client-certificate", kubeconfig) as certificate,
            _file(user, "client-key", kubeconfig) as key,
        ):
            settings = Configuration(cluster["server"], ssl_ca_cert=authority, cert_file=certificate, key_file=key)
            settings.connection_pool_maxsize = 0
            settings.client_session_kwargs = {"trust_env": False}  # No request goes through a proxy.
            settings.disable_strict_ssl_verification = True  # Python 3.13 asks for extensions that Go doesn't.
            return RESTClientObject(settings)
    except ConfigError as error:
        raise ApiUnavailableError(f"no credentials: {error}") from error
    except (OSError, ssl.SSLError, ValueError) as error:
        cause = cause_of(error, "they are damaged")
        raise ApiUnavailableError(f"can't load the certificates of {kubeconfig}: {cause}") from error
    except (LookupError, TypeError) as error:
        raise ApiUnavailableError(f"{kubeconfig} has no server with a client certificate") from error


def last_written(kubeconfig: Path, client: RESTClientObject) -> int:
    """It changes when the client's certificate is replaced, whether that has a file of its own or is embedded."""
    certificate = Path(client.configuration.cert_file)
    with contextlib.suppress(OSError):
        return (kubeconfig if certificate.is_relative_to(_OPEN_FILES) else certificate).stat().st_mtime_ns
    return 0


def _named(document: Json, kind: str, name: str) -> Json:
    sections: dict[str, Json] = {entry["name"]: entry[kind] for entry in document[f"{kind}s"]}
    return sections[name]


@contextlib.contextmanager
def _file(section: Json, key: str, kubeconfig: Path) -> Iterator[str]:
    if f"{key}-data" not in section:
        yield str(kubeconfig.parent / section[key])
        return
    with _file_in_memory(key) as memory:
        memory.write(base64.b64decode(section[f"{key}-data"]))
        yield f"{_OPEN_FILES}/{memory.fileno()}"


def _file_in_memory(name: str) -> IO[bytes]:
    if hasattr(os, "memfd_create"):  # A Python built for old systems lacks it.
        return os.fdopen(os.memfd_create(name), "wb", buffering=0)
    return tempfile.TemporaryFile(buffering=0, dir="/dev/shm")


class Transport:
    """It tries the kubeconfig's server first. When a server fails it moves on to the next, with fresh credentials."""

    def __init__(self, kubeconfig: Path, other_servers: Callable[[], Sequence[str]] = tuple) -> None:
        self.heard_at = -math.inf
        """A server last gave a sign of life at this time, be it only a handshake."""
        self.date: str | None = None
        """This is the Date header of a server's last answer, with the time by its clock."""
        self._kubeconfig, self._other_servers = kubeconfig, other_servers
        self._choice = 0
        self._session: Session | None = None
        self._opening = asyncio.Lock()
        self._closing: set[asyncio.Task[None]] = set()
        self._unanswered = 0
        self._watchdog: asyncio.Task[None] | None = None

    @property
    def uses_own_server(self) -> bool:
        return self._session is not None and self._session.server == self._session.servers[0]

    async def request(self, method: str, path: str, body: Json | None = None) -> Json:
        async with self._response(
            method, path, body, timeouts.API_READ if method == "GET" else timeouts.API_WRITE
        ) as response:
            answer: Json = json.loads(await response.read())
            return answer

    async def watch(self, path: str, selectors: Mapping[str, str], version: str) -> AsyncIterator[Json]:
        """Yields events until the server ends the watch, as it does every two minutes."""
        query = {**selectors, "resourceVersion": version, "timeoutSeconds": round(timeouts.CHORE)}
        url = f"{path}?watch=1&allowWatchBookmarks=1&{urlencode(query)}"
        async with self._response("GET", url, None, timeouts.CHORE + timeouts.API_READ) as response:
            async for line in response.content:
                event = json.loads(line)
                if event["type"] == "ERROR":
                    raise ApiRefusedError(event["object"].get("code", 0), event["object"].get("message", ""))
                yield event

    async def close(self) -> None:
        if self._watchdog:
            self._watchdog.cancel()
        if self._session:
            await self._leave(self._session, self._choice)
        await asyncio.gather(*self._closing)

    @contextlib.asynccontextmanager
    async def _response(
        self, method: str, path: str, body: Json | None, timeout: float
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        session = self._session or await self._open()
        try:
            async with await self._send(session, method, path, body, timeout) as response:
                if response.status < 400:
                    yield response
                    return
                error = error_from(response.status, response.headers, await response.read())
        except (*_NETWORK_ERRORS, *_CLOSED_MEANWHILE) as failure:
            await self._leave(session, self._choice + 1)
            raise ApiUnavailableError(f"{session.server}: {cause_of(failure, 'no whole answer')}") from failure
        if response.status == 403 and await session.credentials_were_replaced():
            error = ApiUnavailableError("the credentials have been replaced")
        # Being busy, or failing to change one object, is no reason to think that another server would do better.
        if isinstance(error, ApiUnavailableError) and (
            response.status in (401, 403, 503) or (method == "GET" and response.status >= 500)
        ):
            await self._leave(session, self._choice + 1)
        raise error

    async def _send(
        self, session: Session, method: str, path: str, body: Json | None, timeout: float
    ) -> aiohttp.ClientResponse:
        content_type = "application/strategic-merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Accept": "application/json", "Content-Type": content_type, "User-Agent": _USER_AGENT}
        if self._watchdog is None or self._watchdog.done():
            self._watchdog = asyncio.create_task(self._tell_slow_from_dead())
        self._unanswered += 1
        try:
            response = await session.send(method, path, headers, body, timeout)
        finally:
            self._unanswered -= 1
        self.heard_at, self.date = now(), response.headers.get("Date")
        return response

    async def _open(self) -> Session:
        async with self._opening:
            if self._session is None:
                reading = in_thread(lambda: Session(self._kubeconfig, self._other_servers(), self._choice))
                stalled = ApiUnavailableError(f"reading {self._kubeconfig} takes too long; is its disk stalled?")
                self._session = await result_within(timeouts.API_READ, reading, stalled)
            return self._session

    async def _leave(self, session: Session, choice: int) -> None:
        """All that waits on this server fails with it, watches too, and can try the next."""
        if session is self._session:
            self._session, self._choice = None, choice
            self._closing.add(closing := asyncio.create_task(session.close()))
            closing.add_done_callback(self._closing.discard)
            await asyncio.shield(closing)  # Our caller may be cancelled.

    async def _tell_slow_from_dead(self) -> None:
        """A server that waits for etcd or a webhook still shakes hands."""
        while True:
            await pause_while_busy(timeouts.MOMENT)
            if not self._unanswered:
                return
            if (session := self._session) and now() >= self.heard_at + timeouts.MOMENT:
                asked, search = now(), asyncio.ensure_future(session.live_server())
                if await within(timeouts.API_READ, search):
                    was_silent, self.heard_at = self.heard_at < asked, now()
                    if was_silent and search.result() != session.server:
                        await self._leave(session, session.servers.index(search.result()))


def error_from(status: int, headers: Mapping[str, str], body: bytes) -> ApiError:
    try:
        answer = json.loads(body)
        message = str(answer["message"])
        causes = [str(each["message"]) for each in answer.get("details", {}).get("causes", ()) if status == 429]
    except (ValueError, KeyError, TypeError, AttributeError):
        message, causes = body[:200].decode(errors="replace").strip(), []
    error = _classify(status, " ".join([message, *causes]))
    if (seconds := headers.get("Retry-After", "")).isdecimal():
        error.retry_after = min(int(seconds), timeouts.LONGEST_RETRY_AFTER)
    return error


def _classify(status: int, message: str) -> ApiError:
    # A webhook may refuse an eviction in the same way, as KubeVirt's does while a machine migrates.
    if status == 429 and ("disruption budget" in message or "admission webhook" in message):
        counts = re.search(r"needs (\d+) healthy pods and has (\d+)", message)
        pods_short = int(counts[1]) - int(counts[2]) + 1 if counts else None
        return DisruptionBudgetError(message, permanent=False, pods_short=pods_short)
    if status == 500 and "more than one PodDisruptionBudget" in message:
        return DisruptionBudgetError(message, permanent=True)
    # A webhook that is down, or says no, stops only the requests that it applies to.
    if "failed calling webhook" in message or "admission webhook" in message:
        return ApiRefusedError(status, message)
    if status in (401, 429) or status >= 500:
        return ApiUnavailableError(f"{status} {message}")
    return ApiRefusedError(status, message)
