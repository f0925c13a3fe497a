"""This module divides a shutdown's time. No other module holds a share or a fraction of it.

The local path is funded first: stopping k3s, starting containerd, a hook and a signal for every pod, and unmounting.
The API, PDBs and the operator's hooks get what is left.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.config import Config


@dataclass(frozen=True)
class Timetable:
    """A timetable has the moments by which each part must have ended, latest first.

    Each can begin sooner, and time passes on. Every look at a deadline asks for these, so their parts are cached.
    """

    config: Config
    limit: float = math.inf
    """logind, or whoever is in a hurry, allows this many seconds after the trigger."""
    trigger: float = 0
    """The time begins to count at this moment. All that is done before then has time to spare."""
    elapsed: float = 0
    """The limit became known this long after the trigger. Only the time after that is divided."""
    pods: int = 0
    slowest_inventory: int = 0
    """It took this many whole seconds, which shows how slow the node is."""
    is_starved: bool = False
    """A slow inventory was due to the node itself, and not only to a runtime that stalled."""

    @cached_property
    def total(self) -> float:
        """Returns the seconds from the trigger to the deadline, which leaves a margin for releasing the lock."""
        return self._allowed - min(1.0, self._allowed / 10)

    def end(self) -> float:
        return self.trigger + self.total

    def phases_end(self) -> float:
        return self.end() - min(1.0 + self.node_lag, self._span / 20)

    def finalize_end(self) -> float:
        return self.phases_end() - self.moment / 10

    def hooks_end(self) -> float:
        return self.phases_end() - self._set_aside(least=0.5, share=0.05)

    def sweep_end(self) -> float:
        return self.hooks_end() - (self._set_aside(least=0, share=0.2) if self.config.after_drain else 0)

    def infrastructure_end(self) -> float:
        return self.sweep_end() - self._set_aside(least=1 + 0.02 * self.pods, share=0.2)

    def pods_end(self) -> float:
        """Returns the pods' deadline. Stopping k3s falls into their time, but isn't paid from it."""
        configured = max(self.trigger + self.config.pod_seconds, self._now) + self._k3s_wants
        return min(self._unmounting_begins, configured)

    def pods_end_with_k3s(self) -> float:
        """Returns what the pods can count on while k3s has yet to be stopped."""
        return self.pods_end() - min(self._k3s_wants, max(0.0, self.pods_end() - self._now) / 3)

    def api_end(self) -> float:
        """Returns when k3s must be told to stop. However short the time, the cordon gets a chance before that."""
        hooks_and_signals = 2 + 0.1 * self.pods + (4 * self.node_lag if self.is_starved else 0)
        return max(self.pods_end_with_k3s() - hooks_and_signals, self._now + min(2.0, self._span / 8))

    def facts_end(self) -> float:
        """The plan does without what this machine hasn't told by then."""
        return self.api_end() + self.moment

    def backstop(self, due: float) -> float:
        """A phase that should have ended by itself is cut off at this moment."""
        return min(due + 2 * self.moment, self.phases_end())

    def last_eviction(self) -> float:
        """After this, k3s would stop before kubelet has run the pod's hook."""
        return self.api_end() - self.kubelet_lag

    def last_hand_over(self) -> float:
        """After this, a pod couldn't leave its Services and still be evicted."""
        return self.last_service_exit() - timeouts.SPREAD

    def last_service_exit(self) -> float:
        return self.last_eviction() - self.moment

    @cached_property
    def kubelet_lag(self) -> float:
        """A busy kubelet may take this long to act on an eviction."""
        return min(3 + 0.2 * self.pods, 25.0)

    @cached_property
    def node_lag(self) -> float:
        """On a node that is starved of processor time, every step takes this much longer."""
        return min(self.slowest_inventory, self._span / 16)

    @cached_property
    def moment(self) -> float:
        """This is the time for a step that takes no time unless something is wrong."""
        return min(1.0, self._span / 30)

    @cached_property
    def window(self) -> float:
        """All pods together have this many seconds."""
        return max(0.0, self.pods_end_with_k3s() - self._now)

    @cached_property
    def reserve(self) -> float:
        """A layer of storage, or a tier that starts late, is sure of this many seconds."""
        return min(timeouts.USUAL_EXIT, max(0.0, self.pods_end() - self._now) / 8)

    def for_the_runtime(self, left: float, spare: float) -> float:
        """Without it there is no hook, and perhaps the wrong signal. So it is worth some of the pods' grace."""
        return min(max(0.0, left - self.node_lag) * 2 / 3, max(spare, timeouts.RUNTIME_START))

    def is_too_slow_for_the_runtime(self, wait: float) -> bool:
        """A containerd that can't be up in time would only take the processor from the pods.

        Stopping k3s and starting containerd take as long as five inventories at least. Hooks are worth a try,
        though, unless an inventory has taken a twentieth of the deadline too.
        """
        return self.is_starved and self.slowest_inventory >= max(self.total / 20, wait / 5)

    def before_the_signal(self, left: float) -> float:
        """Whatever a container's signal waits for, it must still go out before the container is killed."""
        return max(0.0, left - min(timeouts.KUBELET_EXTENSION, left / 2) - self.node_lag)

    def for_a_pre_stop_hook(self, granted: float, asked: float) -> float:
        """Where we cut a grace short, the hook pays first, since a plain reboot would leave the pod time to exit.

        A pod that has its whole grace divides it as it likes.
        """
        if granted >= asked:
            return math.inf
        return granted - min(asked - granted, timeouts.USUAL_EXIT, granted / 3 + self.node_lag)

    def period_kept(self, configured: float) -> float:
        """The periods that were configured by priority shrink alike."""
        return configured * min(1.0, self.window / max(1.0, self.config.pod_seconds))

    @cached_property
    def _allowed(self) -> float:
        return max(0.0, min(self.config.total_seconds, self.limit))

    @cached_property
    def _now(self) -> float:
        return self.trigger + self.elapsed

    @cached_property
    def _span(self) -> float:
        return max(0.0, self.total - self.elapsed)

    @cached_property
    def _cleanup(self) -> float:
        return self.config.cleanup_grace_period * max(0.0, self._allowed - self.elapsed) / self.config.total_seconds

    @cached_property
    def _k3s_wants(self) -> float:
        """It takes this long to stop k3s, and to start containerd alone."""
        return max(3 + 0.05 * self.pods, self._cleanup / 3)

    @cached_property
    def _unmounting_begins(self) -> float:
        return self.infrastructure_end() - self._set_aside(least=0.5, share=0.2)

    def _set_aside(self, least: float, share: float) -> float:
        """Returns a share of `cleanupGracePeriod`.

        Clean-up doesn't get cheaper when time is short, so it has a floor.
        """
        return max(share * min(self._cleanup, self._span), min(least + self.node_lag, self._span / 8))


