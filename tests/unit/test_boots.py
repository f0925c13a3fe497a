"""A boot that ended without a drain."""

from dataclasses import replace

import pytest

from k3s_shutdownd.core.report import Result
from k3s_shutdownd.daemon.duties import begin_boot
from k3s_shutdownd.store.reports import Reports, note_in_service
from tests.unit.samples import report_numbered


@pytest.mark.parametrize(
    ("result", "was_resumed", "is_undrained"),
    [
        (None, False, True),
        (Result.CLEAN, False, False),
        (Result.UNFINISHED, False, False),
        (Result.OBSERVED, False, False),
        (Result.CALLED_OFF, False, True),
        (Result.CLEAN, True, True),
    ],
)
def test_it_is_reported_once_and_only_if_pods_ran_to_the_end(paths, result, was_resumed, is_undrained):
    assert begin_boot(paths, "edge", "boot") is None
    if result:
        Reports(paths).save(replace(report_numbered(1), result=result))
    if was_resumed:
        note_in_service(paths, "boot")

    assert [bool(begin_boot(paths, "edge", "next")) for _ in range(2)] == [is_undrained, False]
    assert (Reports(paths).latest().result is Result.UNDRAINED) == is_undrained


def test_a_drain_counts_even_if_a_later_boot_ran_no_daemon(paths):
    begin_boot(paths, "edge", "boot")
    Reports(paths).save(replace(report_numbered(1), result=Result.CLEAN))
    Reports(paths).save(replace(report_numbered(2), boot_id="without a daemon", result=Result.CLEAN))
    assert begin_boot(paths, "edge", "next") is None
