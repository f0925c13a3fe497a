"""The queue for reboots, among nodes that are slow, crash, see stale lists and disagree on the time."""

import random
from dataclasses import dataclass, replace

import pytest

from k3s_shutdownd.core.messages import CordonRecord, RebootRequest
from k3s_shutdownd.core.nodes import Node, absences
from k3s_shutdownd.core.timeouts import CLAIM_LIFE
from k3s_shutdownd.reboot.lock import RebootQueue

WISH = RebootRequest("first", 1, 1)
MARKS = CordonRecord("shutdown", "first", cordon=True, label=True)


@dataclass
class Waiter:
    """Each step is one request to the API, as in `RebootLock` and the fence."""

    queue: RebootQueue
    offset: float
    rate: float
    state: str = "waiting"
    claims: int = 0
    sleeps_until: float = 0

    def step(self, nodes, stale, time):
        name, clock = self.queue.name, self.offset + self.rate * time

        def go(state, **changes):
            self.state, nodes[name] = state, replace(nodes[name], **changes)

        match self.state:
            case "waiting" if not self.queue.obstacle_to_claiming(stale, clock):
                self.claims += 1
                go("claiming", reboot=replace(WISH, claim=self.claims))
            case "claiming" if not self.queue.obstacle_to_going(list(nodes.values()), clock):
                go("its turn")
            case "claiming" if self.queue.must_give_way(list(nodes.values()), clock):
                go("waiting", reboot=WISH)
            case "its turn":
                go("fenced", cordon_record=MARKS, cordoned=True)
            case "fenced" if absences(node for node in nodes.values() if node.name != name):
                go("waiting", cordon_record=None, cordoned=False, reboot=WISH)
            case "fenced":
                go("down", ready=False)
            case "down":
                go("booted", ready=True, boot_id="second")
            case "booted":
                go("done", cordon_record=None, cordoned=False, reboot=None)


def run_queue(count, seed, crashes, lost=None):
    """Returns the waiters and the nodes once nothing has moved for a long time."""
    chance, time, moved_at = random.Random(seed), 0.0, 0.0
    nodes = {name: Node(name, ready=True, boot_id="first", reboot=WISH) for name in map("{:03}".format, range(count))}
    waiters = [Waiter(RebootQueue(name), chance.uniform(-1e6, 1e6), chance.uniform(0.5, 2)) for name in nodes]
    stale = list(nodes.values())
    while (alive := [each for each in waiters if each.state not in ("done", "dead")]) and time < moved_at + 5000:
        time += chance.expovariate(1 / 10)
        stale = list(nodes.values()) if chance.random() < 0.8 else stale
        busy = [each for each in alive if each.state != "waiting"]
        for waiter in chance.sample(chosen := [*busy, *alive[:2], chance.choice(alive)], len(chosen)):
            before, name = waiter.state, waiter.queue.name
            if time < waiter.sleeps_until or (before, name) == ("down", lost):
                continue
            if before in ("waiting", "claiming", "its turn") and chance.random() < crashes:
                waiter.state = "dead"  # At times its daemon is there to take its wish away.
                nodes[name] = replace(nodes[name], reboot=chance.choice([None, nodes[name].reboot]))
            elif chance.random() < 0.01:
                waiter.sleeps_until = time + 3 * CLAIM_LIFE
            else:
                waiter.step(nodes, stale, time)
            moved_at = time if waiter.state != before else moved_at
            assert sum(each.state in ("down", "booted") for each in waiters) <= 1
    return waiters, nodes


@pytest.mark.parametrize(("count", "seed", "crashes"), [(500, 0, 0.002), *((6, seed, 0.02) for seed in range(60))])
def test_one_at_a_time_and_every_live_waiter_gets_its_turn(count, seed, crashes):
    waiters, nodes = run_queue(count, seed, crashes)
    assert {each.state for each in waiters} <= {"done", "dead"}
    assert [nodes[each.queue.name].boot_id == "second" for each in waiters] == [w.state == "done" for w in waiters]
    assert count < 500 or 0 < sum(each.state == "dead" for each in waiters) < 50


@pytest.mark.parametrize("seed", range(5))
def test_a_node_that_never_comes_back_stops_the_queue_and_is_named(seed):
    waiters, nodes = run_queue(8, seed, crashes=0, lost="002")
    left = [each for each in waiters if each.state == "waiting"]
    obstacles = {each.queue.obstacle_to_claiming(list(nodes.values()), 1e9) for each in left}
    assert obstacles == {"002 is down or going down"}
