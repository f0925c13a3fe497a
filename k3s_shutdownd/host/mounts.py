"""The mount table, and changes to it. No mount is ever touched from this process."""

import asyncio
import contextlib
import inspect
import itertools
import json
import os
import sys
from pathlib import Path
from typing import Literal

from k3s_shutdownd.host import unmounter
from k3s_shutdownd.host.procfs import shares_mounts_with_init
from k3s_shutdownd.model.errors import MountError
from k3s_shutdownd.model.mountinfo import Mount, parse_mountinfo

Action = Literal["sync", "isolate", "unmount", "force", "detach"]

# Read now: by the time of a shutdown, an upgrade may have replaced the file.
_CHILD_PROGRAM = inspect.getsource(unmounter)


class Mounts:
    def __init__(self) -> None:
        self._child: asyncio.subprocess.Process | None = None
        self._starting = asyncio.Lock()
        self._listener: asyncio.Future[None] | None = None
        self._numbers = itertools.count()
        self._answers: dict[int, asyncio.Future[int]] = {}

    def table(self) -> list[Mount]:
        return parse_mountinfo(os.fsdecode(Path("/proc/self/mountinfo").read_bytes()))

    def are_the_hosts(self) -> bool:
        return shares_mounts_with_init(os.getpid())

    async def perform(self, action: Action, path: str) -> None:
        """May never return. Cancelling it leaves the call blocked in the child."""
        child = await self._running_child()
        assert child.stdin
        number = next(self._numbers)
        self._answers[number] = asyncio.get_running_loop().create_future()
        try:
            child.stdin.write(json.dumps([number, action, path]).encode() + b"\n")
            code = await self._answers[number]
        finally:
            del self._answers[number]
        if code:
            raise MountError(f"{action}: {os.strerror(code)}", code)

    def close(self) -> None:
        """Abandons the child. It may not be able to die yet, so nobody waits for it."""
        if child := self._child:
            self._child = None
            with contextlib.suppress(ProcessLookupError):
                child.kill()

    async def _running_child(self) -> asyncio.subprocess.Process:
        async with self._starting:
            if self._child is None:
                pipe = asyncio.subprocess.PIPE
                try:
                    self._child = await asyncio.create_subprocess_exec(
                        *(sys.executable, "-I", "-S", "-c", _CHILD_PROGRAM),
                        stdin=pipe,
                        stdout=pipe,
                        cwd="/",
                        start_new_session=True,
                    )
                except OSError as error:
                    raise MountError(f"can't start the unmounting process: {error.strerror}") from error
                self._listener = asyncio.ensure_future(self._listen(self._child))
            return self._child

    async def _listen(self, child: asyncio.subprocess.Process) -> None:
        assert child.stdout
        async for line in child.stdout:
            number, code = map(int, line.split())
            if (answer := self._answers.get(number)) and not answer.done():
                answer.set_result(code)
        if self._child is child:
            self._child = None
            for answer in self._answers.values():
                if not answer.done():
                    answer.set_exception(MountError("the unmounting process died"))
