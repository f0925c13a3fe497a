import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from k3s_shutdownd.core.mounts import Mount, parse_mountinfo


def test_fields() -> None:
    """A line gives its mount, with any number of optional fields."""
    text = "36 35 98:0 /a /b rw shared:4 master:1 propagate_from:2 unbindable - ext4 /dev/x rw\n"
    text += "37 36 0:5 / /c rw - tmpfs  rw\n"
    assert parse_mountinfo(text) == [
        Mount(36, 35, "98:0", "/a", "/b", "ext4", 4, 1),
        Mount(37, 36, "0:5", "/", "/c", "tmpfs"),
    ]


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (r"/a\040b\011c\012", "/a b\tc\n"),
        (r"/a\134040", r"/a\040"),
        ("/a\r\x0b\x85\u2028", "/a\r\x0b\x85\u2028"),
        ("/gone//deleted", "/gone"),
        ("/deleted", "/deleted"),
    ],
)
def test_names(written: str, meant: str) -> None:
    """Escapes are undone once, other odd characters stay, and the mark of a deleted source goes."""
    (mount,) = parse_mountinfo(f"2 1 0:1 {written} {written} rw - ext4 - rw\n")
    assert mount.root == mount.path == meant


any_path = st.lists(st.text(" \t\n\r\\-:014a\x85\u00e9\udcff", min_size=1, max_size=6), max_size=3).map(
    lambda parts: "/" + "/".join(parts)
)


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(st.lists(st.tuples(any_path, any_path), max_size=4))
def test_any_name(names: list[tuple[str, str]]) -> None:
    """Whatever the names, what the kernel writes reads back as the same mounts."""
    escapes = {ord(c): f"\\{ord(c):03o}" for c in " \t\n\\"}
    text = "".join(
        f"2 1 0:1 {root.translate(escapes)} {path.translate(escapes)} rw - ext4 x rw\n" for root, path in names
    )
    assert [(mount.root, mount.path) for mount in parse_mountinfo(text)] == names
