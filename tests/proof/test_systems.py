"""One .deb on each distribution, with old and new versions of Kubernetes and containerd."""

import pytest

from tests.e2e.product import package
from tests.e2e.scenes import assert_addresses_are_freed_after_boot
from tests.lab import image
from tests.proof import images
from tests.proof.clusters import agent_on, assert_orderly_shutdown_and_return, versions

VERIFY = "systemd-analyze verify --man=no k3s-shutdownd.service k3s-shutdownd-hook.service 2>&1"


def prove(agent, python, request):
    """Returns the versions that ran."""
    agent.lab.start()
    agent.install(package())
    assert "k3s" not in agent.sh(VERIFY)  # Version 249 remarks on the image's masked units.
    assert_orderly_shutdown_and_return(agent)
    seen = versions(agent)
    assert seen["Python"].startswith(f"{python}.")
    assert agent.sh(f"ls /usr/lib/k3s-shutdownd/k3s_shutdownd/__pycache__/*-{python.replace('.', '')}.pyc")
    request.node.user_properties.extend(seen.items())
    return seen


@pytest.mark.parametrize("kubernetes", ["1.30", "1.34"])
@pytest.mark.parametrize(("suite", "python"), [("bookworm", "3.11"), ("trixie", "3.13")])
def test_debian(suite, python, kubernetes, request):
    with agent_on(image.debian(suite), kubernetes=kubernetes) as agent:
        seen = prove(agent, python, request)
    assert suite in seen["system"] and seen["kubelet"].startswith(f"{kubernetes}.")


@pytest.mark.parametrize(("suite", "python"), [("jammy", "3.10"), ("noble", "3.12")])
def test_ubuntu(suite, python, request):
    with agent_on(images.ubuntu(suite)) as agent:
        # The CNI plugins of 22.04 don't know version 1.0.0.
        network = f"{agent.data_dir}/agent/etc/cni/net.d/10-lab.conflist"
        agent.put(network, agent.read(network).replace('"1.0.0"', '"0.4.0"'))
        seen = prove(agent, python, request)
    assert "Ubuntu" in seen["system"]


def test_containerd_2(request):
    with agent_on(images.containerd_2(), image.debian("trixie")) as agent:
        seen = prove(agent, "3.13", request)
        # Only the containerd that the daemon starts alone writes to this file.
        alone = agent.read(f"{agent.data_dir}/agent/containerd/containerd.log")
        agent.lab.clear()
        assert_addresses_are_freed_after_boot(agent)
    assert seen["containerd"].startswith("2.") and seen["containerd"].split("+")[0] in alone
    assert "StopContainer" in alone and "StopPodSandbox" not in alone


def test_the_package_outlives_a_change_of_python():
    """As a distribution upgrade makes it: python3 leads to another version, and dpkg runs the triggers on that path."""
    with agent_on(images.python("3.15"), image.debian("bookworm")) as agent:
        agent.lab.start()
        agent.install(package())
        agent.sh(f"""
            set -e
            ln -sf /{images.PYTHON_PREFIX}/bin/python3.15 /usr/bin/python3
            dpkg-trigger --by-package=python3-minimal --no-await /usr/bin/python3
            dpkg --triggers-only --pending
        """)
        assert versions(agent)["Python"].startswith("3.15.")
        assert_orderly_shutdown_and_return(agent)
