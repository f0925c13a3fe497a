"""An informer lists objects and keeps a live copy of them, which holds the last word when the API goes."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Generic, TypeVar
from urllib.parse import urlencode

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.errors import ApiError, ApiRefusedError
from k3s_shutdownd.core.schema import Json
from k3s_shutdownd.host.tasks import guarded, log_failure
from k3s_shutdownd.host.waiting import retry_forever
from k3s_shutdownd.kube.transport import Transport

T = TypeVar("T")


class Informer(Generic[T]):
    def __init__(self, follow: Callable[[], AsyncIterator[dict[str, T]]], items: dict[str, T]) -> None:
        self.items = items
        self.fresh = False
        self.problem: str | None = None
        self._follow = follow
        self._change = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    @property
    def is_running(self) -> bool:
        return self._task is not None

    def restart(self) -> None:
        """Lists again: a watch may have died without a sign."""
        self.stop()
        self._task = asyncio.create_task(guarded(self._run, self._crash))

    def stop(self) -> None:
        self.fresh = False
        if self._task:
            self._task.cancel()
            self._task = None

    def forget(self) -> None:
        """Use it for objects that matter only for a while."""
        self.stop()
        self.items = {}
        self._announce()

    def changed(self) -> "asyncio.Event":
        """Returns an event that is set at the next change. Take it before looking, and no change can slip by."""
        return self._change

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._change.wait()

    async def _run(self) -> None:
        while True:
            await retry_forever(self._follow_until_broken, self._fail)
            await asyncio.sleep(timeouts.POLL)

    async def _follow_until_broken(self) -> None:
        try:
            async for items in self._follow():
                self.items, self.fresh, self.problem = items, True, None
                self._announce()
        except ApiError:
            if not self.fresh:
                raise
            self.fresh = False  # It had worked, so the backoff begins anew.

    def _crash(self, error: BaseException) -> None:
        log_failure(error)
        self._fail(f"unexpected {type(error).__name__}: {error}")

    def _fail(self, problem: str) -> None:
        self.fresh, self.problem = False, problem
        self._announce()

    def _announce(self) -> None:
        self._change.set()
        self._change = asyncio.Event()


async def get_if_present(transport: Transport, path: str) -> Json | None:
    try:
        return await transport.request("GET", path)
    except ApiRefusedError as error:
        if error.status == 404:
            return None
        raise


async def list_of(transport: Transport, path: str, parse: Callable[[Json], T], **selectors: str) -> list[T]:
    return [parse(item) for item in (await transport.request("GET", _url(path, selectors)))["items"]]


async def follow(
    transport: Transport, path: str, parse: Callable[[Json], T], **selectors: str
) -> AsyncIterator[dict[str, T]]:
    """Yields all the objects by uid, first as listed and then after each change. Ends only by failing."""
    listed = await transport.request("GET", _url(path, selectors))
    version = listed["metadata"]["resourceVersion"]
    things = {item["metadata"]["uid"]: parse(item) for item in listed["items"]}
    del listed
    yield things
    while True:
        async for event in transport.watch(path, selectors, version):
            metadata = event["object"]["metadata"]
            version = metadata["resourceVersion"]
            if event["type"] == "BOOKMARK":
                continue
            if event["type"] == "DELETED":
                things.pop(metadata["uid"], None)
            else:
                things[metadata["uid"]] = parse(event["object"])
            yield things


def _url(path: str, selectors: dict[str, str]) -> str:
    return f"{path}?{urlencode(selectors, safe='=')}" if selectors else path
