"""`config` shows the settings in force, and `config validate` checks the files."""

import argparse
import json
from pathlib import Path

from k3s_shutdownd.cli.output import print_json, say, table, warn
from k3s_shutdownd.config.files import load_config, validate_all, validate_file, warnings_about
from k3s_shutdownd.config.settings import describe
from k3s_shutdownd.core.errors import ConfigError
from k3s_shutdownd.core.text import in_words
from k3s_shutdownd.store.paths import Paths


def config(arguments: argparse.Namespace, paths: Paths) -> int:
    if arguments.action == "validate":
        return _validate(paths, arguments.file, arguments)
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


def _validate(paths: Paths, file: str | None, arguments: argparse.Namespace) -> int:
    try:
        valid = validate_file(Path(file)) if file else validate_all(paths)
    except PermissionError as error:
        raise ConfigError(f"can't read {error.filename}: {error.strerror}") from error
    warnings = warnings_about(valid)
    for warning_text in warnings:
        warn(warning_text)
    if arguments.json:
        print_json("ValidConfig", {"values": describe(valid), "warnings": warnings})
    elif not arguments.quiet:
        verdict = "valid, but see above" if warnings else "valid"
        say(f"{file or 'The configuration'} is {verdict}. A shutdown may take up to {in_words(valid.total_seconds)}.")
    return 0
