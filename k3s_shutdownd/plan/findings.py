"""`check` finds this in a plan: whether the cluster can spare this node now, and which pods are at risk."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum

from k3s_shutdownd.core.errors import ApiError, DisruptionBudgetError
from k3s_shutdownd.core.nodes import CONTROL_PLANE_LABEL, MAINTENANCE_ANNOTATION, Node, absences, etcd_without
from k3s_shutdownd.core.pods import Pod
from k3s_shutdownd.core.schema import Json
from k3s_shutdownd.core.text import a_few
from k3s_shutdownd.plan.budgets import is_met_by_hand_over, who_waits_for_a_drain, why_budgets_may_be_overdrawn
from k3s_shutdownd.plan.downtime import API_IS_DOWN, Downtime, is_kept_here, name_of, why_it_stays
from k3s_shutdownd.plan.facts import Facts
from k3s_shutdownd.plan.pod_plan import BudgetCheck, PodPlan

_NAMES_SHOWN = 5

_SEE_THE_API = "see that the API answers; `k3s-shutdownd plan` shows the error"
_REMOVE_IT = "remove that annotation, which its daemon writes anew"
_LET_IT_FINISH = "wait for it, or set jobCompletionTimeout"


class Level(str, Enum):
    OK = "ok"
    WARNING = "warning"
    ERROR = "error"


@dataclass(frozen=True)
class Finding:
    check: str
    level: Level
    message: str
    fix: str | None = None
    holds_reboot: bool = False
    """`reboot` waits at a warning that has this, as it does at every error."""
    goes_last: bool = False
    """`reboot` lets the other waiting nodes go first."""
    is_worth_a_note: bool = False
    """Nothing is wrong, but it shouldn't come as a surprise."""

    def to_json(self) -> Json:
        return {"check": self.check, "level": self.level.value, "message": self.message, "fix": self.fix}


def ok(check: str, message: str) -> Finding:
    return Finding(check, Level.OK, message)


def note(check: str, message: str) -> Finding:
    return Finding(check, Level.OK, message, is_worth_a_note=True)


def warning(check: str, message: str, fix: str) -> Finding:
    return Finding(check, Level.WARNING, message, fix)


def error(check: str, message: str, fix: str) -> Finding:
    return Finding(check, Level.ERROR, message, fix)


def examine_budgets(pod_plans: Sequence[PodPlan], facts: Facts, refusals: Mapping[str, ApiError]) -> list[Finding]:
    """`refusals` are those of dry-run evictions, by the pod's uid."""
    budgets = [
        _budget(planned, refusals[planned.pod.uid], facts) for planned in pod_plans if planned.pod.uid in refusals
    ]
    if doubt := why_budgets_may_be_overdrawn(pod_plans, facts):
        fix = "install or upgrade k3s-shutdownd on a server; `reboot` waits for that"
        budgets.append(Finding("budgets", Level.WARNING, doubt, fix, holds_reboot=True))
    return list(filter(None, budgets)) or [ok("budgets", "no PodDisruptionBudget would be overridden")]


def examine_nodes(
    node: Node | None, pod_plans: Sequence[PodPlan], facts: Facts, servers: int, *, may_list: bool
) -> list[Finding]:
    """`servers` is how many serve the API. Without the means to list the nodes, no retry would ever be safe."""
    if node is None or (others := facts.other_nodes) is None:
        finding = error if may_list else warning
        return [finding("cluster", "the other nodes can't be listed", _SEE_THE_API)]
    malformed = [warning("nodes", each.complaint, _REMOVE_IT) for each in others if each.complaint]
    quorum = examine_quorum([node, *others], node.name, servers)
    if facts.is_server and not facts.are_servers_known and quorum.level is not Level.ERROR:
        quorum = warning("quorum", "the API servers can't be listed, so the API may go down", _SEE_THE_API)
    elif facts.is_only_server and quorum.level is Level.OK:
        quorum = note("quorum", API_IS_DOWN)
    return [*_nodes(others), *malformed, quorum, *_room(pod_plans, facts)]


