"""What may be wrong in one cycle of the soak. Each fault adds to the cycle, so any two can be combined."""

import contextlib
from dataclasses import dataclass, field
from signal import SIGKILL, SIGSTOP

from tests.e2e import scenes
from tests.e2e.product import AS_THE_TIMER_DOES, wait_protected
from tests.lab.webhook import hang_deletions
from tests.lab.workloads import pod_spec, workload

REBOOT = "`reboot`, as the timer runs it"


@dataclass
class Cycle:
    extra_pods: list = field(default_factory=list)
    before: list = field(default_factory=list)
    """Each takes the node, and may return a context that lasts until it is off."""
    midway: list = field(default_factory=list)
    command: str | None = "systemctl poweroff"
    daemon_signal: int = 0
    is_cut: bool = False
    may_lose_hooks: bool = False

    def apply(self, steps, node, stack):
        for step in steps:
            stack.enter_context(step(node) or contextlib.nullcontext())


def _restart_bus(node):
    node.sh("systemctl restart dbus; systemctl restart systemd-logind")
    wait_protected(node)


def _hide_k3s_behind_a_script(node):
    """It goes on running as it was started."""
    node.put(f"/run/systemd/system/{node.unit}.service.d/script.conf", "[Service]\nExecStart=\nExecStart=/bin/false\n")
    node.sh("systemctl daemon-reload; systemctl restart k3s-shutdownd")
    wait_protected(node)


def _api_fault(dice):
    return dice.choice(list(scenes.API_FAULTS.values()))


def _with_killing_unit(cycle, dice):
    line = dice.choice(scenes.KILLING_LINES)
    cycle.before.insert(0, lambda node: scenes.edit_k3s_unit(node, line))


def _kill_daemon(cycle, _dice):
    cycle.daemon_signal, cycle.may_lose_hooks = cycle.daemon_signal or SIGKILL, True


def _cut_power(cycle, _dice):
    cycle.daemon_signal, cycle.is_cut = SIGSTOP, True  # Stopping the daemon makes the cut land where it is aimed.


def _pull_plug(cycle, _dice):
    cycle.command, cycle.is_cut = None, True


def _skip_logind(cycle, _dice):
    cycle.command = cycle.command and "systemctl start --no-block poweroff.target"


def _reboot_in_turn(cycle, _dice):
    cycle.command = AS_THE_TIMER_DOES


def _fill_run(cycle, _dice):
    cycle.before.append(scenes.fill_run)
    cycle.may_lose_hooks = True


def _add_deaf_pod(cycle, dice):
    cycle.extra_pods.append(workload(dice.choice(("Pod", "Deployment")), "deaf", pod_spec(grace=2, ignore=True)))


FAULTS = {
    "a pod ignores its signal": _add_deaf_pod,
    "a Job is interrupted": lambda cycle, _: cycle.extra_pods.append(workload("Job", "job", pod_spec(0.1))),
    "D-Bus and logind restarted": lambda cycle, _: cycle.before.append(_restart_bus),
    "k3s is started by a script": lambda cycle, _: cycle.before.append(_hide_k3s_behind_a_script),
    "k3s's unit would kill the pods": _with_killing_unit,
    "k3s stopped or crashing": lambda cycle, dice: cycle.before.append(
        dice.choice((scenes.stop_k3s, scenes.crash_loop_k3s))
    ),
    "a dead webhook guards deletions": lambda cycle, _: cycle.before.append(lambda node: hang_deletions(node.lab, 1)),
    "API fails from the start": lambda cycle, dice: cycle.before.append(_api_fault(dice)),
    "API fails midway": lambda cycle, dice: cycle.midway.append(_api_fault(dice)),
    REBOOT: _reboot_in_turn,
    "logind skipped": _skip_logind,
    "daemon killed": _kill_daemon,
    "power cut midway": _cut_power,
    "power cut with no shutdown": _pull_plug,
    "/run is full": _fill_run,
}
"""In the order in which they are applied."""

# In each, one would end the pods before the shutdown, or keep the other from happening.
EXCLUSIVE = (
    {"k3s's unit would kill the pods", "k3s stopped or crashing"},
    {"API fails from the start", "API fails midway"},
    {"logind skipped", "daemon killed", "power cut midway", "power cut with no shutdown"},
)
# With any other fault, `reboot` rightly waits or gives up.
BESIDE_REBOOT = {"a pod ignores its signal", "D-Bus and logind restarted", "k3s's unit would kill the pods"}


def can_combine(pair):
    if REBOOT in pair:
        return pair - {REBOOT} <= BESIDE_REBOOT
    return not any(pair <= each for each in EXCLUSIVE)
