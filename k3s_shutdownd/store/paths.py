"""Our own files live at these paths."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Paths:
    config: Path = Path("/etc/k3s-shutdownd/config.yaml")
    runtime: Path = Path("/run/k3s-shutdownd")
    state: Path = Path("/var/lib/k3s-shutdownd")
