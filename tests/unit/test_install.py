"""`install`, `uninstall` and the shell functions that they share with the packages, on a scratch root."""

import os
from dataclasses import dataclass
from pathlib import Path

import pytest

from k3s_shutdownd.cli.install import set_up, take_down
from k3s_shutdownd.core.errors import Error
from k3s_shutdownd.install.system_files import CONFIG, PACKAGED_UNIT, RECORD, System

DAEMON = "k3s-shutdownd.service"
HOOK = "k3s-shutdownd-hook.service"
UNITS = Path("usr/local/lib/systemd/system")
FAKE = """#!/bin/sh
call="${0##*/} $*"
echo "$call" >>"$FAKE_LOG"
case $call in *"${FAKE_FAILS:-nothing}"*) exit 1 ;; esac
"""


@dataclass
class Node:
    root: Path
    bin: Path

    @property
    def system(self) -> System:
        return System(self.root)

    def install(self) -> None:
        set_up(self.system, self.bin / "k3s-shutdownd", lambda shell: f"# {shell}\n")

    def uninstall(self) -> None:
        take_down(self.system, self.bin / "k3s-shutdownd")

    def put(self, name: str | Path, text: str = "") -> Path:
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def files(self) -> set[str]:
        return {str(path.relative_to(self.root)) for path in self.root.rglob("*") if path.is_file()}

    def calls(self) -> list[str]:
        """The commands since the last look, without the options that say nothing about their effect."""
        log = self.bin / "log"
        noise = ("--root", "--quiet", "--no-reload")
        lines = log.read_text().splitlines()
        log.write_text("")
        return [" ".join(word for word in line.split() if not word.startswith(noise)) for line in lines]


