from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class BoolValue(_message.Message):
    __slots__ = ["value"]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    value: bool
    def __init__(self, value: bool = ...) -> None: ...

class GraphColumns(_message.Message):
    __slots__ = ["nodes"]
    class Attributes(_message.Message):
        __slots__ = ["checkpoint_key", "name"]
        CHECKPOINT_KEY_FIELD_NUMBER: _ClassVar[int]
        NAME_FIELD_NUMBER: _ClassVar[int]
        checkpoint_key: _containers.RepeatedScalarFieldContainer[str]
        name: _containers.RepeatedScalarFieldContainer[str]
        def __init__(self, name: _Optional[_Iterable[str]] = ..., checkpoint_key: _Optional[_Iterable[str]] = ...) -> None: ...
    class Edges(_message.Message):
        __slots__ = ["local_name", "node_id"]
        LOCAL_NAME_FIELD_NUMBER: _ClassVar[int]
        NODE_ID_FIELD_NUMBER: _ClassVar[int]
        local_name: _containers.RepeatedScalarFieldContainer[str]
        node_id: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, node_id: _Optional[_Iterable[int]] = ..., local_name: _Optional[_Iterable[str]] = ...) -> None: ...
    class Nodes(_message.Message):
        __slots__ = ["attributes", "children"]
        ATTRIBUTES_FIELD_NUMBER: _ClassVar[int]
        CHILDREN_FIELD_NUMBER: _ClassVar[int]
        attributes: GraphColumns.Attributes
        children: GraphColumns.Edges
        def __init__(self, children: _Optional[_Union[GraphColumns.Edges, _Mapping]] = ..., attributes: _Optional[_Union[GraphColumns.Attributes, _Mapping]] = ...) -> None: ...
    NODES_FIELD_NUMBER: _ClassVar[int]
    nodes: GraphColumns.Nodes
    def __init__(self, nodes: _Optional[_Union[GraphColumns.Nodes, _Mapping]] = ...) -> None: ...

class NodeOutline(_message.Message):
    __slots__ = ["attributes", "children", "form", "registered_saver", "slot_variables"]
    class Part(_message.Message):
        __slots__ = []
        def __init__(self) -> None: ...
    ATTRIBUTES_FIELD_NUMBER: _ClassVar[int]
    CHILDREN_FIELD_NUMBER: _ClassVar[int]
    FORM_FIELD_NUMBER: _ClassVar[int]
    REGISTERED_SAVER_FIELD_NUMBER: _ClassVar[int]
    SLOT_VARIABLES_FIELD_NUMBER: _ClassVar[int]
    attributes: _containers.RepeatedCompositeFieldContainer[NodeOutline.Part]
    children: _containers.RepeatedCompositeFieldContainer[NodeOutline.Part]
    form: str
    registered_saver: NodeOutline.Part
    slot_variables: _containers.RepeatedCompositeFieldContainer[NodeOutline.Part]
    def __init__(self, children: _Optional[_Iterable[_Union[NodeOutline.Part, _Mapping]]] = ..., attributes: _Optional[_Iterable[_Union[NodeOutline.Part, _Mapping]]] = ..., slot_variables: _Optional[_Iterable[_Union[NodeOutline.Part, _Mapping]]] = ..., registered_saver: _Optional[_Union[NodeOutline.Part, _Mapping]] = ..., form: _Optional[str] = ...) -> None: ...

class NodeOutlines(_message.Message):
    __slots__ = ["nodes"]
    NODES_FIELD_NUMBER: _ClassVar[int]
    nodes: _containers.RepeatedCompositeFieldContainer[NodeOutline]
    def __init__(self, nodes: _Optional[_Iterable[_Union[NodeOutline, _Mapping]]] = ...) -> None: ...

class RegisteredSaver(_message.Message):
    __slots__ = ["name", "object_name"]
    NAME_FIELD_NUMBER: _ClassVar[int]
    OBJECT_NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    object_name: str
    def __init__(self, name: _Optional[str] = ..., object_name: _Optional[str] = ...) -> None: ...

