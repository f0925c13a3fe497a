from collections.abc import Iterator
from pathlib import Path

import pytest
import structlog
from pyfakefs.fake_filesystem import FakeFilesystem

from k3s_shutdownd.node.machine import Machine
from k3s_shutdownd.store.paths import Paths
from tests.unit.fakes import machine_of
from tests.unit.simulation import SimulatedNode


@pytest.fixture
def paths(tmp_path: Path) -> Paths:
    (tmp_path / "run").mkdir()
    return Paths(config=tmp_path / "config.yaml", runtime=tmp_path / "run", state=tmp_path / "state")


@pytest.fixture
def root(fs: FakeFilesystem) -> Path:
    """Of an empty file system in memory, which stands in for the machine's."""
    return Path("/")


@pytest.fixture
def node() -> SimulatedNode:
    return SimulatedNode()


@pytest.fixture
def machine(node: SimulatedNode, paths: Paths) -> Machine:
    return machine_of(node, paths)


@pytest.fixture(autouse=True)
def _wide_terminal(monkeypatch: pytest.MonkeyPatch) -> None:
    """Otherwise a command's lines would break by the terminal in which the tests run."""
    monkeypatch.setenv("COLUMNS", "100")


@pytest.fixture(autouse=True)
def _silent_log() -> Iterator[None]:
    """structlog's default renderer spends most of a second on each traceback."""
    structlog.configure(processors=[], logger_factory=structlog.ReturnLoggerFactory())
    yield
    structlog.reset_defaults()
