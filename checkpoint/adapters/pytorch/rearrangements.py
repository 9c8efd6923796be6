"""Finding out how a function cuts and joins tensors, by running it on tensors without data."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

_ATEN = torch.ops.aten


class Rearrangements(TorchDispatchMode):  # type: ignore[misc]
    """While it is entered, it follows what becomes of `inputs`. docs/formats.md has the terms."""

    def __init__(self, inputs: Mapping[str, Any]) -> None:
        super().__init__()
        # By storage: the contiguous tensor that fills it, which also keeps it alive, and its term.
        self._known = {_storage(each): (each, name) for name, each in reversed([*inputs.items()])}

    def term_of(self, tensor: Any) -> Any:
        """Return how `tensor` follows from the inputs, or None if that took any arithmetic."""
        whole, term = self._known.get(_storage(tensor), (None, None))
        if whole is None or whole.dtype != tensor.dtype:
            return None
        if tensor.shape == whole.shape and tensor.is_contiguous():
            return term
        layout = tensor.storage_offset(), list(tensor.shape), list(tensor.stride())
        return ["view", term, list(whole.shape), *layout]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, term = func(*args, **(kwargs or {})), None
        if func._schema.is_mutable:  # noqa: SLF001 (torch has no public way to ask.)
            self._known.clear()
        elif func is _ATEN.clone.default:
            term = self.term_of(args[0])
        elif func in (_ATEN.cat.default, _ATEN.stack.default):
            parts = [each.dtype == result.dtype and self.term_of(each) for each in args[0]]
            kind = "concatenate" if func is _ATEN.cat.default else "stack"
            term = [kind, parts, args[1] if len(args) > 1 else 0] if all(parts) else None
        if term and result.is_contiguous():
            self._known[_storage(result)] = result, term
        return result


def _storage(tensor: Any) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())
