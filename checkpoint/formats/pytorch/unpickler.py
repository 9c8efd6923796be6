"""Reading a pickle with nothing imported and nothing called.

Every class or function that it names, and every call of one, becomes a `Call` that only keeps
what it is given. `pickled_data.py` then works out what those mean.
"""

from __future__ import annotations

import _compat_pickle
import itertools
import pickle
import struct
from collections.abc import Callable, Iterable
from typing import IO, Any, NamedTuple, NoReturn

from checkpoint.errors import over_limit
from checkpoint.formats.tree import Budget
from checkpoint.values.document import MAX_DEPTH, too_deep

# An operation takes a byte, so only a compressed pickle can reach this and four for each byte.
_FREE_OPERATIONS = 10_000_000
_KEY_HOLDERS = (tuple, frozenset)
_SMALL_READ = 1 << 16
_FLOAT = struct.Struct(">d")
PERSISTENT = "persistent id"  # No class has this name.

# The unpickler that is written in C takes gigabytes for a memo of ten bytes, and crashes on a
# deeply nested key. The standard library's other one lets us check each operation first.
_Standard: Any = vars(pickle)["_Unpickler"]


class JoblibArray(ValueError):
    """joblib puts an array's bytes between the operations, so its files are no pickles."""


class Call:
    """`name(*arguments)`, or without arguments the class or function itself."""

    __slots__ = ("arguments", "items", "name", "pairs", "state")

    def __init__(self, name: str, arguments: tuple[Any, ...] | None = None) -> None:
        self.name, self.arguments = name, arguments
        self.state: Any = None
        self.items: list[Any] = []  # What a list or set would have been given,
        self.pairs: list[tuple[Any, Any]] = []  # and what a dict would.

    def __call__(self, *arguments: Any) -> Call:
        return Call(self.name, arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.pairs.append((key, value))

    def append(self, item: Any) -> None:
        self.items.append(item)

    add = append


def check_keys(keys: Iterable[Any], budget: Budget) -> None:
    """Hashing a tuple visits every path through it, and recurses with no limit."""
    for _ in range(MAX_DEPTH + 1):
        holders = [key for key in keys if isinstance(key, _KEY_HOLDERS)]
        if not holders:
            return
        budget.spend(sum(map(len, holders)))
        keys = itertools.chain.from_iterable(holders)
    raise too_deep()


def _ends_early(_: Any = None) -> NoReturn:
    raise ValueError("it ends early: it is damaged or was cut short")


def _unknown_operation(_: Any) -> None:
    raise ValueError("it is damaged: it has an operation that pickle does not")


class _Unpickler(_Standard):  # type: ignore[misc]
    def __init__(self, stream: IO[bytes], end: int, stored_size: int) -> None:
        # Python 2 wrote text and bytes alike. This decoding can be undone exactly.
        super().__init__(stream, encoding="utf-8", errors="surrogateescape")
        self._stream, self._end = stream, end
        self._max_operations = _FREE_OPERATIONS + 4 * stored_size
        self.key_budget = Budget(stored_size)
        self.persistent_ids: list[Any] = []
        self.metastack: list[list[Any]] = []
        self.stack: list[Any] = []
        self.append = self.stack.append

    def read(self, size: int) -> bytes:
        """No memory is reserved for much more than is left of the stream."""
        if size > _SMALL_READ and size > self._end - self._stream.tell():
            _ends_early()
        data = self._stream.read(max(size, 0))
        return data if len(data) == size else _ends_early()

    def readline(self) -> bytes:
        line = self._stream.readline()
        return line if line.endswith(b"\n") else _ends_early()

    def load(self) -> Any:
        read, operation_of, to_float = self._stream.read, _OPERATIONS.get, _FLOAT.unpack
        for _ in range(self._max_operations):
            code = read(1)
            if code == pickle.BINFLOAT:  # Most of a large pickle is these.
                data = read(8)
                self.append(to_float(data)[0] if len(data) == 8 else _ends_early())
            elif code == pickle.STOP:
                return self.stack.pop()
            else:
                operation_of(code, _unknown_operation)(self)
        raise over_limit("its compressed pickle", None, self._max_operations, "operations")

    def find_class(self, module: str, name: str) -> Call:
        if module.endswith("joblib.numpy_pickle") and name.endswith("ArrayWrapper"):
            raise JoblibArray("it holds an array of joblib's")
        if self.proto < 3:  # These protocols have Python 2's names, such as `long` for `int`.
            moved = _compat_pickle.IMPORT_MAPPING.get(module, module), name
            module, name = _compat_pickle.NAME_MAPPING.get((module, name), moved)
        return Call(f"{module:.200}.{name:.200}")

    def persistent_load(self, identity: Any) -> Call:
        if isinstance(identity, tuple) and identity and identity[0] != "storage":
            # An old file has a module's class as such an id, with the text of its source.
            return Call(identity[1 if identity[0] == "module" else 0].name)
        self.persistent_ids.append(identity)
        return Call(PERSISTENT, (identity,))

    def get_extension(self, code: int) -> None:
        raise ValueError("it refers to pickle's extension registry")


def _call(unpickler: Any) -> None:
    arguments, function = unpickler.stack.pop(), unpickler.stack.pop()
    if not (isinstance(function, Call) and isinstance(arguments, tuple)):
        raise ValueError("it is damaged: it calls something that is no class or function")
    unpickler.append(Call(function.name, arguments))


def _call_with_keywords(unpickler: Any) -> None:
    keywords = unpickler.stack.pop()
    _call(unpickler)
    unpickler.stack[-1].state = keywords


def _bytearray(unpickler: Any) -> None:
    unpickler.append(bytearray(unpickler.read(int.from_bytes(unpickler.read(8), "little"))))


def _checking_keys(code: bytes, keys: slice) -> Callable[[Any], None]:
    """`keys` says where they are on the stack, which begins at the last mark."""

    def operation(unpickler: Any) -> None:
        check_keys(unpickler.stack[keys], unpickler.key_budget)
        _Standard.dispatch[code[0]](unpickler)

    return operation


_OPERATIONS: dict[bytes, Callable[[Any], object]] = {
    **{bytes([code]): operation for code, operation in _Standard.dispatch.items()},
    b"": _ends_early,
    pickle.FRAME: lambda unpickler: unpickler.read(8),  # It only says how much to read ahead.
    pickle.REDUCE: _call,
    pickle.NEWOBJ: _call,
    pickle.NEWOBJ_EX: _call_with_keywords,
    pickle.BYTEARRAY8: _bytearray,
    **{
        code: _checking_keys(code, keys)
        for code, keys in {
            pickle.SETITEM: slice(-2, -1),
            pickle.SETITEMS: slice(None, None, 2),
            pickle.DICT: slice(None, None, 2),
            pickle.ADDITEMS: slice(None),
            pickle.FROZENSET: slice(None),
        }.items()
    },
}


class Unpickled(NamedTuple):
    value: Any
    persistent_ids: list[Any]


def unpickle(
    stream: IO[bytes], end: int, budget: Budget, stored_size: int | None = None
) -> Unpickled:
    """Read the pickle that begins at the position of a stream, which has `end` bytes.

    `stored_size` is what the pickle takes in the file, if it may be compressed there.
    """
    start = stream.tell()
    unpickler = _Unpickler(stream, end, end - start if stored_size is None else stored_size)
    value = unpickler.load()
    budget.earn(stream.tell() - start)
    return Unpickled(value, unpickler.persistent_ids)
