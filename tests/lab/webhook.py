"""A validating admission webhook on evictions or deletions, which the real API server calls."""

from __future__ import annotations

import base64
import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from .api import ApiError, url
from .network import GATEWAY
from .serving import Handler, serving

if TYPE_CHECKING:
    from .cluster import Lab

WEBHOOK = "guard.lab.test"
KIND = "ValidatingWebhookConfiguration"
PROBE = "no-such-pod"


@dataclass
class Webhook:
    prefix: str
    status: int | None
    guards_deletions: bool = False
    objected_to: set[str] = field(default_factory=set)


def deny_evictions(lab: Lab, prefix: str, status: int) -> contextlib.AbstractContextManager[Webhook]:
    """Of the pods whose names begin with `prefix`, for good."""
    return _registered(lab, Webhook(prefix, status), timeout=10)


def hang_evictions(lab: Lab, prefix: str = "", timeout: int = 30) -> contextlib.AbstractContextManager[Webhook]:
    """After `timeout` the API server gives up on the webhook, and refuses with 500."""
    return _registered(lab, Webhook(prefix, None), timeout)


def hang_deletions(lab: Lab, timeout: int = 2) -> contextlib.AbstractContextManager[Webhook]:
    """Of every pod, whoever asks. Evictions pass."""
    return _registered(lab, Webhook("", None, guards_deletions=True), timeout)


class _Reviewer(Handler):
    def do_POST(self) -> None:
        webhook, review = self.server.owner, json.loads(self.body())
        request = review.pop("request")
        verdict = {"allowed": True}
        if request["name"] == PROBE:
            verdict = {"allowed": False}
        elif (
            request["name"].startswith(webhook.prefix)
            and (request["operation"] == "DELETE") == webhook.guards_deletions
        ):
            webhook.objected_to.add(request["name"])
            if webhook.status is None:
                self.server.closing.wait()
                return
            verdict = {"allowed": False, "status": {"code": webhook.status, "message": "its operator will move it"}}
        self.answer(200, {**review, "response": {"uid": request["uid"], **verdict}})


@contextlib.contextmanager
def _registered(lab: Lab, webhook: Webhook, timeout: int) -> Iterator[Webhook]:
    with serving(lab.lan, GATEWAY, _Reviewer, lab.pki.issue("webhook", "/CN=webhook", GATEWAY), webhook) as server:
        authority = base64.b64encode(lab.pki.ca.read_bytes()).decode()
        evictions = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods/eviction"]}
        settings = {
            "name": WEBHOOK,
            "clientConfig": {"url": f"https://{GATEWAY}:{server.port}/", "caBundle": authority},
            "rules": [evictions, {**evictions, "operations": ["DELETE"], "resources": ["pods"]}],
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "failurePolicy": "Fail",
            "timeoutSeconds": timeout,
        }
        head = {"apiVersion": "admissionregistration.k8s.io/v1", "kind": KIND, "metadata": {"name": WEBHOOK}}
        lab.apply({**head, "webhooks": [settings]})
        try:
            lab.wait(lambda: f'{WEBHOOK}\\" denied' in _probe(lab), 30, "call of the webhook")
            yield webhook
        finally:
            lab.api("DELETE", url(KIND, WEBHOOK))
            lab.wait(lambda: WEBHOOK not in _probe(lab), 30, "end of the webhook")


def _probe(lab: Lab) -> str:
    """The API server learns of a webhook a moment after it has stored it. It asks one before it looks for the pod."""
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": PROBE}}
    try:
        return str(lab.api("POST", f"{url('pod', PROBE)}/eviction", eviction))
    except ApiError as error:
        return str(error)
