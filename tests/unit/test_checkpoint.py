import math

import pytest

from k3s_shutdownd.core.report import Entry, Outcome, Result, Topic, Trigger
from k3s_shutdownd.store.checkpoint import Checkpoint, Step
from k3s_shutdownd.store.finished import note_stop_if_finished
from k3s_shutdownd.store.paths import Paths
from k3s_shutdownd.store.run_files import DeadlineOverride
from tests.unit.samples import HOSTILE, report_numbered


def begun(paths: Paths, trigger: Trigger = Trigger.LOGIND) -> Checkpoint:
    checkpoint = Checkpoint(paths)
    checkpoint.begin(report_numbered(1, trigger=trigger), 100, math.inf)
    return checkpoint


def test_another_process_reads_it(paths: Paths) -> None:
    """The report, the clock and the steps come back as they were written."""
    writer, reader = begun(paths), Checkpoint(paths)
    writer.note(Step.SIGNAL, 101, "container", {"grace": 3})
    writer.add(Entry(Topic.POD, HOSTILE, Outcome.KILLED))
    writer.end(Result.UNCLEAN)
    assert reader.load() == writer.report
    assert (reader.started, reader.limit, reader.time_of(Step.SIGNAL, "container")) == (100, math.inf, 101)


@pytest.mark.parametrize(
    "damage",
    [
        b'{"step": "sig',
        b"\0\xff\xfe",
        b"5",
        b"[]",
        b'"begin"',
        b'{"begin": {}}',
        b'{"entry": null}',
        b'{"step": "newer"}',
        b'{"end": "?"}',
    ],
)
def test_damaged_line(paths: Paths, damage: bytes) -> None:
    """A torn or corrupt line spoils neither the lines before it nor those after."""
    writer, reader = begun(paths), Checkpoint(paths)
    writer.note(Step.SIGNAL, 101, "before")
    with (paths.runtime / "progress.jsonl").open("ab") as file:
        file.write(b"\n" + damage)
    writer.note(Step.SIGNAL, 102, "after")
    assert reader.load() == writer.report and list(reader.values(Step.SIGNAL)) == ["before", "after"]


@pytest.mark.parametrize(
    ("step", "kept"),
    [(Step.SIGNAL, True), (Step.K3S_STOPPED, True), (Step.MISSED_BY_KUBELET, True), (Step.API_ENDED, False)],
)
def test_shutdown_after_a_drain(paths: Paths, step: Step, kept: bool) -> None:
    """A shutdown inherits what a drain did and didn't do to containers and k3s, but gives the API a new chance."""
    checkpoint = begun(paths, Trigger.DRAIN)
    checkpoint.note(step, 101)
    checkpoint.begin(report_numbered(2), 200, 30)
    assert checkpoint.has(step) is kept


def test_lock(paths: Paths) -> None:
    """One holder at a time has the lock."""
    first, second = Checkpoint(paths), Checkpoint(paths)
    assert first.try_lock() and not second.try_lock()
    first.unlock()
    assert second.try_lock()
    second.unlock()


def test_urgency_only_tightens(paths: Paths) -> None:
    """During a shutdown, a later request can't lengthen the deadline or take back that the cluster is going."""
    begun(paths).override_deadline(DeadlineOverride(1e12, cluster=True))
    Checkpoint(paths).override_deadline(DeadlineOverride())
    assert Checkpoint(paths).deadline_override() == DeadlineOverride(1e12, cluster=True)


def test_stale_urgency(paths: Paths) -> None:
    """A request left from a power-off that never came doesn't swallow the next one."""
    Checkpoint(paths).override_deadline(DeadlineOverride(1, cluster=True))
    Checkpoint(paths).override_deadline(DeadlineOverride(1e12))
    assert Checkpoint(paths).deadline_override() == DeadlineOverride(1e12)


@pytest.mark.parametrize("result", Result)
@pytest.mark.parametrize("trigger", Trigger)
@pytest.mark.parametrize("follows_a_drain", [False, True])
def test_the_stop_hook_s_shortcut_agrees_with_the_checkpoint(paths, trigger, result, follows_a_drain):
    assert not note_stop_if_finished(paths, 200)
    if follows_a_drain:
        begun(paths, Trigger.DRAIN).end(Result.CLEAN)
    writer, reader = begun(paths, trigger), Checkpoint(paths)
    assert not note_stop_if_finished(paths, 200)
    writer.end(result)

    is_done = note_stop_if_finished(paths, 200)

    reader.load()
    assert is_done is (trigger is Trigger.LOGIND and result in (Result.CLEAN, Result.UNCLEAN))
    assert reader.time_of(Step.SYSTEM_STOPPED) == (200 if is_done else None)
    assert reader.covers_shutdown(200) or not is_done
