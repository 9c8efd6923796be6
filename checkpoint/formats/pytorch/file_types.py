"""The types that saved values get in a torch file that we write: the nearest that torch allows."""

from __future__ import annotations

import collections
import math
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from checkpoint.errors import UnsavableError
from checkpoint.formats.format import Unread
from checkpoint.formats.pytorch.pickled_tensors import storage_kind_of, torch_dtype
from checkpoint.formats.pytorch.pickler import Deferred, Fields
from checkpoint.formats.pytorch.unpickler import PERSISTENT, Call
from checkpoint.tensor import dtypes, tensors
from checkpoint.tensor.tag import SCALAR, Tag
from checkpoint.tensor.tensors import Array, Lazy
from checkpoint.values.config_types import Atom
from checkpoint.values.decoder import decode_inline
from checkpoint.values.loaded_types import SimplestTypes
from checkpoint.values.traits import Place, Traits

# torch lacks these, or packs them. Each has a wider type that holds all its values.
_WIDER = {
    **dict.fromkeys(["int4", "int2"], "int8"),
    **dict.fromkeys(["uint4", "uint2"], "uint8"),
    **dict.fromkeys(["float4_e2m1fn", "float8_e4m3b11fnuz"], "float32"),
}
_NO_HOOKS = "collections.OrderedDict", ()


class FileTensor(Deferred):
    """A tensor of the file. `storages.py` says where it lies before the pickle is written."""

    def __init__(self, key: str | None, value: Array | Lazy, tag: Tag) -> None:
        self.key, self.value, self.tag = key, value, tag
        self.dtype, self.shape = tensors.layout_of(value)
        self.type_name = self.dtype.dtype.name
        if tag.bit_type and torch_dtype(tag.bit_type)[0] is self.dtype:
            self.type_name = tag.bit_type
        self.place: Place | None = None  # In the memory that it was saved from.
        self.attributes: dict[str, Any] = {}
        self.quantizer: tuple[Any, ...] | None = None
        # Its storage's number and size, and its own start and strides there, all in elements.
        self.storage, self.storage_size, self.start = 0, math.prod(self.shape), 0
        self.strides = [
            math.prod(filter(None, self.shape[a + 1 :])) for a in range(len(self.shape))
        ]

    def call(self) -> Call:
        is_float = "float" in self.type_name or "complex" in self.type_name
        needs_grad = self.tag.needs_grad and is_float
        inner = self._rebuilding(needs_grad and not self.tag.is_parameter)
        return _with_role(inner, self.tag.is_parameter, needs_grad, self.attributes)

    def _rebuilding(self, needs_grad: bool) -> Call:
        kind = storage_kind_of(self.type_name, is_quantized=bool(self.quantizer))
        storage_class = Call(f"torch.{kind}Storage" if kind else "torch.storage.UntypedStorage")
        size = self.storage_size * (1 if kind else self.dtype.size)
        identity = "storage", storage_class, str(self.storage), self.tag.device or "cpu", size
        view = Call(PERSISTENT, (identity,)), self.start, self.shape, tuple(self.strides)
        rest = needs_grad, Call(*_NO_HOOKS)
        if self.quantizer:
            return Call("torch._utils._rebuild_qtensor", (*view, self.quantizer, *rest))
        if kind:
            return Call("torch._utils._rebuild_tensor_v2", (*view, *rest))
        dtype = Call(f"torch.{self.type_name}")
        return Call("torch._utils._rebuild_tensor_v3", (*view, *rest, dtype))


def _with_role(tensor: Call, is_parameter: bool, needs_grad: bool, state: dict[str, Any]) -> Call:
    if is_parameter:
        arguments = tensor, needs_grad, Call(*_NO_HOOKS), *([state] if state else [])
        return Call("torch._utils._rebuild_parameter" + "_with_state" * bool(state), arguments)
    if not state:
        return tensor
    typed = Call(tensor.name), Call("torch.Tensor"), tensor.arguments, state
    return Call("torch._tensor._rebuild_from_type_v2", typed)


