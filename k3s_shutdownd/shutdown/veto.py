"""What lets `reboot` call its drain off, where a power-off would have to go on."""

import asyncio

from k3s_shutdownd.core.report import CALLED_OFF
from k3s_shutdownd.host.deadline import Deadline
from k3s_shutdownd.host.waiting import forever
from k3s_shutdownd.shutdown.recorder import Recorder


class Veto:
    def __init__(self, deadline: Deadline, recorder: Recorder) -> None:
        self._deadline, self._recorder, self._cast = deadline, recorder, asyncio.Event()

    @property
    def is_held(self) -> bool:
        """A real shutdown that comes in between ends it."""
        return bool(self._deadline.timetable.patience)

    async def cast(self, cause: str) -> None:
        """Returns only if the caller has to go on regardless."""
        if self.is_held:
            self._recorder.remark(CALLED_OFF, cause)
            self._cast.set()
            await forever()

    async def was_cast(self) -> None:
        await self._cast.wait()
