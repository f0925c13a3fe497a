import os
from dataclasses import replace
from subprocess import CompletedProcess

import pytest

from k3s_shutdownd.core.errors import K3sNotFoundError
from k3s_shutdownd.host.systemd import parse_services
from k3s_shutdownd.k3s.discovery import find_k3s, installation_among
from tests.unit.k3s_samples import SHOWN, install, put, services

UNITS = "etc/systemd/system"
DATA_DIRS = {
    "d": "equals global-flag other-name crlf words braces env shell script relative token stray spaced-program d "
    "separate-options inline-variable two-commands",
    "var/lib/rancher/k3s": "unset",
    "my data": "space space-first space-shell space-variable space-escaped",
    "${DIR}": "literal",
}
NOT_K3S = ("k3s-backup", "k3s-secrets", "k3s-notice", "k3s-masked", "k3s-missing")


@pytest.fixture(params=sorted(SHOWN))
def shown(request):
    return services(request.param)


@pytest.fixture
def systemctl(root, monkeypatch):
    """Gives it an answer, and returns the list in which each call leaves its command line."""

    def answer(stdout="", stderr=""):
        def run(argv, **_):
            calls.append(argv)
            return CompletedProcess(argv, int(bool(stderr)), stdout.encode(), stderr.encode())

        calls = []
        monkeypatch.setattr("k3s_shutdownd.host.systemd.subprocess.run", run)
        return calls

    return answer


def test_the_installers_unit(shown):
    """It is given once, though an alias leads to it too."""
    k3s = shown["k3s"]
    assert (k3s.program, k3s.arguments, k3s.working_directory) == ("/usr/local/bin/k3s", "server", "/")
    assert k3s.environment_files == ["/etc/default/k3s", "/etc/sysconfig/k3s", f"/{UNITS}/k3s.service.env"]
    assert (k3s.active_state, k3s.is_enabled, shown["k3s-agent"].is_enabled) == ("active", True, False)
    assert "k3s-alias" not in shown and parse_services("") == []


def test_environment(shown):
    """systemd's quoting is undone."""
    expected = {"A": "a b", "B": '"$`\\', "C": "\t\n\x01", "D": "é", "E": "", "F": "it's"}
    assert shown["k3s-quoting"].environment == expected


@pytest.mark.parametrize("has_run", [False, True])
def test_edited_units(root, shown, has_run):
    """ExecStart means what it means to systemd."""
    expected = {name: root / directory for directory, names in DATA_DIRS.items() for name in names.split()}
    for directory in ("my", *DATA_DIRS) if has_run else ():
        (root / directory).mkdir(parents=True)
    assert {name: installation_among([shown[f"k3s-{name}"]]).data_dir for name in expected} == expected


@pytest.mark.parametrize("name", ["a b", "a  b", "a - b", "a --debug", "a server", "it's", '"a" b', "a "])
def test_paths_with_spaces(root, name):
    """Each path that we read is the longest that exists, whatever its words look like."""
    put(root, "a/agent/decoy")
    put(root, f"{name}/agent/file")
    put(root, f"{name}/c.yaml.d/a.yaml", "docker: true")
    found = install("-d", f"/{name}", "--kubelet-arg", f"--root-dir=/{name}", f"--config=/{name}/c.yaml")
    assert (found.data_dir, found.kubelet_root) == (root / name, root / name)
    assert "--docker" in found.unsupported[0]


@pytest.mark.parametrize("stray", ["stray", "", "-", "x" * 300])
def test_stray_words(root, stray):
    """What k3s ignores after a path is no part of it."""
    put(root, "d/agent/file")
    assert install("-d", "/d", stray).data_dir == root / "d"


def test_a_misread_argument_is_noticed(root):
    """A k3s that runs has files in its data directory, so one without them is the wrong one."""
    put(root, "var/lib/rancher/k3s/agent/file")
    assert install("--token", "a b", state="active").unsupported == ()
    (reason,) = install("--token", "a -d /b", state="active").unsupported
    assert "holds a space" in reason


def test_which_unit(root, shown):
    """One that runs comes first, then an enabled one. Our own, and those that run something else, don't count."""

    def chosen(**changes):
        ours = replace(shown["k3s"], name="k3s-shutdownd.service")
        others = [replace(shown[name], active_state="active") for name in NOT_K3S]
        stopped = replace(shown["k3s"], active_state="inactive", is_enabled=False)
        agent = replace(shown["k3s-agent"], **changes)
        enabled = replace(stopped, name="k3s-z.service", is_enabled=True)
        return installation_among([ours, *others, stopped, agent, enabled]).unit

    assert chosen() == "k3s-z.service"
    assert chosen(active_state="activating") == chosen(is_enabled=True) == "k3s-agent.service"


@pytest.mark.parametrize(
    ("unit", "reason"), [("k3s-masked", "isn't installed"), ("rke2-server", "RKE2"), ("k3s-unclosed", "can't load")]
)
def test_not_found(root, shown, unit, reason):
    """Without a k3s unit, the error says what is there instead."""
    with pytest.raises(K3sNotFoundError, match=reason):
        installation_among([shown["k3s-missing"], shown[unit]])


def test_rootless(root):
    put(root, "home/me/.config/systemd/user/k3s-rootless.service")
    with pytest.raises(K3sNotFoundError, match="rootless"):
        installation_among([])


async def test_one_call(root, systemctl):
    """It names the installer's units, which systemd may not have in memory, but no template, which it would refuse."""
    for name in ("k3s-edge.service", "k3s@.service", "k3s-shutdownd.service"):
        put(root, f"{UNITS}/{name}")
    calls = systemctl(SHOWN["252"])
    assert (await find_k3s()).unit == "k3s.service"
    (call,) = calls
    assert [word for word in call if word.endswith(".service") and "*" not in word] == ["k3s-edge.service"]


@pytest.mark.parametrize(("uid", "error"), [(0, K3sNotFoundError), (1000, PermissionError)])
async def test_systemd_out_of_reach(root, systemctl, monkeypatch, uid, error):
    """Root is told why. Anyone else needs root, who doesn't depend on D-Bus."""
    systemctl(stderr="Failed to connect to bus")
    monkeypatch.setattr(os, "geteuid", lambda: uid)
    with pytest.raises(error, match=None if uid else "Failed to connect"):
        await find_k3s()
