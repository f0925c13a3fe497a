"""Takes the samples in tests/unit/data/released from the released package, on a lab node."""

import json
import sys

from tests.e2e.conftest import server_and_agent
from tests.e2e.product import come_back
from tests.e2e.releases import RUN, frozen_midway, install_afresh, released_package, tour
from tests.lab import preflight
from tests.released import SAMPLES, commands

PRINTED = ("check", "plan", "status", "drain", "report", "report-list", "report-observed", "commands")


def compact(text):
    """One line for each key, and for each item of a list."""

    def value(thing):
        if isinstance(thing, list) and thing:
            return "[\n" + ",\n".join(f"  {json.dumps(item)}" for item in thing) + "\n ]"
        return json.dumps(thing)

    return "{\n" + ",\n".join(f" {json.dumps(key)}: {value(each)}" for key, each in json.loads(text).items()) + "\n}\n"


def main():
    if lacks := preflight.missing():
        sys.exit(" ".join(lacks))
    lab, _ = server_and_agent()
    with lab:
        agent, package = lab.nodes["agent"], released_package(lab.suite)
        lab.start()
        install_afresh(agent, package)
        with frozen_midway(lab, agent):
            seen = {"progress-midway.jsonl": agent.read(f"{RUN}/progress.jsonl")}
            agent.sh("systemctl kill --kill-who=main -s CONT k3s-shutdownd")
        lab.clear()
        come_back(lab)
        lab.clear()
        install_afresh(agent, package)
        seen["commands.json"] = json.dumps(commands(lambda command: agent.sh(f"k3s-shutdownd {command} --help")))
        seen |= tour(lab, agent)
    for name, text in seen.items():
        (SAMPLES / name).write_text(compact(text) if name.removesuffix(".json") in PRINTED else text)


if __name__ == "__main__":
    main()
