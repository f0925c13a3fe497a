"""The programs of the shop's pods. Each needs something else in order to stop, and records whether it had it.

shop.py PROGRAM
"""

import contextlib
import datetime
import http.client
import json
import os
import signal
import socket
import ssl
import sys
import time
from pathlib import Path

import pgwire

POD = os.environ["POD"]
ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
LEASE = "/apis/coordination.k8s.io/v1/namespaces/default/leases/operator"
LEASE_SECONDS = 15
TIMEOUT = 3
FAILURES = (OSError, http.client.HTTPException)
signals = []


def note(what):
    with Path(f"/evidence/{POD}.log").open("a") as log:
        log.write(f"{Path('/proc/uptime').read_text().split()[0]} {POD} {what}\n")


def attempt(step, action):
    try:
        action()
    except FAILURES as error:
        note(f"{step}: {error!r}")
    else:
        note(f"{step}: ok")


def resolve():
    return socket.gethostbyname("db")


def connect():
    with socket.create_connection((resolve(), 5432), TIMEOUT) as connection:
        return pgwire.log_in(connection)  # The stream keeps the socket open.


def insert(stream):
    row = time.time_ns()  # Rises, and is unique across pods and boots.
    pgwire.query(stream, f"INSERT INTO rows VALUES ({row})")
    with Path(f"/evidence/{POD}.rows").open("a") as acknowledged:
        acknowledged.write(f"{row}\n")


def app():
    stream = None
    while not signals:
        try:
            stream = stream or connect()
            insert(stream)
        except FAILURES as error:
            note(f"write: {error!r}")
            stream = None
            time.sleep(0.5)
        time.sleep(0.05)
    time.sleep(2)
    attempt("lookup", resolve)
    attempt("last write", lambda: insert(connect()))


def shipper():
    while not signals:
        time.sleep(0.05)
    time.sleep(0.5)
    attempt("lookup", resolve)


def shipper_hook():
    note("prestop")
    attempt("lookup in hook", resolve)


class Api:
    """Keeps its connection open, as client-go does."""

    def __init__(self):
        tls = ssl.create_default_context(cafile=ACCOUNT / "ca.crt")
        host = os.environ["KUBERNETES_SERVICE_HOST"]
        self._connection = http.client.HTTPSConnection(host, timeout=TIMEOUT, context=tls)

    def lease(self, method="GET", body=None):
        headers = {"Authorization": f"Bearer {(ACCOUNT / 'token').read_text()}", "Content-Type": "application/json"}
        try:
            self._connection.request(method, LEASE, body and json.dumps(body), headers)
            response = self._connection.getresponse()
            text = response.read()
        except FAILURES:
            self._connection.close()
            raise
        if response.status != 200:
            raise OSError(f"HTTP {response.status}")
        return json.loads(text)


def hold(api, holding):
    """Takes or renews the Lease, and returns whether this pod has it."""
    lease, now = api.lease(), datetime.datetime.now(datetime.timezone.utc)
    holder = lease["spec"].get("holderIdentity")
    if holder and holder != POD:
        renewed = datetime.datetime.strptime(lease["spec"]["renewTime"], "%Y-%m-%dT%H:%M:%S.%f%z")
        if (now - renewed).total_seconds() < LEASE_SECONDS:
            return False
    spec = {"holderIdentity": POD, "leaseDurationSeconds": LEASE_SECONDS, "renewTime": f"{now:%Y-%m-%dT%H:%M:%S.%fZ}"}
    api.lease("PUT", {**lease, "spec": spec})
    if not holding:
        note(f"took the lease from {holder or 'nobody'}")
    return True


def release(api):
    lease = api.lease()
    if lease["spec"].get("holderIdentity") != POD:
        raise OSError("not the holder")
    api.lease("PUT", {**lease, "spec": {}})


def operator():
    api, holding, due = Api(), False, 0
    while not signals:
        if time.monotonic() >= due:
            with contextlib.suppress(*FAILURES):
                holding = hold(api, holding)
            due = time.monotonic() + 1
        time.sleep(0.05)
    time.sleep(0.5)
    attempt("release", lambda: release(api))


def operator_hook():
    note("prestop")
    attempt("API call in hook", Api().lease)


def serve(program):
    signal.signal(signal.SIGTERM, lambda *_: (note("signal"), signals.append(1)))
    note("start")
    program()
    note("clean")


if __name__ == "__main__":
    if hook := {"shipper-hook": shipper_hook, "operator-hook": operator_hook}.get(sys.argv[1]):
        hook()
    else:
        serve({"app": app, "shipper": shipper, "operator": operator}[sys.argv[1]])
