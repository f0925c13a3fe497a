"""These things must hold on this node before `reboot` may drain it."""

import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from k3s_shutdownd.config.files import Loaded
from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.config import Config
from k3s_shutdownd.core.errors import NotAFailureError
from k3s_shutdownd.core.messages import RebootWait, WaitReason
from k3s_shutdownd.host.logind import Lock
from k3s_shutdownd.host.waiting import in_thread, now
from k3s_shutdownd.node.hooks import closed_gate
from k3s_shutdownd.node.interfaces import Hooks, Systemd
from k3s_shutdownd.node.view import LiveView
from k3s_shutdownd.plan.findings import Finding, Level
from k3s_shutdownd.store.checkpoint import Checkpoint
from k3s_shutdownd.store.paths import Paths
from k3s_shutdownd.store.run_files import API_OUTAGE


class NoRebootRequiredError(NotAFailureError):
    """Under `--if-required`, no reboot is required any more by the time that the node's turn has come."""


@dataclass
class Gates:
    paths: Paths
    view: LiveView
    systemd: Systemd
    hooks: Hooks
    load_config: Callable[[], Awaitable[Loaded]]
    examine: Callable[[Loaded], Awaitable[list[Finding]]]
    """It examines the node as `check` does."""
    shutdown_inhibitors: Callable[[], Awaitable[list[Lock]]]
    is_required: Callable[[], bool] = lambda: True
    """It may block."""
    goes_last: bool = False
    _closed: RebootWait | None = None
    _closed_at: float = -math.inf

    def why_held(self) -> RebootWait | None:
        node, pods = self.view.node, (pod for pod in self.view.pods.items.values() if not pod.finished)
        holds = [*([("this node", node.hold)] if node else []), *((str(pod), pod.hold) for pod in pods)]
        if held := sorted(f"{who} has a hold: {reason}" for who, reason in holds if reason):
            return RebootWait.of(WaitReason.HOLD, held[0])
        # An ingress controller that hasn't caught up would go on routing to the pods that we move.
        outage = API_OUTAGE.read(self.paths)
        if outage and now() < outage.settled_at and self.view.other_nodes:
            return RebootWait.of(
                WaitReason.API, "the API has only just come back, and its clients may not be watching yet"
            )
        return None

    async def why_unsafe(self) -> RebootWait | None:
        loaded = await self.load_config()
        findings = await self.examine(loaded)
        if obstacle := await self._failed_check(findings, loaded) or self._go_to_the_back(findings):
            return obstacle
        if obstacle := await self._closed_gate(loaded.config):
            return obstacle
        if not await in_thread(self.is_required):
            raise NoRebootRequiredError("no reboot is required any more")
        return self.why_held()  # All that has taken time.

    async def who_blocks(self) -> str | None:
        """systemd before 257 lets root reboot regardless."""
        if await self.is_going_down():
            return None
        blocks = [lock for lock in await self.shutdown_inhibitors() if lock.mode != "delay"]
        return f"{blocks[0].who} blocks shutdowns (pid {blocks[0].pid})" if blocks else None

    async def is_going_down(self) -> bool:
        """A shutdown that has come meanwhile tells a drain to hurry."""
        return Checkpoint(self.paths).is_hurried() or await self.systemd.is_stopping()

    async def _failed_check(self, findings: Sequence[Finding], loaded: Loaded) -> RebootWait | None:
        for finding in findings:
            # With observeOnly, a reboot that drains nothing is what was asked for.
            is_intended = finding.check == "config" and not loaded.problem
            if finding.holds_reboot or (finding.level is Level.ERROR and not is_intended):
                return RebootWait.of(WaitReason.CHECK, finding.message)
        blocker = await self.who_blocks()
        return RebootWait.of(WaitReason.CHECK, blocker) if blocker else None

    def _go_to_the_back(self, findings: Sequence[Finding]) -> RebootWait | None:
        """A node does so only once, so that all get their turn even if each has a reason."""
        reason = next((finding.message for finding in findings if finding.goes_last), None)
        if reason is None or self.goes_last:
            return None
        self.goes_last = True
        return RebootWait.of(WaitReason.QUEUE, reason)

    async def _closed_gate(self, config: Config) -> RebootWait | None:
        """A gate that has said no isn't asked again at once. A yes is never remembered."""
        if self._closed is None or now() >= self._closed_at + timeouts.CALL:
            environment = {"SHUTDOWN_ACTION": "reboot", "NODE_NAME": self.view.node.name if self.view.node else ""}
            answer = await closed_gate(self.hooks, config.before_reboot, environment)
            self._closed, self._closed_at = RebootWait.of(WaitReason.GATE, answer) if answer else None, now()
        return self._closed
