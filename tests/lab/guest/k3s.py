#!/usr/bin/python3
"""Stands in for k3s: upstream Kubernetes under one main process, whose children are killed when it ends.

Containers, their shims, flannel's routes and kube-proxy's rules outlive it. It exits when any child does, as k3s would.
"""

import argparse
import contextlib
import ctypes
import http.client
import json
import os
import signal
import socket
import ssl
import subprocess
import sys
import tarfile
import threading
import time
from pathlib import Path

SOCKET = "/run/k3s/containerd/containerd.sock"
PR_SET_NAME = 15
UNPROXIED = 1  # the packet mark of connections that the lab's proxy leaves alone
PINNED = ("io.cattle.k3s.pinned=pinned", "io.cri-containerd.pinned=pinned")
# A node's own address on the pods' network ends in 0. The rule goes when flannel starts again.
CLOSE_TUNNEL = """
    add chain ip flannel tunnel { type filter hook forward priority -10; }
    add rule ip flannel tunnel iifname flannel.1 ip saddr & 0.0.0.255 == 0.0.0.0 ip protocol tcp reject with tcp reset
"""
children = []


def parse_arguments(argv):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("role", choices=["server", "agent"])
    parser.add_argument("--data-dir", "-d", default="/var/lib/rancher/k3s")
    parser.add_argument("--node-name")
    parser.add_argument("--disable-agent", action="store_true")
    parser.add_argument("--disable-apiserver", action="store_true")
    parser.add_argument("--disable-kube-proxy", action="store_true")  # An agent of k3s's hears these from its server.
    parser.add_argument("--egress-selector-mode")
    parser.add_argument("--kubelet-arg", action="append", default=[])
    options, _ = parser.parse_known_args(argv)
    options.kubelet_flags = ["--" + flag.lstrip("-") for flag in options.kubelet_arg]
    roots = [flag.partition("=")[2] for flag in options.kubelet_flags if flag.startswith("--root-dir=")]
    options.kubelet_root = roots[-1] if roots else "/var/lib/kubelet"
    return options


def start(program, *argv):
    with Path(f"/var/log/{program}.log").open("a") as log:
        argv = ["setpriv", "--pdeathsig=KILL", program, *map(str, argv)]
        children.append(subprocess.Popen(argv, stdout=log, stderr=log))


def start_all(commands, disabled):
    for argv in commands:
        if argv[0] not in disabled:
            start(*argv)


def until(condition, every=0.05):
    while True:
        for child in children:
            if child.poll() is not None:
                sys.exit(f"{child.args[2]} exited with {child.returncode}")
        with contextlib.suppress(OSError, http.client.HTTPException):
            if condition():
                return
        time.sleep(every)


