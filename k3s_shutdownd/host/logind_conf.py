"""logind's configuration files, and our drop-in among them."""

import contextlib
import math
import re
from dataclasses import dataclass
from pathlib import Path

from k3s_shutdownd.host.files import replace_file

DROP_IN = "zz-k3s-shutdownd.conf"
_DIRECTORIES = ("usr/lib/systemd", "usr/local/lib/systemd", "run/systemd", "etc/systemd")  # Later ones win.
_SETTING = re.compile(r"^[ \t]*InhibitDelayMaxSec[ \t]*=[ \t]*(.*?)\s*$", re.MULTILINE)
_SPAN = re.compile(r"([\d.]+)\s*([a-z]*)")
_UNITS = {"us": 1e-6, "ms": 1e-3, "m": 60, "h": 3600, "d": 86400, "w": 604800}


@dataclass(frozen=True)
class DelaySetting:
    file: Path
    seconds: float


def delay_settings(root: Path = Path("/")) -> list[DelaySetting]:
    """Every file that sets the limit, in the order in which logind reads them. The last one wins."""
    main = [file for directory in _DIRECTORIES if (file := root / directory / "logind.conf").exists()][-1:]
    drop_ins = {file.name: file for d in _DIRECTORIES for file in (root / d / "logind.conf.d").glob("*.conf")}
    settings = []
    for file in (*main, *(drop_ins[name] for name in sorted(drop_ins))):
        with contextlib.suppress(OSError, ValueError):
            if values := _SETTING.findall(file.read_text(errors="replace")):
                settings.append(DelaySetting(file, _parse_span(values[-1])))
    return settings


def limiting_file(root: Path = Path("/")) -> str:
    settings = delay_settings(root)
    return str(settings[-1].file) if settings else "logind's default"


def request_delay(seconds: float, root: Path = Path("/")) -> float:
    """Asks for at least `seconds`, and never for less than another file did. Returns what it asked for."""
    others = [setting.seconds for setting in delay_settings(root) if setting.file.name != DROP_IN][-1:]
    wanted = max([seconds, *others])
    value = "infinity" if wanted == math.inf else math.ceil(wanted)
    text = f"# Written by k3s-shutdownd, to cover its deadline.\n[Login]\nInhibitDelayMaxSec={value}\n"
    replace_file(root / "run/systemd/logind.conf.d" / DROP_IN, text, mode=0o644)
    return wanted


def _parse_span(text: str) -> float:
    if text == "infinity":
        return math.inf
    return sum(float(count) * (_UNITS.get(unit[:2]) or _UNITS.get(unit[:1], 1)) for count, unit in _SPAN.findall(text))
