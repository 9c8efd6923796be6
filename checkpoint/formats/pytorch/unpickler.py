"""Reading a pickle with nothing imported and nothing called.

Every class or function that it names, and every call of one, becomes a `Call` that only keeps
what it is given. `pickled_data.py` then works out what those mean.
"""

from __future__ import annotations

import _compat_pickle
import pickle
from collections.abc import Callable, Iterable
from typing import IO, Any, NamedTuple, NoReturn

from checkpoint.formats.tree import Budget

MAX_PICKLE_SIZE = 1 << 30
_MAX_OPERATIONS = 10_000_000
_MAX_KEY_ITEMS = 100
PERSISTENT = "persistent id"  # No class has this name.

# The unpickler that is written in C takes gigabytes for a memo of ten bytes, and crashes on a
# deeply nested key. The standard library's other one lets us check each operation first.
_Standard: Any = vars(pickle)["_Unpickler"]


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


def check_keys(keys: Iterable[Any]) -> None:
    """Hashing a tuple visits every path through it, and recurses with no limit."""
    for key in keys:
        parts = [key] if isinstance(key, tuple | frozenset) else []
        for part in parts:
            if isinstance(part, tuple | frozenset):
                if len(parts) + len(part) > _MAX_KEY_ITEMS:
                    raise ValueError(f"a key has over {_MAX_KEY_ITEMS} items")
                parts += part


class _Limited:
    """A stream that never reserves memory for more than is left of it."""

    def __init__(self, stream: IO[bytes], size: int) -> None:
        self._stream, self._size = stream, size
        self.left = min(size, MAX_PICKLE_SIZE)

    def read(self, size: int) -> bytes:
        if not 0 <= size <= self.left:
            self._refuse()
        self.left -= size
        return self._stream.read(size)

    def readline(self) -> bytes:
        line = self._stream.readline(self.left)
        self.left -= len(line)
        return line if line.endswith(b"\n") else self._refuse()

    def _refuse(self) -> NoReturn:
        if self._size > MAX_PICKLE_SIZE:
            raise ValueError(f"it is damaged, or over the limit of {MAX_PICKLE_SIZE:,} bytes")
        raise ValueError("it ends early: it is damaged or was cut short")


class _Operations(dict[int, Callable[[Any], None]]):
    count = 0

    def __getitem__(self, code: int) -> Callable[[Any], None]:
        self.count += 1
        if self.count > _MAX_OPERATIONS:
            raise ValueError(f"it has over {_MAX_OPERATIONS:,} operations, the limit")
        return self.get(code) or _unknown_operation


def _unknown_operation(_: Any) -> None:
    raise ValueError("it is damaged: it has an operation that pickle does not")


class _Unpickler(_Standard):  # type: ignore[misc]
    def __init__(self, stream: _Limited) -> None:
        # Python 2 wrote text and bytes alike. This decoding can be undone exactly.
        super().__init__(stream, encoding="utf-8", errors="surrogateescape")
        self.dispatch = _Operations(_Standard.dispatch | _REPLACED)
        self.persistent_ids: list[Any] = []

    def find_class(self, module: str, name: str) -> Call:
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
        check_keys(unpickler.stack[keys])
        _Standard.dispatch[code[0]](unpickler)

    return operation


_REPLACED: dict[int, Callable[[Any], None]] = {
    pickle.REDUCE[0]: _call,
    pickle.NEWOBJ[0]: _call,
    pickle.NEWOBJ_EX[0]: _call_with_keywords,
    pickle.BYTEARRAY8[0]: _bytearray,
    **{
        code[0]: _checking_keys(code, keys)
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


def unpickle(stream: IO[bytes], end: int, budget: Budget) -> Unpickled:
    """Read the pickle that begins at the stream's position, and ends before byte `end`."""
    start = stream.tell()
    unpickler = _Unpickler(_Limited(stream, end - start))
    value = unpickler.load()
    budget.earn(stream.tell() - start)
    return Unpickled(value, unpickler.persistent_ids)
