import json
from pathlib import Path

import pytest

from k3s_shutdownd.config.files import load_config
from k3s_shutdownd.store.paths import Paths


@pytest.fixture
def paths(tmp_path: Path) -> Paths:
    (tmp_path / "config.yaml.d").mkdir()
    return Paths(tmp_path / "config.yaml", tmp_path / "run", tmp_path / "state")


def drop_in(paths: Paths, name: str, text: str) -> Path:
    path = Path(f"{paths.config}.d", name)
    path.write_text(text)
    return path


def test_no_files(paths: Paths) -> None:
    """Having no configuration is no problem, and only the daemon writes anything."""
    loaded = load_config(paths)
    assert loaded.problem is None and set(loaded.origins.values()) == {"default"}
    assert not paths.state.exists()


def test_drop_in_order(paths: Paths) -> None:
    """The last YAML drop-in by name wins, with no main file, and is named as the origin."""
    last = drop_in(paths, "20.yml", "\nshutdownGracePeriod: 20")
    drop_in(paths, "10.yaml", "shutdownGracePeriod: 10")
    drop_in(paths, "30.yaml.bak", "shutdownGracePeriod: 30")
    loaded = load_config(paths)
    assert (loaded.config.grace_period, loaded.origins["shutdownGracePeriod"]) == (20, f"{last}:2")


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("hooks: {beforeDrain: [{command: new}]}", ["new", "after"]),
        ("hooks: {beforeDrain+: [{command: new}]}", ["before", "new", "after"]),
        ("hooks+: {beforeDrain: [{command: new}]}", ["before", "new", "after"]),
        ("hooks: {}", []),
    ],
)
def test_appending(paths: Paths, text: str, names: list[str]) -> None:
    """A drop-in replaces a list, unless its key ends in a plus."""
    paths.config.write_text("hooks: {beforeDrain: [{command: before}], afterDrain: [{command: after}]}")
    drop_in(paths, "a.yaml", text)
    config = load_config(paths).config
    assert [hook.name for hook in config.before_drain + config.after_drain] == names


def test_last_good_values(paths: Paths) -> None:
    """While a file is broken, every caller gets what the daemon last loaded, hooks' commands included."""
    paths.config.write_text("shutdownGracePeriod: 5m\nhooks: {afterDrain: [{command: 'echo \"é 🙂\"'}]}", "utf-8")
    good = load_config(paths, remember=True)
    paths.config.write_text("shutdownGracePeriod: soon")
    for loaded in (load_config(paths, remember=True), load_config(paths)):
        assert loaded.config == good.config
        assert loaded.problem and f"{paths.config}:1" in loaded.problem and "last good values" in loaded.problem


def test_saved_privately_and_once(paths: Paths) -> None:
    """The saved values are versioned and private, and an edit that changes none of them writes nothing."""
    saved = paths.state / "last-good-config.json"
    paths.config.write_text("observeOnly: true")
    load_config(paths, remember=True)
    before = saved.stat()
    paths.config.write_text("# a comment\nobserveOnly: yes")
    load_config(paths, remember=True)
    assert (saved.stat().st_ino, saved.stat().st_mode & 0o777) == (before.st_ino, 0o600)
    assert json.loads(saved.read_text())["formatVersion"] == 1


@pytest.mark.parametrize("saved", ["", "{", "[]", '{"formatVersion": 2, "settings": {"observeOnly": true}}'])
def test_defaults_as_a_last_resort(paths: Paths, saved: str) -> None:
    """With broken files and no usable saved values, the defaults are in force."""
    paths.state.mkdir()
    (paths.state / "last-good-config.json").write_text(saved)
    paths.config.write_text("observeOnly: true\nnonsense: 1")
    loaded = load_config(paths)
    assert not loaded.config.observe_only and loaded.problem and "defaults" in loaded.problem


def test_unwritable_state(paths: Paths) -> None:
    """Failing to save the values doesn't keep them from being used."""
    paths.state.write_text("a file where the directory should be")
    paths.config.write_text("observeOnly: true")
    assert load_config(paths, remember=True).config.observe_only


def test_metrics_directory(paths: Paths, tmp_path: Path) -> None:
    """Metrics go where configured, else to the first collector that exists, else to our runtime directory."""
    collectors = [tmp_path / "first", tmp_path / "second"]
    assert load_config(paths, collectors=collectors).config.metrics_directory == str(paths.runtime)
    collectors[1].mkdir()
    assert load_config(paths, collectors=collectors).config.metrics_directory == str(collectors[1])
    paths.config.write_text("metricsDirectory: /chosen")
    assert load_config(paths, collectors=collectors).config.metrics_directory == "/chosen"
