"""This module reads the mount table, and has a child change it. No mount is ever touched from this process."""

import asyncio
import contextlib
import inspect
import itertools
import json
import os
import sys
from pathlib import Path
from typing import Literal

from k3s_shutdownd.core.errors import MountError
from k3s_shutdownd.core.mounts import Mount, parse_mountinfo
from k3s_shutdownd.host import unmounter
from k3s_shutdownd.host.children import Child
from k3s_shutdownd.host.procfs import shares_mounts_with_init
from k3s_shutdownd.host.tasks import log_failure

MountAction = Literal["sync", "isolate", "unmount", "force", "detach"]

# It is read now, since an upgrade may have replaced the file by the time of a shutdown.
_CHILD_PROGRAM = inspect.getsource(unmounter)


class Mounts:
    def __init__(self) -> None:
        self._child: Child | None = None
        self._requests: asyncio.WriteTransport | None = None
        self._starting = asyncio.Lock()
        self._listener: asyncio.Future[None] | None = None
        self._numbers = itertools.count()
        self._answers: dict[int, asyncio.Future[int]] = {}

    def table(self) -> list[Mount]:
        return parse_mountinfo(os.fsdecode(Path("/proc/self/mountinfo").read_bytes()))

    def are_the_hosts(self) -> bool:
        return shares_mounts_with_init(os.getpid())

    async def prepare(self) -> None:
        """Starts the child now, so that a slow start isn't taken for a frozen mount."""
        with contextlib.suppress(MountError):
            await self._running_child()

    async def perform(self, action: MountAction, path: str) -> None:
        """The call may never return. Cancelling it leaves the call blocked in the child."""
        requests = await self._running_child()
        number = next(self._numbers)
        self._answers[number] = asyncio.get_running_loop().create_future()
        try:
            requests.write(json.dumps([number, action, path]).encode() + b"\n")
            code = await self._answers[number]
        finally:
            del self._answers[number]
        if code:
            raise MountError(f"{action}: {os.strerror(code)}", code)

    def close(self) -> None:
        """Abandons the child."""
        if self._child:
            self._child.kill()
        if self._requests:
            self._requests.close()
        self._child = self._requests = None

    async def _running_child(self) -> asyncio.WriteTransport:
        async with self._starting:
            if self._requests is None:
                self.close()
                self._child = Child([sys.executable, "-I", "-S", "-c", _CHILD_PROGRAM], piped=True)
                try:
                    process = await self._child.start()
                except OSError as error:
                    raise MountError(f"can't start the unmounting process: {error.strerror}") from error
                loop, answers = asyncio.get_running_loop(), asyncio.StreamReader()
                await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(answers), process.stdout)
                self._requests, _ = await loop.connect_write_pipe(asyncio.Protocol, process.stdin)
                self._listener = asyncio.ensure_future(self._listen(self._child, answers))
            return self._requests

    async def _listen(self, child: Child, answers: asyncio.StreamReader) -> None:
        """However this ends, the calls under way fail, and the next one starts another child."""
        try:
            async for line in answers:
                number, code = map(int, line.split())
                if (answer := self._answers.get(number)) and not answer.done():
                    answer.set_result(code)
        except Exception as error:  # noqa: BLE001 - it is reported, with its traceback
            log_failure(error)
        if self._child is child:
            self.close()
            for answer in self._answers.values():
                if not answer.done():
                    answer.set_exception(MountError("the unmounting process died"))
