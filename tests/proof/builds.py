"""What pip needs to install the work tree."""

import sys

from tests.e2e.product import ROOT
from tests.lab import run

PYTHON = ("env", "-C", ROOT, sys.executable)


def wheels(python, directory):
    """Fills the directory with all that an offline install needs: our wheel, the locked libraries, and pip."""
    run(*PYTHON, "-m", "hatchling", "build", "--target", "wheel", "--directory", directory)
    # pip would read the environment markers for the Python that it runs on.
    resolve = ("-m", "uv", "pip", "compile", "pyproject.toml", "-c", "packaging/requirements.lock", "--no-annotate")
    pins = run(*PYTHON, *resolve, "--no-header", "--python-version", python).split()
    download = ("-m", "pip", "download", "--no-deps", "--only-binary=:all:", "--python-version", python)
    run(*PYTHON, *download, "--dest", directory, "pip", *pins)
