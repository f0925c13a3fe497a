"""The sequence. Every trigger runs this one."""

from collections.abc import Callable

from k3s_shutdownd.model.classes import PodClass
from k3s_shutdownd.model.plan import plan_within
from k3s_shutdownd.shutdown.context import Shutdown
from k3s_shutdownd.shutdown.phases.evict import evict
from k3s_shutdownd.shutdown.phases.fence import fence
from k3s_shutdownd.shutdown.phases.in_place import stop_infrastructure, stop_residents
from k3s_shutdownd.shutdown.phases.observe import observe
from k3s_shutdownd.shutdown.phases.operator_hooks import after_drain, before_drain
from k3s_shutdownd.shutdown.phases.seal import seal
from k3s_shutdownd.shutdown.phases.stop_k3s import stop_k3s
from k3s_shutdownd.shutdown.phases.sweep import sweep
from k3s_shutdownd.shutdown.phases.volumes import release_volumes, unmount_volumes
from k3s_shutdownd.shutdown.runner import Phase
from k3s_shutdownd.store.checkpoint import Step

Reserve = Callable[[Shutdown], float]


def _cleanup(share: float, needed: Callable[[Shutdown], object] = lambda _: True) -> Reserve:
    return lambda shutdown: share * shutdown.budget.cleanup if needed(shutdown) else 0


def _pods(pod_class: PodClass) -> Reserve:
    def reserve(shutdown: Shutdown) -> float:
        tiers = plan_within(shutdown.stock.running, shutdown.config, shutdown.budget)
        # Movable pods that weren't evicted stop with the residents.
        classes = (PodClass.MOVABLE, pod_class) if pod_class is PodClass.RESIDENT else (pod_class,)
        return sum(tier.reserve for tier in tiers if tier.pod_class in classes)

    return reserve


SEQUENCE = (
    # First, or a pod that we stop could be sent straight back here.
    Phase("fence", fence, _cleanup(0.2)),
    # While the cluster still works: a snapshot needs etcd, and a switchover needs its database.
    Phase("before drain", before_drain, _cleanup(0.2, lambda s: s.config.before_drain)),
    # Through the API, so that budgets are asked and replacements start elsewhere.
    Phase("evict", evict, lambda _: 0, stops_pods=True),
    # Only kubelet can let another node have a volume, and only while the volume's driver runs.
    Phase("release volumes", release_volumes, _cleanup(0.4, lambda s: s.checkpoint.values(Step.VOLUME))),
    # Before the residents, or kubelet would restart them.
    Phase("stop k3s", stop_k3s, _cleanup(0.2)),
    Phase("stop residents", stop_residents, _pods(PodClass.RESIDENT), stops_pods=True),
    # After the volumes' users, and before whatever serves them.
    Phase("unmount volumes", unmount_volumes, _cleanup(0.15)),
    Phase("stop infrastructure", stop_infrastructure, _pods(PodClass.INFRASTRUCTURE), stops_pods=True),
    Phase("sweep", sweep, _cleanup(0.15)),
    Phase("after drain", after_drain, _cleanup(0.2, lambda s: s.config.after_drain)),
    Phase("seal", seal, _cleanup(0.05)),
)

OBSERVATION = (Phase("observe", observe, lambda _: 0),)
