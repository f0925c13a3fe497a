"""A floating address for the API: real keepalived, in a DaemonSet that looks like kube-vip's."""

from __future__ import annotations

import contextlib
import http.client
import os
import shutil
import ssl
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

from .. import image
from ..system import now, wait
from ..workloads import SAN, container, mount_programs, pod_spec, workload

if TYPE_CHECKING:
    from ..cluster import Lab
    from ..node import Node

ADDRESS = "10.77.0.100"
# Like kube-vip's lease, the address passes on at once if it is released, and is never taken from a live holder.
SETTINGS = f"""
vrrp_instance api {{
    state BACKUP
    nopreempt
    interface eth0
    virtual_router_id 1
    priority 200
    advert_int 1
    virtual_ipaddress {{
        {ADDRESS}/32
    }}
}}
"""


@contextlib.contextmanager
def floating(lab: Lab) -> Iterator[None]:
    home, triplet = lab.san / "keepalived", f"{os.uname().machine}-linux-gnu"
    shutil.copytree(image.unpacked("keepalived"), home, symlinks=True)
    (home / "api.conf").write_text(SETTINGS)
    loader = f"/vip/lib/{triplet}/ld-linux*.so.? --library-path /vip/lib/{triplet}:/vip/usr/lib/{triplet}"
    start = f"mkdir -p /run; {loader} /vip/usr/sbin/keepalived -nlP -f /vip/api.conf & keepalived=$!"
    stop = "kill $keepalived; await $keepalived"
    main = container("kube-vip", prestop=False, setup=start, teardown=stop, securityContext={"privileged": True})
    spec = mount_programs(pod_spec(hostNetwork=True, containers=[main]), "/vip", f"{SAN}/keepalived")
    lab.apply(workload("DaemonSet", "kube-vip-ds", spec, labels={"app.kubernetes.io/name": "kube-vip-ds"}))
    try:
        lab.wait_ready(len(lab.nodes))
        wait(lambda: holder(lab), 30, "holder of the address")
        yield
    finally:
        for node in lab.nodes.values():
            node.netns.run("ip", "addr", "del", f"{ADDRESS}/32", "dev", "eth0", check=False)


def holder(lab: Lab) -> Node | None:
    holders = [node for node in lab.servers if ADDRESS in node.netns.run("ip", "addr", "show", "eth0")]
    return holders[0] if len(holders) == 1 else None


@contextlib.contextmanager
def polling(lab: Lab) -> Iterator[list[float]]:
    """Yields the times at which an API server has answered at the address."""
    answers, stopped, tls = [], threading.Event(), ssl.create_default_context(cafile=lab.pki.ca)
    tls.check_hostname = False

    def poll() -> None:
        while not stopped.wait(0.05):
            connection = http.client.HTTPSConnection(ADDRESS, 6443, timeout=0.5, context=tls)
            connection._create_connection = lab.lan.connect
            with contextlib.suppress(OSError, http.client.HTTPException), contextlib.closing(connection):
                connection.request("GET", "/version")
                if connection.getresponse().status == 200:
                    answers.append(now())

    thread = threading.Thread(target=poll, daemon=True)
    thread.start()
    try:
        wait(lambda: answers, 10, "first answer")
        yield answers
        ended = now()
        wait(lambda: answers[-1] > ended, 60, "last answer")
    finally:
        stopped.set()
        thread.join()
