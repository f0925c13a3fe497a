from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Empty(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class PluginInfo(_message.Message):
    __slots__ = ("type", "name", "endpoint")
    TYPE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    ENDPOINT_FIELD_NUMBER: _ClassVar[int]
    type: str
    name: str
    endpoint: str
    def __init__(self, type: _Optional[str] = ..., name: _Optional[str] = ..., endpoint: _Optional[str] = ...) -> None: ...

class Capabilities(_message.Message):
    __slots__ = ("capabilities",)
    class Type(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        UNKNOWN: _ClassVar[Capabilities.Type]
        STAGE_UNSTAGE_VOLUME: _ClassVar[Capabilities.Type]
    UNKNOWN: Capabilities.Type
    STAGE_UNSTAGE_VOLUME: Capabilities.Type
    class Rpc(_message.Message):
        __slots__ = ("type",)
        TYPE_FIELD_NUMBER: _ClassVar[int]
        type: Capabilities.Type
        def __init__(self, type: _Optional[_Union[Capabilities.Type, str]] = ...) -> None: ...
    class Capability(_message.Message):
        __slots__ = ("rpc",)
        RPC_FIELD_NUMBER: _ClassVar[int]
        rpc: Capabilities.Rpc
        def __init__(self, rpc: _Optional[_Union[Capabilities.Rpc, _Mapping]] = ...) -> None: ...
    CAPABILITIES_FIELD_NUMBER: _ClassVar[int]
    capabilities: _containers.RepeatedCompositeFieldContainer[Capabilities.Capability]
    def __init__(self, capabilities: _Optional[_Iterable[_Union[Capabilities.Capability, _Mapping]]] = ...) -> None: ...

class Release(_message.Message):
    __slots__ = ("volume_id", "path")
    VOLUME_ID_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    volume_id: str
    path: str
    def __init__(self, volume_id: _Optional[str] = ..., path: _Optional[str] = ...) -> None: ...
