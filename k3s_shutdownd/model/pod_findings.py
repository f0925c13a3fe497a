"""Pods that won't come through a reboot, however gently they stop."""

from collections.abc import Iterable

from k3s_shutdownd.model.findings import Finding, warning
from k3s_shutdownd.model.pods import Pod

_LET_IT_FINISH = "wait for it, or set jobCompletionTimeout"


def examine_pods(running: Iterable[Pod], last_tries: Iterable[Pod]) -> list[Finding]:
    bare = (pod for pod in running if pod.uses_devices and pod.controller is None and not pod.static)
    return [
        *(
            warning("jobs", f"{pod.workload} has no retry left, so an interruption fails it", _LET_IT_FINISH)
            for pod in last_tries
        ),
        *(
            warning("devices", f"{pod} fails for good if its device's plugin is late at boot", "give it a controller")
            for pod in bare
        ),
    ]
