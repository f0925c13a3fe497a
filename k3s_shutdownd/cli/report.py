"""`report`."""

import argparse
from collections.abc import Sequence

from k3s_shutdownd.cli.output import (
    Cell,
    Style,
    Styled,
    local_time,
    print_json,
    say,
    styled_outcome,
    styled_result,
    table,
)
from k3s_shutdownd.model.errors import Error, StoreError
from k3s_shutdownd.model.pods import Json
from k3s_shutdownd.model.report import Report, Topic
from k3s_shutdownd.store.paths import Paths
from k3s_shutdownd.store.reports import Reports


def report(arguments: argparse.Namespace, paths: Paths) -> int:
    reports = Reports(paths)
    if arguments.list:
        _list(reports, as_json=arguments.json)
        return 0
    files, number = reports.files(), arguments.number or 1
    if number > len(files):
        raise Error(f"the history goes back only to number {len(files)}" if files else "no shutdown is on record yet")
    found = reports.read(files[number - 1])
    if arguments.json:
        print_json("Report", found.to_json())
    else:
        _show(found)
    return 0


def _show(shown: Report) -> None:
    table(
        (),
        [
            ("Shutdown:", shown.id),
            (
                "Trigger:",
                f"{shown.action} of {shown.node} through {shown.trigger.value}, at {local_time(shown.started_at)}",
            ),
            ("Result:", styled_result(shown.result)),
            ("Took:", f"{shown.duration:.1f} s of {shown.deadline:.0f} s"),
        ],
    )
    for topic in Topic:
        if entries := shown.about(topic):
            say()
            table(
                ("START", "TOOK", topic.value.upper(), "OUTCOME", "DETAIL"),
                [
                    (
                        f"{max(0, entry.at - (entry.duration or 0)):.2f}s",
                        "-" if entry.duration is None else f"{entry.duration:.2f}s",
                        entry.subject,
                        styled_outcome(entry.outcome),
                        entry.detail,
                    )
                    for entry in entries
                ],
            )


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
