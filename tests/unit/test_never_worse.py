"""Generated workloads go through a whole simulated shutdown, which may cost them nothing that a plain reboot keeps.

The oracle calls none of the product's rules. Each trait is labelled with what it implies, and the history is the proof.
"""

import asyncio
import math
import random
from collections import Counter
from dataclasses import dataclass, replace

import pytest

from k3s_shutdownd.core.config import Config
from k3s_shutdownd.core.messages import Refusal
from k3s_shutdownd.core.report import Outcome, Result, Trigger
from k3s_shutdownd.store.paths import Paths
from tests.unit import manifests
from tests.unit.fakes import as_only_server, begin_shutdown, machine_of, start_server_daemon
from tests.unit.manifests import claim, deploy, empty_dir, expendable, hand_over, host_path, nfs, safe_to_evict, volume
from tests.unit.simulation import NEVER, SPARE_NODE, SimulatedNode
from tests.unit.virtual_time import in_virtual_time

SHUTDOWNS = 9
"""For each role."""
WORKLOADS = 12
CONFIG = Config(hand_over_timeout=5, disruption_budget_timeout=3)
"""Short waits keep the simulation quick."""


class Trait:
    def __init__(self, manifest, *implies):
        self.manifest, self.implies = manifest, set(implies)


LOCAL_VOLUMES = [
    Trait(host_path("/srv/data"), "data"),
    Trait(volume({"ephemeral": {}}), "data"),
    Trait(claim("host-pv"), "data", "writable claim"),
    Trait(empty_dir("/var/lib/app"), "files"),
    Trait(empty_dir("/data"), "files"),
    Trait(claim("local-path"), "bound"),
    Trait(empty_dir("/tmp")),
    Trait(empty_dir("/data", name="unused")),
    Trait(host_path("/etc/localtime")),
]
NETWORK_VOLUMES = [
    Trait(claim("shared"), "shareable", "writable claim"),
    Trait(claim("nfs-rwo"), "shareable", "writable claim"),
    Trait(nfs(), "shareable"),
    Trait(claim("block"), "alone", "locks others out", "writable claim"),
    Trait(manifests.ISCSI, "alone"),
    Trait(claim("shared", readOnly=True)),
]
CHOICES = [
    (0.45, LOCAL_VOLUMES),
    (0.45, NETWORK_VOLUMES),
    (0.15, [Trait(hand_over("false"), "alone"), Trait(hand_over("true"), "may share")]),
    (0.2, [Trait(safe_to_evict("true"), "consent"), Trait(expendable("data,host-pv"), "consent")]),
    (0.05, [Trait(manifests.RESIDENT, "annotated to stay")]),
    (0.08, [Trait(manifests.HOST_NETWORK, "tied"), Trait(manifests.HOST_PORT, "tied")]),
    (0.4, [Trait(manifests.NEEDS_THE_API)]),
]
"""A workload gets one trait of each list, with that probability."""
MOVABLE = Trait(manifests.MOVABLE, "movable")
TOLERANT = Trait(manifests.TOLERATES_THE_CORDON, "tied", "may return")
KINDS = {"Deployment": 14, "StatefulSet": 3, "SomeOperatorsKind": 1, "Job": 1, "DaemonSet": 1, None: 1}


@dataclass
class Workload:
    name: str
    kind: str | None
    traits: list[Trait]
    here: int
    elsewhere: int
    is_recreated: bool
    server_answers: bool
    """Without one, its strategy and its replicas are no evidence either way."""

    @property
    def pods(self):
        return [self.name, *(f"{self.name}{number}" for number in range(2, self.here + 1))]

    def has(self, label):
        return any(label in trait.implies for trait in self.traits)

    @property
    def is_replicated(self):
        return self.server_answers and self.kind == "Deployment" and self.here + self.elsewhere > 1

    @property
    def must_run_alone(self):
        shares_unasked = self.has("shareable") and not (self.has("may share") or self.is_replicated)
        return self.has("alone") or shares_unasked or (self.is_recreated and self.server_answers)

    @property
    def has_loose_data(self):
        """It would be left behind, whereas the pod would wait for a volume that is bound to the node."""
        return self.has("data") or (self.has("files") and not (self.has("writable claim") or self.is_replicated))

    @property
    def must_keep_its_data(self):
        return self.has("bound") or (self.has_loose_data and not self.has("consent"))

    @property
    def must_stay(self):
        is_tied = self.has("tied") or self.kind in ("Job", "DaemonSet", None)
        return self.has("annotated to stay") or (is_tied and not self.has("movable"))

    def __str__(self):
        manifest = [trait.manifest for trait in self.traits]
        return f"{self.name}: {self.kind}, {self.here}+{self.elsewhere}, Recreate {self.is_recreated}, {manifest}"


def generate(chance, name, role):
    (kind,) = chance.choices(list(KINDS), list(KINDS.values()))
    traits = [chance.choice(each) for probability, each in CHOICES if chance.random() < probability]
    if chance.random() < 0.15 and not any("annotated to stay" in trait.implies for trait in traits):
        traits += chance.choice([[MOVABLE], [TOLERANT], [MOVABLE, TOLERANT]])
    here, elsewhere = chance.choice([(1, 0)] * 4 + [(1, 1), (2, 0)]) if kind else (1, 0)
    is_recreated = kind == "Deployment" and chance.random() < 0.15
    elsewhere = 0 if role == "single node" else elsewhere
    return Workload(name, kind, traits, here, elsewhere, is_recreated, role != "agent without a server's daemon")


