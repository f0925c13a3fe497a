"""The queue for reboots, among nodes that are slow, crash, see stale lists, disagree on the time and are steered."""

import random
from dataclasses import dataclass, replace

import pytest

from k3s_shutdownd.core.messages import CordonRecord, RebootRequest, RebootWait, WaitReason
from k3s_shutdownd.core.nodes import Node, absences
from k3s_shutdownd.core.timeouts import CLAIM_LIFE
from k3s_shutdownd.reboot.lock import RebootQueue

MARKS = CordonRecord("shutdown", "first", cordon=True, label=True)
HELD, RETURNING = RebootWait.of(WaitReason.HOLD, "a backup"), RebootWait.of(WaitReason.RETURN, "db-0 isn't ready")
OUT_OF_SERVICE = ("down", "booted", "returning")


@dataclass
class Waiter:
    """Each step is one request to the API, as in `RebootLock`, the cordon and the daemon."""

    queue: RebootQueue
    wish: RebootRequest
    offset: float
    rate: float
    state: str = "waiting"
    claims: int = 0
    sleeps_until: float = 0
    held_until: float = 0
    recovers_at: float = 0

    def step(self, nodes, stale, time):
        name, clock = self.queue.name, self.offset + self.rate * time

        def go(state, **changes):
            self.state, nodes[name] = state, replace(nodes[name], **changes)

        match self.state:
            case "waiting" if time < self.held_until:
                self.queue.step_aside()
                go("waiting", reboot=replace(self.wish, waiting=HELD))
            case "waiting" if not self.queue.obstacle_to_claiming(stale, clock):
                self.claims += 1
                go("claiming", reboot=replace(self.wish, claim=self.claims))
            case "waiting":
                go("waiting", reboot=self.wish)
            case "claiming" if not self.queue.obstacle_to_going(list(nodes.values()), clock):
                go("its turn")
            case "claiming" if self.queue.must_give_way(list(nodes.values()), clock):
                go("waiting", reboot=self.wish)
            case "its turn":
                go("fenced", cordon_record=MARKS, cordoned=True)
            case "fenced" if absences(node for node in nodes.values() if node.name != name):
                go("waiting", cordon_record=None, cordoned=False, reboot=self.wish)
            case "fenced":
                go("down", ready=False)
            case "down":
                go("booted", ready=True, boot_id="second")
            case "booted":
                go("returning", cordon_record=None, cordoned=False)
            case "returning" if time < self.recovers_at:
                go("returning", reboot=replace(nodes[name].reboot, waiting=RETURNING))
            case "returning":
                go("done", reboot=None)


def run_queue(count, seed, crashes, lost=None, steer=lambda *_: None):
    """Returns the waiters, the nodes and the order of their boots, once nothing has moved for a long time."""
    chance, time, moved_at, order = random.Random(seed), 0.0, 0.0, []
    wishes = {f"{n:03}": RebootRequest("first", 1, 1, ticket=n, goes_last=n % 5 == 4) for n in range(count)}
    nodes = {name: Node(name, ready=True, boot_id="first", reboot=wish) for name, wish in wishes.items()}
    clocks = {name: (chance.uniform(-1e6, 1e6), chance.uniform(0.5, 2)) for name in nodes}
    waiters = [Waiter(RebootQueue(name), wish, *clocks[name]) for name, wish in wishes.items()]
    stale = list(nodes.values())
    while (alive := [each for each in waiters if each.state not in ("done", "dead")]) and time < moved_at + 5000:
        time += chance.expovariate(1 / 10)
        stale = list(nodes.values()) if chance.random() < 0.8 else stale
        busy = [each for each in alive if each.state != "waiting"]
        for waiter in chance.sample(chosen := [*busy, *alive[:2], chance.choice(alive)], len(chosen)):
            before, name = waiter.state, waiter.queue.name
            steer(waiter, nodes, chance, time)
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
            order += [name] if (before, waiter.state) == ("down", "booted") else []
            out = [each for each in waiters if each.state in OUT_OF_SERVICE and not nodes[each.queue.name].maintenance]
            assert len(out) <= 1
    return waiters, nodes, order


@pytest.mark.parametrize(("count", "seed", "crashes"), [(200, 0, 0.002), *((6, seed, 0.02) for seed in range(60))])
def test_one_at_a_time_and_every_live_waiter_gets_its_turn(count, seed, crashes):
    waiters, nodes, _ = run_queue(count, seed, crashes)
    assert {each.state for each in waiters} <= {"done", "dead"}
    assert [nodes[each.queue.name].boot_id == "second" for each in waiters] == [w.state == "done" for w in waiters]
    assert count < 200 or 0 < sum(each.state == "dead" for each in waiters) < 50


