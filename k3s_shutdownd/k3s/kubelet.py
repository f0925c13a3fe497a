"""Whether kubelet's own graceful shutdown is on, in which case it races ours."""

import contextlib
from pathlib import Path

from k3s_shutdownd.host.yaml_files import read_documents
from k3s_shutdownd.k3s.rooted import follow
from k3s_shutdownd.k3s.settings import Settings
from k3s_shutdownd.model.document import BOOLEANS, Node
from k3s_shutdownd.model.errors import ConfigError

_GATE = "GracefulNodeShutdown"


def graceful_shutdown_source(settings: Settings, data_dir: Path) -> Path | None:
    """The file to edit in order to turn it off, or None if it is off."""
    sources: dict[str, Path | None] = {}
    gate_open = True
    for file, original in _config_files(settings, data_dir):
        # kubelet doesn't start with a broken file, so one that runs has not read it.
        with contextlib.suppress(ConfigError):
            for entry in (entry for document in read_documents(file)[:1] for entry in document.pairs()):
                if entry.key == "shutdownGracePeriod":
                    sources[entry.key] = original if entry.value and entry.duration() else None
                elif entry.key == "shutdownGracePeriodByPodPriority":
                    sources[entry.key] = original if any(map(_has_time, entry.items())) else None
                elif entry.key == "featureGates" and (gate := entry.mapping().get(_GATE)):
                    gate_open = gate.boolean()
    for gate_flag in ",".join(settings.kubelet_values("feature-gates")).split(","):
        name, _, value = gate_flag.partition("=")
        if name.strip() == _GATE:
            gate_open = BOOLEANS.get(value.strip().lower(), True)
    return next(filter(None, sources.values()), None) if gate_open else None


def _has_time(group: Node) -> bool:
    return any(entry.key == "shutdownGracePeriodSeconds" and entry.value != "0" for entry in group.pairs())


def _config_files(settings: Settings, data_dir: Path) -> list[tuple[Path, Path]]:
    """Each file that kubelet reads, in order, with the file that it was copied from.

    At each start, k3s copies `config=` and `config-dir=` into its own drop-in directory. Older releases
    pass both to kubelet instead, which applies them in the same order.
    """
    directory = follow(settings.root, data_dir / "agent/etc/kubelet.conf.d")
    originals: dict[Path, Path] = {}
    if config := settings.kubelet_value("config"):
        originals[directory / "10-cli-config.conf"] = settings.path(config)
    if config_dir := settings.kubelet_value("config-dir"):
        source = settings.path(config_dir)
        for file in source.rglob("*.conf"):
            originals[directory / "20-cli-config-dir" / file.relative_to(source)] = file
    originals = {copy: original for copy, original in originals.items() if not original.is_relative_to(directory)}
    present = set(directory.rglob("*.conf"))
    return [
        (follow(settings.root, file if file in present else originals[file]), originals.get(file, file))
        for file in sorted(present | originals.keys())
    ]
