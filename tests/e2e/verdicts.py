"""Checks of a shutdown against what the pods wrote down and what the API saw."""

from collections import Counter

from tests.e2e.product import GRACEFUL
from tests.lab import is_ready


def pod_names(node):
    return {pod["metadata"]["name"] for pod in node.lab.pods(node.name)}


def requests(shutdown, ending):
    """The daemon's, from the audit log."""
    ours = [e for e in shutdown.node.lab.audit(shutdown.began) if e.get("userAgent", "").startswith("k3s-shutdownd")]
    return [event for event in ours if event["requestURI"].partition("?")[0].endswith(ending)]


def evicted(shutdown):
    """The pods whose eviction the API server granted."""
    real = [event for event in requests(shutdown, "/eviction") if "dryRun" not in event["requestURI"]]
    return {event["objectRef"]["name"] for event in real if event["responseStatus"]["code"] < 300}


def assert_all_graceful(shutdown, pods):
    """By name, since a pod that heard nothing has no story."""
    _assert_equal(shutdown.stories, dict.fromkeys(pods, GRACEFUL))
    assert_entries_are_true(shutdown)


def assert_entries_are_true(shutdown):
    """Each pod that has a story has one entry. Any other may have one or none."""
    entries = [entry for entry in shutdown.report["entries"] if entry["topic"] == "pod"]
    _assert_equal({subject: n for subject, n in Counter(e["subject"] for e in entries).items() if n > 1}, {})
    outcomes = {entry["subject"].removeprefix("default/"): entry["outcome"] for entry in entries}
    truth = {pod: "stopped" if "clean" in story else "killed" for pod, story in shutdown.stories.items()}
    _assert_equal({pod: outcomes.get(pod) for pod in truth}, truth)


def assert_report_is_true(shutdown, pods):
    """No false "clean", and no false "killed" or "stopped". The report of a power cut may lack entries."""
    report, told = shutdown.report, shutdown.stories
    if report["result"] == "clean":
        _assert_equal(told, dict.fromkeys(pods, GRACEFUL))
    outcomes = {subject.removeprefix("default/"): entry["outcome"] for subject, entry in report.about("pod").items()}
    judged = pods if report["result"] in ("clean", "unclean") else pods & outcomes.keys()
    truth = {pod: "stopped" if "clean" in told.get(pod, ()) else "killed" for pod in judged}
    _assert_equal({pod: outcomes.get(pod) for pod in judged}, truth)


def assert_nothing_else_is_blamed(shutdown):
    """For a node with no disruption budget, on which nothing is wrong with hooks, mounts or the runtime."""
    problems = shutdown.report.problems
    _assert_equal([p for p in problems if p[0] in ("override", "mount", "hook", "process") or p[1] == "Runtime"], [])
    _assert_equal(shutdown.leftovers, [])


def assert_fenced(shutdown):
    """The wait is too short for the control plane to notice a dead node by itself."""
    lab, name = shutdown.node.lab, shutdown.node.name
    node = lab.node(name)
    state = {"cordoned": node["spec"].get("unschedulable", False), "ready": is_ready(node)}
    _assert_equal(state, {"cordoned": True, "ready": False})
    lab.wait(lambda: not lab.ready_endpoints(name), 15, "withdrawal of the endpoints")


def _assert_equal(found, expected):
    """pytest shows the operands only in test modules."""
    assert found == expected, f"{found} instead of {expected}"
