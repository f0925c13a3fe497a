"""This module prepares the locked dependencies once for each target.

Their compiled parts are there for every Python.
"""

import hashlib
import shutil
import sys
import tempfile
from pathlib import Path

from target import BUILD, LIBRARY, PACKAGING, PYTHON_MINORS, Target, compile_bytecode, files_under, run

LOCK = PACKAGING / "requirements.lock"
UNUSED = [
    # The client loads its typed API and models on demand, and we only exchange JSON. They are most of its size.
    "kubernetes/client/api/[!_]*.py",
    "kubernetes/client/models/[!_]*.py",
    "kubernetes/aio/client/api/[!_]*.py",
    "kubernetes/aio/client/models/[!_]*.py",
    # All they do is import the other clients and pydantic, which would stay in the daemon's memory.
    *(f"kubernetes/{package}__init__.py" for package in ("", "aio/", "aio/client/", "aio/utils/")),
    "pydantic*/**/*",
    # A fallback for dateutil's named time zones, in 600 files that dpkg would sync one by one.
    "tzdata*/**/*",
    # Faster forms of code that we hardly run, which would be there once for each Python.
    *(f"{module}*.so" for module in ("aiohttp/_websocket/", "charset_normalizer/", "frozenlist/", "multidict/_test")),
    "websocket/tests/**/*",
    "bin/*",
    ".lock",
    "*.dist-info/RECORD",
    *(f"**/*.{suffix}" for suffix in ("c", "cpp", "h", "hash", "pxd", "pxi", "pyi", "pyx")),
]


def prepared(target: Target) -> Path:
    recipe = b"".join(path.read_bytes() for path in (LOCK, Path(__file__), PACKAGING / "target.py"))
    key = hashlib.sha256(recipe + str(sys.implementation.cache_tag).encode()).hexdigest()[:12]
    cached = BUILD / f"dependencies-{target.arch}-{key}"
    if not cached.exists():
        with tempfile.TemporaryDirectory(dir=BUILD) as scratch:
            draft = Path(scratch, "library")
            for minor in PYTHON_MINORS:
                own = Path(scratch, f"3.{minor}")
                (_download_for_32_bit_arm if target.arch == "armhf" else _download)(target, own.name, own)
                shutil.copytree(own, draft, dirs_exist_ok=True)  # A compiled module has its Python in its name.
            _trim(draft)
            compile_bytecode(draft, LIBRARY)
            try:
                draft.rename(cached)
            except OSError:
                if not cached.exists():  # Otherwise a build beside this one was faster.
                    raise
    return cached


def _download(target: Target, python: str, directory: Path) -> None:
    uv = shutil.which("uv", path=Path(sys.executable).parent) or "uv"
    run(
        *(uv, "pip", "install", "--quiet", "--link-mode=copy", f"--python={sys.executable}", f"--target={directory}"),
        *("--require-hashes", "--no-deps", "--only-binary=:all:", f"--requirements={LOCK}"),
        f"--python-version={python}",
        f"--python-platform={target.machine}-manylinux_2_34",  # RHEL 9 has the oldest glibc that we support.
    )


def _download_for_32_bit_arm(_target: Target, python: str, directory: Path) -> None:
    """Not every library has wheels for it, but all can do without their compiled parts."""
    _download(Target("amd64"), python, directory)
    for module in directory.rglob("*.so"):
        module.unlink()


def _trim(directory: Path) -> None:
    for pattern in UNUSED:
        for path in list(filter(Path.is_file, directory.glob(pattern))):
            path.unlink()
    for path in files_under(directory):
        path.chmod(0o644)
    for path in sorted(directory.rglob("*"), reverse=True):
        if path.is_dir() and not any(path.iterdir()):
            path.rmdir()
