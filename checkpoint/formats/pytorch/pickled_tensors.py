"""torch's tensors as a pickle has them: views of storages that lie elsewhere in the file."""

from __future__ import annotations

import collections
import copy
import functools
import math
import operator
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from checkpoint.formats.leaves import Block, Leaf, View, checked_shape, unreadable_leaf
from checkpoint.formats.pytorch.pickled_arrays import raw_bytes
from checkpoint.formats.pytorch.pickled_data import Interpreter
from checkpoint.formats.pytorch.unpickler import PERSISTENT, Call
from checkpoint.formats.tree import Budget, SavedObject, Tagged, TreeTraits
from checkpoint.tensor import dtypes
from checkpoint.tensor.dtypes import DType
from checkpoint.tensor.tag import Tag

_STORAGES = {
    "Untyped": "uint8",
    "_Untyped": "uint8",
    "Byte": "uint8",
    "Char": "int8",
    "Short": "int16",
    "Int": "int32",
    "Long": "int64",
    "Half": "float16",
    "Float": "float32",
    "Double": "float64",
    "BFloat16": "bfloat16",
    "Bool": "bool",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
    "QInt8": "int8",
    "QUInt8": "uint8",
    "QInt32": "int32",
    "QUInt4x2": "uint8",
    "QUInt2x4": "uint8",
}
# These are read as unsigned integers of so many bits, and the tensor's tag has their name.
_AS_BITS = {
    **dict.fromkeys(["float8_e8m0fnu", "float4_e2m1fn_x2", "bits8", "bits1x8"], 8),
    **dict.fromkeys(["bits2x4", "bits4x2"], 8),
    **{f"{sign}int{bits}": 8 for sign in ("", "u") for bits in range(1, 8)},
    "bits16": 16,
    "complex32": 32,
}
_TORCH = Tag("torch")
_SPARSE = "torch:sparse"
_DEVICE = re.compile(r"(?!cpu)[a-z]{1,20}(:[0-9]{1,4})?")


class TorchStorage(NamedTuple):
    block: Block
    kind: str  # Such as "Float".
    location: str
    big_endian: bool = False
    start: int = 0  # In bytes. Only the oldest files have storages that are views of others.


def storage_kind(storage_class: Any) -> str:
    return str(storage_class.name.rpartition(".")[2].removesuffix("Storage"))


@functools.cache
def storage_kind_of(dtype_name: str, is_quantized: bool) -> str | None:
    """Return None for the newer dtypes, which lie in untyped storages."""
    kinds = (
        kind for kind, name in _STORAGES.items() if name == dtype_name and "Untyped" not in kind
    )
    return next((kind for kind in kinds if kind.startswith("Q") == is_quantized), None)


def element_size(kind: str) -> int:
    if kind not in _STORAGES:
        raise ValueError(f"it has a storage of the unknown type {kind!r:.60}")
    return dtypes.BY_NAME[_STORAGES[kind]].size


def torch_dtype(name: str) -> tuple[DType | None, Tag]:
    """Return the type that a dtype of torch is read as, and the tag of such a tensor."""
    name = name.removeprefix("torch.")
    if name in _AS_BITS:
        return dtypes.BY_NAME[f"uint{_AS_BITS[name]}"], _TORCH.adding(bit_type=name)
    found = dtypes.BY_NAME.get(name)
    return found if found and found.size else None, _TORCH


