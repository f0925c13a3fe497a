"""This module makes the calls with which kubelet would take a volume down, over the drivers' own sockets."""

import asyncio
import contextlib
from pathlib import Path

from google.protobuf.message import Message

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.errors import CsiError
from k3s_shutdownd.host.waiting import in_thread
from k3s_shutdownd.runtime import csi_pb2 as wire
from k3s_shutdownd.runtime.grpc import Reply, UnixChannel
from k3s_shutdownd.runtime.volumes import CsiMount


class Csi:
    def __init__(self, kubelet_root: Path) -> None:
        self._registry = kubelet_root / "plugins_registry"

    async def drivers(self) -> dict[str, Path]:
        """Returns the socket of each driver that answers, by its name."""
        sockets = await in_thread(lambda: [each for each in self._registry.rglob("*") if each.is_socket()])
        return dict(filter(None, await asyncio.gather(*map(_registration, sockets))))

    async def release(self, socket: Path, mount: CsiMount) -> None:
        """Unpublishes it, or unstages it if the driver stages at all."""
        if mount.pod or await _stages(socket):
            method = "NodeUnpublishVolume" if mount.pod else "NodeUnstageVolume"
            request = wire.Release(volume_id=mount.handle, path=mount.path)
            await _call(socket, f"/csi.v1.Node/{method}", request, wire.Empty, timeouts.CHORE)


async def _registration(socket: Path) -> tuple[str, Path] | None:
    with contextlib.suppress(CsiError):  # A driver that has gone may have left its socket.
        info = await _call(socket, "/pluginregistration.Registration/GetInfo", wire.Empty(), wire.PluginInfo)
        if info.type == "CSIPlugin":
            return info.name, Path(info.endpoint or socket)
    return None


async def _stages(socket: Path) -> bool:
    answer = await _call(socket, "/csi.v1.Node/NodeGetCapabilities", wire.Empty(), wire.Capabilities)
    return any(each.rpc.type == answer.STAGE_UNSTAGE_VOLUME for each in answer.capabilities)


async def _call(
    socket: Path, path: str, request: Message, reply: type[Reply], timeout: float = timeouts.LOOKUP
) -> Reply:
    with contextlib.closing(UnixChannel(socket, "the driver", CsiError)) as channel:
        return await channel.call(path, request, reply, timeout)
