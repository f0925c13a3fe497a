"""Writes the manual's table of which pods move from the code's. `make manual` runs it."""

import re
from pathlib import Path

from k3s_shutdownd.plan.pod_plan import Action
from k3s_shutdownd.plan.rules import RULES

PAGE = Path(__file__).parents[1] / "docs/pods.md"
TABLE = re.compile(r"(?<=<!-- `make manual` writes this table from plan/rules.py. -->\n)(?:\|.*\n)*")
FATES = {
    Action.STAY: "stays",
    Action.STOP_THEN_REPLACE: "stops, then moves",
    Action.HAND_OVER: "[moves once replaced](#hand-overs)",
    Action.EVICT: "is evicted",
    Action.REPLACE_AT_BOOT: "is evicted, and replaced at boot",
}


def table():
    rows = [("a pod that", "does this"), ("---",) * 2]
    for rule in RULES:
        fate = FATES[rule.action] + (", except under `retire`" if rule.loss else "")
        rows.append((rule.description, fate))
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


if __name__ == "__main__":
    PAGE.write_text(TABLE.sub(lambda _: table(), PAGE.read_text()))
