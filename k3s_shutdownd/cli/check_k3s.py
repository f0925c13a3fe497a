"""The checks of k3s and its cluster."""

from contextlib import AsyncExitStack, closing
from pathlib import Path

from k3s_shutdownd.host.files import room_in
from k3s_shutdownd.host.logind import Logind
from k3s_shutdownd.host.systemd import HOOK_UNIT, ROOM_TO_RELOAD, Systemd
from k3s_shutdownd.kube.admin_api import AdminApi
from k3s_shutdownd.model.config import Config
from k3s_shutdownd.model.errors import ApiError, LogindError, SystemdError
from k3s_shutdownd.model.findings import Finding, error, ok, warning
from k3s_shutdownd.model.installation import Installation
from k3s_shutdownd.model.text import counted
from k3s_shutdownd.shutdown.cache import Cache
from k3s_shutdownd.shutdown.machine import Machine
from k3s_shutdownd.shutdown.outlook import look_ahead
from k3s_shutdownd.shutdown.this_node import inventory_of


async def examine(machine: Machine, cache: Cache, config: Config) -> list[Finding]:
    found = machine.installation
    look = f"see `systemctl status {found.unit}`"
    if not found.has_agent:
        unknown = warning("quorum", "unknown, since this server has no Node", "see that the other servers are up")
        return [ok("k3s", f"{found.unit} runs no agent, so there are no pods to drain"), unknown]
    inventory = await inventory_of(machine, cache)
    findings = [
        ok("k3s", str(found)),
        *(_stop_setting(line, machine) for line in found.killing_lines),
        *(error("set-up", reason, "see `Limits` in the README for what is supported") for reason in found.unsupported),
        *await _stop_order(found.unit),
        await _rival(found),
        error("cri", inventory.cri_problem, look)
        if inventory.cri_problem
        else ok("cri", f"it runs {counted(len(inventory.running), 'pod')}"),
    ]
    if not cache.pods.fresh:
        problem = cache.pods.problem or ("no answer" if found.node_name else "k3s hasn't joined a cluster")
        return [*findings, error("credentials", f"the node can't be cordoned: {problem}", look)]
    findings.append(ok("credentials", f"the API accepts {found.node_kubeconfig}"))
    findings += (await look_ahead(machine, inventory, config, api_answers=True)).findings
    if found.runs_api:
        findings += await _owners(found.admin_kubeconfig, found.node_name or "")
    return findings


def _stop_setting(line: str, machine: Machine) -> Finding:
    fix = "leave only KillMode=process, as k3s's installer does; a command that you need can be an afterDrain hook"
    if room_in(machine.paths.runtime.parent) < ROOM_TO_RELOAD:
        return error("k3s-unit", f"{line} can kill every pod, and /run is too full to set that aside", fix)
    return warning("k3s-unit", f"{line} can kill every pod when k3s stops; a shutdown sets that aside", fix)


async def _stop_order(unit: str) -> list[Finding]:
    try:
        if unit in await Systemd().ordered_after(HOOK_UNIT):
            return []
    except SystemdError:
        return []  # The check of the hook itself has said so.
    return [error("stop-hook", f"not ordered after {unit}", f"systemctl edit {HOOK_UNIT}, and add After={unit}")]


async def _rival(found: Installation) -> Finding:
    source = found.kubelet_shutdown_source
    try:
        with closing(Logind()) as connection:
            holds_lock = any(inhibitor.who == "kubelet" for inhibitor in await connection.shutdown_inhibitors())
    except LogindError:
        holds_lock = False
    if source or holds_lock:
        fix = f"remove shutdownGracePeriod* from {source or 'the kubelet configuration'}, then restart {found.unit}"
        return error("kubelet", "its own graceful shutdown is on, and will race ours", fix)
    return ok("kubelet", "its own graceful shutdown is off")


async def _owners(kubeconfig: Path | None, name: str) -> list[Finding]:
    try:
        if kubeconfig is None:
            raise ApiError("k3s has written no admin kubeconfig")
        async with AsyncExitStack() as stack:
            admin = AdminApi(kubeconfig)
            stack.push_async_callback(admin.close)
            broken = await admin.broken_owner_chains(name)
    except ApiError as problem:
        return [warning("cluster", f"the pods' owners weren't checked: {problem}", "run this on another server")]
    owners = [
        warning(
            "owners", f"{pod} descends from {owner}, which is gone", "delete what is left of it, or recreate the owner"
        )
        for pod, owner in broken.items()
    ]
    return owners or [ok("owners", "every pod's owner chain is whole")]
