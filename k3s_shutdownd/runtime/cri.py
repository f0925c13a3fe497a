"""This module speaks the Container Runtime Interface, over gRPC."""

import asyncio
import contextlib
import json
import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from google.protobuf.message import Message

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.errors import CriError
from k3s_shutdownd.core.mounts import is_empty_dir
from k3s_shutdownd.core.pods import CLASS_ANNOTATION, DEFAULT_GRACE, STOP_BEFORE_ANNOTATION, Container, Pod, names_in
from k3s_shutdownd.core.schema import Json
from k3s_shutdownd.runtime import cri_pb2 as wire
from k3s_shutdownd.runtime.grpc import Reply, UnixChannel

# k3s sets these up itself. Their devices and rules live in the kernel, and kubelet frees the leases after boot.
_LOCAL_PLUGINS = ("bandwidth", "bridge", "flannel", "loopback", "portmap")
_LOCAL_ADDRESSES = (None, "host-local")


class Cri:
    def __init__(self, socket: Path) -> None:
        self._channel = UnixChannel(socket, "the runtime", CriError)

    async def ping(self) -> None:
        # Unlike Version, this fails until the runtime has found its containers again.
        await self._call("ListPodSandbox", wire.Empty(), wire.Empty)

    async def ping_shim(self, container: str) -> None:
        """The runtime has a container's status in memory, but must ask the shim for its statistics."""
        await self._call("ContainerStats", wire.Reference(id=container), wire.Empty, timeouts.SLOW_CALL)

    async def pods(self, known: Collection[str]) -> list[Pod]:
        """Returns every pod that has a sandbox. For those not `known`, it also asks what they mount and listen on."""
        sandboxes = await self._call("ListPodSandbox", wire.Empty(), wire.SandboxList)
        containers = await self._call("ListContainers", wire.Empty(), wire.ContainerList)
        running = defaultdict(list)
        for container in containers.items:
            if container.state in (wire.RUNNING, wire.UNKNOWN):
                running[container.sandbox_id].append(container)
        by_pod = defaultdict(list)
        for sandbox in sandboxes.items:
            by_pod[sandbox.metadata.uid].append(sandbox)
        pods = [_pod(own, [c for sandbox in own for c in running[sandbox.id]]) for own in by_pod.values()]
        return [pod if pod.uid in known or not pod.containers else await self._inspect(pod) for pod in pods]

    async def pinned_images(self) -> frozenset[str]:
        """Returns all the names of each. k3s pins the images that it imports, since no registry may have them."""
        images = await self._channel.call(
            "/runtime.v1.ImageService/ListImages", wire.Empty(), wire.ImageList, timeouts.CALL
        )
        return frozenset(name for each in images.items if each.pinned for name in (each.id, *each.tags, *each.digests))

    async def sandbox_address(self, sandbox: str) -> str:
        """It is empty on the host's network, and once the sandbox's own network has been torn down."""
        return (await self._sandbox_status(sandbox)).network.ip

    async def execute(self, container: str, command: Sequence[str], timeout: float) -> int:
        request = wire.ExecSyncRequest(id=container, command=command, timeout=max(1, math.ceil(timeout)))
        return (await self._call("ExecSync", request, wire.ExecSyncResponse, timeout + timeouts.CALL)).exit_code

    async def stop_container(self, container: str, grace: int) -> None:
        """Sends the image's stop signal, and KILL after `grace`. Cancelling the call cancels the KILL."""
        request = wire.StopContainerRequest(id=container, timeout=grace)
        await self._call("StopContainer", request, wire.Empty, grace + timeouts.CALL)

    async def exit_code(self, container: str) -> int | None:
        """Waits until the runtime has seen the container exit.

        It returns None if kubelet has removed the container already.
        """
        pause = timeouts.TICK
        while True:
            status = await self._container_status(container)
            if not status.ByteSize():
                return None
            if status.state == wire.EXITED:
                return status.exit_code
            await asyncio.sleep(pause)
            pause = min(pause * 2, 1)

    async def remove_container(self, container: str) -> None:
        await self._call("RemoveContainer", wire.Reference(id=container), wire.Empty)

    async def stop_sandbox(self, sandbox: str) -> None:
        await self._call("StopPodSandbox", wire.Reference(id=sandbox), wire.Empty, timeouts.SLOW_CALL)

    async def disposable_sandboxes(self, under_runc: Collection[str]) -> set[str]:
        """Returns the sandboxes that are only a process and a network namespace, and that a power-off ends as well."""
        status = await self._call("Status", wire.StatusRequest(verbose=True), wire.StatusResponse)
        if not has_local_network(status.info):
            return set()
        sandboxes = await self._call("ListPodSandbox", wire.Empty(), wire.SandboxList)
        plain = (sandbox for sandbox in sandboxes.items if not sandbox.runtime_handler)
        # The default runtime, too, may be Kata or gVisor.
        return {sandbox.id for sandbox in plain if sandbox.id in under_runc or sandbox.state != wire.Sandbox.READY}

    def close(self) -> None:
        self._channel.close()

    async def _inspect(self, pod: Pod) -> Pod:
        mounts = [mount for c in pod.containers for mount in (await self._container_status(c.id)).mounts]
        options = (await self._sandbox_status(pod.containers[0].sandbox)).linux.namespaces.options
        paths = [mount.host_path for mount in mounts]
        return replace(
            pod,
            host_network=options.network == options.NODE,
            host_paths=paths,
            shares_mounts=any(m.propagation == m.BIDIRECTIONAL and not is_empty_dir(m.host_path) for m in mounts),
            has_external_volumes=any("/kubernetes.io~csi/" in path for path in paths),
        )

    async def _container_status(self, container: str) -> wire.ContainerStatusResponse.Status:
        return (await self._call("ContainerStatus", wire.Reference(id=container), wire.ContainerStatusResponse)).status

    async def _sandbox_status(self, sandbox: str) -> wire.SandboxStatusResponse.Status:
        return (await self._call("PodSandboxStatus", wire.Reference(id=sandbox), wire.SandboxStatusResponse)).status

    async def _call(self, method: str, request: Message, reply: type[Reply], timeout: float = timeouts.CALL) -> Reply:
        return await self._channel.call(f"/runtime.v1.RuntimeService/{method}", request, reply, timeout)


