"""The analyser's operations. Each infers facts about its edges, and computes its outputs."""

from __future__ import annotations

import abc
import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Protocol

import attrs
import numpy as np

from checkpoint.analysis.facts import UNKNOWN, Dims, FactConflict, TensorFact, unify
from checkpoint.analysis.overflow import overflow_error
from checkpoint.errors import UsageError
from checkpoint.tensor import dtypes, floats, regions, tensors
from checkpoint.tensor.regions import Box, Shape
from checkpoint.tensor.tensors import Array

__all__ = [
    *("Cast", "Concat", "Constant", "Mean", "Pad", "Reshape"),
    *("Slice", "Split", "Squeeze", "Stack", "Transpose"),
]

Facts = Sequence[TensorFact]
Inferred = tuple[Facts, Facts]


class Input(Protocol):
    """A tensor that is fetched only as far as an operation asks for it."""

    @property
    def shape(self) -> Shape: ...

    def read(self, box: Box | None = None) -> Array: ...

    def chunks(self) -> Iterator[Array]: ...


class Op(abc.ABC):
    input_count: ClassVar[int | None] = 1  # None: one or more.
    output_count: ClassVar[int | None] = 1

    @abc.abstractmethod
    def infer(self, inputs: Facts, outputs: Facts) -> Inferred:
        """Return a fact for each input and output, to be unified with what is known."""

    @abc.abstractmethod
    def compute(self, inputs: Sequence[Input], outputs: Facts, which: int) -> Array:
        """Return output number `which`. The dtype and shape of each output are known."""

    def __str__(self) -> str:
        fields = attrs.asdict(self, recurse=False).items()  # type: ignore[arg-type]
        given = ", ".join(f"{name}={value!s:.60}" for name, value in fields if value is not None)
        return f"{type(self).__name__.lower()}({given})"


def _axes(items: Any) -> tuple[int, ...] | None:
    return None if items is None else tuple(map(operator.index, items))


def _weights(items: Any) -> tuple[float, ...] | None:
    return None if items is None else tuple(map(float, items))


def _sizes(items: Any) -> Dims | None:
    """Convert sizes, in which -1 and None both mean a size to infer."""
    return (
        None
        if items is None
        else tuple(None if size in (-1, None) else _size(size) for size in items)
    )


def _size(size: Any) -> int:
    if not isinstance(size, int | np.integer) or size < 0:
        raise UsageError(f"expected a size, or -1 to infer it, found {size!r}")
    return int(size)


def _dtype(dtype: Any) -> dtypes.DType | None:
    return TensorFact(dtype).dtype


def _common_dtype(*facts: TensorFact) -> dtypes.DType | None:
    return next((fact.dtype for fact in facts if fact.dtype), None)


def _with_rank(fact: TensorFact, rank: int) -> Dims:
    return unify(fact, TensorFact(None, [None] * rank)).dims


def _axis(axis: int, rank: int, fact: TensorFact) -> int:
    if not -rank <= axis < rank:
        raise FactConflict(f"{fact} has no axis {axis}")
    return axis % rank


def _along(axis: int, facts: Facts) -> tuple[list[int | None], Any] | None:
    """Return the size along `axis` of each tensor, where they agree on all other axes.

    Also returns a function that makes their common fact for a given size. The result is None if no
    tensor's rank is known.
    """
    rank = next((len(fact.dims) for fact in facts if not fact.open), None)
    if rank is None:
        return None
    axis = _axis(axis, rank, next(fact for fact in facts if not fact.open))
    shapes = [_with_rank(fact, rank) for fact in facts]
    dims = [
        next((size for size in sizes if size is not None), None)
        for sizes in zip(*shapes, strict=True)
    ]

    def sized(size: int | None) -> TensorFact:
        return TensorFact(_common_dtype(*facts), [*dims[:axis], size, *dims[axis + 1 :]])

    return [shape[axis] for shape in shapes], sized


def _only_dtype(inputs: Facts, outputs: Facts) -> Inferred:
    fact = TensorFact(_common_dtype(*inputs, *outputs))
    return [fact] * len(inputs), [fact] * len(outputs)


def _parts_and_whole(
    axis: int, parts: Facts, whole: TensorFact, given: Dims | None = None
) -> Inferred:
    along = _along(axis, [whole, *parts])
    if along is None:
        return _only_dtype(parts, [whole])
    (total, *sizes), sized = along
    sizes = [
        size if stated is None else stated
        for size, stated in zip(sizes, given or sizes, strict=True)
    ]
    known = sum(size for size in sizes if size is not None)
    if total is not None and known > total:
        raise FactConflict(f"parts of sizes {sizes} do not fit into {whole}")
    if None not in sizes:
        total = known
    elif total is not None and sizes.count(None) == 1:
        sizes[sizes.index(None)] = total - known
    return list(map(sized, sizes)), [sized(total)]