@pytest.fixture
def node(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Node:
    node = Node(tmp_path / "root", tmp_path / "bin")
    (node.root / "run/systemd/system").mkdir(parents=True)
    node.bin.mkdir()
    for name in ("systemctl", "journalctl", "k3s-shutdownd"):
        (node.bin / name).write_text(FAKE)
        (node.bin / name).chmod(0o755)
    (node.bin / "log").touch()
    monkeypatch.setenv("PATH", f"{node.bin}:{os.defpath}")
    monkeypatch.setenv("FAKE_LOG", str(node.bin / "log"))
    return node


def test_install_enables_both_units_and_starts_only_the_daemon(node: Node) -> None:
    node.install()
    assert node.calls() == [
        f"systemctl enable {DAEMON} {HOOK}",
        "journalctl --update-catalog",
        "systemctl daemon-reload",
        f"systemctl restart {DAEMON}",
    ]


def test_the_units_run_the_real_executable(node: Node) -> None:
    node.install()
    assert f"ExecStart={node.bin}/k3s-shutdownd run\n" in (node.root / UNITS / DAEMON).read_text()
    assert f"ExecStop={node.bin}/k3s-shutdownd stop-hook\n" in (node.root / UNITS / HOOK).read_text()
    assert {name for name in node.files() if not name.startswith("usr/local/")} == {str(CONFIG)}


def test_an_odd_path_is_quoted_for_systemd(node: Node) -> None:
    set_up(node.system, node.put("100% mine/k3s-shutdownd"), str)
    assert f'ExecStart="{node.root}/100%% mine/k3s-shutdownd" run' in (node.root / UNITS / DAEMON).read_text()


def test_a_path_that_systemd_cannot_run_is_refused(node: Node) -> None:
    with pytest.raises(Error, match="systemd can't run"):
        set_up(node.system, Path("/it's/k3s-shutdownd"), str)
    assert not node.files()


@pytest.mark.parametrize(("fails", "verb"), [("nothing", "restart"), ("is-enabled", "try-restart")])
def test_an_upgrade_restarts_only_the_daemon_and_respects_a_disable(
    node: Node, monkeypatch: pytest.MonkeyPatch, fails: str, verb: str
) -> None:
    node.install()
    node.calls()
    monkeypatch.setenv("FAKE_FAILS", fails)
    node.install()
    assert node.calls()[1:] == [
        "systemctl daemon-reload",
        f"systemctl is-enabled {DAEMON}",
        f"systemctl {verb} {DAEMON}",
    ]


def test_an_upgrade_removes_files_that_are_no_longer_shipped(node: Node) -> None:
    node.system.write({CONFIG: "", UNITS / "old.service": ""})
    node.install()
    assert not (node.root / UNITS / "old.service").exists()


@pytest.mark.parametrize("fails", ["nothing", "resume"])
def test_removal_lifts_our_cordon_and_goes_on_if_it_cannot(
    node: Node, monkeypatch: pytest.MonkeyPatch, capfd: pytest.CaptureFixture[str], fails: str
) -> None:
    node.install()
    node.calls()
    monkeypatch.setenv("FAKE_FAILS", fails)
    node.uninstall()
    assert node.calls() == [
        "systemctl disable --now k3s-shutdownd-reboot.timer",
        "systemctl stop k3s-shutdownd-reboot.service",
        f"systemctl stop {DAEMON}",
        "k3s-shutdownd resume --marks-only",
        f"systemctl stop {HOOK}",
        f"systemctl disable {DAEMON} {HOOK}",
        "journalctl --update-catalog",
        "systemctl daemon-reload",
        "systemctl is-active systemd-logind.service",
        "systemctl kill --kill-who=main --signal=HUP systemd-logind.service",
    ]
    assert ("kubectl uncordon" in capfd.readouterr().err) == (fails == "resume")


def test_without_a_running_systemd_units_are_only_enabled_and_disabled(node: Node) -> None:
    (node.root / "run/systemd/system").rmdir()
    node.install()
    node.uninstall()
    assert [call.split()[1] for call in node.calls()] == ["enable", "--update-catalog", "disable", "--update-catalog"]


def test_uninstall_removes_our_files_and_stale_metrics_but_nothing_else(node: Node) -> None:
    node.put(UNITS / "k3s-.service.d/theirs.conf")
    node.put("var/lib/prometheus/node-exporter/apt.prom")
    node.put("var/lib/k3s-shutdownd/reports/1.json")
    before = node.files()
    node.install()
    node.install()
    node.put("var/lib/prometheus/node-exporter/k3s-shutdownd.prom")
    node.put("run/systemd/logind.conf.d/zz-k3s-shutdownd.conf")
    node.uninstall()
    assert node.files() == before
    assert not (node.root / RECORD).parent.exists()


def test_a_config_that_was_there_before_is_never_touched(node: Node) -> None:
    config = node.put(CONFIG, "mine")
    node.install()
    node.uninstall()
    assert config.read_text() == "mine"


def test_an_edited_config_survives_an_upgrade_and_a_removal(node: Node) -> None:
    node.install()
    config = node.put(CONFIG, "mine")
    node.install()
    node.uninstall()
    assert config.read_text() == "mine"


def test_a_file_in_the_way_stops_the_install_before_it_writes(node: Node) -> None:
    node.put(UNITS / HOOK, "mine")
    with pytest.raises(Error, match="in the way"):
        node.install()
    assert node.files() == {str(UNITS / HOOK)}


def test_both_commands_refuse_to_act_beside_the_package(node: Node) -> None:
    node.put(PACKAGED_UNIT)
    for command in (node.install, node.uninstall):
        with pytest.raises(Error, match="package manager"):
            command()
    assert node.calls() == []


def test_uninstall_does_nothing_without_a_sound_record(node: Node) -> None:
    node.uninstall()
    node.put(RECORD, "{")
    with pytest.raises(Error, match="damaged"):
        node.uninstall()
    assert node.calls() == []


def test_purge_removes_only_what_the_daemon_wrote(node: Node) -> None:
    node.put("var/lib/k3s-shutdownd/reports/notes.txt")
    node.put("var/lib/k3s-shutdownd/reports/saved/1.json")
    before = node.files()
    node.put("var/lib/k3s-shutdownd/reports/1.json")
    node.put("var/lib/k3s-shutdownd/last-good-config.json")
    node.put("run/k3s-shutdownd/progress.jsonl")
    node.system.run("purge")
    assert node.files() == before
    assert not (node.root / "run/k3s-shutdownd").exists()


def test_purge_does_not_follow_a_link(node: Node) -> None:
    theirs = node.put("srv/theirs.json")
    (node.root / "var/lib/k3s-shutdownd").mkdir(parents=True)
    (node.root / "var/lib/k3s-shutdownd/reports").symlink_to(theirs.parent)
    node.system.run("purge")
    assert theirs.exists()
