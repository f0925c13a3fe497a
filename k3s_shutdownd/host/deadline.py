"""Deadlines are values that nest. Shortening the shutdown's moves all that were derived from it, even in mid-wait."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace

from k3s_shutdownd.core.config import Config
from k3s_shutdownd.host.waiting import first_of, now
from k3s_shutdownd.plan.timing import Timetable

Milestone = Callable[[Timetable], float]


@dataclass
class _Shared:
    timetable: Timetable
    configured: Config
    """These are the timetable's own settings, unless that has been stretched."""
    moved: "asyncio.Future[None]" = field(default_factory=asyncio.Future)


@dataclass(frozen=True)
class Deadline:
    _shared: _Shared
    _milestone: Milestone

    @classmethod
    def of(cls, timetable: Timetable) -> "Deadline":
        """Returns the deadline of the shutdown itself."""
        elapsed = max(0.0, now() - timetable.trigger)
        return cls(_Shared(replace(timetable, elapsed=elapsed), timetable.config), Timetable.end)

    @property
    def timetable(self) -> Timetable:
        return self._shared.timetable

    @property
    def at(self) -> float:
        return self._milestone(self.timetable)

    @property
    def left(self) -> float:
        return max(0.0, self.at - now())

    @property
    def has_passed(self) -> bool:
        return math.isclose(self.left, 0, abs_tol=1e-4)  # A timer may fire that much early.

    def until(self, milestone: Milestone) -> "Deadline":
        """It is never later than this one."""
        return Deadline(self._shared, lambda timetable: min(self._milestone(timetable), milestone(timetable)))

    def within(self, seconds: float) -> "Deadline":
        return self.portion(lambda _: seconds)

    def portion(self, share: Callable[[float], float]) -> "Deadline":
        """Returns a part of the time that is left from now."""
        began = now()
        return self.until(lambda timetable: began + share(max(0.0, self._milestone(timetable) - began)))

    def moment(self) -> "Deadline":
        return self.within(self.timetable.moment)

    def extended(self, seconds: float) -> "Deadline":
        return Deadline(self._shared, lambda timetable: self._milestone(timetable) + seconds)

    def shorten(self, to: float) -> None:
        """A time that had yet to begin to count does so now, as it is configured."""
        timetable = self.timetable
        if timetable.trigger > now():
            limit = min(timetable.limit, to - now())
            self._redraw(replace(timetable, config=self._shared.configured, trigger=now(), limit=limit))
        elif to - timetable.trigger < min(timetable.limit, timetable.config.total_seconds):
            self._redraw(replace(timetable, limit=to - timetable.trigger, elapsed=now() - timetable.trigger))

    def stretch(self, config: Config) -> None:
        """Moves the deadline out to the periods of these settings."""
        self._redraw(replace(self.timetable, config=config))

    def begin_anew(self) -> None:
        self._redraw(replace(self.timetable, trigger=now(), elapsed=0))

    def provide_for(self, pods: int, inventory_took: float, *, is_starved: bool) -> None:
        """The timetable goes by the worst that has been seen."""
        old = self.timetable
        new = replace(
            old,
            pods=max(pods, old.pods),
            slowest_inventory=max(int(inventory_took), old.slowest_inventory),
            is_starved=is_starved or old.is_starved,
        )
        if new != old:
            self._redraw(new)

    async def reached(self) -> None:
        while not self.has_passed:
            await asyncio.wait([self._shared.moved], timeout=self.left)

    async def first_of(self, *awaitables: Awaitable[object]) -> int | None:
        """Returns the index of the one that ends first, or None when time is up. It cancels the others."""
        index = await first_of(*awaitables, self.reached())
        return None if index == len(awaitables) else index

    async def allows(self, awaitable: Awaitable[object]) -> bool:
        """Returns whether the work ended in time."""
        return await self.first_of(awaitable) is not None

    def _redraw(self, timetable: Timetable) -> None:
        self._shared.moved.set_result(None)
        self._shared.timetable, self._shared.moved = timetable, asyncio.Future()
