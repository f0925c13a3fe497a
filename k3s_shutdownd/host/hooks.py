"""Running what others wrote: a pod's HTTP hook, and an operator's command."""

import os
from collections.abc import Mapping, Sequence

import aiohttp

from k3s_shutdownd.host.children import Child
from k3s_shutdownd.host.waiting import in_thread
from k3s_shutdownd.model.errors import HookError


class Hooks:
    """Neither call has a time limit of its own: the caller cancels it."""

    async def http_get(self, url: str, headers: Sequence[tuple[str, str]]) -> None:
        """As in kubelet, any answer counts as success, and the pod's certificate isn't checked."""
        try:
            async with (
                aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=None)) as session,
                session.get(url, headers=list(headers), ssl=False, allow_redirects=False) as response,
            ):
                await response.content.read(10_000)
        except aiohttp.ClientConnectorSSLError:
            # kubelet falls back too, and keeps the credentials back from a connection in the clear.
            harmless = [(name, value) for name, value in headers if name.lower() != "authorization"]
            await self.http_get(url.replace("https:", "http:", 1), harmless)
        except (aiohttp.ClientError, ValueError) as error:
            # The library's message holds the URL, and that may hold a token.
            raise HookError(f"the HTTP request failed ({type(error).__name__})") from error

    async def run(self, argv: Sequence[str], environment: Mapping[str, str]) -> None:
        child = Child(argv, {**os.environ, **environment})
        try:
            code = await in_thread((await child.start()).wait)
        except OSError as error:
            raise HookError(f"can't be run: {error.strerror}") from error
        finally:
            child.kill()
        if code:
            raise HookError(f"exited with {code}")
