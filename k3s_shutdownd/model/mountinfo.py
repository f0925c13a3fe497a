"""The kernel's mount table, as proc_pid_mountinfo(5) gives it."""

import re
from dataclasses import dataclass

_ESCAPE = re.compile(r"\\([0-3][0-7]{2})")
_SHARED_FILE_SYSTEMS = {"9p", "ceph", "cifs", "fuse", "gfs2", "lustre", "nfs", "nfs4", "ocfs2", "smb3", "virtiofs"}


@dataclass(frozen=True)
class Mount:
    id: int
    parent: int
    device: str
    root: str
    """The directory of the file system that is mounted here."""
    path: str
    fstype: str
    peer_group: int | None = None
    master_group: int | None = None

    @property
    def may_be_shared(self) -> bool:
        """Other machines may have the same files mounted. FUSE stands for GlusterFS, JuiceFS and their like."""
        return self.fstype.partition(".")[0] in _SHARED_FILE_SYSTEMS


def parse_mountinfo(text: str) -> list[Mount]:
    # The kernel escapes only its own separators, so names may hold what splitlines() and split() would break at.
    return [_parse_line(line.split(" ")) for line in text.split("\n") if line]


def _parse_line(fields: list[str]) -> Mount:
    separator = fields.index("-", 6)
    tags = dict(tag.split(":") for tag in fields[6:separator] if ":" in tag)
    return Mount(
        id=int(fields[0]),
        parent=int(fields[1]),
        device=fields[2],
        root=_unescape(fields[3].removesuffix("//deleted")),
        path=_unescape(fields[4].removesuffix("//deleted")),
        fstype=_unescape(fields[separator + 1]),
        peer_group=int(tags["shared"]) if "shared" in tags else None,
        master_group=int(tags["master"]) if "master" in tags else None,
    )


def _unescape(text: str) -> str:
    return _ESCAPE.sub(lambda match: chr(int(match[1], 8)), text) if "\\" in text else text


def is_below(path: str, directory: str) -> bool:
    """By whole components, and strictly: a directory isn't below itself."""
    return path != directory and path.startswith(directory.rstrip("/") + "/")
