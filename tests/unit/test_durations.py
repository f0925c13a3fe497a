import pytest

from k3s_shutdownd.core.text import format_duration, parse_duration


@pytest.mark.parametrize("text", ["90", "90.0", "90s", "1m30s", "1.5m", "0h1m30s", "90000ms", " 90s "])
def test_spellings(text: str) -> None:
    """kubelet's spellings and plain seconds mean the same."""
    assert parse_duration(text) == 90


@pytest.mark.parametrize("text", ["", "1:30", "010", "true", ".inf", "nan", "1e3", "-5", "5mm", "25h", "9" * 400])
def test_refusals(text: str) -> None:
    """What is ambiguous, negative or absurdly long is refused."""
    with pytest.raises(ValueError, match="must be"):
        parse_duration(text)


@pytest.mark.parametrize(("seconds", "text"), [(0, "0s"), (0.25, "250ms"), (90, "1m30s"), (119.99999, "2m")])
def test_formatting(seconds: float, text: str) -> None:
    """A duration is shown in kubelet's units, to the millisecond."""
    assert format_duration(seconds) == text
