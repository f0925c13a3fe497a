"""The other way to install: pip, then `k3s-shutdownd install`."""

import pytest

from tests.e2e.product import PYTHONS, locks, wait_protected
from tests.lab import image
from tests.lab.workloads import SAN
from tests.proof import builds, images
from tests.proof.clusters import agent_on, assert_orderly_shutdown_and_return, versions

OUR_FILES = "find /etc/systemd /usr/local/lib /usr/local/share /run/systemd/logind.conf.d -path '*k3s-shutdownd*'"


@pytest.mark.parametrize(("python", "dbus_library"), [("3.11", "dbus_next"), ("3.15", "dbus_fast")])
def test_install_shutdown_uninstall(python, dbus_library, request):
    newer = [] if python == PYTHONS["bookworm"] else [images.python(python)]
    with agent_on(*newer, image.debian("bookworm")) as agent:
        builds.wheels(python, agent.lab.san, from_git=not newer)
        agent.lab.start()
        agent.sh(f"""
            set -e
            PATH=/{images.PYTHON_PREFIX}/bin:$PATH python{python} -m venv --without-pip /opt/venv
            PYTHONPATH=$(echo {SAN}/pip-*.whl) /opt/venv/bin/python -m pip install \\
                --no-compile --no-index --find-links {SAN} k3s-shutdownd
            ln -s /opt/venv/bin/k3s-shutdownd /usr/local/bin/
            k3s-shutdownd install
        """)
        assert agent.sh("basename -a /opt/venv/lib/*/site-packages/dbus_????").split() == [dbus_library]

        assert_orderly_shutdown_and_return(agent)

        wait_protected(agent)
        request.node.user_properties.extend(versions(agent).items())
        assert "/usr/local/lib/systemd/system/k3s-shutdownd.service" in agent.sh(f"{OUR_FILES}; true").split()
        agent.sh("k3s-shutdownd uninstall")
        assert (agent.sh(f"{OUR_FILES}; true"), locks(agent)) == ("", [])
        assert agent.sh(f"systemctl is-active {agent.unit}") == "active\n"
