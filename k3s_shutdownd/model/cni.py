"""Whether a pod's network leaves anything behind that outlasts a power-off."""

from collections.abc import Sequence

from k3s_shutdownd.model.pods import Json

# What k3s configures by itself. Their devices and rules live in the kernel, and kubelet frees the leases after boot.
_LOCAL_PLUGINS = ("bandwidth", "bridge", "flannel", "loopback", "portmap")
_LOCAL_ADDRESSES = (None, "host-local")


def is_node_local(plugins: Sequence[Json]) -> bool:
    """Any other plugin may hold an address or a route elsewhere, which only its teardown gives back."""

    def is_local(plugin: Json) -> bool:
        delegate = plugin.get("delegate", {})
        return (
            plugin.get("type") in _LOCAL_PLUGINS
            and delegate.get("type", "bridge") in _LOCAL_PLUGINS
            and all(part.get("ipam", {}).get("type") in _LOCAL_ADDRESSES for part in (plugin, delegate))
        )

    # The runtime adds loopback even when it has found no configuration.
    return any(plugin.get("type") != "loopback" for plugin in plugins) and all(map(is_local, plugins))
