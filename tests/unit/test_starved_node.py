"""On a node that is starved of processor time, the daemon mustn't spend what there is on itself."""

import asyncio
from unittest.mock import Mock

import pytest

import k3s_shutdownd.daemon.service  # noqa: F401 - it declares every schema that a shutdown uses
from k3s_shutdownd.core import schema
from k3s_shutdownd.host.waiting import every, now
from tests.unit.samples import report_numbered
from tests.unit.virtual_time import in_virtual_time


@pytest.mark.parametrize(("round_takes", "pause"), [(0, 0.5), (0.02, 0.5), (0.1, 2), (3, 5)])
@in_virtual_time
async def test_a_poll_pauses_for_longer_when_its_rounds_are_slow(round_takes, pause):
    rounds = every(0.5)
    await anext(rounds)
    await asyncio.sleep(round_takes)
    ended = now()
    await anext(rounds)
    assert now() - ended == pytest.approx(pause)
    await rounds.aclose()


def test_no_code_is_generated_once_the_schemas_are_prepared(monkeypatch):
    schema.prepare_schemas()
    schema._converter._unstructure_func.clear_cache()  # cattrs does so at each new kind of collection.
    monkeypatch.setattr(schema, "make_dict_unstructure_fn", generator := Mock())
    assert report_numbered(1).to_json()["action"] == "reboot"
    generator.assert_not_called()
