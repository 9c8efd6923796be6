"""The classes, attributes and views of PyTorch's tensors, for `save` and `load`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from checkpoint.adapters.pytorch import dtensor, internals
from checkpoint.values.traits import (
    KeepsTraits,
    Place,
    Traits,
    Unloadable,
    class_name,
    defined_class,
    not_defined,
)

# A subclass that has one of these of its own is more than its elements and its attributes.
_OWN_STATE = ("__torch_dispatch__", "__setstate__", "__reduce_ex__", "__del__")
_PLAIN = (torch.Tensor, nn.Parameter)


def _own_state(cls: type) -> str | None:
    base = nn.Parameter if issubclass(cls, nn.Parameter) else torch.Tensor
    own = (name for name in _OWN_STATE if getattr(cls, name, None) is not getattr(base, name, None))
    return next(own, "__slots__" if getattr(cls, "__slots__", ()) else None)


class TorchTraits(KeepsTraits):
    def block(self, obj: Any) -> object:
        is_plain = type(obj) in _PLAIN or not _is_no_ordinary_tensor(obj)
        if not is_plain or self.is_made_of_parts(obj):
            return None
        try:
            address = obj.untyped_storage().data_ptr()
        except RuntimeError:  # Not every device's tensors have an address.
            return None
        return (address, obj.is_cpu or obj.device) if address else None

    def is_ordinary(self, obj: Any) -> bool:
        if type(obj) not in _PLAIN or vars(obj) or obj.is_nested or self.is_made_of_parts(obj):
            return False
        return bool(obj.is_contiguous() and not (obj.is_conj() or obj.is_neg()))

    def place(self, obj: Any) -> Place:
        size, flags = obj.itemsize, ["conj"] * obj.is_conj() + ["neg"] * obj.is_neg()
        return Place(0, obj.storage_offset() * size, [step * size for step in obj.stride()], flags)

    def class_traits(self, obj: Any) -> Traits:
        if obj.is_nested:
            raise TypeError("a nested tensor has no saved form; save the tensors of unbind()")
        if type(obj) in _PLAIN or _is_no_ordinary_tensor(obj):
            return {}
        if method := _own_state(type(obj)):
            raise TypeError(
                f"a {type(obj).__name__} has its own {method}, so it could not come back as "
                "itself. Save it as a plain tensor, or use a Checkpoint"
            )
        return {"class": class_name(type(obj))}

    def is_made_of_parts(self, obj: Any) -> bool:
        return bool(obj.is_quantized or obj.layout is not torch.strided)

    def attributes(self, obj: Any) -> dict[str, Any]:
        return {} if not vars(obj) or _is_no_ordinary_tensor(obj) else dict(vars(obj))

    def with_class(self, tensor: Any, name: str) -> Any:
        cls = defined_class(name, torch.Tensor)
        if cls is None:
            raise not_defined(name)
        if method := _own_state(cls):
            raise Unloadable(
                f"it is a {name}, whose own {method} would have to run. Give like=, or "
                "framework='numpy' for the bare values"
            )
        needs_grad = tensor.requires_grad
        with internals.without_overrides():
            return torch.Tensor.as_subclass(tensor.detach(), cls).requires_grad_(needs_grad)

    def move(self, tensor: Any, saved_device: str, map_location: Any) -> None:
        try:
            moved = _at_location(tensor.detach(), saved_device, map_location)
        except Exception as error:
            raise Unloadable(f"map_location={map_location!r:.80} gives {error!r:.200}") from error
        internals.swap_data(tensor, moved.requires_grad_(tensor.requires_grad))

    def share_memory(self, views: Sequence[tuple[Any, Place]], size: int) -> None:
        with internals.without_overrides(), torch.no_grad():
            if len({tensor.device for tensor, _ in views}) > 1 or _are_in_place(views):
                return
            block = torch.zeros(size, dtype=torch.uint8, device=views[0][0].device)
            pairs = [(tensor, _view(block, tensor, place)) for tensor, place in views]
            for tensor, view in pairs:
                # Along an axis that was expanded, there is only one element to write.
                first = tuple(slice(None) if step else slice(1) for step in view.stride())
                view[first].copy_(tensor[first])
            if all(torch.equal(_bits(tensor), _bits(view)) for tensor, view in pairs):
                for tensor, view in pairs:
                    internals.swap_data(tensor, view.detach().requires_grad_(tensor.requires_grad))


def _at_location(tensor: torch.Tensor, saved_device: str, map_location: Any) -> torch.Tensor:
    """The forms of `map_location` are those of `torch.load`."""
    if isinstance(map_location, dict):
        return tensor.to(map_location.get(saved_device, saved_device))
    if not callable(map_location):
        return tensor.to(map_location)
    storage = map_location(tensor.untyped_storage(), saved_device)
    if storage is None:
        return tensor.to(saved_device)
    moved = torch.empty(0, dtype=tensor.dtype, device=storage.device)
    return moved.set_(storage, 0, tensor.shape, tensor.stride())


def _are_in_place(views: Sequence[tuple[Any, Place]]) -> bool:
    """Tell whether there is nothing to do, as for the views of a mapped file."""
    origins = {tensor.data_ptr() - place.offset for tensor, place in views}
    return views[0][0].is_meta or (
        len(origins) == 1
        and all(
            size == 1 or step * tensor.itemsize == stride
            for tensor, place in views
            for size, step, stride in zip(tensor.shape, tensor.stride(), place.strides, strict=True)
        )
        and not any(place.flags for _, place in views)
    )


def _is_no_ordinary_tensor(obj: Any) -> bool:
    """A DTensor is saved as the tensor that it stands for, and a lazy one is refused later."""
    return dtensor.local(obj) is not obj or nn.parameter.is_lazy(obj)


def _view(block: torch.Tensor, like: Any, place: Place) -> torch.Tensor:
    size = like.itemsize
    view = torch.empty(0, dtype=like.dtype, device=like.device)
    steps = [stride // size for stride in place.strides]
    view.set_(block.untyped_storage(), place.offset // size, like.shape, steps)
    view = internals.negated_view(view) if "neg" in place.flags else view
    return view.conj() if "conj" in place.flags else view


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)