class TorchFileTypes(SimplestTypes):
    def __init__(self, has_notes: bool, is_live: bool) -> None:
        """Without notes, what the pickle cannot hold exactly would be lost, so it is refused."""
        self._has_notes, self._is_live = has_notes, is_live
        self.tensors: list[FileTensor] = []
        self.pickled_classes: set[str] = set()  # Those whose instances became dicts.
        self._first: dict[int, Any] = {}

    def record(self, name: str, fields: dict[Any, Any]) -> Any:
        self.pickled_classes.update([name] if "." in name else [])
        return Fields(fields)

    def tensor(self, tag: Tag, array: Any, like: Any) -> Any:
        key, value = (array.key, array.tensor) if isinstance(array, Unread) else (None, array)
        dtype, shape = tensors.layout_of(value)
        if dtype is dtypes.STRING or (dtype.size and tag.family == SCALAR.family):
            return super().tensor(tag, np.asarray(array), like)
        if (dtype is dtypes.VARIANT or dtype.name in _WIDER) and not self._has_notes:
            kind = "an input pipeline's or a rank's state" if dtype is dtypes.VARIANT else dtype
            raise UnsavableError(f"torch has no type for {kind}; exclude it or take only weights")
        if dtype is dtypes.VARIANT:
            return [each.serialized for each in np.asarray(array).flat]
        if dtype.name in _WIDER:
            wider = dtypes.BY_NAME[_WIDER[dtype.name]]
            key, value = None, Lazy(lambda: np.asarray(array).astype(wider.dtype), wider, shape)
        if tag.family != "torch":
            tag = Tag("torch").adding(bit_type=tag.bit_type)
        self.tensors.append(FileTensor(key, value, tag if self._is_live else tag.without_device()))
        return self.tensors[-1]

    def composite(self, tag: Tag, parts: dict[str, Any], like: Any) -> Any:
        if "quantized" in tag.details:
            return _quantized(parts)
        return _sparse(parts) if "sparse" in tag.details else parts

    def atom(self, atom: Atom, data: Any, like: Any) -> Any:
        if atom.tag == "torch.dtype" and torch_dtype(data)[0]:
            return Call(f"torch.{data}")
        if atom.tag in ("torch.device", "torch.Size"):
            return Call(atom.tag, (data,))
        if not isinstance(data, list) or atom.framework or atom.tag == "ListConfig":
            return data
        return data[0] if len(data) == 1 else tuple(data)

    def container(self, built: Any) -> Any:
        if isinstance(built, tuple) and hasattr(built, "_asdict"):
            return Fields(built._asdict())
        return built if isinstance(built, frozenset) else super().container(built)

    def told_apart(self, keys: Iterable[Any], path: tuple[Any, ...]) -> list[Any]:
        if not self._has_notes:
            return super().told_apart(keys, path)
        distinct: dict[Any, None] = {}
        for key in keys:
            while not isinstance(key, Hashable) or key in distinct:
                key = f"{key}~"
            distinct[key] = None
        return list(distinct)

    def with_traits(self, value: Any, traits: Traits) -> Any:
        # After a recipe, what was one object may have two values.
        first = self._first.setdefault(traits["same"], value) if "same" in traits else value
        if self._is_live and first is not value:
            return first
        if isinstance(value, FileTensor) and "view" in traits:
            value.place = Place(*traits["view"])
        if "attributes" in traits and isinstance(value, FileTensor | collections.OrderedDict):
            held = value.attributes if isinstance(value, FileTensor) else vars(value)
            held.update(decode_inline(traits["attributes"], self))
        return value


def _quantized(parts: dict[str, Any]) -> Any:
    tensor, scale, zero_point = parts["integers"], parts["scale"], parts["zero_point"]
    if "axis" not in parts:
        tensor.quantizer = Call("torch.per_tensor_affine"), scale, zero_point
    else:
        scheme = "torch.per_channel_affine" + "_float_qparams" * zero_point.dtype.is_floating
        tensor.quantizer = Call(scheme), scale, zero_point, parts["axis"]
    return tensor


def _sparse(parts: dict[str, Any]) -> Call:
    names = ["indices", "values", "size", "is_coalesced"]
    if parts["layout"] != "sparse_coo":
        names = ["compressed_indices", "plain_indices", "values", "size"]
    layout = Call("torch.serialization._get_layout", (f"torch.{parts['layout']}",))
    tensor = Call("torch._utils._rebuild_sparse_tensor", (layout, tuple(map(parts.get, names))))
    return _with_role(tensor, bool(parts.get("is_parameter")), bool(parts.get("requires_grad")), {})