@pytest.mark.parametrize("seed", range(5))
def test_a_node_that_never_comes_back_stops_the_queue_and_is_named(seed):
    waiters, nodes, _ = run_queue(8, seed, crashes=0, lost="002")
    left = [each for each in waiters if each.state == "waiting"]
    obstacles = {each.queue.obstacle_to_claiming(list(nodes.values()), 1e9) for each in left}
    assert obstacles == {"002 is draining"}


@pytest.mark.parametrize("seed", range(5))
def test_a_pod_that_never_recovers_stops_the_queue_and_is_named(seed):
    def break_a_pod(waiter, *_):
        waiter.recovers_at = float("inf") if waiter.queue.name == "002" else 0

    waiters, nodes, order = run_queue(8, seed, crashes=0, steer=break_a_pod)
    left = [each for each in waiters if each.state == "waiting"]
    obstacles = {each.queue.obstacle_to_claiming(list(nodes.values()), 1e9) for each in left}
    assert order[-1] == "002" and obstacles == {"002 is still recovering: db-0 isn't ready"}


@pytest.mark.parametrize("seed", range(60))
def test_every_waiter_that_can_go_does_whatever_the_operator_does(seed):
    held_for_good, lost, cancelled = "001", "003", set()

    def steer(waiter, nodes, chance, time):
        name, state, roll = waiter.queue.name, waiter.state, chance.random()
        if name == held_for_good:
            waiter.held_until = float("inf")
        elif (name, state) == (lost, "down") and roll < 0.1:
            nodes[name] = replace(nodes[name], maintenance="a new disk")
        elif state == "waiting" and roll < 0.01:
            waiter.held_until = time + chance.uniform(0, 600)
        elif state in ("waiting", "claiming", "its turn", "fenced") and roll < 0.015:
            waiter.state = "dead"
            nodes[name] = replace(nodes[name], reboot=None, cordon_record=None, cordoned=False)
            cancelled.add(name)
        elif state == "booted":  # Some pods are slow, and some never recover.
            waiter.recovers_at = chance.choice([0, time + 10 * CLAIM_LIFE, float("inf")])
        elif state == "returning" and roll < 0.02:
            waiter.recovers_at = 0  # The operator has mended the pod, or cancelled the wait.

    _, nodes, order = run_queue(8, seed, crashes=0, lost=lost, steer=steer)
    assert sorted(order) == sorted(nodes.keys() - cancelled - {held_for_good, lost})


def first_to_go(*nodes):
    queues = {node.name: RebootQueue(node.name) for node in nodes if node.reboot and node.reboot.awaits_only_its_turn}
    goes = (name for time in range(600) for name, each in queues.items() if not each.obstacle_to_claiming(nodes, time))
    return next(goes)


def waiting(name, ticket, cause=None, goes_last=False, **fields):
    request = RebootRequest("", 1, 1, ticket=ticket, waiting=cause, goes_last=goes_last)
    return Node(name, ready=True, reboot=request, **fields)


def test_the_longest_waiter_goes_first_and_servers_after_agents():
    assert first_to_go(waiting("a", 3), waiting("b", 2), waiting("server", 1, is_server=True)) == "b"
    assert first_to_go(waiting("a", 3), waiting("b", 2, HELD)) == "a"
    assert first_to_go(waiting("a", 3, HELD), waiting("server", 4, is_server=True)) == "server"
    assert RebootQueue("c").next_ticket([waiting("a", 3), waiting("b", 2), Node("c")]) == 4


def test_a_node_that_goes_last_follows_every_other_that_can_go():
    last, server = waiting("a", 1, goes_last=True), waiting("server", 2, is_server=True)
    assert first_to_go(last, server) == "server"
    assert first_to_go(last, waiting("b", 3, HELD)) == "a"
    assert first_to_go(last, waiting("b", 3, goes_last=True), waiting("server", 0, None, True, is_server=True)) == "a"


def test_a_server_gives_the_agents_time_to_join_only_as_it_begins():
    queue, request = RebootQueue("server"), RebootRequest("first", 1, 1)
    server, agent = Node("server", ready=True, is_server=True, reboot=request), Node("agent", ready=True)
    assert queue.obstacle_to_claiming([server, agent], 0) == "other nodes may join the queue, and would go first"
    assert queue.obstacle_to_claiming([server, replace(agent, ready=False)], 3) == "agent is down"
    assert queue.obstacle_to_claiming([server, agent], 60) is None
