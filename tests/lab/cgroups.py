"""Where a lab's cgroups go. As near to the caller's as possible, so that the lab stays inside the caller's limits."""

from __future__ import annotations

from pathlib import Path

ROOT = Path("/sys/fs/cgroup")
NEEDED = {"cpu", "cpuset", "memory", "pids"}  # by kubelet


def homes() -> list[Path]:
    """One parent directory per hierarchy."""
    own = [line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines()]
    if (ROOT / "cgroup.controllers").exists():
        return [_unified_home(ROOT / dict(own)[""].lstrip("/"))]
    mounts = [(ROOT / (names.removeprefix("name=") or "unified"), path.lstrip("/")) for names, path in own]
    if absent := NEEDED - {name for mount, _ in mounts if mount.exists() for name in mount.name.split(",")}:
        raise RuntimeError(f"The cgroup controllers {', '.join(sorted(absent))} are not mounted under {ROOT}.")
    # In a container, the mount's root may already be the caller's cgroup.
    return [mount / path if (mount / path).exists() else mount for mount, path in mounts if mount.exists()]


def _unified_home(own: Path) -> Path:
    """Under cgroup v2, a group that has processes can't hand controllers down, so look further up."""
    for group in (own, *own.parents):
        control = group / "cgroup.subtree_control"
        if control.exists() and set(control.read_text().split()) >= NEEDED:
            return group
    enable = " ".join(f"+{name}" for name in sorted(NEEDED))
    raise RuntimeError(f"No cgroup hands down what kubelet needs: write '{enable}' to {ROOT}/cgroup.subtree_control.")


def create(group: Path) -> None:
    group.mkdir(exist_ok=True)
    if (group / "cgroup.subtree_control").exists():
        return
    for setting in ("cpuset.cpus", "cpuset.mems"):  # empty in a new v1 group, which then takes no process
        if (group / setting).exists():
            (group / setting).write_text((group.parent / setting).read_text())


def delegate(group: Path) -> None:
    """Creates a group whose children get all of its controllers."""
    create(group)
    if (ROOT / "cgroup.controllers").exists():
        names = (group / "cgroup.controllers").read_text().split()
        (group / "cgroup.subtree_control").write_text(" ".join(f"+{name}" for name in names))


def confine(group: Path, core: int) -> None:
    """Children first, since under v1 a group can't give up a core that one of them has."""
    for setting in sorted(group.rglob("cpuset.cpus"), key=lambda path: len(path.parts), reverse=True):
        setting.write_text(str(core))
