"""`config` and `config validate`."""

import argparse
import json
from pathlib import Path

from k3s_shutdownd.cli.output import print_json, say, table
from k3s_shutdownd.config.files import load_config, validate_file
from k3s_shutdownd.config.settings import describe
from k3s_shutdownd.model.errors import ConfigError
from k3s_shutdownd.store.paths import Paths


def config(arguments: argparse.Namespace, paths: Paths) -> int:
    if arguments.action == "validate":
        return _validate(Path(arguments.file), as_json=arguments.json)
    loaded = load_config(paths)
    values = describe(loaded.config)
    if arguments.json:
        print_json("Config", {"values": values, "origins": loaded.origins, "problem": loaded.problem})
    else:
        rows = [(key, loaded.origins[key], v if isinstance(v, str) else json.dumps(v)) for key, v in values.items()]
        table(("KEY", "FROM", "VALUE"), rows)
    if loaded.problem:
        raise ConfigError(loaded.problem)
    return 0


def _validate(file: Path, *, as_json: bool) -> int:
    try:
        valid = validate_file(file)
    except PermissionError as error:
        raise ConfigError(f"can't read {file}: {error.strerror}") from error
    if as_json:
        print_json("ValidConfig", {"values": describe(valid)})
    else:
        say(f"{file} is valid. A shutdown may take {valid.total_seconds:g} s.")
    return 0
