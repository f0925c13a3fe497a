"""The lab's own guards. These labs have no k3s running, so they take seconds."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.lab import Lab, wait

OWNER = """
import json, signal, sys
from tests.lab import Lab

signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job inherits it ignored.
with Lab() as lab:
    node = lab.add("server")
    node.path("/etc/systemd/system/multi-user.target.wants/k3s.service").unlink()
    node.boot()
    print(json.dumps([str(path) for path in (lab.dir, *lab.cgroups, node.proc.resolve())]), flush=True)
    sys.stdin.read()
"""


def test_a_node_that_is_off_refuses_commands():
    """A command must never fall through to the host, before the first boot or after a power-off."""
    with Lab() as lab:
        node = lab.add("server")
        node.path("/etc/systemd/system/multi-user.target.wants/k3s.service").unlink()
        with pytest.raises(RuntimeError, match="not running"):
            node.sh("true")
        node.boot()
        assert node.read("/proc/sys/kernel/hostname") == "server\n"
        node.poweroff()
        for enter in (node.sh, node.spawn):
            with pytest.raises(RuntimeError, match="not running"):
                enter("true")


def test_a_symlink_does_not_lead_out_of_a_node_s_disk(tmp_path):
    """Seen from the host, a node's absolute link names a host file."""
    with Lab() as lab:
        node = lab.add("server")
        node.path("/etc/link").symlink_to(tmp_path)
        with pytest.raises(RuntimeError, match="leads out"):
            node.put("/etc/link/file", "")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT], ids=lambda ending: ending.name)
def test_an_interrupted_owner_leaves_nothing(ending):
    """The node's systemd, its cgroups and its disk all go."""
    environment = {name: value for name, value in os.environ.items() if name != "LAB_KEEP"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        [sys.executable, "-c", OWNER], cwd=Path(__file__).parents[2], env=environment, **pipes
    ) as owner:
        traces = [Path(path) for path in json.loads(owner.stdout.readline())]
        assert all(path.exists() for path in traces)
        owner.send_signal(ending)
        wait(lambda: not any(path.exists() for path in traces), 15, "clean-up")
