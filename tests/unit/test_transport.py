import base64
import json
import os
import socket
import subprocess
from collections.abc import AsyncIterator
from pathlib import Path

import pytest
from aiohttp import web

from k3s_shutdownd.kube.transport import Transport
from k3s_shutdownd.model.errors import ApiError, ApiRefusedError, ApiUnavailableError, DisruptionBudgetError


@pytest.fixture
async def server() -> AsyncIterator[str]:
    """Answers with the status and the message that the query asks for."""

    async def answer(request: web.BaseRequest) -> web.Response:
        return web.json_response(
            {"message": request.query.get("message", "")}, status=int(request.query.get("status", 200))
        )

    runner = web.ServerRunner(web.Server(answer))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    await runner.cleanup()


@pytest.fixture(scope="module")
def certificate(tmp_path_factory: pytest.TempPathFactory) -> Path:
    directory = tmp_path_factory.mktemp("pki")
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -keyout key.pem -out cert.pem"
    subprocess.run(command.split(), cwd=directory, check=True, capture_output=True)
    return directory / "cert.pem"


def kubeconfig(certificate: Path, server: str) -> Path:
    document = {
        "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
        "clusters": [{"name": "c", "cluster": {"server": server, "certificate-authority": "cert.pem"}}],
        "users": [{"name": "u", "user": {"client-certificate": "cert.pem", "client-key": "key.pem"}}],
    }
    file = certificate.with_name("kubeconfig")
    file.write_text(json.dumps(document))
    return file


@pytest.mark.parametrize(
    ("query", "kind", "permanent"),
    [
        ("status=403", ApiRefusedError, None),
        ("status=401", ApiUnavailableError, None),
        ("status=429", ApiUnavailableError, None),
        ("status=503", ApiUnavailableError, None),
        ("status=500&message=failed+calling+webhook", ApiRefusedError, None),
        ("status=429&message=violates+the+disruption+budget", DisruptionBudgetError, False),
        ("status=500&message=more+than+one+PodDisruptionBudget", DisruptionBudgetError, True),
    ],
)
async def test_errors(certificate: Path, server: str, query: str, kind: type[ApiError], permanent: bool | None) -> None:
    """Refusals, outages and disruption budgets are told apart."""
    transport = Transport(kubeconfig(certificate, server))
    with pytest.raises(kind) as raised:
        await transport.request("GET", f"/?{query}")
    await transport.close()
    assert getattr(raised.value, "permanent", None) is permanent


async def test_failover(certificate: Path, server: str) -> None:
    """After its own server refuses the connection, the transport moves to another and stays there."""
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        transport = Transport(kubeconfig(certificate, f"http://127.0.0.1:{deaf.getsockname()[1]}"), lambda: [server])
        with pytest.raises(ApiUnavailableError):
            await transport.request("GET", "/")
        for _ in range(2):
            assert await transport.request("GET", "/?message=hello") == {"message": "hello"}
        await transport.close()


@pytest.mark.parametrize("has_memfd", [True, False])
async def test_embedded_credentials(certificate, server, has_memfd, monkeypatch) -> None:
    """A server's admin kubeconfig holds its key itself."""
    if not has_memfd:
        monkeypatch.delattr("os.memfd_create", raising=False)
    file = kubeconfig(certificate, server)
    document = json.loads(file.read_text())
    user = document["users"][0]["user"]
    for key in list(user):
        user[f"{key}-data"] = base64.b64encode(file.with_name(user.pop(key)).read_bytes()).decode()
    file.write_text(json.dumps(document))
    transport = Transport(file)
    assert await transport.request("GET", "/?message=hello") == {"message": "hello"}
    await transport.close()


async def test_replaced_certificate(certificate, server) -> None:
    """A refusal of a certificate that has been replaced since is worth another try, once."""
    transport = Transport(kubeconfig(certificate, server))
    await transport.request("GET", "/")
    os.utime(certificate, (0, 1))
    for kind in (ApiUnavailableError, ApiRefusedError):
        with pytest.raises(kind):
            await transport.request("GET", "/?status=403")
    await transport.close()


async def test_no_credentials(tmp_path: Path) -> None:
    """A kubeconfig that k3s hasn't written yet is worth another try."""
    with pytest.raises(ApiUnavailableError):
        await Transport(tmp_path / "absent").request("GET", "/")
