"""Which pods need the API as they stop, and which pods the API needs."""

from k3s_shutdownd.model.pods import Pod
from k3s_shutdownd.model.services import Service, looks_like_a_webhooks_pod
from k3s_shutdownd.model.situation import Situation


def needs_api(pod: Pod, situation: Situation) -> bool:
    """Elsewhere than on the only server, a pod that stops in place still has it."""
    return situation.is_only_server and (pod.has_own_account or pod.uid in situation.connections.api_clients)


def webhook_that_depends_on(pod: Pod, situation: Situation, *, even_if_optional: bool = False) -> str | None:
    """Once that pod is gone, the webhook may refuse its replacement, or the lifting of our cordon."""

    def is_webhook(service: Service) -> bool:
        if situation.webhooks is None:
            return service.looks_like_a_webhook
        return str(service) in situation.webhooks and (even_if_optional or situation.webhooks[str(service)])

    if situation.are_services_known:
        own = situation.services_of(pod)
        return next((str(each) for each in own if is_webhook(each) and not situation.is_served_elsewhere(each)), None)
    if situation.webhooks is None:
        return "a Service that can't be listed" if looks_like_a_webhooks_pod(pod) else None
    return next((name for name in situation.webhooks if name.startswith(f"{pod.namespace}/")), None)
