"""`check` examines this on the node itself: our units, logind, the journal and k3s."""

from contextlib import AsyncExitStack, closing
from pathlib import Path

from k3s_shutdownd.config.files import Loaded, warnings_about
from k3s_shutdownd.core.config import Config
from k3s_shutdownd.core.errors import ApiError, LogindError, SystemdError
from k3s_shutdownd.core.installation import Installation
from k3s_shutdownd.core.report import Trigger, action_in_words
from k3s_shutdownd.core.text import counted
from k3s_shutdownd.host.files import room_in
from k3s_shutdownd.host.journal import journal_is_persistent
from k3s_shutdownd.host.logind import DROP_IN, INHIBITOR_NAME, Logind
from k3s_shutdownd.host.procfs import shares_mounts_with_init
from k3s_shutdownd.host.systemd import HOOK_UNIT, ROOM_TO_RELOAD, Systemd
from k3s_shutdownd.host.waiting import in_thread
from k3s_shutdownd.kube.admin_api import AdminApi
from k3s_shutdownd.node.dry_run import dry_run_shutdown
from k3s_shutdownd.node.facts import FactFinder
from k3s_shutdownd.node.view import LiveView
from k3s_shutdownd.plan.findings import Finding, error, ok, warning
from k3s_shutdownd.store.checkpoint import Checkpoint
from k3s_shutdownd.store.paths import Paths
from k3s_shutdownd.store.run_files import DaemonStatus, read_status

_START = "systemctl enable --now k3s-shutdownd"
_RELOAD = "systemctl reload k3s-shutdownd"


async def examine_host(paths: Paths, loaded: Loaded) -> list[Finding]:
    daemon, warnings = read_status(paths), await in_thread(lambda: warnings_about(loaded.config))
    try:
        with closing(Logind()) as connection:
            findings = [
                await _lock(connection),
                await _limit(connection, loaded.config.total_seconds),
                await _power_key(connection),
            ]
    except LogindError as problem:
        findings = [error("lock", str(problem), "systemctl start dbus systemd-logind")]
    return [
        *findings,
        await _stop_hook(),
        _config(loaded, daemon),
        *(warning("config", warning_text, f"correct it, then {_RELOAD}") for warning_text in warnings),
        *_mount_namespace(daemon),
        _journal(),
        _room(paths),
    ]


async def _lock(connection: Logind) -> Finding:
    for inhibitor in await connection.shutdown_inhibitors():
        if (inhibitor.who, inhibitor.mode) == (INHIBITOR_NAME, "delay"):
            return ok("lock", f"the daemon holds logind's delay lock (pid {inhibitor.pid})")
    return error("lock", "the daemon holds no delay lock, so a shutdown wouldn't wait for it", _START)


async def _limit(connection: Logind, needed: float) -> Finding:
    limit, file = await connection.delay_limit(), await connection.limiting_file()
    if limit >= needed:
        return ok("logind-limit", f"logind allows {limit:g} s for the deadline of {needed:g} s, by {file}")
    is_foreign = file.startswith("/") and not file.endswith(DROP_IN)
    fix = f"raise or remove InhibitDelayMaxSec in {file}, then {_RELOAD}" if is_foreign else _RELOAD
    return error("logind-limit", f"logind allows only {limit:g} s of the {needed:g} s configured, by {file}", fix)


async def _power_key(connection: Logind) -> Finding:
    action = await connection.power_key_action()
    if action in ("poweroff", "reboot", "halt"):
        return ok("power-key", f"the power button starts a {action_in_words(action)}")
    message = f"HandlePowerKey is {action}, so the button and a hypervisor's shutdown request start no shutdown"
    return warning("power-key", message, "set HandlePowerKey=poweroff in logind.conf")


async def _stop_hook() -> Finding:
    try:
        if (await Systemd().unit_state(HOOK_UNIT)).active:
            return ok("stop-hook", "the stop hook is active")
    except SystemdError as problem:
        return error("stop-hook", str(problem), "run this on a node that was booted with systemd")
    message = "the stop hook isn't active, so a shutdown that skips logind is unprotected"
    return error("stop-hook", message, f"systemctl start {HOOK_UNIT}")


def _config(loaded: Loaded, daemon: DaemonStatus | None) -> Finding:
    if loaded.problem:
        return error("config", loaded.problem, f"correct the file, then {_RELOAD}")
    if loaded.config.observe_only or (daemon and daemon.observe_only):
        return error("config", "observeOnly is on, so a shutdown drains nothing", f"remove it, then {_RELOAD}")
    if daemon and daemon.config_digest != loaded.config.digest:
        return warning("config", "the configuration has changed since the daemon read it", _RELOAD)
    return ok("config", "the configuration is valid")


