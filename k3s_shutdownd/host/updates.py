"""Whether installed updates wait for a reboot."""

import shutil
import subprocess
from pathlib import Path

from k3s_shutdownd.host.causes import cause_of
from k3s_shutdownd.model.errors import Error

_FLAGS = ("run/reboot-required", "run/reboot-needed")
"""Debian's, and SUSE's."""
_TIMEOUT = 120


def is_reboot_required(root: Path) -> bool:
    if any((root / flag).exists() for flag in _FLAGS):
        return True
    if not (program := shutil.which("needs-restarting")):
        return False
    try:
        done = subprocess.run([program, "--reboothint"], capture_output=True, timeout=_TIMEOUT, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Error(f"can't tell whether a reboot is required: {cause_of(error, 'no answer')}") from error
    return done.returncode == 1 and b"Reboot is required" in done.stdout  # It exits with 1 when it fails, too.