def populate(chance, node, workloads):
    for each in workloads:
        deploy(
            node,
            each.name,
            manifests.NOT_READY_FOR_300_S,
            *(trait.manifest for trait in each.traits),
            kind=each.kind,
            replicas=each.here,
            elsewhere=each.elsewhere,
            surge=not each.is_recreated,
            service=chance.choice([(), (), None]),
            priority=chance.choice([0, 0, 0, 1]),
            exits_after=chance.choice([0.2, 2]),
            hook_takes=chance.choice([None, None, 2]),
            volume=each.has("shareable") or each.has("locks others out"),
        )
    node.volumes_with_files = {(pod, "data") for pod in node.objects}
    for _ in range(chance.randint(0, 4)):
        node.connect(*chance.sample(sorted(node.objects), 2), through_a_service=chance.random() < 0.7)
    for pod in chance.sample(sorted(node.objects), chance.randint(0, 2)):
        node.budgets[pod] = chance.choice([2, 2, NEVER])
    node.control_plane.replacement_takes = chance.choice([0.5, 0.5, 3, NEVER])
    node.control_plane.obstacle = Refusal("no room", has_failed=True) if chance.random() < 0.1 else None


def unsettle_the_other_node(chance, node):
    def change(fields):
        node.other_nodes[0] = replace(node.other_nodes[0], **fields)
        node.update_node()

    cordon, uncordon, power_off = {"cordoned": True}, {"cordoned": False}, {"ready": False}
    at_first, later = chance.choice([({}, {}), ({}, {}), ({}, cordon), ({}, power_off), (cordon, uncordon)])
    change(at_first)
    asyncio.get_running_loop().call_later(chance.uniform(0.01, 4), change, later)


async def shut_down(chance, node, machine, role):
    server = start_server_daemon(node) if role == "agent" else None
    if role in ("only server", "single node"):
        machine = as_only_server(node, machine)
        node.other_nodes = [SPARE_NODE] if role == "only server" else []
    await asyncio.sleep(0.01)
    if node.other_nodes:
        unsettle_the_other_node(chance, node)
    config = replace(CONFIG, hand_over_timeout=0) if chance.random() < 0.1 else CONFIG
    how = chance.choice([{}, {}, {"limit": 30}, {"trigger": Trigger.DRAIN, "patience": 10}])
    report = await begin_shutdown(node, machine, config, **how)
    await asyncio.sleep(5)  # What was set off last may do its harm only now.
    if server:
        server.cancel()
        await asyncio.wait([server])
    return report


def first(node, subject, *events):
    return min((at for event in events for at in node.times(event, subject)), default=math.inf)


def harm_to(node, workload, pod):
    exited, twin_started = first(node, f"{pod}/main", "exited", "killed"), first(node, pod, "replacement started")
    deleted, orphaned = first(node, pod, "evict", "delete", "drop"), first(node, pod, "orphaned")
    # The simulated controllers create a replacement even where Kubernetes would then keep it from starting.
    is_held_back = workload.has("locks others out") and not workload.has("may return")
    if workload.must_run_alone and (orphaned < math.inf or (twin_started < exited and not is_held_back)):
        yield "it had a live twin"
    if min(deleted, twin_started) < math.inf:
        if workload.must_keep_its_data:
            yield "it was parted from its data"
        if workload.must_stay:
            yield "it didn't stay"
    if orphaned < math.inf and deleted < first(node, pod, "replaced"):
        yield "it was handed over, and deleted before its replacement was ready"


def fates_of(node, workload, pod):
    if node.times("orphaned", pod):
        yield "handed over" if node.times("replaced", pod) else "handed over in vain"
    elif node.times("evict", pod) or node.times("delete", pod):
        yield "evicted although alone" if workload.must_run_alone else "evicted"
    elif node.times("drop", pod):
        yield "stopped, then replaced"
    elif workload.must_keep_its_data and not workload.must_stay:
        yield "stayed for its data"
    if workload.has_loose_data and node.times("replacement started", pod):
        yield "left its data with consent"


EVERYWHERE = {"evicted", "evicted although alone", "stayed for its data"}
WITH_ANOTHER_NODE = {*EVERYWHERE, "left its data with consent"}
FATES = {
    "agent": {*WITH_ANOTHER_NODE, "handed over", "handed over in vain", "stopped, then replaced"},
    "agent without a server's daemon": {*WITH_ANOTHER_NODE, "stopped, then replaced"},
    "only server": {*WITH_ANOTHER_NODE, "handed over", "handed over in vain"},
    "single node": EVERYWHERE,
}
"""A shutdown that moved nothing would do no harm either, so each of these has to occur."""


@pytest.mark.parametrize("role", FATES)
def test_no_live_twin_and_no_data_left_behind(tmp_path, role):
    fates = Counter()

    @in_virtual_time
    async def try_one(seed):
        chance, node, root = random.Random(f"{role} {seed}"), SimulatedNode(), tmp_path / str(seed)
        (root / "run").mkdir(parents=True)
        paths = Paths(config=root / "config.yaml", runtime=root / "run", state=root / "state")
        workloads = [generate(chance, f"app{number}-", role) for number in range(WORKLOADS)]
        populate(chance, node, workloads)
        report = await shut_down(chance, node, machine_of(node, paths), role)
        assert not [entry for entry in report.entries if entry.outcome is Outcome.FAILED], f"seed {seed}"
        for workload, pod in ((each, pod) for each in workloads for pod in each.pods):
            story = [event for event in node.history if event[2] in (pod, f"{pod}/main")]
            assert not list(harm_to(node, workload, pod)), f"seed {seed}, {workload}: {story}"
            assert report.result is Result.CALLED_OFF or node.times("exited", f"{pod}/main"), f"seed {seed}: {story}"
            fates.update(fates_of(node, workload, pod))

    for seed in range(SHUTDOWNS):
        try_one(seed)
    assert fates.keys() >= FATES[role], fates
