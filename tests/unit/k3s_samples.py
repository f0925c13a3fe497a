"""k3s's files in a fake file system, and its units as real versions of systemd show them."""

import functools
from dataclasses import replace
from pathlib import Path

from k3s_shutdownd.core.installation import Installation
from k3s_shutdownd.host.systemd import ServiceUnit, parse_services
from k3s_shutdownd.k3s.discovery import installation_among

# Recorded by tests/proof/show_samples.py, which has the text of each unit.
SHOWN = {file.stem: file.read_text("utf-8") for file in (Path(__file__).parent / "data/systemctl-show").glob("*.txt")}


@functools.cache
def services(version: str = "252") -> dict[str, ServiceUnit]:
    return {service.name.removesuffix(".service"): service for service in parse_services(SHOWN[version])}


def put(root: Path, path: str, text: str = "") -> Path:
    (root / path).parent.mkdir(parents=True, exist_ok=True)
    (root / path).write_bytes(text.encode())
    return root / path


def link(root: Path, path: str, target: str) -> None:
    (root / path).parent.mkdir(parents=True, exist_ok=True)
    (root / path).symlink_to(target)


def install(*arguments: str, role="server", name="k3s", state="inactive") -> Installation:
    """The installer's unit, with these arguments."""
    joined = " ".join([role, *arguments])
    service = replace(services()["k3s"], name=f"{name}.service", arguments=joined, active_state=state)
    return installation_among([service])