class TorchInterpreter(Interpreter):
    def __init__(
        self,
        budget: Budget,
        resolve: Callable[[Any], Any],
        read_embedded: Callable[[bytes], TorchStorage],
        traits: TreeTraits | None = None,
    ) -> None:
        """`resolve` gives the storage of a persistent id, and `read_embedded` that of a file."""
        super().__init__(budget, traits)
        self._resolve, self._read_embedded = resolve, read_embedded
        self._embedded: dict[int, TorchStorage] = {}
        self._views: dict[object, Leaf] = {}
        self._uses: collections.Counter[Leaf] = collections.Counter()

    def tree(self, pickled: Any) -> Any:
        tree = super().tree(pickled)
        by_block: dict[Block, list[View]] = collections.defaultdict(list)
        for leaf, uses in self._uses.items():
            if uses > 1:
                self.traits.note_repeat(leaf)
            if uses > 0 and isinstance(leaf, View):
                by_block[leaf.block].append(leaf)
        for views in by_block.values():
            number = next(self.traits.numbers)
            for view in views:
                if len(views) > 1 or view.strides or view.adjustments:
                    self.traits.of(view)["view"] = [number, *_place_of(view)]
        return tree

    def _own_copy(self, leaf: Leaf) -> Leaf:
        """A tensor that has more than its elements is not the same as another view of them."""
        own = copy.copy(leaf)
        self._uses.update({leaf: -1, own: 1})
        return own

    def _note_state(self, tensor: Any, state: Any) -> None:
        is_pair = isinstance(state, tuple) and len(state) == 2
        for part in state if is_pair else [state]:
            if isinstance(part, dict) and part:
                self.traits.note_attributes(tensor, self._pairs(part.items()), self.budget)

    def name(self, name: str) -> Any:
        is_dtype = name.startswith("torch.") and torch_dtype(name)[0]
        return (
            Tagged("torch.dtype", name.removeprefix("torch.")) if is_dtype else super().name(name)
        )

    def call(self, name: str, call: Call) -> Any:
        arguments = call.arguments or ()
        if name in (PERSISTENT, "torch.storage._load_from_bytes"):
            found = self._storage(call)
            if not isinstance(found, TorchStorage):
                return found
            count = (found.block.size - found.start) // element_size(found.kind)
            return self.view(found, 0, (count,), (1,))
        if name == "torch.Size":
            return Tagged(
                name, checked_shape(arguments[0]) if -1 not in arguments[0] else arguments[0]
            )
        if name == "torch.device":
            return Tagged(
                name,
                ":".join(
                    f"{each:.20}" if isinstance(each, str) else f"{each:d}"
                    for each in arguments[:2]
                ),
            )
        if name.startswith("torch.") and (found := self._tensor(name.rpartition(".")[2], call)):
            return found
        return super().call(name, call)

    def _storage(self, call: Call) -> Any:
        [given] = call.arguments or ()
        if call.name == PERSISTENT:
            return self._resolve(given)
        if id(call) not in self._embedded:  # Plain `pickle` stores a whole file for each storage.
            data = raw_bytes(self.value(given))
            self.budget.spend(0, len(data))
            self._embedded[id(call)] = self._read_embedded(data)
        return self._embedded[id(call)]

    def _tensor(self, function: str, call: Call) -> Any:
        arguments = call.arguments or ()
        if function in ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3"):
            storage, offset, sizes, strides, *rest = arguments
            dtype = rest.pop(2).name if function.endswith("v3") else None
            flags = rest[2] if len(rest) > 2 and rest[2] else {}
            needs_grad = rest[:1] == [True]
            return self.view(
                self._storage(storage), offset, sizes, strides, dtype, needs_grad, flags
            )
        if function in ("_rebuild_parameter", "_rebuild_parameter_with_state", "Parameter"):
            return arguments and self._parameter(*arguments[:4])
        if function in ("_rebuild_from_type", "_rebuild_from_type_v2"):
            inner = arguments[0](*arguments[2])
            if not inner.name.endswith("_rebuild_wrapper_subclass"):
                return self._of_type(self.value(inner), arguments[1].name, arguments[3])
            made = arguments[1]()  # The subclass has its data in its attributes.
            made.state = arguments[3]
            parts = self.value(made)
            if isinstance(parts, SavedObject):
                self.traits.of(parts).update({"class": made.name, "parts_of": _TORCH.family})
            return parts
        if function == "_rebuild_sparse_tensor":
            is_script = type(arguments[0]) is int
            return self._sparse(*(_as_python_pickles(*arguments) if is_script else arguments))
        if function.startswith("_rebuild_device_tensor_from_"):
            moved = copy.copy(self.value(arguments[0]))
            moved.tag = _TORCH
            return moved
        if function == "_rebuild_meta_tensor_no_storage":
            return unreadable_leaf("meta", "it was on the meta device, so it has no data")
        return self._quantized(*arguments[:5]) if function == "_rebuild_qtensor" else None

    def _parameter(
        self, data: Any, needs_grad: Any = True, _: Any = None, state: Any = None
    ) -> Any:
        tensor = self.value(data)
        if isinstance(tensor, Leaf):
            tensor = self._own_copy(tensor)
            tensor.tag = (tensor.tag or _TORCH).adding(
                is_parameter=True, needs_grad=needs_grad is True
            )
        elif isinstance(tensor, Tagged) and tensor.content[:1] == (_SPARSE,):
            more = [["requires_grad", needs_grad is True], ["is_parameter", True]]
            tensor = Tagged("parts", _SPARSE, [*tensor.content[1], *more])
        else:
            return tensor
        self._note_state(tensor, state)
        return tensor

    def _of_type(self, tensor: Any, class_name: str, state: Any) -> Any:
        if isinstance(tensor, Leaf | Tagged):
            tensor = self._own_copy(tensor) if isinstance(tensor, Leaf) else tensor
            if class_name != "torch.Tensor":
                self.traits.of(tensor)["class"] = class_name
            self._note_state(tensor, state)
        return tensor

    def _sparse(self, layout: Call, data: Any) -> Tagged:
        name = (layout.arguments[0] if layout.arguments else layout.name).removeprefix("torch.")
        names = ["indices", "values", "size", "is_coalesced"]
        if name != "sparse_coo":
            names = ["compressed_indices", "plain_indices", "values", "size"]
        pairs = [[key, self.value(each)] for key, each in zip(names, data, strict=False)]
        return Tagged("parts", _SPARSE, [["layout", name], *pairs])

    def _quantized(self, stored: Call, offset: int, sizes: Any, strides: Any, scheme: Any) -> Any:
        storage = self._storage(stored)
        if "x" in storage.kind:
            return unreadable_leaf(storage.kind, "it is quantized to less than a byte")
        names = "scale", "zero_point", "axis"
        pairs = [[name, self.value(each)] for name, each in zip(names, scheme[1:], strict=False)]
        integers = self.view(storage, offset, sizes, strides)
        return Tagged("parts", "torch:quantized", [["integers", integers], *pairs])

    def view(
        self,
        storage: TorchStorage,
        offset: int,
        sizes: Any,
        steps: Any,
        dtype_name: str | None = None,
        needs_grad: bool = False,
        flags: Any = (),
    ) -> Leaf:
        """Two views of the same elements are one tensor, which is how ties are stored."""
        element_size(storage.kind)
        dtype, tag = torch_dtype(dtype_name or _STORAGES[storage.kind])
        if dtype is None:
            return unreadable_leaf(str(dtype_name), f"its dtype {dtype_name} is unknown")
        shape, strides = (
            checked_shape(sizes),
            tuple(checked_shape([step])[0] for step in steps[:65]),
        )
        pending = tuple(f for name, f in (("conj", np.conj), ("neg", np.negative)) if name in flags)
        start = storage.start + operator.index(offset) * dtype.size
        identity = (
            storage.block,
            start,
            shape,
            strides,
            dtype_name or storage.kind,
            pending,
            needs_grad,
        )
        if identity not in self._views or 0 in shape:
            view = View(storage.block, dtype, shape, start, strides, storage.big_endian)
            view.adjustments = pending
            device = storage.location if _DEVICE.fullmatch(storage.location) else None
            view.tag = tag.adding(needs_grad=needs_grad, device=device)
            self._views[identity] = view
        self._uses[self._views[identity]] += 1
        return self._views[identity]


def _as_python_pickles(layout: int, size: Any, _: bool, *rest: Any) -> tuple[Call, Any]:
    """TorchScript gives a sparse tensor's layout by number, and its parts before its hooks."""
    name = {1: "torch.sparse_coo", 2: "torch.sparse_csr"}[layout]
    return Call(name), (*rest[:-1], Call("torch.Size", (size,)))


def _place_of(view: View) -> tuple[int, list[int], list[str]]:
    steps = view.strides or [math.prod(view.shape[axis + 1 :]) for axis in range(len(view.shape))]
    flags = ["conj" if each is np.conj else "neg" for each in view.adjustments]
    return view.start, [step * view.dtype.size for step in steps], flags