def has_local_network(info: Mapping[str, str]) -> bool:
    """Only containerd shows the CNI configuration that it has loaded."""
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
        networks = json.loads(info.get("cniconfig", ""))["Networks"]
        return is_node_local([json.loads(p["Source"]) for network in networks for p in network["Config"]["Plugins"]])
    return False


def _pod(sandboxes: Sequence[wire.Sandbox], containers: Sequence[wire.Container]) -> Pod:
    """kubelet leaves on each container what it would need to stop it after losing the pod."""
    sandbox = sandboxes[0]
    ports = {c.id: _note(c, "container.ports") or () for c in containers}
    graces = [grace for c in containers if (grace := _note(c, "pod.terminationGracePeriod")) is not None]
    return Pod(
        uid=sandbox.metadata.uid,
        namespace=sandbox.metadata.namespace,
        name=sandbox.metadata.name,
        grace=max(graces, default=DEFAULT_GRACE),
        labels=dict(sandbox.labels),
        requested_class=sandbox.annotations.get(CLASS_ANNOTATION),
        stop_before=names_in(sandbox.annotations.get(STOP_BEFORE_ANNOTATION, ""), sandbox.metadata.namespace),
        static=sandbox.annotations.get("kubernetes.io/config.source", "api") != "api",
        ports=[port["containerPort"] for own in ports.values() for port in own],
        container_names=[c.metadata.name for c in containers],
        containers=[
            Container(
                c.id,
                c.metadata.name,
                c.sandbox_id,
                pre_stop=_note(c, "container.preStopHandler"),
                named_ports={port["name"]: port["containerPort"] for port in ports[c.id] if "name" in port},
            )
            for c in containers
        ],
        sandboxes=[sandbox.id for sandbox in sandboxes if sandbox.state == wire.Sandbox.READY],
        dead_sandboxes=[sandbox.id for sandbox in sandboxes if sandbox.state != wire.Sandbox.READY],
    )


def _note(container: wire.Container, name: str) -> Any:
    with contextlib.suppress(ValueError):
        return json.loads(container.annotations.get(f"io.kubernetes.{name}", "null"))
    return None


def is_node_local(plugins: Sequence[Json]) -> bool:
    """Any other plugin may hold an address or a route elsewhere, which only its teardown gives back."""

    def is_local(plugin: Json) -> bool:
        delegate = plugin.get("delegate", {})
        return (
            plugin.get("type") in _LOCAL_PLUGINS
            and delegate.get("type", "bridge") in _LOCAL_PLUGINS
            and all(part.get("ipam", {}).get("type") in _LOCAL_ADDRESSES for part in (plugin, delegate))
        )

    # The runtime adds loopback even when it has found no configuration.
    return any(plugin.get("type") != "loopback" for plugin in plugins) and all(map(is_local, plugins))