def fair_share(asked: float, others: Sequence[float], seconds: float) -> float:
    """Returns an equal part. What the modest leave of theirs goes to the rest."""
    asks = sorted([asked, *others])
    for served, ask in enumerate(asks):
        if ask > (part := seconds / (len(asks) - served)):
            return min(asked, part)
        seconds -= ask
    return asked


def for_others(left: float) -> float:
    """Returns the time for one wait on something that the pods can stop without, such as the API or k3s's own exit."""
    return left / 4


def between_pings(waited: float) -> float:
    """On a slow node, asking often would take the processor from the runtime that we are waiting for."""
    return min(max(0.02, waited / 10), 0.5)


def for_other_nodes(left: float) -> float:
    """Storage stays up for this long while the whole cluster goes down."""
    return left * 3 / 4


def slack(left: float, grace: float, asked: float, lag: float = 0) -> float:
    """Returns for how long a pod can wait with its grace whole.

    A grace that is being cut anyway pays with a quarter.
    """
    spare = max(0.0, left - grace - lag)
    return max(spare, for_others(left)) if asked > left else spare


def before_the_next_tier(until_next_tier: float, grace: float) -> float:
    """Returns for how long a pod can wait, and still have its head start."""
    return max(until_next_tier / 2, until_next_tier - min(grace, timeouts.HEAD_START))


def before_a_dependency(until_next_tier: float, grace: float, *, stays_up: bool) -> float:
    """A client's whole grace must lie before its dependency's turn, short of the time to leave its Services.

    If another node serves in the dependency's place by then, the client can afford a quarter in any case.
    """
    least = for_others(until_next_tier)
    return max(until_next_tier - grace, least if stays_up else min(least, timeouts.SPREAD + timeouts.MOMENT))


def for_remote_clients(left: float, until_next_tier: float, grace: float) -> float:
    """As between tiers: a grace that fits is kept whole, unless that leaves the clients no head start."""
    spare = left - grace if left - grace >= timeouts.HEAD_START else left / 2
    return min(spare, before_the_next_tier(until_next_tier, grace))


def for_gathering(left: float) -> float:
    """Gathering the facts may take this much of the cordon's time. The rest is for its own requests."""
    return min(left / 2, timeouts.API_PATIENCE)


def for_a_driver(left: float) -> float:
    """A driver has this long to unpublish and unstage a volume. The rest is for our own unmount."""
    return left / 2


def for_a_slow_mount(left: float) -> float:
    """A slow mount has this long to be unmounted gently. The rest is for forcing it."""
    return left * 0.6


def before_doubting_the_runtime(left: float) -> float:
    """Most hooks and containers have ended by then, so the runtime is seldom asked whether it still answers."""
    return left / 4


def for_the_runtime_to_answer(left: float) -> float:
    """However little time is left, a runtime that is only busy mustn't pass for hung."""
    return min(max(left / 2, timeouts.SETTLE), timeouts.CALL)


def for_a_signal_in_doubt(left: float) -> float:
    """A container has this long to show that it got its signal.

    After that, a second signal is a lesser evil than none.
    """
    return left / 2


def for_an_answer(left: float, until_next_tier: float, lag: float) -> float:
    """The API has this long to answer an eviction."""
    return min(for_others(left), max(until_next_tier / 2, lag))


def for_a_fresh_look(limit: float) -> float:
    """A shutdown may begin with a look at logind and at k3s's files for this long.

    After that, what we knew before will do.
    """
    return min(1.0, limit / 10)


def for_finding_k3s(limit: float) -> float:
    return limit / 2


def for_watches_to_recover(outage: float) -> float:
    """Watches need this long after the API was away for `outage` seconds.

    client-go's pause doubles at each failure, and jitter may double it too.
    """
    return min(6 * outage + timeouts.CALL, timeouts.WATCH_RECOVERY)


def for_a_sign_of_life(left: float) -> float:
    """A command that is draining the node as a power-off begins has this long to give a sign of life.

    It gives four a second.
    """
    return max(timeouts.PAUSE, min(timeouts.SETTLE, left / 10))
