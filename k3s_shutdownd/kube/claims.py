"""Looking up a claim's volume, which a node may do for its own pods."""

from k3s_shutdownd.kube.listing import get_if_present
from k3s_shutdownd.kube.transport import Transport
from k3s_shutdownd.model.placement import ClaimedVolume, volume_from_api


async def claimed_volume(transport: Transport, claim: str) -> ClaimedVolume:
    namespace, name = claim.split("/")
    found = await transport.request("GET", f"/api/v1/namespaces/{namespace}/persistentvolumeclaims/{name}")
    if not (volume_name := found["spec"].get("volumeName")):
        return ClaimedVolume()
    volume = await transport.request("GET", f"/api/v1/persistentvolumes/{volume_name}")
    csi = volume["spec"].get("csi")
    return volume_from_api(found, volume, driver_attaches=bool(csi) and await _attaches(transport, csi["driver"]))


async def _attaches(transport: Transport, driver: str) -> bool:
    """Kubernetes takes it that a driver does, unless its CSIDriver object says otherwise."""
    found = await get_if_present(transport, f"/apis/storage.k8s.io/v1/csidrivers/{driver}")
    return found is None or found["spec"].get("attachRequired") is not False
