"""Our configuration files, and the last good values that stand in while they are broken."""

import contextlib
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from k3s_shutdownd.config.settings import build_config, describe
from k3s_shutdownd.host.files import replace_file
from k3s_shutdownd.host.yaml_files import read_documents, with_drop_ins
from k3s_shutdownd.model.config import Config
from k3s_shutdownd.model.errors import ConfigError, StoreError
from k3s_shutdownd.store.paths import Paths

FORMAT_VERSION = 1
TEXTFILE_COLLECTORS = (Path("/var/lib/prometheus/node-exporter"), Path("/var/lib/node_exporter/textfile_collector"))


@dataclass(frozen=True)
class Loaded:
    config: Config
    origins: dict[str, str]
    """For each key, `file:line` or `default`. A list that several files add to names them all."""
    problem: str | None = None
    """Why the files weren't used, and what is in force instead."""


def load_config(paths: Paths, *, remember: bool = False, collectors: Sequence[Path] = TEXTFILE_COLLECTORS) -> Loaded:
    """Always gives a Config, so that a typing mistake can't leave the node unprotected. May raise PermissionError."""
    last_good = paths.state / "last-good-config.json"
    try:
        loaded = _read_all(paths)
    except ConfigError as error:
        loaded = _fall_back(last_good, error)
    if remember and not loaded.problem:
        _remember(last_good, loaded.config)
    # Unlike Path.is_dir, os.path.isdir doesn't raise for a directory that we may not enter.
    metrics = loaded.config.metrics_directory or next(filter(os.path.isdir, collectors), paths.runtime)
    return replace(loaded, config=replace(loaded.config, metrics_directory=str(metrics)))


def validate_file(path: Path) -> Config:
    """Reads one file without its drop-ins."""
    config, _ = build_config(read_documents(path))
    return config


def validate_all(paths: Paths) -> Config:
    return _read_all(paths).config


def _read_all(paths: Paths) -> Loaded:
    return Loaded(
        *build_config([document for file in with_drop_ins(paths.config) for document in read_documents(file)])
    )


def _remember(path: Path, config: Config) -> None:
    defaults = describe(Config())
    settings = {key: value for key, value in describe(config, with_commands=True).items() if value != defaults[key]}
    text = json.dumps({"formatVersion": FORMAT_VERSION, "settings": settings}, indent=2, ensure_ascii=False)
    with contextlib.suppress(StoreError):
        replace_file(path, text + "\n", durable=True)


def _fall_back(last_good: Path, error: ConfigError) -> Loaded:
    with contextlib.suppress(ConfigError):
        # JSON is YAML, so the saved values pass the same checks as the files that they came from.
        for document in read_documents(last_good):
            saved = document.record(["formatVersion", "settings"])
            if saved["formatVersion"].value == str(FORMAT_VERSION):
                return Loaded(*build_config([saved["settings"]]), f"{error}. The last good values are in force.")
    return Loaded(*build_config([]), f"{error}. The defaults are in force.")