def _box_along(shape: Shape, axis: int, start: int, stop: int) -> Box:
    box = list(regions.whole(shape))
    box[axis] = start, stop
    return tuple(box)


def _blank(fact: TensorFact, fill: Any = None) -> Array:
    assert fact.dtype is not None and fact.known_shape is not None
    if fill is None:
        return np.empty(fact.known_shape, fact.dtype.dtype)
    if fact.dtype is dtypes.STRING:
        fill = tensors.as_array(fill or b"", "the value")
    return np.full(fact.known_shape, fill, fact.dtype.dtype)


@attrs.frozen
class Cast(Op):
    """Converts to `dtype`, by default the one that the output must have."""

    dtype: dtypes.DType | None = attrs.field(default=None, converter=_dtype)

    def infer(self, inputs: Facts, outputs: Facts) -> Inferred:
        old, new = inputs[0].dtype, self.dtype or outputs[0].dtype
        lossy = (
            old
            and new
            and (not old.size or not new.size or (old.is_complex and not new.is_complex))
        )
        if lossy and old is not new:
            raise FactConflict(f"{inputs[0]} cannot be cast to {new}")
        return [TensorFact(None, outputs[0].shape)], [TensorFact(self.dtype, inputs[0].shape)]

    def compute(self, inputs: Sequence[Input], outputs: Facts, which: int) -> Array:
        result, start, lost = _blank(outputs[0]), 0, 0
        for chunk in inputs[0].chunks():
            # Some of ml_dtypes' types can be cast to each other only by way of float32.
            castable = np.can_cast(chunk.dtype, result.dtype, "unsafe")
            cast = result.reshape(-1)[start : start + chunk.size]
            with np.errstate(over="ignore", invalid="ignore"):
                cast[...] = chunk if castable else chunk.astype("f4")
            lost += floats.count_overflows(chunk, cast)
            start += chunk.size
        if lost:
            raise overflow_error(lost, result.dtype)
        return result


@attrs.frozen
class ScaledCast(Cast):
    """A cast of quantized floats that lie beside `scale`. Widening them alone would be wrong."""

    scale: str = ""

    def infer(self, inputs: Facts, outputs: Facts) -> Inferred:
        old, new = inputs[0].dtype, self.dtype or outputs[0].dtype
        if old and new and floats.is_widening_quantized(old, new):
            raise FactConflict(floats.scale_is_lost(old, new, self.scale))
        return super().infer(inputs, outputs)


@attrs.frozen
class Transpose(Op):
    """Permutes the axes. Without `axes`, it reverses them."""

    axes: tuple[int, ...] | None = attrs.field(default=None, converter=_axes)

    def __attrs_post_init__(self) -> None:
        if self.axes is not None and sorted(self.axes) != list(range(len(self.axes))):
            raise UsageError(f"axes: expected each of 0 to {len(self.axes) - 1}, found {self.axes}")

    def infer(self, inputs: Facts, outputs: Facts) -> Inferred:
        closed = [len(fact.dims) for fact in (*inputs, *outputs) if not fact.open]
        if self.axes is None and not closed:
            return _only_dtype(inputs, outputs)
        axes = tuple(reversed(range(closed[0]))) if self.axes is None else self.axes
        old, new = _with_rank(inputs[0], len(axes)), _with_rank(outputs[0], len(axes))
        dtype = _common_dtype(*inputs, *outputs)
        before = TensorFact(dtype, [new[axes.index(axis)] for axis in range(len(axes))])
        return [before], [TensorFact(dtype, [old[axis] for axis in axes])]

    def compute(self, inputs: Sequence[Input], outputs: Facts, which: int) -> Array:
        return inputs[0].read().transpose(self.axes)


