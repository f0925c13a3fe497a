"""A CSI node plugin whose volumes are directories of /srv/san.

csi_driver.py NAME KUBELET_ROOT UNSTAGE_SECONDS
"""

# ruff: noqa: ASYNC240

import asyncio
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import csi_pb2 as csi
import registration_pb2 as registration
from grpclib.const import Cardinality, Handler, Status
from grpclib.exceptions import GRPCError
from grpclib.server import Server


def note(what):
    pod = os.environ["POD"]
    with Path(f"/evidence/{pod}.log").open("a") as log:
        log.write(f"{Path('/proc/uptime').read_text().split()[0]} {pod} {what}\n")


def is_mounted(path):
    return any(line.split()[4] == path for line in Path("/proc/self/mountinfo").read_text().splitlines())


def bind(source, target):
    Path(target).mkdir(parents=True, exist_ok=True)
    if not is_mounted(target):
        subprocess.run(["/bin/mount", "--bind", source, target], check=True)


def unbind(target):
    if is_mounted(target):
        subprocess.run(["/bin/umount", target], check=True)


def look_up_in_the_api():
    """As OpenEBS's LVM and ZFS drivers do before they unmount."""
    try:
        socket.create_connection((os.environ["KUBERNETES_SERVICE_HOST"], 443), timeout=1).close()
    except OSError as error:
        raise GRPCError(Status.INTERNAL, f"can't get the volume's object: {error}") from error


class Driver:
    """One method per call; each returns the fields of its reply."""

    def __init__(self, name, kubelet_root, unstage_seconds):
        self.name, self.unstage_seconds = name, float(unstage_seconds)
        self.socket = Path(kubelet_root, "plugins", name, "csi.sock")
        self.registry = Path("/registration", f"{name}-reg.sock")

    async def GetInfo(self, _):
        return {"type": "CSIPlugin", "name": self.name, "endpoint": str(self.socket), "supported_versions": ["1.0.0"]}

    async def NotifyRegistrationStatus(self, _):
        note("registered")

    async def GetPluginInfo(self, _):
        return {"name": self.name, "vendor_version": "1"}

    async def NodeGetInfo(self, _):
        return {"node_id": os.environ["NODE"]}

    async def NodeGetCapabilities(self, _):
        return {"capabilities": [{"rpc": {"type": 1}}]}

    async def NodeStageVolume(self, request):
        volume = Path("/srv/san", request.volume_id)
        volume.mkdir(exist_ok=True)
        volume.chmod(0o777)
        bind(volume, request.staging_target_path)
        note("stage")

    async def NodePublishVolume(self, request):
        bind(request.staging_target_path, request.target_path)
        note("publish")

    async def NodeUnpublishVolume(self, request):
        if self.name.endswith(".openebs.io"):
            look_up_in_the_api()
        unbind(request.path)
        if Path(request.path).exists():
            Path(request.path).rmdir()
        note("unpublish")

    async def NodeUnstageVolume(self, request):
        await asyncio.sleep(self.unstage_seconds)
        unbind(request.path)
        note("unstage")

    def __mapping__(self):
        return {
            f"/{service.full_name}/{method.name}": self._handler(module, method)
            for module in (csi, registration)
            for service in module.DESCRIPTOR.services_by_name.values()
            for method in service.methods
        }

    def _handler(self, module, method):
        request, reply = getattr(module, method.input_type.name), getattr(module, method.output_type.name)

        async def handle(stream):
            fields = await getattr(self, method.name)(await stream.recv_message())
            await stream.send_message(reply(**fields or {}))

        return Handler(handle, Cardinality.UNARY_UNARY, request, reply)


async def main(driver):
    stop, loop = asyncio.Event(), asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, lambda: (note("signal"), stop.set()))
    loop.add_signal_handler(signal.SIGINT, note, "wrong-signal")
    note("start")
    driver.socket.parent.mkdir(parents=True, exist_ok=True)
    servers = {path: Server([driver]) for path in (driver.socket, driver.registry)}
    for path, server in servers.items():
        await server.start(path=str(path))
    await stop.wait()
    driver.registry.unlink(missing_ok=True)
    note("clean")
    os._exit(0)  # calls under way are cut off, as they are when a real driver is stopped too early


if __name__ == "__main__":
    asyncio.run(main(Driver(*sys.argv[1:])))
