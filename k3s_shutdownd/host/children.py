"""This module runs what others wrote: a child process, an operator's command, and a pod's HTTP hook."""

import contextlib
import io
import os
import signal
import subprocess
import tempfile
import threading
from collections.abc import Mapping, Sequence
from typing import IO
from urllib.parse import urljoin, urlsplit

import aiohttp

from k3s_shutdownd.core.errors import HookError
from k3s_shutdownd.host.files import cause_of
from k3s_shutdownd.host.waiting import in_thread

_REDIRECTS = (301, 302, 303, 307, 308)
_MOST_REQUESTS = 10
_LONGEST_QUOTE = 200


class Child:
    """A child runs in a session of its own, so that it can be killed with all that it has started."""

    def __init__(
        self,
        argv: Sequence[str],
        environment: Mapping[str, str] | None = None,
        *,
        piped: bool = False,
        output: IO[bytes] | None = None,
    ) -> None:
        """`output` is a file for all that it prints."""
        self._argv, self._environment, self._piped, self._output = argv, environment, piped, output
        self._process: subprocess.Popen[bytes] | None = None
        self._is_unwanted = threading.Event()

    async def start(self) -> "subprocess.Popen[bytes]":
        """Raises OSError."""
        return await in_thread(self._start)

    def kill(self) -> None:
        """Kills it, even if it hasn't finished starting. It may not be able to die yet, so nobody waits for it."""
        self._is_unwanted.set()
        if self._process and self._process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            threading.Thread(target=self._process.wait, daemon=True).start()

    def _start(self) -> "subprocess.Popen[bytes]":
        stdin, stdout = (subprocess.PIPE, subprocess.PIPE) if self._piped else (subprocess.DEVNULL, self._output)
        self._process = subprocess.Popen(
            self._argv,
            env=self._environment,
            cwd="/",
            stdin=stdin,
            stdout=stdout,
            stderr=self._output,
            start_new_session=True,
        )
        if self._is_unwanted.is_set():
            self.kill()
        return self._process


class Hooks:
    """No call has a time limit of its own: the caller cancels it."""

    async def http_get(self, url: str, headers: Sequence[tuple[str, str]]) -> None:
        """As in kubelet, any answer counts as success, and a redirect is followed only on the same host."""
        try:
            for _ in range(_MOST_REQUESTS):
                target = await self._get(url, headers)
                if target is None or urlsplit(target).hostname != urlsplit(url).hostname:
                    return
                url = target
        except (aiohttp.ClientError, ValueError) as error:
            # The library's message holds the URL, and that may hold a token.
            raise HookError(f"the HTTP request failed ({cause_of(error, 'no whole answer')})") from error
        raise HookError(f"it was redirected {_MOST_REQUESTS} times")

    async def _get(self, url: str, headers: Sequence[tuple[str, str]]) -> str | None:
        """Returns where it was redirected to. The pod's certificate isn't checked."""
        try:
            async with (
                aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=None)) as session,
                session.get(url, headers=list(headers), ssl=False, allow_redirects=False) as response,
            ):
                await response.content.read(10_000)
                location = response.headers.get("Location") if response.status in _REDIRECTS else None
                return urljoin(url, location) if location else None
        except aiohttp.ClientConnectorSSLError:
            # kubelet falls back too, and keeps the credentials back from a connection in the clear.
            harmless = [(name, value) for name, value in headers if name.lower() != "authorization"]
            return await self._get(url.replace("https:", "http:", 1), harmless)

    async def run(self, argv: Sequence[str], environment: Mapping[str, str]) -> None:
        await self._run(Child(argv, {**os.environ, **environment}))

    async def ask(self, argv: Sequence[str], environment: Mapping[str, str]) -> None:
        """Runs a command that is asked again and again. Of all that it prints, its failure has the last line."""
        with tempfile.TemporaryFile() as output:
            try:
                await self._run(Child(argv, {**os.environ, **environment}, output=output))
            except HookError as error:
                output.seek(max(0, output.seek(0, os.SEEK_END) - io.DEFAULT_BUFFER_SIZE))
                last_line = output.read().decode(errors="replace").strip().rpartition("\n")[2]
                raise HookError(f"{error}: {last_line[:_LONGEST_QUOTE]}" if last_line else str(error)) from error

    async def _run(self, child: Child) -> None:
        try:
            code = await in_thread((await child.start()).wait)
        except OSError as error:
            raise HookError(f"can't be run: {error.strerror}") from error
        finally:
            child.kill()
        if code:
            raise HookError(f"exited with {code}")
