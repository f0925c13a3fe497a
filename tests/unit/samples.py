"""Reports and names that several tests use."""

import io

from k3s_shutdownd.core.report import Entry, Report, Result, Trigger

HOSTILE = 'x\nPRIORITY=0\n\x1b]0;title\x07\x9b31m\u202e\udcff"} 1\nforged 1'


def report_numbered(number: int, *entries: Entry, trigger: Trigger = Trigger.LOGIND) -> Report:
    return Report(f"{number:032x}", "edge", "boot", trigger, "reboot", 1e9, 149, Result.CLEAN, list(entries))


class Terminal(io.StringIO):
    def isatty(self) -> bool:
        return True
