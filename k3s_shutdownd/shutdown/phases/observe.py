"""Observe-only mode: the plan goes on the record, and nothing is touched."""

from k3s_shutdownd.model.report import Outcome, Topic
from k3s_shutdownd.shutdown.context import Shutdown, Skipped
from k3s_shutdownd.shutdown.decisions import defer_not_ready, stop_in_place


async def observe(shutdown: Shutdown) -> Skipped:
    await shutdown.take_stock()
    config, pods = shutdown.config, shutdown.stock.running
    for decision in (defer_not_ready(config, pods), await stop_in_place(config, shutdown.machine)):
        if decision.applies:
            shutdown.remark(decision.setting, decision.reason)
    for number, tier in enumerate(shutdown.plan(pods), 1):
        for stop in tier.stops:
            detail = f"tier {number}, {tier.pod_class.value} ({stop.verdict.reason}), grace {stop.grace} s"
            shutdown.record(Topic.POD, str(stop.pod), Outcome.PLANNED, detail)
    return None
