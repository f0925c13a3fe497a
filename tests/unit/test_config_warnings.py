"""Settings that are valid and can't work, and keys that belong elsewhere."""

import pytest

from k3s_shutdownd.config.files import validate_all, warnings_about
from k3s_shutdownd.core.errors import ConfigError


def warnings(paths, text):
    paths.config.write_text(text)
    return warnings_about(validate_all(paths))


def hook(fields):
    return f"hooks:\n  beforeDrain:\n    - {fields}\n"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (hook("command: [k3s etcd-snapshot save]"), "in one list item"),
        (hook("command: [sleep 1, sync hunter2]"), "a list of shell lines"),
        (hook("command: [sync, sleep 5]"), "shell syntax"),
        (hook("command: [echo, hunter2, '>', /x]"), "shell syntax"),
        (hook("command: [/no/such/program, hunter2]"), "isn't installed"),
        (hook("command: TOKEN=hunter2 no-such-program"), "isn't installed"),
        (hook("{command: sync, timeout: 5m}"), "above the deadline of 2m30s"),
        ("infrastructure:\n  - {name: rook, namespace: 'rook-*'}\n", "no wildcard"),
        ("infrastructure:\n  - {name: rook, labels: {app: 'rook-*'}}\n", "no wildcard"),
    ],
)
def test_what_can_t_work_is_warned_of_without_quoting_a_command(paths, text, words):
    (warning_text,) = warnings(paths, text)
    assert words in warning_text and "hunter2" not in warning_text


@pytest.mark.parametrize(
    "command", ["sync", "cd / && sync", "if true; then sync; fi", "PATH=/opt/x prog", "[sh, -c, 'sync; sync']", "$X"]
)
def test_a_sound_hook_raises_no_doubt(paths, command):
    assert warnings(paths, hook(f"command: {command}")) == []


@pytest.mark.parametrize(
    ("key", "words"),
    [("stayCordonned", "nearest is stayCordoned"), ("maxPods", "KubeletConfiguration"), ("kubelet-arg", "k3s's own")],
)
def test_an_unknown_key_gets_a_message_that_fits(paths, key, words):
    with pytest.raises(ConfigError, match=words):
        warnings(paths, f"{key}: 1\n")


def test_no_key_is_suggested_for_one_that_is_near_none(paths):
    with pytest.raises(ConfigError) as raised:
        warnings(paths, "banana: 1\n")
    assert "nearest" not in str(raised.value)
