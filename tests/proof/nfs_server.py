"""A machine beside the cluster that serves NFS 4 from user space, so that the host's kernel needs no nfsd."""

import contextlib

from tests.lab import wait
from tests.lab.disk import Disk
from tests.lab.machine import Machine
from tests.lab.storage.csi import volume_and_claim
from tests.lab.workloads import SAN

ADDRESS = "10.77.0.2"
CONFIG = f"""
NFS_CORE_PARAM {{ Protocols = 4; Enable_NLM = false; Enable_RQUOTA = false; Allow_Set_Io_Flusher_Fail = true; }}
NFSV4 {{ Graceless = true; Only_Numeric_Owners = true; }}
NFS_KRB5 {{ Active_krb5 = false; }}
EXPORT {{
    Export_Id = 1; Path = {SAN}/export; Pseudo = /export; Protocols = 4; SecType = sys;
    Access_Type = RW; Squash = No_Root_Squash;
    FSAL {{ Name = VFS; }}
}}
"""


class NfsServer(Machine):
    def __init__(self, lab, layer):
        disk = Disk(lab.dir / "nodes/nfs", [layer], {SAN: lab.san})
        groups = [group / "nfs" for group in lab.cgroups]
        super().__init__("nfs", disk, lab.lan.plug("nfs", ADDRESS), groups, lab.janitor)
        lab.on_exit.callback(self.netns.close)
        lab.on_exit.callback(self.cut_power)
        self.export = lab.san / "export"
        self.export.mkdir()

    def serve(self):
        self.put("/etc/ganesha/ganesha.conf", CONFIG)
        self.boot()
        self.sh("mkdir -p /run/ganesha; systemd-run -q -u ganesha ganesha.nfsd -F -L /var/log/ganesha.log")
        wait(lambda: "NFS SERVER INITIALIZED" in self.sh("cat /var/log/ganesha.log", check=False), 60, "NFS server")

    @contextlib.contextmanager
    def silent(self):
        self.netns.ip("link set eth0 down")
        try:
            yield
        finally:
            self.netns.ip("link set eth0 up")


def nfs_claim(name):
    source = {"nfs": {"server": ADDRESS, "path": "/export"}, "mountOptions": ["hard", "nfsvers=4.1"]}
    return volume_and_claim(name, source)
