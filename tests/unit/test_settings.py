import json
import re
from pathlib import Path

import pytest

from k3s_shutdownd.config.files import validate_file
from k3s_shutdownd.config.settings import describe
from k3s_shutdownd.core.config import Config, Hook, InfrastructureRule, PriorityGroup, Role, Switch
from k3s_shutdownd.core.errors import ConfigError

REPOSITORY = Path(__file__).parents[2]
GROUPS = "shutdownGracePeriodByPodPriority: [{priority: -5, shutdownGracePeriodSeconds: 40}]\n"


def read(directory: Path, text: str) -> Config:
    (directory / "config.yaml").write_text(text)
    return validate_file(directory / "config.yaml")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("shutdownGracePeriod: 1m0s", Config(grace_period=60)),
        ("shutdownGracePeriod: 0s", Config()),
        ("shutdownGracePeriodCriticalPods: 2m", Config(critical_grace_period=120)),
        (GROUPS + "shutdownGracePeriod: 0s", Config(priority_groups=(PriorityGroup(-5, 40),))),
        ("cleanupGracePeriod: 5", Config(cleanup_grace_period=5)),
        ("cleanupGracePeriod:", Config()),
        ("disruptionBudgetTimeout: 0", Config(disruption_budget_timeout=0)),
        ("stopInPlace: true\ndeferNotReady: Never", Config(stop_in_place=Switch.ALWAYS, defer_not_ready=Switch.NEVER)),
        ("stayCordoned: yes\nobserveOnly: 'true'", Config(stay_cordoned=True, observe_only=True)),
        ("metricsDirectory: /m", Config(metrics_directory="/m")),
        (
            "infrastructure: [{name: a, role: network, labels: {v: 1.10}}]",
            Config(infrastructure=(InfrastructureRule("a", Role.NETWORK, (("v", "1.10"),)),)),
        ),
        (
            "hooks: {beforeDrain: [&a {command: [/bin/x, no, 010]}], afterDrain: [{<<: *a, command: y, timeout: 2}]}",
            Config(
                before_drain=(Hook("x", ("/bin/x", "no", "010")),), after_drain=(Hook("y", ("/bin/sh", "-c", "y"), 2),)
            ),
        ),
    ],
)
def test_keys(tmp_path: Path, text: str, expected: Config) -> None:
    """Each key sets its field, and a full description reads back as the same settings."""
    assert read(tmp_path, text) == expected
    assert read(tmp_path, json.dumps(describe(expected, with_commands=True))) == expected


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("\nstaycordon: true", ":2: staycordon is not a known key; the nearest is stayCordoned"),
        ("hooks:\n  before: []", ":2: before is not a known key; the nearest is beforeDrain"),
        ("kind: KubeletConfiguration\nshutdownGracePeriodCritical: 5s", "nearest is shutdownGracePeriodCriticalPods"),
        ("observeOnly: true\nobserveOnly: false", ":2: observeOnly is already set at"),
        ("observeOnly: maybe", "true or false"),
        ("observeOnly+: true", "not a list"),
        ("shutdownGracePeriod: 1:30", ":1: shutdownGracePeriod must be a duration"),
        ("shutdownGracePeriod: 500ms", "0s or at least 1s"),
        ("shutdownGracePeriod: 30s\nshutdownGracePeriodCriticalPods: 31s", "can't be longer than 30s"),
        (GROUPS + "shutdownGracePeriod: 2m", "can't be combined with shutdownGracePeriod "),
        (GROUPS + "shutdownGracePeriodCriticalPods: 1s", "can't be combined with shutdownGracePeriodCriticalPods"),
        (GROUPS.replace("40", "040"), "no leading zero"),
        ("shutdownGracePeriodByPodPriority: [{priority: 1}]", "without shutdownGracePeriodSeconds"),
        ("cleanupGracePeriod: 4s", "at least 5s"),
        ("stopInPlace: sometimes", "auto, always, never"),
        ("metricsDirectory: metrics", "absolute"),
        ("infrastructure: [{name: all, labels: {}}]", "would match every pod"),
        ("hooks: {afterDrain: [sync]}", "without command"),
        ("hooks: {afterDrain: [{command: []}]}", "can't be empty"),
    ],
)
def test_mistakes(tmp_path: Path, text: str, complaint: str) -> None:
    """A mistake is an error that says where it is and what would be right."""
    with pytest.raises(ConfigError, match=re.escape(complaint)):
        read(tmp_path, text)


@pytest.mark.parametrize("wrapper", ["{kind: KubeletConfiguration, %s}", "{kubeletconfig: {%s}}"])
def test_pasted_kubelet_configuration(tmp_path: Path, wrapper: str) -> None:
    """kubelet's other keys are ignored, even those that resemble ours."""
    keys = "evictionMaxPodGracePeriod: 9, runtimeRequestTimeout: 2m, memorySwap: {}, shutdownGracePeriod: 45s"
    assert read(tmp_path, wrapper % keys) == Config(grace_period=45)


@pytest.mark.parametrize(
    ("command", "name"),
    [("/usr/bin/curl -u hunter2", "curl"), ("TOKEN=a/hunter2 backup", "backup"), ("A=$(echo hunter2 x) b", "sh")],
)
def test_hook_names(tmp_path: Path, command: str, name: str) -> None:
    """A hook is described by its program's name, and by nothing else in its command."""
    config = read(tmp_path, json.dumps({"hooks": {"afterDrain": [{"command": command}]}}))
    assert describe(config)["hooks"]["afterDrain"] == [{"name": name, "timeout": "30s"}]


def test_shipped_file(tmp_path: Path) -> None:
    """The shipped file sets nothing, shows every key, and is valid once uncommented."""
    text = (REPOSITORY / "packaging/config.yaml").read_text()
    assert read(tmp_path, text) == Config()
    assert re.findall(r"^#(\w+):", text, re.MULTILINE) == list(describe(Config()))
    for paragraph in text.split("\n\n")[1:]:
        read(tmp_path, re.sub(r"^#(?=\w|  )", "", paragraph, flags=re.MULTILINE))


def test_manual(tmp_path: Path) -> None:
    """The manual lists every key, and its examples are valid."""
    text = (REPOSITORY / "docs/configuration.md").read_text()
    assert [key for key in describe(Config()) if f"| `{key}` |" not in text] == []
    for example in re.findall(r"```yaml\n(.*?)```", text, re.DOTALL):
        assert read(tmp_path, example) != Config()
