import os
from dataclasses import replace

import pytest

from k3s_shutdownd.core.errors import K3sNotFoundError
from k3s_shutdownd.host.services import parse_services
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
def systemctl(tmp_path, monkeypatch):
    """Puts a script in its place, and returns the file in which each call leaves a line."""

    def script(body):
        put(tmp_path, "bin/systemctl", f'#!/bin/sh\necho "$@" >>{tmp_path}/calls\n{body}\n').chmod(0o755)
        return tmp_path / "calls"

    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    return script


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
def test_edited_units(tmp_path, shown, has_run):
    """ExecStart means what it means to systemd."""
    expected = {name: tmp_path / directory for directory, names in DATA_DIRS.items() for name in names.split()}
    for directory in ("my", *DATA_DIRS) if has_run else ():
        (tmp_path / directory).mkdir(parents=True)
    assert {name: installation_among([shown[f"k3s-{name}"]], tmp_path).data_dir for name in expected} == expected


@pytest.mark.parametrize("name", ["a b", "a  b", "a - b", "a --debug", "a server", "it's", '"a" b', "a "])
def test_paths_with_spaces(tmp_path, name):
    """Each path that we read is the longest that exists, whatever its words look like."""
    put(tmp_path, "a/agent/decoy")
    put(tmp_path, f"{name}/agent/file")
    put(tmp_path, f"{name}/c.yaml.d/a.yaml", "docker: true")
    found = install(tmp_path, "-d", f"/{name}", "--kubelet-arg", f"--root-dir=/{name}", f"--config=/{name}/c.yaml")
    assert (found.data_dir, found.kubelet_root) == (tmp_path / name, tmp_path / name)
    assert "--docker" in found.unsupported[0]


@pytest.mark.parametrize("stray", ["stray", "", "-", "x" * 300])
def test_stray_words(tmp_path, stray):
    """What k3s ignores after a path is no part of it."""
    put(tmp_path, "d/agent/file")
    assert install(tmp_path, "-d", "/d", stray).data_dir == tmp_path / "d"


def test_a_misread_argument_is_noticed(tmp_path):
    """A k3s that runs has files in its data directory, so one without them is the wrong one."""
    put(tmp_path, "var/lib/rancher/k3s/agent/file")
    assert install(tmp_path, "--token", "a b", state="active").unsupported == ()
    (reason,) = install(tmp_path, "--token", "a -d /b", state="active").unsupported
    assert "holds a space" in reason


def test_which_unit(tmp_path, shown):
    """One that runs comes first, then an enabled one. Our own, and those that run something else, don't count."""

    def chosen(**changes):
        ours = replace(shown["k3s"], name="k3s-shutdownd.service")
        others = [replace(shown[name], active_state="active") for name in NOT_K3S]
        stopped = replace(shown["k3s"], active_state="inactive", is_enabled=False)
        agent = replace(shown["k3s-agent"], **changes)
        enabled = replace(stopped, name="k3s-z.service", is_enabled=True)
        return installation_among([ours, *others, stopped, agent, enabled], tmp_path).unit

    assert chosen() == "k3s-z.service"
    assert chosen(active_state="activating") == chosen(is_enabled=True) == "k3s-agent.service"


@pytest.mark.parametrize(
    ("unit", "reason"), [("k3s-masked", "isn't installed"), ("rke2-server", "RKE2"), ("k3s-unclosed", "can't load")]
)
def test_not_found(tmp_path, shown, unit, reason):
    """Without a k3s unit, the error says what is there instead."""
    with pytest.raises(K3sNotFoundError, match=reason):
        installation_among([shown["k3s-missing"], shown[unit]], tmp_path)


def test_rootless(tmp_path):
    put(tmp_path, "home/me/.config/systemd/user/k3s-rootless.service")
    with pytest.raises(K3sNotFoundError, match="rootless"):
        installation_among([], tmp_path)


async def test_one_call(tmp_path, systemctl):
    """It names the installer's units, which systemd may not have in memory, but no template, which it would refuse."""
    for name in ("k3s-edge.service", "k3s@.service", "k3s-shutdownd.service"):
        put(tmp_path, f"{UNITS}/{name}")
    calls = systemctl(f"cat {put(tmp_path, 'shown', SHOWN['252'])}")
    assert (await find_k3s(root=tmp_path)).unit == "k3s.service"
    (call,) = calls.read_text().splitlines()
    assert [word for word in call.split() if word.endswith(".service") and "*" not in word] == ["k3s-edge.service"]


@pytest.mark.parametrize(("uid", "error"), [(0, K3sNotFoundError), (1000, PermissionError)])
async def test_systemd_out_of_reach(tmp_path, systemctl, monkeypatch, uid, error):
    """Root is told why. Anyone else needs root, who doesn't depend on D-Bus."""
    systemctl("echo Failed to connect to bus >&2; exit 1")
    monkeypatch.setattr(os, "geteuid", lambda: uid)
    with pytest.raises(error, match=None if uid else "Failed to connect"):
        await find_k3s(root=tmp_path)
