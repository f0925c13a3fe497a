"""Which pods move, and how: from the API's objects to the plan."""

import itertools
import re
from dataclasses import replace

import pytest

from k3s_shutdownd.core.config import Config, Switch
from k3s_shutdownd.core.nodes import Node
from k3s_shutdownd.core.services import Endpoint, Service
from k3s_shutdownd.kube.objects import deployment_from_api
from k3s_shutdownd.plan.facts import Connections, Facts
from k3s_shutdownd.plan.plan import make_plan
from k3s_shutdownd.plan.pod_plan import Action
from tests.unit.manifests import (
    CLAIMS,
    EPHEMERAL,
    HERE,
    HOST_NETWORK,
    HOST_PORT,
    ISCSI,
    MOVABLE,
    NEEDS_THE_API,
    NOT_READY_FOR_300_S,
    RESIDENT,
    TOLERATES_THE_CORDON,
    annotated,
    claim,
    empty_dir,
    expendable,
    hand_over,
    host_path,
    nfs,
    pod_of,
    safe_to_evict,
    volume,
)

STAY, STOP_THEN_REPLACE, HAND_OVER = Action.STAY, Action.STOP_THEN_REPLACE, Action.HAND_OVER
EVICT, REPLACE_AT_BOOT = Action.EVICT, Action.REPLACE_AT_BOOT
OTHER = Node("other", ready=True, labels={"kubernetes.io/hostname": "other"})
AGENT = Facts(other_nodes=[OTHER], can_orphan=True, rollouts={}, volumes=CLAIMS, webhooks={})
"""Every emptyDir holds files, and every Deployment has one replica and the default strategy."""
NO_ANSWER = replace(AGENT, can_orphan=False, rollouts=None)
ONLY_SERVER = replace(AGENT, is_only_server=True)
SINGLE_NODE = replace(ONLY_SERVER, other_nodes=[])
RETIRING = replace(AGENT, is_retiring=True)
SERVICE = Service("default", "app", {"app": "app"}, endpoints=[Endpoint("app", HERE, name="app-5d8f-here")])
NEVER_PULLED = {"container": {"imagePullPolicy": "Never"}}
IMAGE = "docker.io/library/app:1"


def deployed(facts=AGENT, **spec):
    spec = {"replicas": 1, "strategy": surging("25%"), **spec}
    deployment = deployment_from_api({"metadata": {"namespace": "default", "name": "app", "uid": "uid"}, "spec": spec})
    return replace(facts, rollouts={str(deployment): deployment.rollout})


