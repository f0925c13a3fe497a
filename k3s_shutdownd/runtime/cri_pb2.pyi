from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ContainerState(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    CREATED: _ClassVar[ContainerState]
    RUNNING: _ClassVar[ContainerState]
    EXITED: _ClassVar[ContainerState]
    UNKNOWN: _ClassVar[ContainerState]
CREATED: ContainerState
RUNNING: ContainerState
EXITED: ContainerState
UNKNOWN: ContainerState

class Metadata(_message.Message):
    __slots__ = ("name", "uid", "namespace")
    NAME_FIELD_NUMBER: _ClassVar[int]
    UID_FIELD_NUMBER: _ClassVar[int]
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    name: str
    uid: str
    namespace: str
    def __init__(self, name: _Optional[str] = ..., uid: _Optional[str] = ..., namespace: _Optional[str] = ...) -> None: ...

class ContainerName(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class Reference(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ...) -> None: ...

class Empty(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StatusRequest(_message.Message):
    __slots__ = ("verbose",)
    VERBOSE_FIELD_NUMBER: _ClassVar[int]
    verbose: bool
    def __init__(self, verbose: _Optional[bool] = ...) -> None: ...

class StatusResponse(_message.Message):
    __slots__ = ("info",)
    class InfoEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    INFO_FIELD_NUMBER: _ClassVar[int]
    info: _containers.ScalarMap[str, str]
    def __init__(self, info: _Optional[_Mapping[str, str]] = ...) -> None: ...

class Sandbox(_message.Message):
    __slots__ = ("id", "metadata", "state", "labels", "annotations", "runtime_handler")
    class State(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        READY: _ClassVar[Sandbox.State]
        NOT_READY: _ClassVar[Sandbox.State]
    READY: Sandbox.State
    NOT_READY: Sandbox.State
    class LabelsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class AnnotationsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    ANNOTATIONS_FIELD_NUMBER: _ClassVar[int]
    RUNTIME_HANDLER_FIELD_NUMBER: _ClassVar[int]
    id: str
    metadata: Metadata
    state: Sandbox.State
    labels: _containers.ScalarMap[str, str]
    annotations: _containers.ScalarMap[str, str]
    runtime_handler: str
    def __init__(self, id: _Optional[str] = ..., metadata: _Optional[_Union[Metadata, _Mapping]] = ..., state: _Optional[_Union[Sandbox.State, str]] = ..., labels: _Optional[_Mapping[str, str]] = ..., annotations: _Optional[_Mapping[str, str]] = ..., runtime_handler: _Optional[str] = ...) -> None: ...

class SandboxList(_message.Message):
    __slots__ = ("items",)
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    items: _containers.RepeatedCompositeFieldContainer[Sandbox]
    def __init__(self, items: _Optional[_Iterable[_Union[Sandbox, _Mapping]]] = ...) -> None: ...

class SandboxStatusResponse(_message.Message):
    __slots__ = ("status",)
    class Network(_message.Message):
        __slots__ = ("ip",)
        IP_FIELD_NUMBER: _ClassVar[int]
        ip: str
        def __init__(self, ip: _Optional[str] = ...) -> None: ...
    class NamespaceOptions(_message.Message):
        __slots__ = ("network",)
        class Mode(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
            __slots__ = ()
            POD: _ClassVar[SandboxStatusResponse.NamespaceOptions.Mode]
            CONTAINER: _ClassVar[SandboxStatusResponse.NamespaceOptions.Mode]
            NODE: _ClassVar[SandboxStatusResponse.NamespaceOptions.Mode]
        POD: SandboxStatusResponse.NamespaceOptions.Mode
        CONTAINER: SandboxStatusResponse.NamespaceOptions.Mode
        NODE: SandboxStatusResponse.NamespaceOptions.Mode
        NETWORK_FIELD_NUMBER: _ClassVar[int]
        network: SandboxStatusResponse.NamespaceOptions.Mode
        def __init__(self, network: _Optional[_Union[SandboxStatusResponse.NamespaceOptions.Mode, str]] = ...) -> None: ...
    class Namespaces(_message.Message):
        __slots__ = ("options",)
        OPTIONS_FIELD_NUMBER: _ClassVar[int]
        options: SandboxStatusResponse.NamespaceOptions
        def __init__(self, options: _Optional[_Union[SandboxStatusResponse.NamespaceOptions, _Mapping]] = ...) -> None: ...
    class Linux(_message.Message):
        __slots__ = ("namespaces",)
        NAMESPACES_FIELD_NUMBER: _ClassVar[int]
        namespaces: SandboxStatusResponse.Namespaces
        def __init__(self, namespaces: _Optional[_Union[SandboxStatusResponse.Namespaces, _Mapping]] = ...) -> None: ...
    class Status(_message.Message):
        __slots__ = ("network", "linux")
        NETWORK_FIELD_NUMBER: _ClassVar[int]
        LINUX_FIELD_NUMBER: _ClassVar[int]
        network: SandboxStatusResponse.Network
        linux: SandboxStatusResponse.Linux
        def __init__(self, network: _Optional[_Union[SandboxStatusResponse.Network, _Mapping]] = ..., linux: _Optional[_Union[SandboxStatusResponse.Linux, _Mapping]] = ...) -> None: ...
    STATUS_FIELD_NUMBER: _ClassVar[int]
    status: SandboxStatusResponse.Status
    def __init__(self, status: _Optional[_Union[SandboxStatusResponse.Status, _Mapping]] = ...) -> None: ...

class Container(_message.Message):
    __slots__ = ("id", "sandbox_id", "metadata", "state", "annotations")
    class AnnotationsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    SANDBOX_ID_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    ANNOTATIONS_FIELD_NUMBER: _ClassVar[int]
    id: str
    sandbox_id: str
    metadata: ContainerName
    state: ContainerState
    annotations: _containers.ScalarMap[str, str]
    def __init__(self, id: _Optional[str] = ..., sandbox_id: _Optional[str] = ..., metadata: _Optional[_Union[ContainerName, _Mapping]] = ..., state: _Optional[_Union[ContainerState, str]] = ..., annotations: _Optional[_Mapping[str, str]] = ...) -> None: ...

class ContainerList(_message.Message):
    __slots__ = ("items",)
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    items: _containers.RepeatedCompositeFieldContainer[Container]
    def __init__(self, items: _Optional[_Iterable[_Union[Container, _Mapping]]] = ...) -> None: ...

class ContainerStatusResponse(_message.Message):
    __slots__ = ("status",)
    class Mount(_message.Message):
        __slots__ = ("host_path", "propagation")
        class Propagation(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
            __slots__ = ()
            PRIVATE: _ClassVar[ContainerStatusResponse.Mount.Propagation]
            HOST_TO_CONTAINER: _ClassVar[ContainerStatusResponse.Mount.Propagation]
            BIDIRECTIONAL: _ClassVar[ContainerStatusResponse.Mount.Propagation]
        PRIVATE: ContainerStatusResponse.Mount.Propagation
        HOST_TO_CONTAINER: ContainerStatusResponse.Mount.Propagation
        BIDIRECTIONAL: ContainerStatusResponse.Mount.Propagation
        HOST_PATH_FIELD_NUMBER: _ClassVar[int]
        PROPAGATION_FIELD_NUMBER: _ClassVar[int]
        host_path: str
        propagation: ContainerStatusResponse.Mount.Propagation
        def __init__(self, host_path: _Optional[str] = ..., propagation: _Optional[_Union[ContainerStatusResponse.Mount.Propagation, str]] = ...) -> None: ...
    class Status(_message.Message):
        __slots__ = ("state", "exit_code", "mounts")
        STATE_FIELD_NUMBER: _ClassVar[int]
        EXIT_CODE_FIELD_NUMBER: _ClassVar[int]
        MOUNTS_FIELD_NUMBER: _ClassVar[int]
        state: ContainerState
        exit_code: int
        mounts: _containers.RepeatedCompositeFieldContainer[ContainerStatusResponse.Mount]
        def __init__(self, state: _Optional[_Union[ContainerState, str]] = ..., exit_code: _Optional[int] = ..., mounts: _Optional[_Iterable[_Union[ContainerStatusResponse.Mount, _Mapping]]] = ...) -> None: ...
    STATUS_FIELD_NUMBER: _ClassVar[int]
    status: ContainerStatusResponse.Status
    def __init__(self, status: _Optional[_Union[ContainerStatusResponse.Status, _Mapping]] = ...) -> None: ...

class StopContainerRequest(_message.Message):
    __slots__ = ("id", "timeout")
    ID_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    id: str
    timeout: int
    def __init__(self, id: _Optional[str] = ..., timeout: _Optional[int] = ...) -> None: ...

class ExecSyncRequest(_message.Message):
    __slots__ = ("id", "command", "timeout")
    ID_FIELD_NUMBER: _ClassVar[int]
    COMMAND_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    id: str
    command: _containers.RepeatedScalarFieldContainer[str]
    timeout: int
    def __init__(self, id: _Optional[str] = ..., command: _Optional[_Iterable[str]] = ..., timeout: _Optional[int] = ...) -> None: ...

class ExecSyncResponse(_message.Message):
    __slots__ = ("exit_code",)
    EXIT_CODE_FIELD_NUMBER: _ClassVar[int]
    exit_code: int
    def __init__(self, exit_code: _Optional[int] = ...) -> None: ...

class Image(_message.Message):
    __slots__ = ("id", "tags", "digests", "pinned")
    ID_FIELD_NUMBER: _ClassVar[int]
    TAGS_FIELD_NUMBER: _ClassVar[int]
    DIGESTS_FIELD_NUMBER: _ClassVar[int]
    PINNED_FIELD_NUMBER: _ClassVar[int]
    id: str
    tags: _containers.RepeatedScalarFieldContainer[str]
    digests: _containers.RepeatedScalarFieldContainer[str]
    pinned: bool
    def __init__(self, id: _Optional[str] = ..., tags: _Optional[_Iterable[str]] = ..., digests: _Optional[_Iterable[str]] = ..., pinned: _Optional[bool] = ...) -> None: ...

class ImageList(_message.Message):
    __slots__ = ("items",)
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    items: _containers.RepeatedCompositeFieldContainer[Image]
    def __init__(self, items: _Optional[_Iterable[_Union[Image, _Mapping]]] = ...) -> None: ...