@attrs.frozen
class Reshape(Op):
    """Changes the shape. Any sizes may be -1, or `shape` omitted, if the output settles them."""

    shape: Dims | None = attrs.field(default=None, converter=_sizes)

    def infer(self, inputs: Facts, outputs: Facts) -> Inferred:
        dtype = _common_dtype(*inputs, *outputs)
        old, new = inputs[0], unify(outputs[0], TensorFact(dtype, self.shape))
        return [self._filled(old, new)], [self._filled(new, old)]

    def _filled(self, fact: TensorFact, other: TensorFact) -> TensorFact:
        dims = fact.shape
        if other.known_shape is not None and not fact.open:
            count = math.prod(other.known_shape)
            known = math.prod(size for size in fact.dims if size is not None)
            if (count % known if known else count) or (None not in dims and count != known):
                raise FactConflict(f"{other} and {fact} cannot have the same number of elements")
            if known and dims.count(None) == 1:
                dims = tuple(count // known if size is None else size for size in dims)
        return TensorFact(_common_dtype(fact, other), dims)

    def compute(self, inputs: Sequence[Input], outputs: Facts, which: int) -> Array:
        return inputs[0].read().reshape(outputs[0].known_shape or ())


@attrs.frozen
class Squeeze(Op):
    """Removes an axis of size 1. Without `axis`, it removes all such axes."""

    axis: int | None = None

    def infer(self, inputs: Facts, outputs: Facts) -> Inferred:
        if self.axis is not None:
            return Stack(self.axis).infer(outputs, inputs)[::-1]
        if inputs[0].known_shape is None:
            return _only_dtype(inputs, outputs)
        dims = [size for size in inputs[0].dims if size != 1]
        return _only_dtype(inputs, outputs)[0], [TensorFact(inputs[0].dtype, dims)]

    def compute(self, inputs: Sequence[Input], outputs: Facts, which: int) -> Array:
        return inputs[0].read().squeeze(self.axis)


@attrs.frozen
class Slice(Op):
    """Keeps `start:stop` along an axis. A bound beyond the axis is a conflict."""

    axis: int = 0
    start: int | None = None
    stop: int | None = None

    def infer(self, inputs: Facts, outputs: Facts) -> Inferred:
        along = _along(self.axis, [*inputs, *outputs])
        if along is None:
            return _only_dtype(inputs, outputs)
        (size, _), sized = along
        if size is not None and max(abs(self.start or 0), abs(self.stop or 0)) > size:
            raise FactConflict(f"{self.start}:{self.stop} does not lie within {inputs[0]}")
        return [sized(None)], [
            sized(None if size is None else len(range(size)[self.start : self.stop]))
        ]

    def compute(self, inputs: Sequence[Input], outputs: Facts, which: int) -> Array:
        kept = range(inputs[0].shape[self.axis])[self.start : self.stop]
        return inputs[0].read(
            _box_along(inputs[0].shape, self.axis, kept.start, kept.start + len(kept))
        )


@attrs.frozen
class Pad(Op):
    """Extends an axis at its end to `size`, by default the size that the output must have."""

    axis: int = 0
    size: int | None = attrs.field(default=None, converter=attrs.converters.optional(_size))
    value: Any = 0

    def infer(self, inputs: Facts, outputs: Facts) -> Inferred:
        along = _along(self.axis, [*inputs, *outputs])
        if along is None:
            return _only_dtype(inputs, outputs)
        (old, new), sized = along
        new = new if self.size is None else self.size
        if old is not None and new is not None and new < old:
            raise FactConflict(f"{inputs[0]} cannot be padded to the smaller {sized(new)}")
        return [sized(None)], [sized(new)]

    def compute(self, inputs: Sequence[Input], outputs: Facts, which: int) -> Array:
        result = _blank(outputs[0], self.value)
        result[regions.index_of(regions.whole(inputs[0].shape))] = inputs[0].read()
        return result


@attrs.frozen
class Split(Op):
    """Cuts a tensor along an axis, into one part for each output.

    Sizes that are -1 or left out follow from the outputs. `even` makes all parts the same size.
    """

    output_count: ClassVar[int | None] = None
    axis: int = 0
    sizes: Dims | None = attrs.field(default=None, converter=_sizes)
    even: bool = attrs.field(default=False, validator=attrs.validators.in_((False, True)))

    def infer(self, inputs: Facts, outputs: Facts) -> Inferred:
        sizes = self.sizes
        if sizes is not None and len(sizes) != len(outputs):
            raise FactConflict(f"there are {len(sizes)} sizes for {len(outputs)} outputs")
        if self.even and (along := _along(self.axis, inputs)) and along[0][0] is not None:
            sizes = (along[0][0] // len(outputs),) * len(outputs)
        return _parts_and_whole(self.axis, outputs, inputs[0], sizes)[::-1]

    def compute(self, inputs: Sequence[Input], outputs: Facts, which: int) -> Array:
        sizes = [fact.dims[self.axis] or 0 for fact in outputs]
        start = sum(sizes[:which])
        return inputs[0].read(_box_along(inputs[0].shape, self.axis, start, start + sizes[which]))


@attrs.frozen
class Concat(Op):
    """Joins tensors along an existing axis."""

    input_count: ClassVar[int | None] = None
    axis: int = 0

    def infer(self, inputs: Facts, outputs: Facts) -> Inferred:
        return _parts_and_whole(self.axis, inputs, outputs[0])

    def compute(self, inputs: Sequence[Input], outputs: Facts, which: int) -> Array:
        result, start = _blank(outputs[0]), 0
        for each in inputs:
            stop = start + each.shape[self.axis]
            result[regions.index_of(_box_along(result.shape, self.axis, start, stop))] = each.read()
            start = stop
        return result


@attrs.frozen
class Stack(Op):
    """Joins tensors of one shape along a new axis."""

    input_count: ClassVar[int | None] = None
    axis: int = 0

    def infer(self, inputs: Facts, outputs: Facts) -> Inferred:
        part, whole = _common(inputs), outputs[0]
        if part.open and whole.open:
            return _only_dtype(inputs, outputs)
        rank = len(whole.dims) if part.open else len(part.dims) + 1
        axis, dtype = _axis(self.axis, rank, whole), _common_dtype(part, whole)
        dims = _with_rank(whole, rank)
        part = unify(part, TensorFact(dtype, dims[:axis] + dims[axis + 1 :]))
        stacked = TensorFact(dtype, [*part.dims[:axis], len(inputs), *part.dims[axis:]])
        return [part] * len(inputs), [stacked]

    def compute(self, inputs: Sequence[Input], outputs: Facts, which: int) -> Array:
        result = _blank(outputs[0])
        for i, each in enumerate(inputs):
            np.moveaxis(result, self.axis, 0)[i, ...] = each.read()
        return result


def _common(facts: Facts) -> TensorFact:
    return functools.reduce(unify, (TensorFact(fact.dtype, fact.shape) for fact in facts))


@attrs.frozen
class Mean(Op):
    """The weighted mean of floats, accumulated in float64."""

    input_count: ClassVar[int | None] = None
    weights: tuple[float, ...] | None = attrs.field(default=None, converter=_weights)

    def __attrs_post_init__(self) -> None:
        if self.weights is not None and not 0 < abs(sum(self.weights)) < math.inf:
            raise UsageError(f"weights: expected a finite sum that is not 0, found {self.weights}")

    def infer(self, inputs: Facts, outputs: Facts) -> Inferred:
        fact = _common([*inputs, *outputs])
        if self.weights is not None and len(self.weights) != len(inputs):
            raise FactConflict(f"there are {len(self.weights)} weights for {len(inputs)} inputs")
        if fact.dtype and not (fact.dtype.is_floating or fact.dtype.is_complex):
            raise FactConflict(f"expected floats, found {fact}")
        return [fact] * len(inputs), [fact]

    def compute(self, inputs: Sequence[Input], outputs: Facts, which: int) -> Array:
        weights = self.weights or (1,) * len(inputs)
        result, start = _blank(outputs[0]), 0
        wide = np.complex128 if result.dtype.kind == "c" else np.float64
        for chunks in zip(*(each.chunks() for each in inputs), strict=True):
            total = np.zeros(chunks[0].size, wide)
            for weight, chunk in zip(weights, chunks, strict=True):
                total += weight * chunk.astype(wide)
            result.reshape(-1)[start : start + total.size] = total / sum(weights)
            start += total.size
        return result


@attrs.frozen(eq=False)
class Constant(Op):
    """A fixed tensor. A scalar `value` fills it; an omitted dtype or shape is inferred."""

    input_count: ClassVar[int | None] = 0
    value: Any
    dtype: dtypes.DType | None = attrs.field(default=None, converter=_dtype)
    shape: Dims | None = attrs.field(default=None, converter=_sizes)

    def __attrs_post_init__(self) -> None:
        np.shape(self.value)  # Makes a ragged list fail now, while its recipe step is known.

    def infer(self, inputs: Facts, outputs: Facts) -> Inferred:
        shape = np.shape(self.value) or None if self.shape is None else self.shape
        fact = TensorFact(self.dtype or getattr(self.value, "dtype", None), shape)
        return [], [unify(fact, TensorFact(None, np.shape(self.value) or None))]

    def compute(self, inputs: Sequence[Input], outputs: Facts, which: int) -> Array:
        return _blank(outputs[0], self.value)


@attrs.frozen
class SameShape(Op):
    """A constraint without outputs, which ties a slot's shape to its variable's."""

    input_count: ClassVar[int | None] = 2
    output_count: ClassVar[int | None] = 0
    dtype_too: bool = False

    def infer(self, inputs: Facts, outputs: Facts) -> Inferred:
        return [
            UNKNOWN,
            TensorFact(inputs[0].dtype if self.dtype_too else None, inputs[0].shape),
        ], []

    def compute(self, inputs: Sequence[Input], outputs: Facts, which: int) -> Array:
        raise IndexError("it has no outputs")
