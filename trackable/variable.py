"""`Variable`: a named array of fixed shape and dtype that is updated in place."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from trackable.base import Trackable, no_constructor

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

Array = np.ndarray[Any, Any]

DEFAULT_NAME = "Variable"  # TensorFlow's name for a variable that was given none.


_NOT_GIVEN: Any = object()


class Shape(tuple[int, ...]):
    """A tuple that also has `as_list`, like TensorFlow's `TensorShape`."""

    __slots__ = ()

    def as_list(self) -> list[int]:
        return list(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (tuple(self),)  # Pickled as a plain tuple, to load without this package.


class Variable(Trackable, NDArrayOperatorsMixin):
    """Holds a copy of `value`, or of what it returns if it is a function.

    Arrays keep their dtype; Python numbers become float32 or int32. `initial_value` is
    TensorFlow's name for `value`, and `shape` is only checked.
    """

    # `__slots__` leaves the instance dict empty, so a walk sees at once that there are no children.
    __slots__ = ("_value", "name", "trainable")
    _value: Array
    name: str
    trainable: bool

    @no_constructor
    def __init__(
        self,
        value: Any = _NOT_GIVEN,
        dtype: DTypeLike | bool | None = None,
        name: str | None = None,
        trainable: bool = True,
        *,
        initial_value: Any = _NOT_GIVEN,
        shape: Iterable[int | None] | None = None,
    ) -> None:
        if (value is _NOT_GIVEN) == (initial_value is _NOT_GIVEN):
            raise TypeError("a Variable needs either value or initial_value")
        value = initial_value if value is _NOT_GIVEN else value
        if isinstance(dtype, bool):  # TensorFlow's second argument is `trainable`.
            trainable = dtype
            dtype = None
        array = _initial_value(value() if callable(value) else value, dtype)
        if shape is not None:
            _check_shape(array, tuple(shape))
        object.__setattr__(self, "_value", array)
        object.__setattr__(self, "name", (name or DEFAULT_NAME).removesuffix(":0"))
        object.__setattr__(self, "trainable", trainable)

    @property
    def shape(self) -> Shape:
        """The shape, as a tuple that also has `as_list()`."""
        return Shape(self._value.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The numpy dtype, which is `object` for strings."""
        return np.dtype(self._value.dtype)

    def numpy(self) -> Any:
        """Return a copy of the value. `np.asarray(variable)` gives the live memory instead."""
        return self._value.copy()[()]

    def read_value(self) -> Variable:
        """Return a copy that, like TensorFlow's tensor, acts as an array and has `numpy()`."""
        return variable_over(self._value.copy(), self.name, trainable=False)

    def assign(self, value: Any) -> Self:
        """Overwrite the value in place, and return this variable.

        `value` must have the variable's shape, and is cast to its dtype. An integer or bool
        variable refuses floats and numbers that do not fit, and a real one refuses complex numbers.
        """
        self._value[...] = self._operand(value)
        return self

    def assign_add(self, delta: Any) -> Self:
        """Add `delta` in place, and return this variable. `delta` is checked as in `assign`."""
        np.add(self._value, self._operand(delta), out=self._value)
        return self

    def assign_sub(self, delta: Any) -> Self:
        """Subtract `delta` in place, and return this variable. It is checked as in `assign`."""
        np.subtract(self._value, self._operand(delta), out=self._value)
        return self

    def _operand(self, value: Any) -> Array:
        array = _as_bytes(value) if self.dtype == object else np.asarray(value)
        if array.shape != self.shape:
            raise ValueError(f"variable {self.name!r} has shape {self.shape}, not {array.shape}")
        whole = self.dtype.kind in "biu"
        if (whole and array.dtype.kind in "fc") or array.dtype.kind == "c" != self.dtype.kind:
            raise TypeError(f"variable {self.name!r} has dtype {self.dtype}, not {array.dtype}")
        converted = array.astype(self.dtype, copy=False)
        if whole and converted is not array and not np.array_equal(converted, array):
            raise OverflowError(f"the value does not fit variable {self.name!r} ({self.dtype})")
        return converted

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        children = super()._trackable_children(save_type, **kwargs)
        return {name: child for name, child in children.items() if name not in Variable.__slots__}

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is None:  # numpy 1 does not accept copy=None.
            return np.asarray(self._value, dtype)
        return np.array(self._value, dtype=dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        outputs = kwargs.get("out", ())
        if outputs:
            kwargs["out"] = tuple(map(_live, outputs))
        result = getattr(ufunc, method)(*map(_live, inputs), **kwargs)
        return outputs[0] if len(outputs) == 1 else result  # `v += 1` leaves `v` a Variable.

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name.startswith(("_", "resize", "setflags")) or not hasattr(np.ndarray, name):
                raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
            return getattr(self._value, name)

    def __getitem__(self, index: Any) -> Any:
        return self._value[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        self._value[index] = value

    def __len__(self) -> int:
        return len(self._value)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._value)

    def __bool__(self) -> bool:
        return bool(self._value)

    def __int__(self) -> int:
        return int(self._value)

    def __index__(self) -> int:
        return self._value.__index__()

    def __float__(self) -> float:
        return float(self._value)

    def __complex__(self) -> complex:
        return complex(self._value)

    def __format__(self, spec: str) -> str:
        return format(self._value, spec) if spec else repr(self)

    def __hash__(self) -> int:
        return id(self)

    def __repr__(self) -> str:
        values = np.array2string(self._value, threshold=10)
        return f"<Variable {self.name!r} shape={self.shape} dtype={self.dtype} {values}>"


# Returns the array in which a variable keeps its value.
memory_of: Callable[[Variable], Array] = operator.attrgetter("_value")


def variable_over(array: Array, name: str, trainable: bool) -> Variable:
    """Return a variable that uses `array` as its memory."""
    variable = Variable(False, name=name, trainable=trainable)
    object.__setattr__(variable, "_value", array)
    return variable


def _live(value: Any) -> Any:
    return memory_of(value) if isinstance(value, Variable) else value


def _initial_value(value: Any, dtype: DTypeLike | None) -> Array:
    if isinstance(dtype, str) and dtype not in np.sctypeDict:
        import ml_dtypes  # noqa: F401  Teaches numpy names such as "bfloat16".

        dtype = object if dtype == "string" else dtype

    array = np.array(_live(value), dtype=dtype, order="C")
    if array.dtype.kind in "OSUT":
        return _as_bytes(value)
    if dtype is None and not _has_dtype(value):
        if array.dtype == np.float64:
            return array.astype(np.float32)
        if array.dtype == np.int64 and np.array_equal(array, array.astype(np.int32)):
            return array.astype(np.int32)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _check_shape(array: Array, shape: tuple[int | None, ...]) -> None:
    sizes = zip(shape, array.shape, strict=False)
    if len(shape) != array.ndim or any(given not in (None, size) for given, size in sizes):
        raise ValueError(f"expected an initial value of shape {shape}, found {array.shape}")


def _has_dtype(value: Any) -> bool:
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return hasattr(value, "dtype")


def _as_bytes(value: Any) -> Array:
    strings = np.array(_live(value), dtype=object, order="C")
    flat = strings.reshape(-1)
    for i, item in enumerate(flat):
        if not isinstance(item, str | bytes):
            raise TypeError(f"a variable holds numbers or strings, not {type(item).__name__}")
        flat[i] = item.encode() if isinstance(item, str) else bytes(item)
    return strings
