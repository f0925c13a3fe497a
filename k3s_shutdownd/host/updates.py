"""This module tells whether installed updates ask for a reboot."""

import os
import shutil
import subprocess
from pathlib import Path

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.errors import Error
from k3s_shutdownd.host.files import cause_of

_FLAGS = ("/run/reboot-required", "/run/reboot-needed")
"""The first is Debian's, and the second SUSE's."""
_UNKNOWN = "can't tell whether a reboot is required"


def is_reboot_required() -> bool:
    """Raises an Error if that can't be told. It may take seconds."""
    return has_reboot_flag() or needs_restarting()


def has_reboot_flag() -> bool:
    return any(Path(flag).exists() for flag in _FLAGS)


def needs_restarting() -> bool:
    """Red Hat's program exits with 1 both for a yes and for a failure, so its words count, untranslated."""
    if not (program := shutil.which("needs-restarting")):
        return False
    try:
        done = subprocess.run(
            [program, "--reboothint"],
            env={**os.environ, "LC_ALL": "C", "LANGUAGE": "C"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=timeouts.CHORE,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Error(f"{_UNKNOWN}: {cause_of(error, 'needs-restarting gave no answer')}") from error
    if done.returncode == 0 or (done.returncode == 1 and "Reboot is required" in done.stdout):
        return done.returncode == 1
    last_line = (done.stderr.strip() or done.stdout.strip()).rpartition("\n")[2]
    raise Error(f"{_UNKNOWN}: needs-restarting exited with {done.returncode}: {last_line or 'it said nothing'}")
