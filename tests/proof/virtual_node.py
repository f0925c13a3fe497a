"""A node with a kernel of its own, in QEMU. It needs no KVM, and is slow."""

import contextlib
import shlex
import shutil
import socket
import subprocess
from pathlib import Path

from tests.e2e.product import STATE
from tests.lab import Node, k3s, run, wait
from tests.lab.network import GATEWAY
from tests.lab.workloads import EVIDENCE

VOLUME_DEVICE = "/dev/vdb"
SHELL_PORT = 7000
KERNEL_OPTIONS = (
    "root=/dev/vda rw console=ttyS0 printk.devkmsg=on net.ifnames=0 mitigations=off fsck.mode=skip"
    " panic=-1"  # A panic reboots at once, which ends QEMU.
)
UNITS = {
    "lab-network.service": """[Unit]
Wants=sys-subsystem-net-devices-eth0.device
After=sys-subsystem-net-devices-eth0.device
Before=network.target network-online.target
[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=modprobe br_netfilter
ExecStart=sh -ec 'ip addr add {ip}/24 dev eth0; ip link set eth0 up; ip route add default via {gateway}'
ExecStop=ip link set eth0 down
""",
    "lab-shell.socket": "[Socket]\nListenStream={port}\nAccept=yes\n",
    "lab-shell@.service": "[Service]\nExecStart=-bash\nStandardInput=socket\n",
}
WANTED = {"multi-user.target": "lab-network.service", "sockets.target": "lab-shell.socket"}


class VirtualNode(Node):
    """Until the first boot, `put` writes to its disk. After a power-off, its reports, evidence and journal are read."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.volume = self.disk.dir / "volume.img"
        self._root, self._console = self.disk.dir / "root.img", self.disk.dir / "console.log"
        run("mke2fs", "-q", "-t", "ext4", self.volume, "64M")
        # The namespace that would have been the node's becomes the cable between QEMU and the lab's switch.
        self.netns.ip(
            *("addr flush dev eth0", "tuntap add tap0 mode tap", "link add cable type bridge"),
            *("link set eth0 master cable", "link set tap0 master cable up", "link set cable up"),
        )

    @property
    def console(self):
        """What the current or the last boot wrote to the serial port."""
        return self._console.read_text(errors="replace")

    def make_disk(self, deb):
        k3s.introduce_servers(self)
        self.put("/root/package.deb", deb.read_bytes())
        self.put("/etc/hostname", f"{self.name}\n")
        # The evidence is timed by the uptime, which here starts anew at each boot.
        self.put("/etc/tmpfiles.d/lab.conf", f"r! {EVIDENCE}/*.log\n")
        for name, text in UNITS.items():
            self.put(f"/etc/systemd/system/{name}", text.format(ip=self.ip, gateway=GATEWAY, port=SHELL_PORT))
        for target, name in WANTED.items():
            self.put(f"/etc/systemd/system/{target}.d/lab.conf", f"[Unit]\nWants={name}\n")
        script = Path(__file__).with_name("make_disk.sh")
        places = (self.disk.dir, ":".join(map(str, self.disk.layers)), self.path("/var/lib/rancher"), self._root)
        run("unshare", "--mount", "--net", "--pid", "--fork", "--kill-child", "bash", script, *places)

    def boot(self):
        """Returns when the shell answers."""
        self._start_qemu()
        if not self.boot_id and "Oops: int3" in self.console:
            # As it boots, the kernel patches its own code, and now and then an emulated processor runs the old code.
            self._start_qemu()
        if not self.boot_id:
            raise RuntimeError(f"{self.name} did not boot: {self.console}")

    def _start_qemu(self):
        self.cut_power()
        system = self.disk.layers[-1]
        argv = [
            # It is killed with its owner, and its tap is in the lab's namespace.
            *("setpriv", "--pdeathsig=KILL", "nsenter", f"--net={self.netns.path}", "qemu-system-x86_64"),
            *("-accel", "tcg", "-smp", "2", "-m", "2G", "-nodefaults", "-no-reboot", "-display", "none"),
            *("-kernel", system / "vmlinuz", "-initrd", system / "initrd.img", "-append", KERNEL_OPTIONS),
            *("-drive", f"file={self._root},format=raw,if=virtio,cache=unsafe"),
            *("-drive", f"file={self.volume},format=raw,if=virtio,cache=unsafe"),
            *("-nic", "tap,ifname=tap0,script=no,downscript=no,model=virtio-net-pci"),
            *("-serial", f"file:{self._console}", "-monitor", "stdio"),
        ]
        self._process = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, bufsize=0)
        self.boot_id = ""
        wait(lambda: not self.is_on or self._ask_boot_id(), 300, f"shell on {self.name}", 1)

    def _ask_boot_id(self):
        with contextlib.suppress(OSError, RuntimeError):
            self.boot_id = self.sh("cat /proc/sys/kernel/random/boot_id").strip()
        return self.boot_id

    def sh(self, script, check=True, timeout=120):
        """Returns stdout and stderr together."""
        if not self.is_on:
            raise RuntimeError(f"{self.name} is not running")
        with self.lab.lan.connect((self.ip, SHELL_PORT), timeout) as shell:
            shell.sendall(f"bash -c {shlex.quote(script)} </dev/null 2>&1; printf '\\n%d' $?\n".encode())
            shell.shutdown(socket.SHUT_WR)
            with shell.makefile() as answer:
                output, _, code = answer.read().rpartition("\n")
        if check and code != "0":
            raise RuntimeError(f"{script} exited with {code}: {output}")
        return output

    def put(self, path, body, mode=0o644):
        if not self.is_on:
            return super().put(path, body, mode)
        return self.sh(f"printf %s {shlex.quote(body)} | install -D -m {mode:o} /dev/stdin {path}")

    def uptime(self):
        """The clock of this node's evidence."""
        return float(self.read("/proc/uptime").split()[0])

    def press_power_button(self):
        self._process.stdin.write(b"system_powerdown\n")

    def wait_off(self, timeout=400):
        super().wait_off(timeout)
        self.cut_power()
        for directory in (STATE, EVIDENCE, "/var/log/journal"):
            copy = self.path(directory)
            shutil.rmtree(copy, ignore_errors=True)
            copy.parent.mkdir(parents=True, exist_ok=True)
            run("debugfs", "-R", f"rdump {directory} {copy.parent}", self._root)

    def cut_power(self):
        if self._process:
            self._process.kill()
            self._process.wait()
            self._process.stdin.close()
