"""These are the project's own errors. Each message names the cause, in words fit for an operator."""


class Error(Exception):
    """This is a failure that we expect and can explain."""


class ConfigError(Error):
    """A configuration file, ours or k3s's, can't be used."""


class K3sNotFoundError(Error):
    """k3s isn't installed, or hasn't yet written the files that we need."""


class K3sNotInstalledError(K3sNotFoundError):
    """No unit starts k3s."""


class NotAFailureError(Error):
    """A `reboot` has ended because someone wanted it to, or because another one is at work."""


class SystemdError(Error):
    """systemd didn't answer, or refused."""


class LogindError(Error):
    """logind or D-Bus didn't answer, or refused."""


class CriError(Error):
    """The container runtime didn't answer, or refused."""


class CsiError(Error):
    """A volume's driver didn't answer, or refused."""


class MountError(Error):
    """A mount couldn't be synced or unmounted."""

    def __init__(self, message: str, code: int = 0) -> None:
        super().__init__(message)
        self.code = code


class HookError(Error):
    """A preStop hook or an operator's hook failed."""


class StoreError(Error):
    """One of our own files can't be read or written."""


class FormatError(StoreError):
    """One of our files or annotations doesn't hold what its schema says."""


class ApiError(Error):
    """A request to the Kubernetes API failed."""

    retry_after = 0.0
    """The server has asked to be left alone for this many seconds."""

    @property
    def is_by_webhook(self) -> bool:
        return "admission webhook" in str(self)


class ApiUnavailableError(ApiError):
    """No server answered, or it asked us to come back later. The request is worth another try."""


class ApiRefusedError(ApiError):
    """A server answered with a refusal."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class PodChangedError(ApiError):
    """The pod is no longer the version that a request was meant for."""


class DisruptionBudgetError(ApiError):
    """A PodDisruptionBudget forbids an eviction."""

    def __init__(self, message: str, *, permanent: bool, pods_short: int | None = None) -> None:
        """`pods_short` is how many more healthy pods would make it yield, if it says so."""
        super().__init__(message)
        self.permanent, self.pods_short = permanent, pods_short
