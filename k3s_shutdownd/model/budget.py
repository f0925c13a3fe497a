"""How much time a shutdown has."""

import math
from dataclasses import dataclass

from k3s_shutdownd.model.config import Config

_MARGIN = 1.0
_LARGEST_CLEANUP_SHARE = 0.4


@dataclass(frozen=True)
class Budget:
    total: float
    """Seconds from the trigger to the deadline."""
    pods: float

    @property
    def cleanup(self) -> float:
        return self.total - self.pods


def budget_for(config: Config, limit: float = math.inf) -> Budget:
    """Fits the configured times into `limit`, less a margin for releasing the lock."""
    allowed = max(0.0, min(config.total_seconds, limit))
    # Clean-up doesn't get cheaper when time is short, so it shrinks later than the pods' time does.
    share = max(_LARGEST_CLEANUP_SHARE, config.cleanup_grace_period / config.total_seconds)
    cleanup = min(config.cleanup_grace_period, allowed * share)
    return Budget(total=allowed - min(_MARGIN, allowed / 10), pods=min(config.pod_seconds, allowed - cleanup))
