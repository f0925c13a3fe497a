import json
from pathlib import Path

import pytest

from k3s_shutdownd.core.errors import K3sNotFoundError
from k3s_shutdownd.core.installation import Installation
from k3s_shutdownd.k3s.containerd import containerd_command
from k3s_shutdownd.k3s.discovery import api_servers, has_wireguard
from tests.unit.k3s_samples import install, link, put

UNITS = "etc/systemd/system"
CONFIG = "etc/rancher/k3s/config.yaml"
DATA = "var/lib/rancher/k3s"
KUBELET_DROP_INS = f"{DATA}/agent/etc/kubelet.conf.d"

# A client certificate for system:node:edge-1a2b3c4d and its CA, made with openssl.
CHAIN = """\
-----BEGIN CERTIFICATE-----
MIIBmTCCAT+gAwIBAgIBBzAKBggqhkjOPQQDAjAYMRYwFAYDVQQDDA1rM3MtY2xp
ZW50LWNhMB4XDTI2MTIyNTA3MTcwNloXDTI2MTIyNjA3MTcwNlowOzEVMBMGA1UE
CgwMc3lzdGVtOm5vZGVzMSIwIAYDVQQDDBlzeXN0ZW06bm9kZTplZGdlLTFhMmIz
YzRkMFkwEwYHKoZIzj0CAQYIKoZIzj0DAQcDQgAEAoFVP4OcQQF60ZWp7WRpknAT
c2Pt135JxAfZms9GSf5D1CW5WOP+Z74GWCPUQPpfLRECjRdAY1SvAO/2usBDJKNX
MFUwEwYDVR0lBAwwCgYIKwYBBQUHAwIwHQYDVR0OBBYEFErSW1PozQ5XotAP4eTb
84t+kl0xMB8GA1UdIwQYMBaAFDhyVrqeo9nItWoZyX9OvOUdLlFUMAoGCCqGSM49
BAMCA0gAMEUCIHZ+2uYDOiyuQZAEao7oZ33ikSCWnkrplYxgf1852wdvAiEA8arD
o/J/IKLgXWNncMqYliOS7NcTg6iAGWNyoWExfjA=
-----END CERTIFICATE-----
-----BEGIN CERTIFICATE-----
MIIBhDCCASugAwIBAgIUXnHTyFZVLZThc8BkPWX19URQMecwCgYIKoZIzj0EAwIw
GDEWMBQGA1UEAwwNazNzLWNsaWVudC1jYTAeFw0yNjEyMjUwNzE3MDZaFw0yNjEy
MjYwNzE3MDZaMBgxFjAUBgNVBAMMDWszcy1jbGllbnQtY2EwWTATBgcqhkjOPQIB
BggqhkjOPQMBBwNCAARGdgKOmmfogcbQRpTXjvvyUP+sxTxij/wMI8uDk+rEV87N
IaHDfBqGNRCnc4lWh7Vq6OZMAHuJl7JDxHF/iMCto1MwUTAdBgNVHQ4EFgQUOHJW
up6j2ci1ahnJf0685R0uUVQwHwYDVR0jBBgwFoAUOHJWup6j2ci1ahnJf0685R0u
UVQwDwYDVR0TAQH/BAUwAwEB/zAKBggqhkjOPQQDAgNHADBEAiBNktv4RadL9Iq1
mtPO5/6921kfn3dAd49feyKX3Y/p7AIgTbfPFZj0K1uoHrzVXgOPlwGcXvhImnE6
j5Iy9mlHpN4=
-----END CERTIFICATE-----
"""


def test_defaults(root: Path) -> None:
    """A fresh install that has never run has the default directories and no name yet."""
    assert install() == Installation("k3s.service", True, root / DATA, root / "var/lib/kubelet", None)


def test_role(root: Path) -> None:
    """The subcommand gives the role, whatever the unit is called."""
    found = install("--node-name", "server", role="agent", name="k3s-master-LOCCH")
    assert (found.unit, found.is_server) == ("k3s-master-LOCCH.service", False)


@pytest.mark.parametrize(
    "value", ["'/my data'", '"/my data"', "/my data  ", "/my \\\ndata", "'/my'\" \"'data'\r", "/my data\r"]
)
def test_environment_files(root: Path, value: str) -> None:
    """An environment file's value may be quoted as any shell would write it."""
    put(root, "etc/default/k3s", f"# it's here\nK3S_TOKEN=a'b\nK3S_DATA_DIR={value}\n#K3S_DATA_DIR=/old\n")
    assert install().data_dir == root / "my data"


