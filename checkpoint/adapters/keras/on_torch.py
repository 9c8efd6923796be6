"""On torch a variable is saved as its parameter, which a torch optimizer may have slots for."""

from __future__ import annotations

from typing import Any

from checkpoint.adapters.pytorch.torch_tensors import TorchTensorAdapter
from checkpoint.protocol.adapter import Adapted, Adapter


class _ParameterAdapter(TorchTensorAdapter):
    def is_frozen(self, obj: Any) -> bool:
        # Keras makes parameters of its running statistics too, and those do change.
        return super().is_frozen(obj) and obj.ndim > 1


_PARAMETER = _ParameterAdapter()


class AsParameter(Adapter):
    is_wrapper = True

    def inner(self, obj: Any) -> Any:
        return Adapted(obj.value, _PARAMETER)

    def must_be_saved(self, obj: Any) -> bool:
        return True
