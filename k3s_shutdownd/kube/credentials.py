"""Making an API client from a kubeconfig whose user has a client certificate, as all of k3s's do."""

import base64
import contextlib
import os
import ssl
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from kubernetes.aio.client import ApiClient, Configuration

from k3s_shutdownd.host.causes import cause_of
from k3s_shutdownd.host.yaml_files import read_mapping
from k3s_shutdownd.model.errors import ApiUnavailableError, ConfigError
from k3s_shutdownd.model.pods import Json

_OPEN_FILES = "/proc/self/fd"


def open_client(kubeconfig: Path) -> ApiClient:
    """Reads every file anew, because k3s reissues its certificates at each start. Call it in a thread.

    The library's own loader would copy embedded keys to temporary files, and fail on a full disk.
    """
    try:
        document = read_mapping(kubeconfig)
        context = _named(document, "context", document["current-context"])
        cluster, user = _named(document, "cluster", context["cluster"]), _named(document, "user", context["user"])
        with (
            _file(cluster, "certificate-authority", kubeconfig) as authority,
            _file(user, "client-certificate", kubeconfig) as certificate,
            _file(user, "client-key", kubeconfig) as key,
        ):
            settings = Configuration(cluster["server"], ssl_ca_cert=authority, cert_file=certificate, key_file=key)
            settings.connection_pool_maxsize = 0
            settings.client_session_kwargs = {"trust_env": False}  # Never through a proxy.
            settings.disable_strict_ssl_verification = True  # Python 3.13 asks for extensions that Go doesn't.
            return ApiClient(settings)
    except ConfigError as error:
        raise ApiUnavailableError(f"no credentials: {error}") from error
    except (OSError, ssl.SSLError, ValueError) as error:
        cause = cause_of(error, "they are damaged")
        raise ApiUnavailableError(f"can't load the certificates of {kubeconfig}: {cause}") from error
    except (LookupError, TypeError) as error:
        raise ApiUnavailableError(f"{kubeconfig} has no server with a client certificate") from error


def last_written(kubeconfig: Path, client: ApiClient) -> int:
    """Changes when the client's certificate is replaced, whether it has a file of its own or is embedded."""
    certificate = Path(client.configuration.cert_file)
    with contextlib.suppress(OSError):
        return (kubeconfig if certificate.is_relative_to(_OPEN_FILES) else certificate).stat().st_mtime_ns
    return 0


def _named(document: Json, kind: str, name: str) -> Json:
    sections: dict[str, Json] = {entry["name"]: entry[kind] for entry in document[f"{kind}s"]}
    return sections[name]


@contextlib.contextmanager
def _file(section: Json, key: str, kubeconfig: Path) -> Iterator[str]:
    if f"{key}-data" not in section:
        yield str(kubeconfig.parent / section[key])
        return
    with _file_in_memory(key) as memory:
        memory.write(base64.b64decode(section[f"{key}-data"]))
        yield f"{_OPEN_FILES}/{memory.fileno()}"


def _file_in_memory(name: str) -> IO[bytes]:
    if hasattr(os, "memfd_create"):  # A Python built for old systems lacks it.
        return os.fdopen(os.memfd_create(name), "wb", buffering=0)
    return tempfile.TemporaryFile(buffering=0, dir="/dev/shm")