def leave(lab, options):
    """kubelet and containerd run on until the datastore has stopped. The controllers keep their leases."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # Not through Popen, whose lock the interrupted code may hold.
    pids = {child.args[2]: child.pid for child in children}
    if lab["waits_for_etcd"]:
        time.sleep(lab["datastore_stops_in"])
        with contextlib.suppress(OSError, KeyError):
            os.kill(pids["kube-apiserver"], signal.SIGKILL)  # Or etcd would wait for its watches to end.
        with contextlib.suppress(OSError, KeyError):
            os.kill(pids["etcd"], signal.SIGTERM)
            os.waitpid(pids["etcd"], 0)
    if options.egress_selector_mode in ("pod", "cluster"):
        subprocess.run(["nft", "-f", "-"], input=CLOSE_TUNNEL, text=True, check=True)
    os._exit(0)


def import_images(archive):
    """Like k3s since late 2025, it pins each, and gives it a digest that no registry need have."""
    ctr = ["ctr", "-a", SOCKET, "-n", "k8s.io", "images"]
    subprocess.run([*ctr, "import", archive], check=True)
    with tarfile.open(archive) as tar:
        names = [name for image in json.load(tar.extractfile("manifest.json")) for name in image["RepoTags"]]
    listed = subprocess.run([*ctr, "list"], check=True, stdout=subprocess.PIPE, text=True).stdout
    digests = {name: digest for name, _, digest, *_ in map(str.split, listed.splitlines())}
    for name in names:
        subprocess.run([*ctr, "label", name, *PINNED], check=True)
        subprocess.run([*ctr, "tag", "--force", name, f"{name.rpartition(':')[0]}@{digests[name]}"], check=True)


def cri_is_ready(log, since):
    """Its socket opens before it has found its containers again, and kubelet exits if it asks that early."""
    with log.open("rb") as file:
        file.seek(since)
        return b"Start streaming server" in file.read()


def api_is_ready(agent, port):
    context = ssl.create_default_context(cafile=agent / "server-ca.crt")
    context.load_cert_chain(agent / "client-kubelet.crt", agent / "client-kubelet.key")
    with contextlib.closing(http.client.HTTPSConnection("127.0.0.1", port, timeout=3, context=context)) as connection:
        connection.request("GET", "/readyz")
        return connection.getresponse().status == 200


def balance(servers, port):
    """An agent's way to the API: the first server that takes the connection."""

    def copy(source, sink):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(65536):
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def serve(client):
        with client:
            for server in servers:
                with contextlib.suppress(OSError), socket.socket() as upstream:
                    upstream.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, UNPROXIED)
                    upstream.settimeout(10)
                    upstream.connect((server, 6443))
                    upstream.settimeout(None)
                    threading.Thread(target=copy, args=(client, upstream), daemon=True).start()
                    copy(upstream, client)
                    return

    # Python runs its handler only in the main thread, which would sleep on if one of these took the signal.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    listener = socket.create_server(("127.0.0.1", port))
    while True:
        threading.Thread(target=serve, args=(listener.accept()[0],), daemon=True).start()


def serve(options, notify):
    data = Path(options.data_dir)
    agent, lab = data / "agent", json.loads(Path("/etc/lab.json").read_text())
    signal.signal(signal.SIGTERM, lambda *_: leave(lab, options))
    os.environ["PATH"] = f"{(data / 'data/current').resolve()}/bin:{os.environ['PATH']}"
    os.environ["GOGC"] = "400"  # memory is cheaper here than processor time
    state = ("--state", "/run/k3s/containerd", "--root", agent / "containerd")
    log = Path("/var/log/containerd.log")
    logged = log.stat().st_size if log.exists() else 0
    start("containerd", "-c", agent / "etc/containerd/config.toml", "-a", SOCKET, *state)
    port, disabled = 6444 if options.role == "agent" else 6443, set()
    disabled |= {"kube-proxy"} if options.disable_kube_proxy else set()
    disabled |= {"kubelet", "kube-proxy"} if options.disable_agent else set()
    disabled |= {"kube-apiserver", "kube-controller-manager", "kube-scheduler"} if options.disable_apiserver else set()
    start_all(lab["before_api"], disabled)
    if options.role == "agent" or options.disable_apiserver:
        threading.Thread(target=balance, args=(lab["servers"], port), daemon=True).start()
    subprocess.run(["sh", "-ec", lab["flannel"]], check=True)
    until(lambda: cri_is_ready(log, logged) and Path(SOCKET).exists())
    if not (agent / "images/imported").exists():
        for archive in (agent / "images").glob("*.tar"):
            import_images(archive)
        (agent / "images/imported").touch()
    until(lambda: api_is_ready(agent, port), 0.15)
    config = ("--kubeconfig", agent / "kubelet.kubeconfig", "--config-dir", agent / "etc/kubelet.conf.d")
    kubelet = ("kubelet", *config, f"--hostname-override={lab['name']}", *options.kubelet_flags)
    start_all([*lab["after_api"], kubelet], disabled)
    if notify:
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).sendto(b"READY=1", notify.replace("@", "\0", 1))
    os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
    until(lambda: False)


if __name__ == "__main__":
    arguments = parse_arguments(sys.argv[1:])
    ctypes.CDLL(None).prctl(PR_SET_NAME, f"k3s-{arguments.role}".encode())
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    serve(arguments, os.environ.pop("NOTIFY_SOCKET", None))
