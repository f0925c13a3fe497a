"""Which programs use the processor during a shutdown. Most live for milliseconds, so it takes perf to see them."""

import contextlib
import re
import subprocess
from collections import Counter

from tests.lab.system import run

HERTZ = 499
CONSUMERS = {
    "daemon": "agent k3s-shutdownd",
    "kubelet": "agent kubelet",
    "containerd": "agent containerd",
    "runc and shims": "agent (runc.*|containerd-shim)",
    "rest of the agent": "agent .*",
    "control plane": "server (kube-.*|etcd)",
    "rest of the server": "server .*",
}


@contextlib.contextmanager
def recording(file):
    options = ["--quiet", "--all-cpus", "--all-cgroups", "--no-buildid-cache", "-e", "cpu-clock", "-F", str(HERTZ)]
    argv = ["perf", "record", *options, "-o", file, "--", "sh", "-c", "echo; exec cat"]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as perf:
        assert perf.stdout.readline(), "perf can't record"
        yield


def seconds_by_consumer(file):
    report = run("perf", "report", "-i", file, "--stdio", "-q", "-t", "|", "-F", "sample,cgroup,comm", "-w", "9,400,20")
    used = Counter(dict.fromkeys(CONSUMERS, 0))
    for samples, node, program in re.findall(r"^ *(\d+) *\|.*?/node-(agent|server)\b.*\|(.*?) *$", report, re.M):
        name = next(name for name, pattern in CONSUMERS.items() if re.fullmatch(pattern, f"{node} {program.strip()}"))
        used[name] += int(samples) / HERTZ
    return used
