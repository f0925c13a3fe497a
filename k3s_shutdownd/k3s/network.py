"""What remains of the network once k3s has stopped."""

import json
import re
from pathlib import Path
from urllib.parse import urlsplit

from k3s_shutdownd.core.installation import Installation
from k3s_shutdownd.host.files import read_text_or_nothing

# The first exists only where the API server has a port of its own; the second then lists the supervisor's.
_LOAD_BALANCER_FILES = ("k3s-api-server-agent-load-balancer.json", "k3s-agent-load-balancer.json")


def api_servers(installation: Installation) -> list[str]:
    """The servers behind the agent's local proxy, then the address that it joined by. Some may be stale."""
    for name in _LOAD_BALANCER_FILES:
        if urls := _listed_servers(installation.data_dir / "agent/etc" / name):
            return urls
    return []


def pod_network_dies_on_clean_exit() -> bool:
    """flannel runs inside k3s, and its WireGuard backend deletes its devices on the way out."""
    return any(Path("/sys/class/net", device).exists() for device in ("flannel-wg", "flannel-wg-v6"))


def _listed_servers(path: Path) -> list[str]:
    try:
        saved = json.loads(read_text_or_nothing(path))
    except (ValueError, RecursionError):
        return []
    if not isinstance(saved, dict):
        return []
    addresses = saved.get("ServerAddresses")
    candidates = [*(addresses if isinstance(addresses, list) else []), saved.get("ServerURL")]
    urls = [_https_url(candidate) for candidate in candidates if isinstance(candidate, str)]
    return list(dict.fromkeys(filter(None, urls)))


def _https_url(address: str) -> str | None:
    try:
        url = urlsplit(address if "://" in address else f"https://{address}")
        host, port = url.hostname, url.port
    except ValueError:
        return None
    if url.scheme != "https" or not host or not re.fullmatch(r"[\w.:%-]+", host, re.ASCII):
        return None
    return f"https://{f'[{host}]' if ':' in host else host}:{port or 443}"
