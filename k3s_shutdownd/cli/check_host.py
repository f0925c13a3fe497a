"""The checks of our own units, logind and the journal."""

from contextlib import closing

from k3s_shutdownd.config.doubts import doubts_about
from k3s_shutdownd.config.files import Loaded
from k3s_shutdownd.host import logind_conf
from k3s_shutdownd.host.files import room_in
from k3s_shutdownd.host.journal import journal_is_persistent
from k3s_shutdownd.host.logind import INHIBITOR_NAME, Logind
from k3s_shutdownd.host.procfs import shares_mounts_with_init
from k3s_shutdownd.host.systemd import HOOK_UNIT, ROOM_TO_RELOAD, Systemd
from k3s_shutdownd.host.waiting import in_thread
from k3s_shutdownd.model.errors import LogindError, SystemdError
from k3s_shutdownd.model.findings import Finding, error, ok, warning
from k3s_shutdownd.store.daemon_status import DaemonStatus, read_status
from k3s_shutdownd.store.paths import Paths

_START = "systemctl enable --now k3s-shutdownd"
_RELOAD = "systemctl reload k3s-shutdownd"


async def examine(paths: Paths, loaded: Loaded) -> list[Finding]:
    daemon, doubts = read_status(paths), await in_thread(lambda: doubts_about(loaded.config))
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
        *(warning("config", doubt, f"correct it, then {_RELOAD}") for doubt in doubts),
        *_mount_namespace(daemon),
        _journal(),
        _room(paths),
    ]


async def _lock(connection: Logind) -> Finding:
    for inhibitor in await connection.shutdown_inhibitors():
        if (inhibitor.who, inhibitor.mode) == (INHIBITOR_NAME, "delay"):
            return ok("lock", f"held by pid {inhibitor.pid}")
    return error("lock", "the daemon holds no delay lock", _START)


async def _limit(connection: Logind, needed: float) -> Finding:
    limit, file = await connection.delay_limit(), await in_thread(logind_conf.limiting_file)
    if limit >= needed:
        return ok("logind-limit", f"{limit:g} s covers the deadline of {needed:g} s, set by {file}")
    is_foreign = file.startswith("/") and not file.endswith(logind_conf.DROP_IN)
    fix = f"raise or remove InhibitDelayMaxSec in {file}, then {_RELOAD}" if is_foreign else _RELOAD
    return error("logind-limit", f"only {limit:g} s of the {needed:g} s configured, set by {file}", fix)


async def _power_key(connection: Logind) -> Finding:
    action = await connection.power_key_action()
    if action in ("poweroff", "reboot", "halt"):
        return ok("power-key", f"it means {action}")
    message = f"HandlePowerKey is {action}, so the button and a hypervisor's shutdown request start no shutdown"
    return warning("power-key", message, "set HandlePowerKey=poweroff in logind.conf")


async def _stop_hook() -> Finding:
    try:
        if (await Systemd().unit_state(HOOK_UNIT)).active:
            return ok("stop-hook", "active")
    except SystemdError as problem:
        return error("stop-hook", str(problem), "run this on a node that was booted with systemd")
    return error(
        "stop-hook", "not active, so a shutdown that skips logind is unprotected", f"systemctl start {HOOK_UNIT}"
    )


def _config(loaded: Loaded, daemon: DaemonStatus | None) -> Finding:
    if loaded.problem:
        return error("config", loaded.problem, f"correct the file, then {_RELOAD}")
    if loaded.config.observe_only or (daemon and daemon.observe_only):
        return error("config", "observeOnly is on, so a shutdown drains nothing", f"remove it, then {_RELOAD}")
    if daemon and daemon.config_digest != loaded.config.digest:
        return warning("config", "the files have changed since the daemon read them", _RELOAD)
    return ok("config", "valid")


def _mount_namespace(daemon: DaemonStatus | None) -> list[Finding]:
    if daemon is None:
        return []
    if shares_mounts_with_init(daemon.pid):
        return [ok("mount-namespace", "the daemon shares PID 1's")]
    fix = "remove Protect*=, Private*= and *Paths= settings; see `systemctl cat k3s-shutdownd`"
    return [error("mount-namespace", "the daemon has its own, where unmounting changes nothing on the host", fix)]


def _room(paths: Paths) -> Finding:
    if (room := room_in(paths.runtime.parent)) >= ROOM_TO_RELOAD:
        return ok("run", f"{paths.runtime.parent} has room")
    message = f"{paths.runtime.parent} has only {room / 2**20:.1f} MiB free; once it is full, no exec hook can run"
    return warning("run", message, f"see what fills it with `du -xsh {paths.runtime.parent}/*`")


def _journal() -> Finding:
    if journal_is_persistent():
        return ok("journal", "persistent")
    fix = "set Storage=persistent in journald.conf, then systemctl restart systemd-journald && journalctl --flush"
    return warning("journal", "volatile, so only the report outlives a shutdown", fix)
