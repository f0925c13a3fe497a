"""Whether this node is back in service, so that another may go."""

from k3s_shutdownd.model.nodes import Node
from k3s_shutdownd.model.pods import Pod
from k3s_shutdownd.shutdown.cache import Cache
from k3s_shutdownd.shutdown.machine import Machine
from k3s_shutdownd.shutdown.pods.inventory import take_inventory


async def why_not_in_service(machine: Machine, cache: Cache) -> str | None:
    """Says what to wait for. The cache must be following the API."""
    unit, node = machine.installation.unit, cache.node
    if not (await machine.systemd.unit_state(unit)).active:
        return f"{unit} to start"
    if not (node and cache.nodes.fresh and cache.pods.fresh):
        return f"the API ({cache.nodes.problem})" if cache.nodes.problem else "the API"
    if not node.ready or node.boot_id != machine.boot_id:
        return "kubelet to report Ready from this boot"
    if node.cordoned or node.has_outdated_taints:
        return _cordon_of(node)
    # Until then, budgets count pods as healthy that the reboot has ended.
    if any(map(_is_stale, (await take_inventory(machine, cache.pods.items.values())).pods)):
        return "kubelet to report on its pods"
    return None


def _cordon_of(node: Node) -> str:
    if not node.cordoned:
        return "the control plane to lift its taints"
    is_ours = node.marks and node.marks.cordon
    return (
        "our cordon to be lifted" if is_ours else f"someone else's cordon to be lifted (kubectl uncordon {node.name})"
    )


def _is_stale(pod: Pod) -> bool:
    return pod.ready and not pod.terminating and not any(each.id in (pod.reported or ()) for each in pod.containers)
