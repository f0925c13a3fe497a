"""These operator's commands run outside a shutdown: the gates before a reboot, and the notifications."""

from collections.abc import Awaitable, Mapping, Sequence

from k3s_shutdownd.core.config import Hook
from k3s_shutdownd.core.errors import HookError
from k3s_shutdownd.core.report import Report
from k3s_shutdownd.core.text import printable
from k3s_shutdownd.host.journal import log
from k3s_shutdownd.host.waiting import within
from k3s_shutdownd.node.interfaces import Hooks


async def closed_gate(runner: Hooks, hooks: Sequence[Hook], environment: Mapping[str, str]) -> str | None:
    """Returns the failure of the first hook that doesn't exit with 0."""
    for hook in hooks:
        if failure := await _failure_of(hook, runner.ask(hook.argv, environment)):
            return failure
    return None


async def notify(runner: Hooks, hooks: Sequence[Hook], report: Report, cause: str) -> None:
    environment = {
        "SHUTDOWN_ID": report.id,
        "SHUTDOWN_ACTION": report.action,
        "SHUTDOWN_RESULT": report.result.value,
        "SHUTDOWN_CAUSE": printable(cause),
        "NODE_NAME": report.node,
    }
    for hook in hooks:
        if failure := await _failure_of(hook, runner.run(hook.argv, environment)):
            log.warning(failure.replace("the", "The", 1), shutdown_id=report.id, hook=hook.name)


async def _failure_of(hook: Hook, running: Awaitable[None]) -> str | None:
    try:
        return None if await within(hook.timeout, running) else f"the hook {hook.name} was killed at its timeout"
    except HookError as error:
        return f"the hook {hook.name} {error}"
