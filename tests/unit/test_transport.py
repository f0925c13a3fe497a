import asyncio
import base64
import json
import os
import socket
import subprocess
from collections.abc import AsyncIterator
from pathlib import Path
from urllib.parse import parse_qsl

import pytest
from aiohttp import web

from k3s_shutdownd.core.errors import ApiError, ApiRefusedError, ApiUnavailableError, DisruptionBudgetError
from k3s_shutdownd.core.installation import Installation
from k3s_shutdownd.core.pods import Pod
from k3s_shutdownd.host.waiting import now, within
from k3s_shutdownd.kube.node_api import NodeApi
from k3s_shutdownd.kube.transport import Transport


@pytest.fixture
async def server() -> AsyncIterator[str]:
    """Answers with the status and the message that the query asks for."""

    async def answer(request: web.BaseRequest) -> web.Response:
        query = {**request.query, **dict(parse_qsl(request.path.split("/")[-1]))}
        await asyncio.sleep(float(query.get("delay", 0)))
        if "watch" in query:
            stream = web.StreamResponse()
            await stream.prepare(request)
            while True:
                await stream.write(b'{"type": "BOOKMARK"}\n')
                await asyncio.sleep(0.05)
        headers = {"Retry-After": query["after"]} if "after" in query else {}
        body = {"message": query.get("message", "")}
        return web.json_response(body, status=int(query.get("status", 200)), headers=headers)

    runner = web.ServerRunner(web.Server(answer, handler_cancellation=True))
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
        ("status=500&message=admission+webhook+denied+the+request", ApiRefusedError, None),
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


@pytest.mark.parametrize(("header", "seconds"), [("3", 3), ("soon", 0), ("-1", 0), ("86400", 60)])
async def test_retry_after(certificate, server, header, seconds):
    transport = Transport(kubeconfig(certificate, server))
    with pytest.raises(ApiUnavailableError) as raised:
        await transport.request("GET", f"/?status=429&after={header}")
    await transport.close()
    assert raised.value.retry_after == seconds


@pytest.mark.parametrize(
    ("method", "status", "goes_on"),
    [("GET", 429, True), ("POST", 500, True), ("GET", 500, False), ("POST", 503, False)],
)
async def test_watch_never_goes_silent(certificate, server, method, status, goes_on):
    """When another request fails, it goes on or fails too."""

    async def count():
        for _ in range(5):
            await anext(events)

    transport = Transport(kubeconfig(certificate, server))
    events = transport.watch("/", {}, "1")
    await anext(events)
    reading = asyncio.ensure_future(count())
    with pytest.raises(ApiUnavailableError):
        await transport.request(method, f"/?status={status}")
    assert await within(5, asyncio.wait([reading]))
    assert reading.exception() is None if goes_on else isinstance(reading.exception(), ApiUnavailableError)
    await events.aclose()
    await transport.close()


@pytest.mark.parametrize(
    ("answer", "error"),
    [
        ("status=404", None),
        ("status=409&message=Precondition+failed:+UID+in+precondition:+a", None),
        ("status=409&message=the+UID+in+the+precondition+(a)+does+not+match", None),
        ("status=409&message=the+object+has+been+modified", ApiUnavailableError),
        ("status=404&message=admission+webhook+denied+the+request", ApiRefusedError),
    ],
)
async def test_only_a_pod_that_is_gone_needs_nothing_more(certificate, server, tmp_path, answer, error):
    (tmp_path / "agent").mkdir()
    for file in (certificate, certificate.with_name("key.pem")):
        (tmp_path / "agent" / file.name).symlink_to(file)
    (tmp_path / "agent/kubelet.kubeconfig").symlink_to(kubeconfig(certificate, server))
    api = NodeApi(Installation("k3s.service", True, tmp_path, tmp_path, "edge"))
    (outcome,) = await asyncio.gather(api.delete(Pod("a", "default", answer, "a"), 1), return_exceptions=True)
    await api.close()
    assert type(outcome) is (error or type(None))


async def test_slow_server_shows_life(certificate, server):
    transport, began = Transport(kubeconfig(certificate, server)), now()
    request = asyncio.ensure_future(transport.request("GET", "/?delay=8"))
    while transport.heard_at < began and not request.done():  # noqa: ASYNC110
        await asyncio.sleep(0.05)
    assert not request.done()
    request.cancel()
    await transport.close()


async def test_server_that_drops_packets(certificate, server):
    """It is left for one that shakes hands, long before the request would time out."""
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        transport = Transport(kubeconfig(certificate, f"https://127.0.0.1:{deaf.getsockname()[1]}"), lambda: [server])
        request = asyncio.ensure_future(transport.request("GET", "/"))
        assert await within(8, asyncio.wait([request])) and isinstance(request.exception(), ApiUnavailableError)
        assert await transport.request("GET", "/?message=hello") == {"message": "hello"}
        await transport.close()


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


async def test_a_refused_connection_is_told_in_plain_words(certificate):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        server = f"https://127.0.0.1:{closed.getsockname()[1]}"
        transport = Transport(kubeconfig(certificate, server))
        with pytest.raises(ApiUnavailableError, match=f"^{server}: connection refused$"):
            await transport.request("GET", "/")
        await transport.close()
