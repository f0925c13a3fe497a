"""Listing objects, and following them."""

from collections.abc import AsyncIterator, Callable
from typing import TypeVar
from urllib.parse import urlencode

from k3s_shutdownd.kube.transport import Transport
from k3s_shutdownd.model.errors import ApiRefusedError
from k3s_shutdownd.model.pods import Json

T = TypeVar("T")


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
