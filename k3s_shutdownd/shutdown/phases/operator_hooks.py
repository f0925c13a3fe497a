"""The operator's own commands, before and after the drain."""

import asyncio
from collections.abc import Sequence

from k3s_shutdownd.host.waiting import now, within
from k3s_shutdownd.model.config import Hook
from k3s_shutdownd.model.errors import HookError
from k3s_shutdownd.model.report import Outcome, Topic
from k3s_shutdownd.shutdown.context import Shutdown, Skipped
from k3s_shutdownd.store.checkpoint import Step


async def before_drain(shutdown: Shutdown) -> Skipped:
    if skipped := await _run_all(shutdown, shutdown.config.before_drain):
        return skipped
    await shutdown.take_stock()
    return None


async def after_drain(shutdown: Shutdown) -> Skipped:
    return await _run_all(shutdown, shutdown.config.after_drain)


async def _run_all(shutdown: Shutdown, hooks: Sequence[Hook]) -> Skipped:
    for index, hook in enumerate(hooks):
        await _await_hook(shutdown, hook, f"{shutdown.phase} {index}")
    return None if hooks else "no hook is configured"


async def _await_hook(shutdown: Shutdown, hook: Hook, key: str) -> None:
    running = shutdown.once(Step.OPERATOR_HOOK, key, lambda: _run(shutdown, hook))
    if running and not running.done():
        began = shutdown.checkpoint.time_of(Step.OPERATOR_HOOK, key) or 0
        if not await within(min(began + hook.timeout - now(), 0.9 * shutdown.phase_time_left), asyncio.shield(running)):
            running.cancel()
            shutdown.record(Topic.HOOK, hook.name, Outcome.TIMED_OUT, "it was killed", now() - began)


async def _run(shutdown: Shutdown, hook: Hook) -> None:
    report, began = shutdown.report, now()
    environment = {"SHUTDOWN_ID": report.id, "SHUTDOWN_ACTION": report.action, "NODE_NAME": report.node}
    try:
        await shutdown.machine.hooks.run(hook.argv, environment)
    except HookError as error:
        shutdown.record(Topic.HOOK, hook.name, Outcome.FAILED, str(error), now() - began)
    else:
        shutdown.record(Topic.HOOK, hook.name, Outcome.DONE, "", now() - began)
