"""`completion`."""

import argparse

import shtab

from k3s_shutdownd.cli.parser import build_parser
from k3s_shutdownd.store.paths import Paths


def completion(arguments: argparse.Namespace, _paths: Paths) -> int:
    print(completion_script(arguments.shell))
    return 0


def completion_script(shell: str) -> str:
    return str(shtab.complete(build_parser(), shell))
