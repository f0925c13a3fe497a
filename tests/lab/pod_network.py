"""The network of pods and Services, as k3s sets it up by default: flannel over VXLAN, portmap and kube-proxy."""

from __future__ import annotations

import socket
import struct
from typing import TYPE_CHECKING, Any

from .network import MAX_NODES, Netns, node_address

if TYPE_CHECKING:
    from .node import Node

PODS, SERVICES = "10.42.0.0/16", "10.43.0.0/16"
API_SERVICE, CLUSTER_DNS = "10.43.0.1", "10.43.0.10"
# Under /run, so that power cuts don't use up the addresses.
LEASES = "/run/cni-leases"
DEVICE, MTU = "flannel.1", 1450
MASQUERADE = f"""
    add table ip flannel
    flush table ip flannel
    add chain ip flannel leaving {{ type nat hook postrouting priority 101; }}
    add rule ip flannel leaving ip saddr {PODS} ip daddr != {PODS} masquerade fully-random
"""
TABLES = ("ip flannel", *(f"{family} {table}" for family in ("ip", "ip6") for table in ("filter", "nat", "mangle")))
NETLINK_NETFILTER, CONNTRACK_DELETE, REQUEST_AND_ACK = 12, 0x102, 5
CTA_STATUS, CTA_STATUS_MASK, SEEN_REPLY = 3, 26, 2


def subnet(node: Node) -> str:
    return f"10.42.{node.index}.0/24"


def cni(node: Node) -> dict[str, Any]:
    ipam = {"type": "host-local", "subnet": subnet(node), "dataDir": LEASES}
    bridge = {"type": "bridge", "bridge": "cni0", "isDefaultGateway": True, "hairpinMode": True, "mtu": MTU}
    portmap = {"type": "portmap", "capabilities": {"portMappings": True}}
    return {"cniVersion": "1.0.0", "name": "cbr0", "plugins": [{**bridge, "ipam": ipam}, portmap]}


def flannel(node: Node) -> str:
    """A script for each start of k3s. It has a route for every node that the lab could add, so it needs no watch."""
    commands = [f"addr replace 10.42.{node.index}.0/32 dev {DEVICE}", f"link set {DEVICE} up"]
    tunnels = []
    for peer in set(range(MAX_NODES)) - {node.index}:
        commands.append(f"neigh replace 10.42.{peer}.0 lladdr {_mac(peer)} dev {DEVICE} nud permanent")
        commands.append(f"route replace 10.42.{peer}.0/24 via 10.42.{peer}.0 dev {DEVICE} onlink")
        tunnels.append(f"fdb replace {_mac(peer)} dev {DEVICE} dst {node_address(peer)} self permanent")
    vxlan = f"type vxlan id 1 local {node.ip} dev eth0 dstport 8472 nolearning"
    return "\n".join(
        [
            "echo 1 >/proc/sys/net/ipv4/ip_forward",
            # Or a Service's answer from a pod on the same bridge would skip the reverse translation.
            "echo 1 >/proc/sys/net/bridge/bridge-nf-call-iptables",
            f"[ -e /sys/class/net/{DEVICE} ] || ip link add {DEVICE} address {_mac(node.index)} mtu {MTU} {vxlan}",
            *("ip -batch - <<END", *commands, "END"),
            *("bridge -batch - <<END", *tunnels, "END"),
            *("nft -f - <<END", MASQUERADE, "END"),
        ]
    )


def kube_proxy(node: Node) -> list[str]:
    return [
        "kube-proxy",
        f"--kubeconfig={node.data_dir}/agent/kubeproxy.kubeconfig",
        f"--hostname-override={node.name}",
        f"--cluster-cidr={PODS}",
        "--proxy-mode=iptables",
        "--healthz-bind-address=127.0.0.1",
        # Zero leaves the shared kernel's settings alone.
        "--conntrack-max-per-core=0",
        "--conntrack-tcp-timeout-established=0",
        "--conntrack-tcp-timeout-close-wait=0",
        "--oom-score-adj=0",
    ]


def forget(netns: Netns) -> None:
    """What a reboot loses. The namespace itself lasts, with the rules of the lab's faults."""
    netns.run("ip", "-force", "-batch", "-", stdin=f"link del cni0\nlink del {DEVICE}\n", check=False)
    netns.run("nft", "-f", "-", stdin="".join(f"add table {table}\ndelete table {table}\n" for table in TABLES))
    _flush_conntrack(netns)


def forget_unanswered(netns: Netns) -> None:
    """For two minutes, a request from the port of one that got no answer would be sent to the same dead pod."""
    attributes = ((CTA_STATUS, 0), (CTA_STATUS_MASK, SEEN_REPLY))
    _flush_conntrack(netns, b"".join(struct.pack("HHI", 8, kind, socket.htonl(value)) for kind, value in attributes))


def _flush_conntrack(netns: Netns, selector: bytes = b"") -> None:
    with netns.inside(lambda: socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_NETFILTER)) as netlink:
        netlink.settimeout(10)
        # A deletion that names no flow flushes all that fit the selector.
        header = struct.pack("IHHIIB3x", 20 + len(selector), CONNTRACK_DELETE, REQUEST_AND_ACK, 0, 0, socket.AF_INET)
        netlink.send(header + selector)
        if error := struct.unpack_from("i", netlink.recv(4096), 16)[0]:
            raise OSError(-error, "can't flush the connection tracking table")


def _mac(index: int) -> str:
    return f"02:00:0a:2a:{index:02x}:00"