def surging(by):
    return {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": by, "maxUnavailable": "25%"}}


def image_known_as(reference):
    return {"status": {"containerStatuses": [{"name": "main", "image": IMAGE, "imageID": reference}]}}


def of_class(text):
    return annotated("k3s-shutdownd/class", text)


RECREATE, REPLICATED = deployed(strategy={"type": "Recreate"}), deployed(replicas=2)


def plan_of(*pieces, on=AGENT, kind="Deployment", **settings):
    return make_plan([pod_of(*pieces, kind=kind)], on, Config(**settings))


def stop_of(*pieces, **options):
    return plan_of(*pieces, **options).pod_plans["app"]


def fate(*pieces, **options):
    stop = stop_of(*pieces, **options)
    assert bool(stop.hand_over and stop.hand_over.is_orphaned) is (stop.action is HAND_OVER)
    return stop.action


def cases(**by_name):
    return [pytest.param(*values, id=name.replace("_", " ")) for name, values in by_name.items()]


@pytest.mark.parametrize(
    ("kind", "pieces", "reason"),
    cases(
        Job=("Job", [], "owned by a Job"),
        Job_that_is_safe_to_evict=("Job", [safe_to_evict("true")], "owned by a Job"),
        bare_and_safe_to_evict=(None, [safe_to_evict("true")], "no controller"),
        unsafe_to_evict=("Deployment", [safe_to_evict("false")], "safe-to-evict"),
        unsafe_to_evict_and_movable=("Deployment", [safe_to_evict("false"), MOVABLE], "safe-to-evict"),
        misspelt_no=("Deployment", [safe_to_evict("flase")], "safe-to-evict"),
        misspelt_class=("Deployment", [of_class("resdent")], "k3s-shutdownd/class names no class"),
        resident_and_safe_to_evict=("Deployment", [RESIDENT, safe_to_evict("true")], "k3s-shutdownd/class"),
        hostPath=("Deployment", [host_path("/srv/data")], "the hostPath /srv/data"),
        device=("Deployment", [host_path("/dev/ttyUSB0")], "the hostPath /dev/ttyUSB0"),
        hostPath_that_is_only_read=("StatefulSet", [host_path("/srv/media", readOnly=True)], "/srv/media"),
        hostPath_behind_a_claim=("Deployment", [claim("host-pv")], "/srv/pv behind the claim default/host-pv"),
        local_path=("StatefulSet", [claim("local-path")], "default/local-path is on this node"),
        local_CSI_volume=("Deployment", [claim("lvm")], "default/lvm is on this node"),
        unknown_claim=("Deployment", [claim("unknown"), safe_to_evict("true")], "couldn't be looked up"),
        ephemeral=("Deployment", [EPHEMERAL], "the ephemeral volume work"),
        inline_CSI_volume=("StatefulSet", [volume({"csi": {"driver": "hostpath"}})], "the inline CSI volume"),
        emptyDir=("Deployment", [empty_dir("/prometheus")], "the emptyDir at /prometheus"),
        data_and_movable=("Deployment", [host_path("/srv/data"), MOVABLE], "/srv/data"),
        data_and_hand_over=("Deployment", [empty_dir(), hand_over("true")], "the emptyDir at /data"),
        hostNetwork=("Deployment", [HOST_NETWORK], "address (hostNetwork)"),
        hostPort=("StatefulSet", [HOST_PORT], "address (hostPort)"),
        address_and_safe_to_evict=("Deployment", [HOST_PORT, safe_to_evict("true")], "address (hostPort)"),
    ),
)
def test_a_pod_that_stays_says_why(kind, pieces, reason):
    stop = stop_of(*pieces, kind=kind)
    assert (stop.action, stop.hand_over) == (STAY, None) and reason in stop.reason


@pytest.mark.parametrize(
    ("kind", "pieces", "action"),
    cases(
        Job=("Job", [], EVICT),
        hostNetwork=("Deployment", [HOST_NETWORK], HAND_OVER),
        hostPort=("StatefulSet", [HOST_PORT], EVICT),
        shared_volume=("Deployment", [HOST_PORT, nfs()], STOP_THEN_REPLACE),
    ),
)
def test_movable_overrules_the_owner_and_the_address(kind, pieces, action):
    assert fate(*pieces, MOVABLE, kind=kind) is action


@pytest.mark.parametrize(
    ("path", "is_data"),
    [
        *((path, False) for path in ("/etc/localtime", "/etc/timezone", "/usr/share/zoneinfo/Europe/Berlin")),
        *((path, False) for path in ("/etc/ssl/certs/", "/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs")),
        *((path, True) for path in ("/", "/etc", "/etc/ssl", "/etc/ssl/private", "/etc/ssl/certs-of-mine")),
        *((path, True) for path in ("/etc/ssl/certs/../private", "/tmp/data", "/var/log", "/run/dbus")),
    ],
)
def test_only_the_time_zone_and_ca_certificates_are_the_same_on_every_node(path, is_data):
    assert fate(host_path(path)) is (STAY if is_data else HAND_OVER)


def test_the_time_zone_is_no_data_behind_a_claim_either():
    assert fate(claim("zoneinfo", readOnly=True)) is HAND_OVER


@pytest.mark.parametrize(
    ("paths", "is_scratch"),
    [
        *(([path], True) for path in ("/tmp", "/run", "/var/run", "/var/tmp", "/var/cache/nginx", "/var/log/app")),
        *(([path], True) for path in ("/tmp/", "tmp", "//tmp", "/var//cache")),
        *(([path], False) for path in ("/data", "/var", "/var/lib/app", "/app/tmp", "/tmpl", "/runner", "/tmp/../db")),
        (["/data", "/tmp"], True),
    ],
    ids=str,
)
def test_an_empty_dir_is_scratch_by_where_it_is_mounted(paths, is_scratch):
    assert fate(empty_dir(*paths)) is (HAND_OVER if is_scratch else STAY)


@pytest.mark.parametrize(
    ("pieces", "on", "kind", "action"),
    cases(
        writable_claim=([claim("block")], AGENT, "Deployment", EVICT),
        claim_that_is_only_read=([claim("shared", readOnly=True)], AGENT, "Deployment", STAY),
        export_without_a_claim=([nfs()], AGENT, "Deployment", STAY),
        several_replicas=([], REPLICATED, "Deployment", HAND_OVER),
        replicas_unknown=([], NO_ANSWER, "Deployment", STAY),
        StatefulSet_named_like_a_Deployment=([], REPLICATED, "StatefulSet", STAY),
        scratch_beside_it=([empty_dir("/tmp", name="tmp")], AGENT, "Deployment", STAY),
    ),
)
def test_an_empty_dir_is_scratch_by_what_else_the_pod_has(pieces, on, kind, action):
    assert fate(empty_dir("/data"), *pieces, on=on, kind=kind) is action


@pytest.mark.parametrize("piece", [host_path("/srv/data"), EPHEMERAL, claim("host-pv")])
def test_neither_replicas_nor_a_claim_make_other_data_scratch(piece):
    assert fate(piece, claim("shared"), on=REPLICATED) is STAY


@pytest.mark.parametrize(
    ("without_files", "action"), [(("app", "data"), HAND_OVER), (("app", "tmp"), STAY), (("other", "data"), STAY)]
)
def test_an_empty_dir_without_files_is_no_data(without_files, action):
    on = replace(AGENT, empty_dirs_without_files=frozenset({without_files}))
    assert fate(empty_dir("/data"), empty_dir("/tmp", name="tmp"), on=on) is action


@pytest.mark.parametrize(
    "source",
    [{"emptyDir": {"medium": "Memory"}}, {"configMap": {"name": "a"}}, {"secret": {}}, {"downwardAPI": {}}],
    ids=str,
)
def test_what_a_reboot_loses_or_kubelet_refills_is_no_data(source):
    assert fate(volume(source)) is HAND_OVER


@pytest.mark.parametrize("piece", [host_path("/srv", name="work"), empty_dir(name="work"), EPHEMERAL])
@pytest.mark.parametrize("consent", [safe_to_evict("true"), expendable("work")])
def test_consent_waives_local_data(piece, consent):
    assert fate(piece, consent) is HAND_OVER


@pytest.mark.parametrize(("name", "action"), [("local-path", STAY), ("lvm", STAY), ("host-pv", STOP_THEN_REPLACE)])
def test_consent_waives_no_volume_that_binds_the_pod_to_this_node(name, action):
    assert fate(claim(name), safe_to_evict("true")) is fate(claim(name), expendable(name)) is action


@pytest.mark.parametrize("text", ["true", "True", "TRUE", " true\n", '"true"', "'true'", "yes"])
def test_yes_as_people_type_it(text):
    assert fate(empty_dir(), safe_to_evict(text)) is fate(nfs(), hand_over(text)) is HAND_OVER


@pytest.mark.parametrize("text", ["false", "False", " false\n", '"false"', "no", "off"])
def test_no_as_people_type_it(text):
    assert (fate(safe_to_evict(text)), fate(hand_over(text))) == (STAY, STOP_THEN_REPLACE)


@pytest.mark.parametrize("text", ["Movable", " movable\n"])
def test_a_class_as_people_type_it(text):
    assert fate(HOST_PORT, of_class(text)) is HAND_OVER


@pytest.mark.parametrize(
    ("path", "options", "action"),
    [
        ("/mnt/nas/db", {}, STOP_THEN_REPLACE),
        ("/mnt", {}, STOP_THEN_REPLACE),
        ("/mnt/nas/media", {"readOnly": True}, HAND_OVER),
        ("/mnt/nas-cache", {}, HAND_OVER),
    ],
)
def test_a_host_path_on_shared_storage_is_a_network_volume(path, options, action):
    on = replace(AGENT, shared_mounts=["/mnt/nas"])
    assert fate(host_path(path, **options), safe_to_evict("true"), on=on) is action
    assert fate(host_path(path, **options), on=replace(on, is_retiring=True)) is action


def test_an_inline_csi_volume_that_is_waived_may_still_be_shared():
    assert fate(volume({"csi": {"driver": "nfs"}}), safe_to_evict("true")) is STOP_THEN_REPLACE


def test_any_image_may_have_been_imported_if_the_runtime_does_not_say():
    assert "may have been imported" in stop_of(nfs(), on=replace(AGENT, pinned_images=None)).reason


def test_stop_in_place_never_evicts_a_pod_that_no_replacement_could_relieve():
    assert fate(claim("local-path"), hand_over("true"), stop_in_place=Switch.NEVER) is EVICT


@pytest.mark.parametrize("text", ["", "ture", "not true"])
def test_a_value_that_cannot_be_read_is_no_consent(text):
    assert (fate(empty_dir(), safe_to_evict(text)), fate(nfs(), hand_over(text))) == (STAY, STOP_THEN_REPLACE)


@pytest.mark.parametrize(
    ("text", "names_both"),
    [
        *((text, True) for text in ("data,git-cache", "git-cache, data,", "data git-cache", "Data,GIT-CACHE,gone")),
        *((text, True) for text in ('["data", "git-cache"]', "- data\r\n- git-cache\n")),
        *((text, False) for text in ("", "data", "data,git", "data,cache", "data,git-cache2", "*", "true")),
    ],
)
def test_the_list_of_volumes_as_people_type_it(text, names_both):
    pieces = empty_dir(), host_path("/srv/git", name="git-cache"), expendable(text)
    assert fate(*pieces) is (HAND_OVER if names_both else STAY)


@pytest.mark.parametrize(
    ("pieces", "on", "action"),
    cases(
        nothing_in_the_way=([], AGENT, HAND_OVER),
        Recreate=([], RECREATE, STOP_THEN_REPLACE),
        Recreate_with_consent=([hand_over("true")], RECREATE, STOP_THEN_REPLACE),
        Recreate_with_replicas=([], deployed(replicas=3, strategy={"type": "Recreate"}), STOP_THEN_REPLACE),
        surge_of_0=([], deployed(strategy=surging(0)), STOP_THEN_REPLACE),
        surge_of_0_percent=([], deployed(strategy=surging("0%")), STOP_THEN_REPLACE),
        surge_of_1_percent=([], deployed(strategy=surging("1%")), HAND_OVER),
        annotated_with_replicas=([hand_over("false")], REPLICATED, STOP_THEN_REPLACE),
        ReadWriteMany=([claim("shared")], AGENT, STOP_THEN_REPLACE),
        ReadWriteOnce_that_nothing_enforces=([claim("nfs-rwo")], AGENT, STOP_THEN_REPLACE),
        export=([nfs()], AGENT, STOP_THEN_REPLACE),
        export_that_is_safe_to_evict=([nfs(), safe_to_evict("true"), expendable("export")], AGENT, STOP_THEN_REPLACE),
        shared_by_replicas=([claim("shared"), nfs()], REPLICATED, HAND_OVER),
        shared_by_consent=([claim("shared"), hand_over("true")], AGENT, HAND_OVER),
        mounted_to_be_read=([claim("shared", readOnly=True), nfs(readOnly=True)], AGENT, HAND_OVER),
        declared_to_be_read=([volume({"csi": {"driver": "secrets", "readOnly": True}})], AGENT, HAND_OVER),
        attached=([claim("block")], AGENT, EVICT),
        attached_with_consent=([claim("block"), hand_over("true")], REPLICATED, EVICT),
        attached_and_only_read=([claim("block", readOnly=True)], AGENT, EVICT),
        attached_beside_an_export=([claim("block"), nfs()], RECREATE, EVICT),
        attached_but_it_may_come_back=([claim("block"), TOLERATES_THE_CORDON, MOVABLE], AGENT, STOP_THEN_REPLACE),
        ReadWriteOncePod=([claim("one-pod")], AGENT, EVICT),
        disk_without_a_claim=([ISCSI, hand_over("true")], REPLICATED, STOP_THEN_REPLACE),
        no_answer=([], NO_ANSWER, EVICT),
        no_answer_and_a_writable_volume=([claim("shared")], NO_ANSWER, STOP_THEN_REPLACE),
        no_answer_but_consent=([claim("shared"), hand_over("true")], NO_ANSWER, EVICT),
        no_answer_but_annotated=([hand_over("false")], NO_ANSWER, STOP_THEN_REPLACE),
        only_server=([], ONLY_SERVER, HAND_OVER),
        only_server_and_Recreate=([], replace(RECREATE, is_only_server=True), STAY),
        only_server_and_attached=([claim("block")], ONLY_SERVER, EVICT),
    ),
)
def test_running_alone(pieces, on, action):
    assert fate(*pieces, on=on) is action


@pytest.mark.parametrize(
    "writer",
    cases(
        init_container=[{"spec": {"initContainers": [{"name": "migrate", **nfs()["container"]}]}}],
        raw_device=[{"container": {"volumeDevices": [{"name": "export", "devicePath": "/dev/data"}]}}],
    ),
)
def test_one_writer_makes_a_volume_writable(writer):
    assert fate(nfs(readOnly=True), writer) is STOP_THEN_REPLACE


@pytest.mark.parametrize(
    ("kind", "action"),
    [
        *((kind, EVICT) for kind in ("StatefulSet", "VirtualMachineInstance")),
        *((kind, STOP_THEN_REPLACE) for kind in ("ReplicaSet", "SomeOperatorsKind")),
    ],
)
def test_eviction_keeps_a_pod_alone_only_if_its_controller_waits_for_it(kind, action):
    assert (fate(kind=kind), fate(nfs(), kind=kind, on=REPLICATED)) == (EVICT, action)


@pytest.mark.parametrize(
    ("twin", "refused", "action"),
    cases(
        ready_elsewhere=({}, [], EVICT),
        but_a_budget_refuses=({}, ["app"], HAND_OVER),
        not_ready=({"ready": False}, [], HAND_OVER),
        on_this_node=({"node": HERE}, [], HAND_OVER),
        on_a_cordoned_node=({"node": "going"}, [], HAND_OVER),
        of_another_workload=({"name": "canary-77c-there"}, [], HAND_OVER),
    ),
)
def test_a_pod_that_can_be_spared_needs_no_hand_over(twin, refused, action):
    endpoints = [*SERVICE.endpoints, replace(Endpoint("twin", "other", name="app-5d8f-there"), **twin)]
    on = replace(
        REPLICATED,
        other_nodes=[OTHER, Node("going", ready=True, cordoned=True)],
        services=[replace(SERVICE, endpoints=endpoints)],
        refused_by_budget=frozenset(refused),
    )
    assert fate(on=on) is action


def test_a_pod_that_is_not_ready_has_nothing_to_hand_over():
    pod = replace(pod_of(), ready=False)
    assert make_plan([pod], AGENT, Config())[pod].action is EVICT


@pytest.mark.parametrize(("pieces", "action"), [([], EVICT), ([nfs()], STOP_THEN_REPLACE), ([empty_dir()], STAY)])
def test_turning_hand_overs_off_turns_no_protection_off(pieces, action):
    assert fate(*pieces, hand_over_timeout=0) is action


@pytest.mark.parametrize(
    ("pieces", "action"), [([], EVICT), ([nfs()], STOP_THEN_REPLACE), ([empty_dir()], STAY), ([HOST_PORT], STAY)]
)
def test_stop_in_place_never_is_no_consent(pieces, action):
    on = replace(AGENT, other_nodes=[replace(OTHER, cordoned=True)])
    assert (fate(*pieces, on=on), fate(*pieces, on=on, stop_in_place=Switch.NEVER)) == (STAY, action)


@pytest.mark.parametrize("pieces", [[], [nfs()], [claim("block")], [MOVABLE]])
def test_stop_in_place_always(pieces):
    assert fate(*pieces, stop_in_place=Switch.ALWAYS) is STAY


@pytest.mark.parametrize(
    ("pieces", "pinned", "action"),
    cases(
        pulled=([image_known_as("docker.io/library/app@sha256:1")], [], EVICT),
        pulled_from_a_registry_with_a_port=([image_known_as("registry.example:5000/app@sha256:1")], [], EVICT),
        never_pulled=([NEVER_PULLED], [], STAY),
        imported=([image_known_as("sha256:1")], [], STAY),
        imported_under_a_made_up_name=([image_known_as("docker.io/library/import-2025-01-31@sha256:1")], [], STAY),
        imported_by_k3s=([image_known_as("docker.io/library/app@sha256:1")], [IMAGE], STAY),
        of_an_init_container=([{"spec": {"initContainers": [{"name": "a", "imagePullPolicy": "Never"}]}}], [], STAY),
    ),
)
def test_images_that_cannot_be_pulled(pieces, pinned, action):
    assert fate(*pieces, kind="StatefulSet", on=replace(AGENT, pinned_images=frozenset(pinned))) is action


@pytest.mark.parametrize(
    ("third", "action"),
    cases(
        has_it=({"images": frozenset({IMAGE})}, EVICT),
        lacks_it=({}, STAY),
        lacks_it_but_is_cordoned=({"cordoned": True}, EVICT),
        lacks_it_but_does_not_fit=({"labels": {}}, EVICT),
    ),
)
def test_every_node_that_could_get_the_pod_must_list_its_image(third, action):
    has_it = Node("other", ready=True, labels={"zone": "a"}, images=frozenset({IMAGE}))
    on = replace(AGENT, other_nodes=[has_it, replace(has_it, **{"name": "third", "images": frozenset(), **third})])
    pieces = image_known_as("sha256:1"), {"spec": {"nodeSelector": {"zone": "a"}}}
    assert fate(*pieces, kind="StatefulSet", on=on) is action


@pytest.mark.parametrize(
    ("typed", "reported", "listed", "action"),
    cases(
        short_name=("app:1", IMAGE, IMAGE, EVICT),
        no_tag=("app", "docker.io/library/app:latest", "docker.io/library/app:latest", EVICT),
        another_version=("app:1", IMAGE, "docker.io/library/app:2", STAY),
        reported_by_another_of_its_tags=("app:2", IMAGE, IMAGE, STAY),
    ),
)
def test_another_node_must_have_the_image_by_the_pod_s_own_tag(typed, reported, listed, action):
    status = {"containerStatuses": [{"name": "main", "image": reported, "imageID": "sha256:1"}]}
    on = replace(AGENT, other_nodes=[replace(OTHER, images=frozenset({listed, "sha256:1"}))])
    assert fate({"container": {"image": typed}, "status": status}, kind="StatefulSet", on=on) is action


@pytest.mark.parametrize(
    ("on", "settings", "action"),
    cases(
        tried_first=(AGENT, {}, HAND_OVER),
        no_offer=(NO_ANSWER, {}, STAY),
        turned_off=(AGENT, {"hand_over_timeout": 0}, STAY),
        runs_alone=(RECREATE, {}, STAY),
        other_nodes_unknown=(replace(AGENT, other_nodes=None), {}, STAY),
    ),
)
def test_only_a_hand_over_may_try_an_image_that_another_node_lacks(on, settings, action):
    assert fate(NEVER_PULLED, on=on, **settings) is action


BESIDE_A_CORDONED_NODE = replace(ONLY_SERVER, other_nodes=[replace(OTHER, cordoned=True)])


@pytest.mark.parametrize(
    ("pieces", "on", "action"),
    cases(
        no_other_reason=([], BESIDE_A_CORDONED_NODE, REPLACE_AT_BOOT),
        data=([host_path("/srv/data")], SINGLE_NODE, STAY),
        scratch=([empty_dir("/tmp")], SINGLE_NODE, REPLACE_AT_BOOT),
        local_path=([claim("local-path")], SINGLE_NODE, STAY),
        address=([HOST_NETWORK], SINGLE_NODE, STAY),
        annotated=([safe_to_evict("false")], SINGLE_NODE, STAY),
        image_with_no_other_node=([NEVER_PULLED], SINGLE_NODE, REPLACE_AT_BOOT),
        image_that_a_node_may_come_back_without=([NEVER_PULLED], BESIDE_A_CORDONED_NODE, STAY),
        alone_and_a_node_may_come_back=([nfs()], BESIDE_A_CORDONED_NODE, STAY),
        alone_and_the_cordon_may_be_lifted=([nfs()], SINGLE_NODE, STAY),
        alone_and_its_volume_locks_others_out=([claim("block")], SINGLE_NODE, REPLACE_AT_BOOT),
    ),
)
def test_a_need_for_the_api_outweighs_only_the_lack_of_another_node(pieces, on, action):
    assert fate(NEEDS_THE_API, *pieces, on=on) is action


@pytest.mark.parametrize(
    ("pieces", "action"),
    cases(
        data=([host_path("/srv/data"), empty_dir(name="files"), EPHEMERAL], HAND_OVER),
        address=([HOST_NETWORK], HAND_OVER),
        annotated_to_stay=([safe_to_evict("false"), RESIDENT], HAND_OVER),
        image=([NEVER_PULLED, claim("block")], EVICT),
        alone=([nfs(), empty_dir()], STOP_THEN_REPLACE),
        volume_that_no_other_node_has=([claim("local-path")], STAY),
    ),
)
def test_retire_consents_to_losses_but_not_to_twins(pieces, action):
    assert fate(*pieces, on=RETIRING) is action


@pytest.mark.parametrize(
    ("kind", "pieces", "cause"),
    cases(
        bare=(None, [], "nothing would replace default/app"),
        emptyDir=("Deployment", [empty_dir()], "default/app would lose data"),
        hostPath=("StatefulSet", [host_path("/srv/data")], "default/app would lose data"),
        address=("Deployment", [HOST_PORT], "default/app would lose its address"),
        image=("StatefulSet", [NEVER_PULLED], "default/app could lose its image"),
        annotated=("Deployment", [safe_to_evict("false")], "default/app is annotated to stay"),
        consent=("Deployment", [empty_dir(), safe_to_evict("true"), TOLERATES_THE_CORDON], None),
        volume_that_outlasts_the_pod=("Deployment", [claim("local-path")], None),
        pod_that_moves=("Deployment", [empty_dir("/tmp")], None),
    ),
)
def test_ready_false_comes_last_where_a_deletion_would_lose_something(kind, pieces, cause):
    decision = plan_of(NOT_READY_FOR_300_S, *pieces, kind=kind).defer_not_ready
    assert decision.applies is bool(cause) and (cause or "no pod would suffer") in decision.reason


def test_a_daemon_set_s_data_does_not_defer_ready_false():
    for_good = {"key": "node.kubernetes.io/not-ready", "operator": "Exists", "effect": "NoExecute"}
    plan = plan_of(host_path("/var/log"), {"spec": {"tolerations": [for_good]}}, kind="DaemonSet")
    assert not plan.defer_not_ready.applies


@pytest.mark.parametrize("cause", ["client", "webhook"])
@pytest.mark.parametrize(("pieces", "is_orphaned"), [([], True), ([nfs()], False), ([claim("block")], False)])
def test_stopping_in_place_for_others_never_changes_whether_two_may_run(cause, pieces, is_orphaned):
    pairs = frozenset({("client", "app")} if cause == "client" else ())
    webhooks = {"default/app": True} if cause == "webhook" else {}
    on = replace(AGENT, services=[SERVICE], webhooks=webhooks, connections=Connections(pairs, needs=pairs))
    stop = make_plan([pod_of(*pieces), pod_of(kind="DaemonSet", name="client")], on, Config()).pod_plans["app"]
    assert not stop.is_evicted and bool(stop.hand_over) is is_orphaned


def following(advice):
    return annotated(*re.search(r'annotate it with (\S+): "?([^"]+)"?$', advice).groups())


@pytest.mark.parametrize(
    ("pieces", "ending"),
    cases(
        emptyDir=([empty_dir(), empty_dir("/tmp", name="tmp")], 'local-volumes: "data"'),
        several=([host_path("/srv"), EPHEMERAL, claim("host-pv")], 'local-volumes: "data,work,host-pv"'),
        annotated_in_part=([host_path("/srv"), EPHEMERAL, expendable("work")], 'local-volumes: "work,data"'),
        address=([HOST_PORT], "k3s-shutdownd/class: movable"),
    ),
)
def test_advice_names_one_annotation_that_waives_no_more_than_it_must(pieces, ending):
    advice = stop_of(*pieces).advice
    assert advice.startswith("if ") and advice.endswith(ending) and fate(*pieces, following(advice)).moves


@pytest.mark.parametrize(
    ("pieces", "options"),
    cases(
        it_moves=([], {}),
        two_reasons=([empty_dir(), HOST_NETWORK], {}),
        local_path=([host_path("/srv"), claim("local-path")], {}),
        nowhere_to_go=([empty_dir()], {"on": SINGLE_NODE}),
        annotated_to_stay=([HOST_NETWORK, RESIDENT], {}),
        DaemonSet=([HOST_NETWORK], {"kind": "DaemonSet"}),
        bare=([HOST_PORT], {"kind": None}),
        infrastructure=([HOST_NETWORK, {"metadata": {"labels": {"k8s-app": "calico-typha"}}}], {}),
    ),
)
def test_no_advice_where_one_annotation_would_not_do_or_would_do_harm(pieces, options):
    assert not stop_of(*pieces, **options).advice


WRITERS = {"ReadWriteMany": claim("shared"), "export": nfs(), "unenforced": claim("nfs-rwo"), "block": claim("block")}
TIES = [{}, host_path("/srv"), empty_dir(), HOST_PORT, hand_over("false"), safe_to_evict("false"), NEVER_PULLED]


@pytest.mark.parametrize("name", WRITERS)
def test_nothing_that_the_plan_suggests_makes_two_pods_share_a_volume(name):
    followed = 0
    situations = AGENT, RECREATE, NO_ANSWER, ONLY_SERVER
    for tie, on, timeout in itertools.product(TIES, situations, (0, 45)):
        options = {"on": replace(on, services=[SERVICE]), "hand_over_timeout": timeout}
        plan = plan_of(WRITERS[name], tie, **options)
        (impact,), advice = plan.service_impacts, plan.pod_plans["app"].advice
        assert not impact.stays_up and impact.fix == advice
        assert not re.search(r'ReadWriteMany|RollingUpdate|maxSurge|hand-over: "true"|remove', f"{impact} {advice}")
        if advice:
            followed += 1
            action = fate(WRITERS[name], tie, following(advice), **options)
            assert action is (EVICT if name == "block" else STOP_THEN_REPLACE)
    assert followed


@pytest.mark.parametrize(
    ("has_probe", "has_tcp_port", "stays_up"), [(True, False, True), (False, True, True), (False, False, False)]
)
def test_a_service_is_promised_to_stay_up_only_where_that_can_be_seen(has_probe, has_tcp_port, stays_up):
    on = replace(AGENT, services=[replace(SERVICE, has_tcp_port=has_tcp_port)])
    (impact,) = make_plan([replace(pod_of(), has_probe=has_probe)], on, Config()).service_impacts
    assert (impact.stays_up, "readiness probe" in impact.fix) == (stays_up, not has_probe)
