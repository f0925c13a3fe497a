"""Looking up a claim's volume, which a node may do for its own pods."""

from k3s_shutdownd.kube.transport import Transport
from k3s_shutdownd.model.placement import ClaimedVolume, volume_from_api


async def claimed_volume(transport: Transport, claim: str) -> ClaimedVolume:
    namespace, name = claim.split("/")
    found = await transport.request("GET", f"/api/v1/namespaces/{namespace}/persistentvolumeclaims/{name}")
    if not (volume := found["spec"].get("volumeName")):
        return ClaimedVolume()
    return volume_from_api(found, await transport.request("GET", f"/api/v1/persistentvolumes/{volume}"))