def test_precedence(root: Path) -> None:
    """The command line beats drop-ins, which beat the config file, which beats the environment."""
    put(root, f"{UNITS}/k3s.service.env", "K3S_DATA_DIR='/env'")
    put(root, CONFIG, "\ufeff---\r\ndata-dir: /first\r\ndata-dir: /file\r\n")
    assert install().data_dir.name == "file"
    put(root, f"{CONFIG}.d/a.YML", "d: /drop-in")
    assert install().data_dir.name == "drop-in"
    assert install("--data-dir", "/flag").data_dir.name == "flag"


def test_other_config_file(root: Path) -> None:
    """--config moves the config file, and K3S_CONFIG_FILE beats it."""
    put(root, "a.yaml", "data-dir: /a")
    put(root, "b.yaml.d/b.yaml", "data-dir: /b")
    assert install("-c", "/a.yaml").data_dir.name == "a"
    put(root, "etc/default/k3s", "K3S_CONFIG_FILE=/b.yaml")
    assert install("-c", "/a.yaml").data_dir.name == "b"


@pytest.mark.parametrize(("key", "expected"), [("kubelet-arg+", "k"), ("kubelet-arg", "var/lib/kubelet")])
def test_appending(root: Path, key: str, expected: str) -> None:
    """A drop-in's list keeps the earlier one only with a plus."""
    put(root, CONFIG, "kubelet-arg: root-dir=/k")
    put(root, f"{CONFIG}.d/a.yaml", f"{key}:\n  - max-pods=200")
    assert install().kubelet_root == root / expected


def test_linked_kubelet_root(root: Path) -> None:
    """kubelet's directory is spelled as the mount table spells it."""
    link(root, "k", "/mnt/disk")
    assert install("--kubelet-arg", "--root-dir=/k/kubelet/").kubelet_root == root / "mnt/disk/kubelet"


def test_broken_config(root: Path) -> None:
    """A broken file is named without its content, and the other files still count."""
    broken = put(root, CONFIG, "token: 'hunter2")
    put(root, f"{CONFIG}.d/a.yaml", "data-dir: /d")
    found = install()
    assert found.data_dir == root / "d"
    assert str(broken) in found.unsupported[0] and "hunter2" not in found.unsupported[0]


@pytest.mark.parametrize("flag", ["docker", "rootless"])
def test_unsupported(root: Path, flag: str) -> None:
    """A set-up that can't be drained is named by its flag, unless that is turned off."""
    assert f"--{flag}" in install(f"--{flag}", "--debug").unsupported[0]
    put(root, CONFIG, f"{flag}: true")
    assert install().unsupported and not install(f"--{flag}=false").unsupported


@pytest.mark.parametrize(
    ("chain", "name"),
    [(CHAIN, "edge-1a2b3c4d"), (CHAIN[:200] + CHAIN[330:], None), ("", None)],
    ids=["whole", "damaged", "empty"],
)
def test_node_name(root: Path, chain: str, name: str | None) -> None:
    """The name comes from the certificate, so it has the suffix that with-node-id adds."""
    put(root, f"{DATA}/agent/client-kubelet.crt", chain)
    assert install("--node-name=edge", "--with-node-id").node_name == name


def test_cri_socket(root: Path) -> None:
    """The endpoint that the running k3s wrote down beats the flag."""
    assert install("--container-runtime-endpoint", "/run/a.sock").cri_socket == root / "run/a.sock"
    put(root, f"{DATA}/agent/etc/crictl.yaml", "runtime-endpoint: unix:///run/k3s/containerd/containerd.sock\n")
    assert install("--container-runtime-endpoint", "/run/a.sock").has_embedded_containerd


def test_admin_kubeconfig(root: Path) -> None:
    """A server prefers k3s's private kubeconfig to the public ones, and an agent uses none."""
    for path in ("etc/rancher/k3s/k3s.yaml", "written", f"{DATA}/server/cred/admin.kubeconfig"):
        expected = put(root, path)
        assert install("-o", "/written").admin_kubeconfig == expected
    assert install(role="agent").admin_kubeconfig is None


@pytest.mark.parametrize(
    ("later", "is_on"),
    [("maxPods: 9", True), ("shutdownGracePeriod: 0s", False), ("featureGates: {GracefulNodeShutdown: false}", False)],
)
def test_kubelet_drop_ins(root: Path, later: str, is_on: bool) -> None:
    """kubelet's own graceful shutdown is on if its drop-ins, taken together, say so."""
    source = put(root, f"{KUBELET_DROP_INS}/50-a.conf", "shutdownGracePeriod: 30s")
    put(root, f"{KUBELET_DROP_INS}/60-b.conf", later)
    assert install().kubelet_shutdown_source == (str(source) if is_on else None)


