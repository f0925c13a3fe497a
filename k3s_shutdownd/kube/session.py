"""The connections to one API server, made with a kubeconfig whose user has a client certificate, as all of k3s's do."""

import asyncio
import base64
import contextlib
import os
import ssl
import tempfile
import weakref
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO
from urllib.parse import urlsplit

import aiohttp
from kubernetes.aio.client import ApiClient, Configuration

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.errors import ApiUnavailableError, ConfigError
from k3s_shutdownd.core.schema import Json
from k3s_shutdownd.host.files import cause_of
from k3s_shutdownd.host.waiting import first_of, in_thread
from k3s_shutdownd.host.yaml_files import read_mapping

_OPEN_FILES = "/proc/self/fd"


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
        await asyncio.sleep(0 if server == self.server else timeouts.ANNOUNCED_SILENCE)
        url = urlsplit(server)
        tls = self._client.rest_client.ssl_context if url.scheme == "https" else None
        while True:
            with contextlib.suppress(OSError):
                _, writer = await asyncio.open_connection(url.hostname, url.port or 443, ssl=tls)
                return writer.transport.abort()
            await asyncio.sleep(timeouts.ANNOUNCED_SILENCE)


def open_client(kubeconfig: Path) -> ApiClient:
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
            settings.client_session_kwargs = {"trust_env": False}  # Never through a proxy.
            settings.disable_strict_ssl_verification = True  # Python 3.13 asks for extensions that Go doesn't.
            return ApiClient(settings)
    except ConfigError as error:
        raise ApiUnavailableError(f"no credentials: {error}") from error
    except (OSError, ssl.SSLError, ValueError) as error:
        cause = cause_of(error, "they are damaged")
        raise ApiUnavailableError(f"can't load the certificates of {kubeconfig}: {cause}") from error
    except (LookupError, TypeError) as error:
        raise ApiUnavailableError(f"{kubeconfig} has no server with a client certificate") from error


def last_written(kubeconfig: Path, client: ApiClient) -> int:
    """Changes when the client's certificate is replaced, whether it has a file of its own or is embedded."""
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