def _mount_namespace(daemon: DaemonStatus | None) -> list[Finding]:
    if daemon is None:
        return []
    if shares_mounts_with_init(daemon.pid):
        return [ok("mount-namespace", "the daemon sees the host's mounts")]
    fix = "remove Protect*=, Private*= and *Paths= settings; see `systemctl cat k3s-shutdownd`"
    message = "the daemon has a mount namespace of its own, where unmounting changes nothing on the host"
    return [error("mount-namespace", message, fix)]


def _room(paths: Paths) -> Finding:
    if (room := room_in(paths.runtime.parent)) >= ROOM_TO_RELOAD:
        return ok("run", f"{paths.runtime.parent} has room")
    message = f"{paths.runtime.parent} has only {room / 2**20:.1f} MiB free; once it is full, no exec hook can run"
    return warning("run", message, f"see what fills it with `du -xsh {paths.runtime.parent}/*`")


def _journal() -> Finding:
    if journal_is_persistent():
        return ok("journal", "the journal is kept on disk")
    fix = "set Storage=persistent in journald.conf, then systemctl restart systemd-journald && journalctl --flush"
    return warning("journal", "the journal is volatile, so only the report outlives a shutdown", fix)


async def examine_k3s(finder: FactFinder, view: LiveView, config: Config) -> list[Finding]:
    found = finder.installation
    look = f"see `systemctl status {found.unit}`"
    if not found.has_agent:
        message = "etcd's quorum is unknown, since this server has no Node"
        unknown = warning("quorum", message, "see that the other servers are up")
        return [ok("k3s", f"{found.unit} runs no agent, so there are no pods to drain"), unknown]
    dry_run = await dry_run_shutdown(finder, view, config)
    inventory = dry_run.inventory
    findings = [
        ok("k3s", str(found)),
        *(_stop_setting(line, finder.paths) for line in found.killing_lines),
        *(error("set-up", reason, "see `Limits` in the README for what is supported") for reason in found.unsupported),
        *await _stop_order(found.unit),
        await _rival(found),
        error("cri", f"the container runtime doesn't answer: {inventory.cri_problem}", look)
        if inventory.cri_problem
        else ok("cri", f"the container runtime runs {counted(len(inventory.running), 'pod')}"),
    ]
    if not dry_run.plan.facts.api_answers:
        problem = view.pods.problem or ("no answer" if found.node_name else "k3s hasn't joined a cluster")
        return [*findings, error("credentials", f"the node can't be cordoned: {problem}", look)]
    findings.append(ok("credentials", f"the API accepts {found.node_kubeconfig}"))
    findings += dry_run.findings
    if found.runs_api:
        findings += await _owners(found.admin_kubeconfig, found.node_name or "")
    return findings


def _stop_setting(line: str, paths: Paths) -> Finding:
    fix = "leave only KillMode=process, as k3s's installer does; a command that you need can be an afterDrain hook"
    if room_in(paths.runtime.parent) < ROOM_TO_RELOAD:
        return error("k3s-unit", f"{line} can kill every pod, and /run is too full to set that aside", fix)
    return warning("k3s-unit", f"{line} can kill every pod when k3s stops; a shutdown sets that aside", fix)


async def _stop_order(unit: str) -> list[Finding]:
    try:
        if unit in await Systemd().ordered_after(HOOK_UNIT):
            return []
    except SystemdError:
        return []  # The check of the hook itself has said so.
    fix = f"systemctl edit {HOOK_UNIT}, and add After={unit}"
    return [error("stop-hook", f"the stop hook isn't ordered after {unit}", fix)]


async def _rival(found: Installation) -> Finding:
    source = found.kubelet_shutdown_source
    try:
        with closing(Logind()) as connection:
            holds_lock = any(inhibitor.who == "kubelet" for inhibitor in await connection.shutdown_inhibitors())
    except LogindError:
        holds_lock = False
    if source or holds_lock:
        fix = f"remove shutdownGracePeriod* from {source or 'the kubelet configuration'}, then restart {found.unit}"
        return error("kubelet", "kubelet's own graceful shutdown is on, and would stop the pods at the same time", fix)
    return ok("kubelet", "kubelet's own graceful shutdown is off")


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
    return owners or [ok("owners", "every pod's owners exist")]


async def examine(finder: FactFinder, view: LiveView, loaded: Loaded) -> list[Finding]:
    findings, standing = await examine_host(finder.paths, loaded), Checkpoint(finder.paths).load()
    if standing and standing.trigger is Trigger.DRAIN:  # k3s is stopped on purpose.
        return [*findings, error("drain", "the node is drained, and out of service", "k3s-shutdownd resume")]
    return findings + await examine_k3s(finder, view, loaded.config)
