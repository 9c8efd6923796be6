"""The pickle that `torch.save` would write, for the trainers' files, which must be their own."""

from __future__ import annotations

import io
import pickle
import re
import types
from typing import Any, NamedTuple

import torch

from checkpoint.adapters.pytorch import internals
from checkpoint.adapters.pytorch.torch_tensors import TorchTensorAdapter
from checkpoint.formats.pytorch.pickled_tensors import storage_kind_of
from checkpoint.tensor.tensors import Array, Lazy

_PLAIN = frozenset({type(None), bool, int, float, str, tuple, list, dict})
_OF_ANY_TENSOR = re.compile(
    r"collections\.OrderedDict|torch\.(Tensor|dtype|nn\.parameter\.Parameter|(storage\.)?\w+Storage"
    r"|_utils\._rebuild_(tensor_v[23]|parameter))"
)


class Pickled(NamedTuple):
    data: bytes
    storages: list[Array | Lazy]  # Their bytes, which are still those of the live tensors.
    names: set[str]  # The classes and functions that it needs besides those of any tensor.


def pickled(value: Any) -> Pickled:
    pickler = _Pickler(file := io.BytesIO())
    pickler.dump(value)
    adapter = TorchTensorAdapter()
    flat = (torch.empty(0, dtype=torch.uint8, device=s.device).set_(s) for s in pickler.storages)
    return Pickled(file.getvalue(), list(map(adapter.value, flat)), pickler.names())


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=2)
        self.storages: list[Any] = []
        self._named: set[Any] = set()
        self._known: dict[int, tuple[str, Any]] = {}

    def names(self) -> set[str]:
        found = {f"{each.__module__}.{each.__qualname__}" for each in self._named}
        return {name for name in found if not _OF_ANY_TENSOR.fullmatch(name)}

    def persistent_id(self, obj: Any) -> Any:
        kind = type(obj)
        if kind in _PLAIN:
            return None
        self._named.add(obj if isinstance(obj, type | types.FunctionType) else kind)
        if kind is torch.storage.TypedStorage:
            storage, dtype = internals.untyped_storage(obj), obj.dtype
            storage_class = _storage_class(dtype)
        elif kind is torch.UntypedStorage:
            storage, dtype, storage_class = obj, torch.uint8, kind
        else:
            return None
        number = internals.storage_number(storage)
        if number not in self._known:
            self._known[number] = str(len(self.storages)), dtype
            self.storages.append(storage)
        key, first_dtype = self._known[number]
        if dtype != first_dtype and storage.nbytes():  # torch would read both as the first.
            raise pickle.PicklingError(f"tensors of {first_dtype} and {dtype} share their memory")
        location = torch.serialization.location_tag(storage)
        return "storage", storage_class, key, location, storage.nbytes() // dtype.itemsize


def _storage_class(dtype: torch.dtype) -> Any:
    name = str(dtype).removeprefix("torch.")
    if "x" in name and name.startswith("q"):  # It has several elements in a byte.
        return getattr(torch, f"QUInt{name.removeprefix('quint')}Storage")
    return getattr(torch, f"{storage_kind_of(name.removeprefix('q'), name[0] == 'q')}Storage")
