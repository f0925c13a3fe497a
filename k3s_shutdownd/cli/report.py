"""`report`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from k3s_shutdownd.cli.output import (
    Cell,
    Style,
    Styled,
    local_time,
    print_json,
    say,
    styled_result,
    table,
)
from k3s_shutdownd.cli.report_layout import show_every_entry, show_report
from k3s_shutdownd.model.errors import Error, StoreError
from k3s_shutdownd.model.pods import Json
from k3s_shutdownd.model.report import Report, Result
from k3s_shutdownd.store.paths import Paths
from k3s_shutdownd.store.reports import Reports, id_of


def report(arguments: argparse.Namespace, paths: Paths) -> int:
    reports = Reports(paths)
    if arguments.list:
        _list(reports, as_json=arguments.json)
        return _verdict(reports.latest()) if arguments.check else 0
    found = reports.read(_choose(reports.files(), arguments.which or 1))
    if arguments.json:
        print_json("Report", found.to_json())
    else:
        (show_every_entry if arguments.all else show_report)(found)
    return _verdict(found) if arguments.check else 0


def _verdict(found: Report | None) -> int:
    return 0 if found and found.result is Result.CLEAN else 1


def _choose(files: Sequence[Path], which: int | str) -> Path:
    if not files:
        raise Error("no shutdown is on record yet")
    if isinstance(which, int):
        if which > len(files):
            raise Error(f"the history goes back only to number {len(files)}")
        return files[which - 1]
    matches = [file for file in files if id_of(file).startswith(which)]
    if len(matches) != 1:
        raise Error(f"{'several ids' if matches else 'none of the ids'} on this node begin with {which}; see --list")
    return matches[0]


def _list(reports: Reports, *, as_json: bool) -> None:
    items: list[Json] = []
    rows: list[Sequence[Cell]] = []
    for number, file in enumerate(reports.files(), 1):
        try:
            each = reports.read(file)
        except StoreError as error:
            items.append({"number": number, "error": str(error)})
            rows.append((str(number), "-", "-", Styled("unreadable", Style.BAD), "-", str(file)))
        else:
            items.append({"number": number, **each.heading()})
            when = local_time(each.started_at)
            rows.append((str(number), when, each.action, styled_result(each.result), f"{each.duration:.1f}s", each.id))
    if as_json:
        print_json("ReportList", {"items": items})
    elif rows:
        table(("N", "STARTED", "ACTION", "RESULT", "TOOK", "ID"), rows)
    else:
        say("No shutdown is on record yet.")
