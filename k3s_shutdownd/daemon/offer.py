"""A server's daemon keeps its offer on its Node."""

import contextlib
from functools import partial
from typing import Any

from k3s_shutdownd.host.retrying import retry_forever
from k3s_shutdownd.host.waiting import first_of
from k3s_shutdownd.kube.informer import Informer
from k3s_shutdownd.model.errors import ApiError
from k3s_shutdownd.model.offers import Offer, offer_patch
from k3s_shutdownd.model.rollouts import Deployment, Rollout
from k3s_shutdownd.model.webhooks import WEBHOOK_KINDS, Webhooks, merged
from k3s_shutdownd.shutdown.cache import Cache
from k3s_shutdownd.shutdown.machine import Machine
from k3s_shutdownd.shutdown.orphans import OrphanController
from k3s_shutdownd.shutdown.seams import Admin


class OfferKeeper:
    def __init__(self, machine: Machine, admin: Admin, cache: Cache, orphans: OrphanController) -> None:
        self._machine, self._cache, self._orphans = machine, cache, orphans
        self._webhooks = [Informer[Webhooks](partial(admin.follow_webhooks, kind), {}) for kind in WEBHOOK_KINDS]
        self._deployments = Informer[Deployment](admin.follow_deployments, {})

    async def run(self) -> None:
        informers: list[Informer[Any]] = [self._deployments, *self._webhooks]
        with contextlib.ExitStack() as stack:
            for informer in informers:
                informer.restart()
                stack.callback(informer.stop)
            while True:
                self._orphans.changed.clear()
                changes = [self._orphans.changed, self._cache.nodes.changed(), *(each.changed() for each in informers)]
                await retry_forever(self._publish, lambda _: None)
                await first_of(*(change.wait() for change in changes))

    async def _publish(self) -> None:
        node = self._cache.node
        if node and self._cache.nodes.fresh and self._deployments.fresh and all(each.fresh for each in self._webhooks):
            webhooks = merged(each for informer in self._webhooks for each in informer.items.values())
            deployments = self._deployments.items.values()
            rollouts = {str(each): each.rollout for each in deployments if each.rollout != Rollout()}
            offer = Offer(self._machine.boot_id, webhooks, rollouts, self._orphans.refusals, self._orphans.replaced)
            if node.offer != offer:
                await self._machine.api.patch_node(offer_patch(offer))


async def retract_offer(machine: Machine, cache: Cache) -> None:
    if cache.node and cache.node.offer:
        with contextlib.suppress(ApiError):
            await machine.api.patch_node(offer_patch(None))
