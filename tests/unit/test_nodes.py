import pytest

from k3s_shutdownd.core.nodes import EXCLUDE_LABEL, Node, etcd_without, objection_to_retiring
from k3s_shutdownd.core.schema import Json
from k3s_shutdownd.kube.nodes import CORDON_RECORD, cordon_patch, node_from_api, uncordon_patch


def node_object(*, cordoned: bool = False, label: str | None = None) -> Json:
    labels = {} if label is None else {EXCLUDE_LABEL: label}
    metadata = {"name": "edge", "uid": "uid", "resourceVersion": "7", "labels": labels, "annotations": {}}
    return {"metadata": metadata, "spec": {"unschedulable": True} if cordoned else {}}


def merged(thing: Json, patch: Json) -> Json:
    changes = {k: merged(thing.get(k, {}), v) if isinstance(v, dict) else v for k, v in patch.items()}
    return {key: value for key, value in {**thing, **changes}.items() if value is not None}


def lifted(thing: Json) -> Json:
    node = node_from_api(thing)
    return merged(thing, uncordon_patch(node, node.cordon_record))


@pytest.mark.parametrize("shutdowns", [1, 2])
@pytest.mark.parametrize("label", [None, "", "theirs"])
@pytest.mark.parametrize("cordoned", [False, True])
def test_lifting_undoes_fencing(cordoned: bool, label: str | None, shutdowns: int) -> None:
    """After one fence or several, lifting restores the node exactly, so someone else's cordon or label stays."""
    before = thing = node_object(cordoned=cordoned, label=label)
    for number in range(shutdowns):
        thing = merged(thing, cordon_patch(node_from_api(thing), str(number), "boot"))
        assert node_from_api(thing).cordoned and node_from_api(thing).excluded
    assert lifted(thing) == before


def test_patches_are_conditional() -> None:
    """Both patches carry the version that they were made from, so they can't claim or lift a newer cordon."""
    node = node_from_api(node_object())
    fence = cordon_patch(node, "id", "boot")
    lift = uncordon_patch(node, node_from_api(merged(node_object(), fence)).cordon_record)
    assert fence["metadata"]["resourceVersion"] == lift["metadata"]["resourceVersion"] == "7"


@pytest.mark.parametrize(
    "record", ["", "{", "null", "[]", '{"cordon": true}', '{"shutdownId":1,"bootId":1,"cordon":"no","label":1}']
)
def test_damaged_record(record: str) -> None:
    """A record that can't be read is dropped, and claims nothing."""
    theirs = node_object(cordoned=True, label="true")
    assert lifted(merged(theirs, {"metadata": {"annotations": {CORDON_RECORD.key: record}}})) == theirs


def cluster(letters: str) -> list[Node]:
    """`e` is an etcd member, `s` another server and `a` an agent. Capitals are Ready."""
    return [
        Node(str(n), ready=c.isupper(), is_server=c in "eEsS", is_etcd_member=c in "eE") for n, c in enumerate(letters)
    ]


@pytest.mark.parametrize(
    ("letters", "quorum"),
    [("EEE", True), ("EEe", False), ("EEAA", False), ("EEEEe", True), ("EEEe", False), ("AEEe", True)],
)
def test_quorum(letters: str, quorum: bool) -> None:
    """With the first node down, a quorum is more than half of all members, that node counted among them."""
    assert etcd_without(cluster(letters), "0").has_quorum is quorum


@pytest.mark.parametrize(
    ("letters", "allowed"),
    [
        ("AS", True),
        ("as", True),
        ("SA", False),
        ("Ss", False),
        ("SS", True),
        ("EEE", True),
        ("eEE", True),
        ("EEe", False),
        ("EE", False),
    ],
)
def test_retiring(letters: str, allowed: bool) -> None:
    """The first node may retire unless it is the last server up, or its removal would lack a quorum."""
    nodes = cluster(letters)
    assert (objection_to_retiring(nodes[0], nodes) is None) is allowed
