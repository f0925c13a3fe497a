"""The admission webhooks that run in the cluster itself."""

from collections.abc import Iterable, Mapping

from k3s_shutdownd.model.pods import Json

Webhooks = Mapping[str, bool]
"""The Services that the API server calls, and for each whether a request fails when it doesn't answer."""

WEBHOOK_KINDS = ("mutatingwebhookconfigurations", "validatingwebhookconfigurations")


def webhooks_from_api(configuration: Json) -> Webhooks:
    return merged(
        {f"{service['namespace']}/{service['name']}": webhook.get("failurePolicy") != "Ignore"}
        for webhook in configuration.get("webhooks") or ()
        if (service := webhook["clientConfig"].get("service"))
    )


def merged(parts: Iterable[Webhooks]) -> Webhooks:
    whole: dict[str, bool] = {}
    for part in parts:
        whole |= {service: fails_closed or whole.get(service, False) for service, fails_closed in part.items()}
    return whole
