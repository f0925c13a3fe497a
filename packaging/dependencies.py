"""The locked dependencies, prepared once for each target."""

import hashlib
import shutil
import sys
import tempfile
from pathlib import Path

from target import BUILD, LIBRARY, PACKAGING, Target, files_under, run

LOCK = PACKAGING / "requirements.lock"
UNUSED = [
    # The client loads its typed API and models on demand, and we only exchange JSON. They are most of its size.
    "kubernetes/client/api/[!_]*.py",
    "kubernetes/client/models/[!_]*.py",
    "kubernetes/aio/client/api/[!_]*.py",
    "kubernetes/aio/client/models/[!_]*.py",
    # All it does is import the synchronous client, which would stay in the daemon's memory.
    "kubernetes/__init__.py",
    # A fallback for dateutil's named time zones, in 600 files that dpkg would sync one by one.
    "tzdata*/**/*",
    "websocket/tests/**/*",
    "bin/*",
    ".lock",
    "*.dist-info/RECORD",
    *(f"**/*.{suffix}" for suffix in ("c", "cpp", "h", "hash", "pxd", "pxi", "pyi", "pyx")),
]


def prepared(target: Target) -> Path:
    recipe = b"".join(path.read_bytes() for path in (LOCK, Path(__file__), PACKAGING / "target.py"))
    key = hashlib.sha256(recipe + str(bool(target.compiler)).encode()).hexdigest()[:12]
    cached = BUILD / f"dependencies-{target.python}-{target.arch}-{key}"
    if not cached.exists():
        with tempfile.TemporaryDirectory(dir=BUILD) as scratch:
            draft = Path(scratch, "library")
            _download(target, draft)
            _trim(draft)
            target.compile(draft, LIBRARY)
            try:
                draft.rename(cached)
            except OSError:
                if not cached.exists():  # otherwise a build beside this one was faster
                    raise
    return cached


def _download(target: Target, directory: Path) -> None:
    uv = shutil.which("uv", path=Path(sys.executable).parent) or "uv"
    run(
        *(uv, "pip", "install", "--quiet", "--link-mode=copy", f"--python={sys.executable}", f"--target={directory}"),
        *("--require-hashes", "--no-deps", "--only-binary=:all:", f"--requirements={LOCK}"),
        f"--python-version={target.python}",
        f"--python-platform={target.machine}-manylinux_2_34",  # RHEL 9 has the oldest glibc that we support
    )


def _trim(directory: Path) -> None:
    for pattern in UNUSED:
        for path in list(filter(Path.is_file, directory.glob(pattern))):
            path.unlink()
    for path in files_under(directory):
        path.chmod(0o644)
    for path in sorted(directory.rglob("*"), reverse=True):
        if path.is_dir() and not any(path.iterdir()):
            path.rmdir()
