"""Pods that others need in order to stop."""

from dataclasses import dataclass
from enum import Enum


class Role(str, Enum):
    STORAGE = "storage"
    FILE_SERVER = "file-server"
    DRIVER = "driver"
    NETWORK = "network"


@dataclass(frozen=True)
class Rule:
    """Matches a pod that has everything the rule gives: all its labels, its container and its namespace."""

    name: str
    role: Role = Role.STORAGE
    labels: tuple[tuple[str, str], ...] = ()
    container: str | None = None
    namespace: str | None = None
