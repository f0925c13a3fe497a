"""Keeping new work and traffic away from the node."""

import contextlib

from k3s_shutdownd.host.waiting import all_of, first_of, within
from k3s_shutdownd.model.errors import ApiRefusedError, ApiUnavailableError
from k3s_shutdownd.model.nodes import fence_patch
from k3s_shutdownd.shutdown.context import Shutdown, Skipped
from k3s_shutdownd.shutdown.decisions import defer_not_ready


async def fence(shutdown: Shutdown) -> Skipped:
    machine, pods = shutdown.machine, shutdown.mirror.pods
    await _rule_out_api(shutdown)
    with shutdown.despite_failure():
        await shutdown.api.call(lambda: _cordon(shutdown))
    if not pods.items:
        await _refresh_pods(shutdown)
    deferral = defer_not_ready(shutdown.config, pods.items.values())
    shutdown.not_ready_deferred = deferral.applies
    if deferral.applies:
        shutdown.remark(deferral.setting, deferral.reason)
    else:
        with shutdown.despite_failure():
            await shutdown.api.call(machine.api.set_not_ready)
            shutdown.duties.start(_hold_not_ready(shutdown))
    shutdown.duties.start(shutdown.api.probe(machine.api.node))
    shutdown.mirror.nodes.restart()
    await all_of(_refresh_pods(shutdown), _learn_servers(shutdown))
    await shutdown.take_stock()
    shutdown.post_event("ShutdownStarted", f"Draining for {shutdown.report.action}; shutdown {shutdown.report.id}")
    return None


async def _rule_out_api(shutdown: Shutdown) -> None:
    """Saves the wait for an API that we know can't answer."""
    machine = shutdown.machine
    if machine.installation.node_name is None:
        shutdown.api.give_up("k3s has never joined a cluster")
    elif machine.is_only_server:
        with shutdown.despite_failure():
            if not (await machine.systemd.unit_state(machine.installation.unit)).main_pid:
                shutdown.remark("API", "k3s isn't running, and this is the only server")
                shutdown.end_api()


async def _refresh_pods(shutdown: Shutdown) -> None:
    pods = shutdown.mirror.pods
    if shutdown.api.is_open:
        pods.restart()
        if (
            await first_of(pods.until(lambda: pods.fresh), shutdown.api.ended.wait(), timeout=shutdown.api.patience)
            is None
        ):
            shutdown.api.give_up(pods.problem or "it lists no pods")


async def _cordon(shutdown: Shutdown) -> None:
    machine = shutdown.machine
    try:
        await machine.api.patch_node(fence_patch(await machine.api.node(), shutdown.report.id, machine.boot_id))
    except ApiRefusedError as error:
        # Without the cordon, evicted pods could come straight back. So a refusal that lasts ends the API's part.
        raise ApiUnavailableError(f"the cordon was refused: {error}") from error


async def _learn_servers(shutdown: Shutdown) -> None:
    with shutdown.despite_failure():
        await shutdown.api.call(shutdown.machine.api.learn_servers)


async def _hold_not_ready(shutdown: Shutdown) -> None:
    """kubelet writes Ready=True over ours every 10 s."""
    mirror = shutdown.mirror

    def is_ready() -> bool:
        return bool(mirror.nodes.fresh and mirror.node and mirror.node.ready)

    with contextlib.suppress(ApiUnavailableError):
        while True:
            await mirror.nodes.until(is_ready)
            await shutdown.api.call(shutdown.machine.api.set_not_ready)
            await within(1, mirror.nodes.until(lambda: not is_ready()))
