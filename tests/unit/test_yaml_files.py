import os
import traceback
from pathlib import Path

import pytest

from k3s_shutdownd.core.errors import ConfigError
from k3s_shutdownd.host.yaml_files import read_mapping

SECRET = "hunter2"
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


def read(directory: Path, text: str, encoding: str = "utf-8") -> object:
    (directory / "file.yaml").write_bytes(text.encode(encoding))
    return read_mapping(directory / "file.yaml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_windows_files(tmp_path: Path, encoding: str) -> None:
    """A byte order mark, CRLF, comments and document markers change nothing."""
    text = "\ufeffa: [1, true] # b\r\nc: |\r\n  é\r\n  f\r\n---\r\n"
    assert read(tmp_path, text, encoding) == {"a": [1, True], "c": "é\nf\n"}


@pytest.mark.parametrize(("encoding", "line"), [("cp1252", 2), ("utf-16-le", 1), ("utf-32", 1)])
def test_other_encodings(tmp_path: Path, encoding: str, line: int) -> None:
    """What YAML's parser can't decode is refused with the line and the remedy."""
    with pytest.raises(ConfigError, match=rf"file\.yaml:{line}: .*save the file as UTF-8"):
        read(tmp_path, "a: b\nc: café au lait\n", encoding)


@pytest.mark.parametrize("text", ["", "\n", "# nothing\n", "---\n", "{}"])
def test_empty(tmp_path: Path, text: str) -> None:
    """A file with nothing in it is an empty mapping."""
    assert read(tmp_path, text) == {}


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("#" * 2**21, "larger than"),
        ("a: " + "[" * 500, "levels deep"),
        ("a: " + "[" * 500_000, "levels deep|not valid YAML"),
        ("a:\n\tb: c", "instead of tabs"),
        ("a: b\nc:\xa0d\ne: f", "no-break spaces"),
        ("a: &a [*a]", "no earlier value"),
        (BOMB, "what aliases repeat"),
        ("a: !!python/name:os.getcwd", "tags"),
        ("a: \0", "control character"),
        ("a: 2025-13-45", "quotes"),
        ("- a", "key: value"),
    ],
    ids=lambda text: ascii(text[:20]),
)
def test_refusals(tmp_path: Path, text: str, complaint: str) -> None:
    """Oversized, endless or senseless input is refused with the reason."""
    with pytest.raises(ConfigError, match=complaint):
        read(tmp_path, text)


def test_fifo(tmp_path: Path) -> None:
    """A FIFO is refused without waiting for a writer."""
    os.mkfifo(tmp_path / "fifo")
    with pytest.raises(ConfigError, match="not a regular file"):
        read_mapping(tmp_path / "fifo")


@pytest.mark.parametrize("prefix", ["a: ", "*", "!", "@"])
def test_secrets(tmp_path: Path, prefix: str) -> None:
    """An error gives the line's number, and neither it nor its causes give the content."""
    with pytest.raises(ConfigError, match=r"file\.yaml:2") as caught:
        read(tmp_path, f"a: b\ntoken: {prefix}{SECRET}\n")
    assert SECRET not in "".join(traceback.format_exception(caught.value))