@pytest.mark.parametrize(
    ("argument", "copy"), [("config=/k/a.conf", "10-cli-config.conf"), ("config-dir=/k", "20-cli-config-dir/a.conf")]
)
def test_kubelet_config_arguments(root: Path, argument: str, copy: str) -> None:
    """The operator's file is named rather than k3s's copy, unless only a stale copy is left."""
    text = "shutdownGracePeriodByPodPriority: [{priority: 0, shutdownGracePeriodSeconds: 9}]"
    original = put(root, "k/a.conf", text)
    assert install("--kubelet-arg", argument).kubelet_shutdown_source == str(original)
    copied = put(root, f"{KUBELET_DROP_INS}/{copy}", text)
    assert install("--kubelet-arg", argument).kubelet_shutdown_source == str(original)
    assert install().kubelet_shutdown_source == str(copied)


def test_api_servers(root: Path) -> None:
    """Addresses become URLs, IPv6 too, and the API server's own list beats the supervisor's."""
    saved = {"ServerURL": "https://vip:6443/", "ServerAddresses": ["", "10.0.0.1:6443", "[fd00::1]:6443", "a b"]}
    put(root, f"{DATA}/agent/etc/k3s-agent-load-balancer.json", json.dumps(saved))
    assert api_servers(install()) == ["https://10.0.0.1:6443", "https://[fd00::1]:6443", "https://vip:6443"]
    put(root, f"{DATA}/agent/etc/k3s-api-server-agent-load-balancer.json", '{"ServerAddresses": ["a:1"]}')
    assert api_servers(install()) == ["https://a:1"]


@pytest.mark.parametrize("text", ["", "{", "[]", '{"ServerAddresses": 5, "ServerURL": null}'])
def test_corrupt_server_list(root: Path, text: str) -> None:
    """A corrupt list of servers is an empty one."""
    put(root, f"{DATA}/agent/etc/k3s-agent-load-balancer.json", text)
    assert api_servers(install()) == []


def test_containerd_command(root: Path) -> None:
    """containerd keeps its name, and gets k3s's PATH and CONTAINERD_ variables but not its token."""
    binaries = put(root, f"{DATA}/data/abc/bin/k3s").parent
    link(root, f"{DATA}/data/abc/bin/containerd", "k3s")
    link(root, f"{DATA}/data/current", f"/{DATA}/data/abc")
    put(root, f"{DATA}/data/newer/bin/containerd")
    put(root, "etc/default/k3s", "CONTAINERD_A=1\nA=2\nCONTAINERD_LOG_LEVEL=debug\nK3S_TOKEN=hunter2\nPATH=/host")
    installation = install()
    command = containerd_command(installation)
    assert command.argv[0] == f"{binaries}/containerd" and command.argv[-2:] == ["--log-level", "debug"]
    assert "hunter2" not in f"{installation} {installation.containerd.environment} {command}"
    assert command.env == {"A": "1", "PATH": f"{root / DATA}/data/cni:{binaries}:/host:{binaries}/aux"}


def test_containerd_settings(root: Path) -> None:
    """They are kept from when k3s was found, never shown, and a change in them makes another Installation."""
    binaries = put(root, "unpacked/data/abc/bin/containerd").parent
    file = put(root, "etc/default/k3s", "K3S_DATA_DIR=/unpacked\nHTTP_PROXY=me:hunter2@proxy\nPATH=/host")
    installation = install("-d", "/d", "--prefer-bundled-bin")
    file.write_text(file.read_text().replace("me:", "you:"))
    command = containerd_command(installation)
    assert command.env["HTTP_PROXY"] == "me:hunter2@proxy" and command.env["PATH"].endswith(f"{binaries}/aux:/host")
    assert "hunter2" not in f"{installation} {installation.containerd} {command}"
    assert installation != install("-d", "/d", "--prefer-bundled-bin")


@pytest.mark.parametrize("directory", [f"{DATA}/data/current", "d/data/abc"])
def test_containerd_without_current(root: Path, directory: str) -> None:
    """A custom data directory without data/current still leads to k3s's containerd, and never to the host's."""
    installation = install("-d", "/d")
    put(root, "usr/bin/containerd")
    with pytest.raises(K3sNotFoundError, match="containerd"):
        containerd_command(installation)
    binary = put(root, f"{directory}/bin/containerd")
    argv = containerd_command(installation).argv
    assert argv[:3] == [str(binary), "-c", "/d/agent/etc/containerd/config.toml"]


@pytest.mark.parametrize(("device", "dies"), [("flannel.1", False), ("flannel-wg", True), ("flannel-wg-v6", True)])
def test_wireguard(root: Path, device: str, dies: bool) -> None:
    """Only flannel's WireGuard backend takes the pod network down with k3s."""
    put(root, f"sys/class/net/{device}/mtu")
    assert has_wireguard() is dies
