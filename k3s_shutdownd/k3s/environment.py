"""A service's environment. systemd reads its files only as it starts the service, and shows just their names."""

import re
from pathlib import Path

from k3s_shutdownd.host.services import Service
from k3s_shutdownd.host.text_files import read_text_or_nothing
from k3s_shutdownd.k3s.rooted import follow, under

_QUOTED = r"""'[^']*'|"(?:\\[\s\S]|[^"\\])*\""""
# Quotes count only at the start of a value; dash writes an apostrophe as '"'"'.
_VARIABLE = re.compile(rf"(?<![^\r\n])[ \t]*(\w+)[ \t]*=[ \t]*((?:{_QUOTED})*)((?:\\[\s\S]|[^\\\r\n])*)")


def read_environment(root: Path, service: Service) -> dict[str, str]:
    """Files override `Environment=`, wherever they stand in the unit."""
    environment = dict(service.environment)
    for pattern in service.environment_files:
        path = under(root, pattern)
        directory = follow(root, path.parent) if path != root else root
        for file in sorted(directory.glob(path.name)) if "*" in path.name else [directory / path.name]:
            environment |= _variables(read_text_or_nothing(follow(root, file)))
    return {name: value for name, value in environment.items() if not {name, f"{name}={value}"} & set(service.unset)}


def _variables(text: str) -> dict[str, str]:
    """The syntax is in systemd.exec(5), under EnvironmentFile."""
    return {
        name: "".join(_unquote(part) for part in re.findall(_QUOTED, quoted)) + _unescape(bare.rstrip(), ".")
        for name, quoted, bare in _VARIABLE.findall(text)
    }


def _unquote(text: str) -> str:
    return text[1:-1] if text.startswith("'") else _unescape(text[1:-1], r'["\\`$]')


def _unescape(text: str, escapable: str) -> str:
    return re.sub(rf"\\(?:\n|({escapable}))", r"\1", text)
