"""Records what the systemd of each named suite shows of k3s's units, for the unit tests."""

import sys
from pathlib import Path

from k3s_shutdownd.host.systemd import PROPERTIES
from tests.lab import Lab, image
from tests.lab.k3s import UNIT
from tests.proof import images

SAMPLES = Path(__file__).parents[1] / "unit/data/systemctl-show"
SHOW = f"systemctl show --all --property={','.join(PROPERTIES)}"
# The [Service] section of each k3s-NAME.service. `k3s.service` is the lab's own, and runs.
SERVICES = {
    "equals": "ExecStart=/bin/k3s server --data-dir=/d",
    "global-flag": "ExecStart = -/bin/k3s --debug -d /d server",
    "other-name": "ExecStart=@/bin/k3s name server -d /d",
    "crlf": "ExecStart=/bin/k3s server \\\r\n# -d /old \\\r\n  --token 'it'\\''s' --selinux -d \"/d\"\r\n",
    "words": 'Environment="ARGS=--debug -d /d" B=c\nExecStart=/bin/k3s server $ARGS $UNSET',
    "braces": "Environment=DIR=d\nExecStart=/bin/k3s server --data-dir=/${DIR}",
    "env": "Environment=K3S_DATA_DIR=/d\nExecStart=/usr/bin/env A=b k3s server",
    "shell": "ExecStart=/bin/sh -c 'exec /bin/k3s server -d /d'",
    "script": "ExecStart=/bin/bash -ec 'cd /\\n\\nexec k3s server -d /d'",
    "separate-options": "ExecStart=/bin/bash -e -c 'exec k3s server -d /d'",
    "inline-variable": "ExecStart=/usr/bin/env K3S_DATA_DIR=/d k3s server",
    "two-commands": "ExecStart=/bin/sh -c 'k3s server --data-dir /d; true'",
    "unset": "Environment=K3S_DATA_DIR=/old\nUnsetEnvironment=K3S_DATA_DIR\nExecStart=/bin/k3s server",
    "space-escaped": "ExecStart=/bin/k3s server -d /my\\x20data",
    "mixed": "KillMode=mixed\nExecStart=/bin/k3s server",
    "kill-all": "KillMode=process\nExecStart=/bin/k3s server\nExecStopPost=/bin/k3s-killall.sh",
    "wrapper": "KillMode=process\nExecStart=/bin/start-node",
    "relative": "WorkingDirectory=-/d/e\nExecStart=/bin/k3s server -d ..",
    "token": "ExecStart=/bin/k3s server --token 'a \"b ; flags=c }' --node-label '' -d /d",
    "stray": "ExecStart=/bin/k3s server -d /d server",
    "spaced-program": 'ExecStart="/opt/my bin/k3s" server -d /d',
    "d": "ExecStart=/bin/k3s server -d /old",
    "space": "ExecStart=/bin/k3s server --data-dir '/my data' --debug",
    "space-first": "ExecStart=/bin/k3s '--data-dir=/my data' server",
    "space-shell": 'ExecStart=/bin/sh -c \'exec k3s server --token "a -d /x" -d "/my data"\'',
    "space-variable": 'Environment="DIR=/my data"\nExecStart=/bin/k3s server -d ${DIR}',
    "literal": "Environment=DIR=d\nExecStart=:/bin/k3s server -d /${DIR}",
    "quoting": 'Environment="A=a b" \'B="$`\\\\\' "C=\\t\\n\\x01" D=é E= "F=it\'s"\nExecStart=/bin/k3s agent',
    "unclosed": "ExecStart=/bin/k3s server -d '/d' --token 'unclosed",
    "backup": "ExecStart=/bin/k3s etcd-snapshot save --name server",
    "secrets": "ExecStart=/bin/vault agent",
    "notice": "Type=oneshot\nExecStart=/bin/true\nExecStart=/bin/logger 'k3s server is up'",
}


def capture(suite):
    with Lab() as lab:
        lab.layers[-1] = image.debian(suite) if suite in image.PACKAGES else images.ubuntu(suite)
        node = lab.add("server")
        node.put("/usr/local/bin/k3s", "#!/bin/sh\nsystemd-notify --ready\nexec sleep inf\n", 0o755)
        units = {f"k3s-{name}.service": f"[Service]\n{text}\n" for name, text in SERVICES.items()}
        units["k3s-agent.service"] = UNIT.format(unit="k3s-agent", role="agent", args="")
        units["k3s-d.service.d/a.conf"] = "[Service]\nExecStart=\nExecStart=/bin/k3s server -d /%j\n"
        units["k3s.service.d/a.conf"] = "[Service]\nNotifyAccess=all\n"
        units["rke2-server.service"] = "[Service]\nExecStart=/bin/rke2 server\n"
        for name, text in units.items():
            node.put(f"/etc/systemd/system/{name}", text)
        node.boot()
        node.sh(
            "systemctl start k3s; systemctl mask k3s-masked; ln -s k3s.service /etc/systemd/system/k3s-alias.service"
        )
        node.sh("systemctl daemon-reload; systemctl stop dbus.socket dbus.service")
        output = node.sh(f"cd /etc/systemd/system; {SHOW} k3s*.service k3s-missing.service rke2-server.service")
        file = SAMPLES / f"{node.sh('systemctl --version').split()[1]}.txt"
    file.unlink(missing_ok=True)
    if output not in [other.read_text("utf-8") for other in SAMPLES.glob("*.txt")]:
        file.write_text(output, "utf-8")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        capture(name)