def _budget(planned: PodPlan, refusal: ApiError, facts: Facts) -> Finding | None:
    pod, look = planned.pod, f"see `kubectl -n {planned.pod.namespace} get pdb`"
    is_left_alone = not (planned.is_evicted or pod.containers)
    if is_left_alone or is_met_by_hand_over(planned, refusal):
        return None
    if planned.budget is BudgetCheck.NONE:
        cause = "every node is going down" if facts.is_cluster_going_down else "there is no other node"
        return warning("budgets", f"{pod} stops whatever its PDB says, since {cause}: {refusal}", look)
    if planned.budget is BudgetCheck.IN_VAIN:
        fix = "let those pods move, or make sure that the volumes are healthy and run `systemctl reboot`"
        return Finding("budgets", Level.WARNING, f"{pod}: {planned.doubt}", fix, holds_reboot=True)
    if who := who_waits_for_a_drain(pod, refusal):
        message = f"{who} says whether {pod} may stop only once the drain has begun"
        return warning("budgets", message, "use `k3s-shutdownd reboot`, which waits for its consent")
    if not isinstance(refusal, DisruptionBudgetError):
        return error("budgets", f"the eviction of {pod} fails in a dry run: {refusal}", "fix that, or try again")
    fix = f"wait for its other replicas, as `check --wait` does, or {look}"
    return error("budgets", f"{pod} would be stopped against its PodDisruptionBudget: {refusal}", fix)


def _nodes(others: Sequence[Node]) -> Iterator[Finding]:
    if absent := absences(others):
        fix = f"wait for it; if it is to stay away, retire it, or annotate it with {MAINTENANCE_ANNOTATION}"
        yield from (error("nodes", sentence, fix) for sentence in absent)
    elif away := [node.name for node in others if node.maintenance]:
        message = f"nodes under maintenance: {a_few(away, _NAMES_SHOWN)}"
        yield warning("nodes", message, f"remove {MAINTENANCE_ANNOTATION} from each that is ready for pods again")
    elif cordoned := [node.name for node in others if node.cordoned]:
        message = f"nodes that someone else has cordoned: {a_few(cordoned, _NAMES_SHOWN)}"
        yield warning("nodes", message, "none, if that is meant; no pod can move to them")
    else:
        yield ok("nodes", "every other node is in service" if others else "this is the only node")


def examine_quorum(nodes: Sequence[Node], name: str, servers: int) -> Finding:
    etcd = etcd_without(nodes, name)
    if not any(node.name == name and node.is_etcd_member for node in nodes):
        return ok("quorum", "the API stays up without this node")
    if servers > sum(CONTROL_PLANE_LABEL in node.labels for node in nodes):
        message = "etcd's quorum is unknown, since a server that runs no agent has no Node"
        return warning("quorum", message, "see that the other servers are up")
    if etcd.has_quorum:
        return ok("quorum", f"{etcd.ready} of {etcd.members} etcd members stay up")
    if etcd.members == 1:
        return warning("quorum", API_IS_DOWN, "run three servers, if it must stay up")
    message = f"only {etcd.ready} of {etcd.members} etcd members would stay up, and the cluster would lose its quorum"
    return error("quorum", message, "bring the other servers back first, or add one")


def _room(pod_plans: Sequence[PodPlan], facts: Facts) -> list[Finding]:
    if not facts.other_nodes:
        return [note("room", "every pod will be down until this node is back, since there is no other")]
    stuck = [
        warning(
            "room",
            f"{name_of(planned.pod, facts)} will be down: {why_it_stays(planned, facts)}",
            planned.advice or "none is safe, so reboot when it may be down",
        )
        for planned in pod_plans
        if is_kept_here(planned)
    ]
    return list(dict.fromkeys(stuck)) or [ok("room", "another node admits every pod that can move")]


def examine_moves(downtimes: Iterable[Downtime]) -> list[Finding]:
    """Once the other nodes have rebooted, a pod that moves to one of them needn't move again."""
    if not (names := [each.name for each in downtimes if not each.lasts_until_boot]):
        return []
    message = f"moving takes {a_few(names, _NAMES_SHOWN)} down for a time, so other nodes that wait to reboot go first"
    return [Finding("moves", Level.OK, message, goes_last=True)]


def examine_pods(running: Iterable[Pod], last_tries: Iterable[Pod]) -> list[Finding]:
    bare = (pod for pod in running if pod.uses_devices and pod.controller is None and not pod.static)
    return [
        *(
            warning("jobs", f"{pod.workload} has no retry left, so an interruption fails it", _LET_IT_FINISH)
            for pod in last_tries
        ),
        *(
            warning("devices", f"{pod} fails for good if its device's plugin is late at boot", "give it a controller")
            for pod in bare
        ),
    ]
