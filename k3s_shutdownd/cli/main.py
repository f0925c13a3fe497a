"""The entry point: runs a command, and turns its errors into a sentence and an exit code."""

import importlib
import os
import sys
from collections.abc import Sequence

from k3s_shutdownd.cli.parser import PROGRAM, build_parser
from k3s_shutdownd.core.errors import Error
from k3s_shutdownd.core.text import printable
from k3s_shutdownd.store.paths import Paths

FAILURE, USAGE, NEEDS_ROOT, INTERRUPTED = 1, 2, 4, 130


def main(argv: Sequence[str] | None = None, paths: Paths = Paths()) -> int:  # noqa: B008 - it is frozen
    parser = build_parser()
    arguments = parser.parse_args(argv)
    if arguments.command is None:
        parser.print_help()
        return USAGE
    try:
        if arguments.needs_root and os.geteuid() != 0:
            raise PermissionError
        # Only now, so that no command pays for another's libraries.
        module, _, function = arguments.handler.partition(":")
        code: int = getattr(importlib.import_module(f"k3s_shutdownd.cli.{module}"), function)(arguments, paths)
        sys.stdout.flush()
        return code
    except PermissionError as error:
        if os.geteuid() == 0:
            return _fail(str(error), FAILURE)
        return _fail(f"`{arguments.command}` needs root; run it with sudo", NEEDS_ROOT)
    except Error as error:
        return _fail(str(error), FAILURE)
    except KeyboardInterrupt:
        return _fail("interrupted", INTERRUPTED)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or the flush at exit would fail too.
        return FAILURE


def _fail(message: str, code: int) -> int:
    print(f"{PROGRAM}: {printable(message)}", file=sys.stderr)
    return code
