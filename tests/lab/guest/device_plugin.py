"""A device plugin that takes its time to register.

device_plugin.py RESOURCE SECONDS
"""

import asyncio
import os
import signal
import sys

import device_plugin_pb2 as api
from grpclib.client import Channel, UnaryUnaryMethod
from grpclib.const import Cardinality, Handler
from grpclib.server import Server

SOCKETS = "/sockets"


class Plugin:
    def __mapping__(self):
        devices = [{"id": str(number), "health": "Healthy"} for number in range(4)]
        return {
            "/v1beta1.DevicePlugin/GetDevicePluginOptions": answering(api.Empty()),
            "/v1beta1.DevicePlugin/Allocate": answering(api.AllocateResponse(container_responses=[{}])),
            "/v1beta1.DevicePlugin/ListAndWatch": answering(api.ListAndWatchResponse(devices=devices), is_stream=True),
        }


def answering(reply, is_stream=False):
    async def handle(stream):
        await stream.recv_message()
        await stream.send_message(reply)
        if is_stream:
            await asyncio.Future()

    return Handler(handle, Cardinality.UNARY_STREAM if is_stream else Cardinality.UNARY_UNARY, api.Empty, type(reply))


async def main(resource, seconds):
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    await asyncio.sleep(float(seconds))
    await Server([Plugin()]).start(path=f"{SOCKETS}/lab.sock")
    kubelet = Channel(path=f"{SOCKETS}/kubelet.sock")
    register = UnaryUnaryMethod(kubelet, "/v1beta1.Registration/Register", api.RegisterRequest, api.Empty)
    await register(api.RegisterRequest(version="v1beta1", endpoint="lab.sock", resource_name=resource))
    await asyncio.Future()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
