"""k3s is found by what runs."""

from dataclasses import replace

import pytest

from k3s_shutdownd.core.errors import K3sNotFoundError
from k3s_shutdownd.core.installation import Location
from k3s_shutdownd.core.processes import Process
from k3s_shutdownd.k3s.discovery import installation_among, probe_k3s
from tests.unit.k3s_samples import install, link, put, services


def process(root, pid, name, cgroup):
    put(root, f"proc/{pid}/comm", f"{name}\n")
    put(root, f"proc/{pid}/cgroup", f"0::{cgroup}\n")


def test_the_unit_the_role_the_directories_and_the_release_are_seen(root):
    process(root, 5, "k3s-server", "/system.slice/edge.service")
    process(root, 6, "containerd", "/system.slice/edge.service")
    process(root, 7, "containerd", "/system.slice/containerd.service")
    link(root, "proc/6/exe", "/my data/data/0abc/bin/k3s")
    link(root, "proc/6/fd/3", "/my data/agent/containerd/io.containerd.metadata.v1.bolt/meta.db")
    put(root, "proc/net/unix", "0: 2 0 10000 1 1 99 /k/pod-resources/123\n")
    assert probe_k3s() == Location("edge.service", True, "/my data", "/k", "/my data/data/0abc/bin")


@pytest.mark.parametrize(
    "cgroup",
    ["/system.slice/docker-0a.scope/init", "/user.slice/user-1000.slice/user@1000.service", "/kubepods/pod1/a"],
)
def test_a_k3s_in_a_container_or_of_a_user_is_not_this_node_s(root, cgroup):
    process(root, 5, "k3s-server", cgroup)
    assert probe_k3s() == Location()


def test_a_script_counts_only_once_k3s_was_seen_in_its_unit(root):
    wrapper = services()["k3s-wrapper"]
    with pytest.raises(K3sNotFoundError, match="k3sUnit"):
        installation_among([wrapper])
    found = installation_among([wrapper], Location(wrapper.name, False, "/d"))
    assert (found.unit, found.is_server, found.data_dir) == (wrapper.name, False, root / "d")


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("k3s", "", ()),
        ("k3s-mixed", "[Service]\nKillMode=mixed\n", ("KillMode= at {}:2",)),
        ("k3s-equals", "[Service]\n", ("the lack of KillMode=process in {}",)),
        ("k3s-kill-all", "[Service]\n\nExecStopPost=/bin/x hunter2\n", ("ExecStopPost= at {}:3",)),
    ],
)
def test_each_line_that_could_kill_the_pods_is_named_by_its_place(root, name, text, expected):
    file = f"/etc/systemd/system/{name}.service"
    put(root, file[1:], text)
    assert installation_among([services()[name]]).killing_lines == tuple(e.format(file) for e in expected)


@pytest.mark.parametrize(("state", "is_known"), [("active", True), ("activating", False), ("deactivating", False)])
def test_the_main_process_is_known_only_of_an_active_unit(root, state, is_known):
    process(root, 5, "k3s-server", "/system.slice/k3s.service")
    put(root, "proc/5/stat", f"5 (k3s-server) S 1 {'0 ' * 17}777\n")
    found = installation_among([replace(services()["k3s"], active_state=state, main_pid=5)])
    assert found.main_process == (Process(5, 777, "k3s-server", 1) if is_known else None)


def test_servers_that_lack_a_part(root):
    assert (install().has_agent, install("--disable-agent").has_agent) == (True, False)
    assert (install().runs_api, install("--disable-apiserver").runs_api) == (True, False)
