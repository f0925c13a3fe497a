"""What pip needs to install the work tree."""

import sys

from tests.e2e.product import ROOT
from tests.lab import run

PYTHON = ("env", "-C", ROOT, sys.executable)


def wheels(python, directory, from_git=False):
    """Fills the directory with all that an offline install needs: our wheel, the locked libraries, and pip."""
    if from_git:  # The node has no git, so pip takes that step here. It builds the last commit.
        run(*PYTHON, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", directory, f"git+{ROOT.as_uri()}")
    else:
        run(*PYTHON, "-m", "hatchling", "build", "--target", "wheel", "--directory", directory)
    # pip would read the environment markers for the Python that it runs on.
    resolve = ("-m", "uv", "pip", "compile", "pyproject.toml", "-c", "packaging/requirements.lock", "--no-annotate")
    pins = run(*PYTHON, *resolve, "--no-header", "--python-version", python).split()
    download = ("-m", "pip", "download", "--no-deps", "--only-binary=:all:", "--python-version", python)
    run(*PYTHON, *download, "--dest", directory, "pip", *pins)
