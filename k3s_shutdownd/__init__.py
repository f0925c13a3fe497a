"""k3s-shutdownd drains a k3s node when it powers off, and returns it to service after boot."""

__version__ = "0.3.0"