class SerializedNodes(_message.Message):
    __slots__ = ["nodes"]
    NODES_FIELD_NUMBER: _ClassVar[int]
    nodes: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, nodes: _Optional[_Iterable[bytes]] = ...) -> None: ...

class TrackableObjectGraph(_message.Message):
    __slots__ = ["forms_version", "nodes"]
    class TrackableObject(_message.Message):
        __slots__ = ["attributes", "children", "form", "has_checkpoint_values", "registered_saver", "slot_variables"]
        class ObjectReference(_message.Message):
            __slots__ = ["local_name", "node_id"]
            LOCAL_NAME_FIELD_NUMBER: _ClassVar[int]
            NODE_ID_FIELD_NUMBER: _ClassVar[int]
            local_name: str
            node_id: int
            def __init__(self, node_id: _Optional[int] = ..., local_name: _Optional[str] = ...) -> None: ...
        class SerializedTensor(_message.Message):
            __slots__ = ["checkpoint_key", "full_name", "name"]
            CHECKPOINT_KEY_FIELD_NUMBER: _ClassVar[int]
            FULL_NAME_FIELD_NUMBER: _ClassVar[int]
            NAME_FIELD_NUMBER: _ClassVar[int]
            checkpoint_key: str
            full_name: str
            name: str
            def __init__(self, name: _Optional[str] = ..., full_name: _Optional[str] = ..., checkpoint_key: _Optional[str] = ...) -> None: ...
        class SlotVariableReference(_message.Message):
            __slots__ = ["original_variable_node_id", "slot_name", "slot_variable_node_id"]
            ORIGINAL_VARIABLE_NODE_ID_FIELD_NUMBER: _ClassVar[int]
            SLOT_NAME_FIELD_NUMBER: _ClassVar[int]
            SLOT_VARIABLE_NODE_ID_FIELD_NUMBER: _ClassVar[int]
            original_variable_node_id: int
            slot_name: str
            slot_variable_node_id: int
            def __init__(self, original_variable_node_id: _Optional[int] = ..., slot_name: _Optional[str] = ..., slot_variable_node_id: _Optional[int] = ...) -> None: ...
        ATTRIBUTES_FIELD_NUMBER: _ClassVar[int]
        CHILDREN_FIELD_NUMBER: _ClassVar[int]
        FORM_FIELD_NUMBER: _ClassVar[int]
        HAS_CHECKPOINT_VALUES_FIELD_NUMBER: _ClassVar[int]
        REGISTERED_SAVER_FIELD_NUMBER: _ClassVar[int]
        SLOT_VARIABLES_FIELD_NUMBER: _ClassVar[int]
        attributes: _containers.RepeatedCompositeFieldContainer[TrackableObjectGraph.TrackableObject.SerializedTensor]
        children: _containers.RepeatedCompositeFieldContainer[TrackableObjectGraph.TrackableObject.ObjectReference]
        form: str
        has_checkpoint_values: BoolValue
        registered_saver: RegisteredSaver
        slot_variables: _containers.RepeatedCompositeFieldContainer[TrackableObjectGraph.TrackableObject.SlotVariableReference]
        def __init__(self, children: _Optional[_Iterable[_Union[TrackableObjectGraph.TrackableObject.ObjectReference, _Mapping]]] = ..., attributes: _Optional[_Iterable[_Union[TrackableObjectGraph.TrackableObject.SerializedTensor, _Mapping]]] = ..., slot_variables: _Optional[_Iterable[_Union[TrackableObjectGraph.TrackableObject.SlotVariableReference, _Mapping]]] = ..., registered_saver: _Optional[_Union[RegisteredSaver, _Mapping]] = ..., has_checkpoint_values: _Optional[_Union[BoolValue, _Mapping]] = ..., form: _Optional[str] = ...) -> None: ...
    FORMS_VERSION_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    forms_version: int
    nodes: _containers.RepeatedCompositeFieldContainer[TrackableObjectGraph.TrackableObject]
    def __init__(self, nodes: _Optional[_Iterable[_Union[TrackableObjectGraph.TrackableObject, _Mapping]]] = ..., forms_version: _Optional[int] = ...) -> None: ...
