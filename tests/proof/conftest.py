"""Prints, at the end, the versions and times that the tests saw."""

import pytest

from tests.lab import preflight


@pytest.fixture(scope="session", autouse=True)
def _lab_can_run():
    """A proof that was skipped would look like one that passed."""
    if lacks := preflight.missing():
        pytest.fail(" ".join(lacks))


def pytest_terminal_summary(terminalreporter):
    for report in terminalreporter.stats.get("passed", []):
        if report.user_properties:
            seen = ", ".join(f"{name} {value}" for name, value in report.user_properties)
            terminalreporter.write_line(f"{report.head_line}: {seen}")
