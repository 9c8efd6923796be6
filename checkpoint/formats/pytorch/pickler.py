"""Writing a pickle that `torch.load(weights_only=True)` takes, with no need of torch.

`pickle` looks up each function that it names, and writes whatever an object asks it to. This knows
only built-in data and `Call`s, so nothing else can get into a file.
"""

from __future__ import annotations

import collections
import pickle
import struct
from collections.abc import Iterable
from typing import Any

from checkpoint.formats.pytorch.unpickler import PERSISTENT, Call

_CONSTANTS = {None: pickle.NONE, True: pickle.NEWTRUE, False: pickle.NEWFALSE}
_MAX_INTEGER_BYTES = 255


class Fields(dict[Any, Any]):
    """The dict that stands for a record. The record may have been a key or in a set."""

    __hash__ = object.__hash__  # type: ignore[assignment]


class Deferred:
    """Stands for a `Call` that can be made only once all the data is known."""

    def call(self) -> Call:
        raise NotImplementedError


def pickled(value: Any) -> bytes:
    pickler = _Pickler()
    pickler.add(value)
    return b"".join([pickle.PROTO, b"\2", *pickler.pieces, pickle.STOP])


class _Pickler:
    def __init__(self) -> None:
        self.pieces: list[bytes] = []
        # By `id` or by a global's name: the value, which keeps its `id`, and the code that gets it.
        self._memo: dict[int | str, tuple[Any, bytes]] = {}

    def add(self, value: Any, is_key: bool = False) -> None:
        kind, write = type(value), self.pieces.append
        if kind is str:
            data = value.encode(errors="surrogatepass")
            write(pickle.BINUNICODE + struct.pack("<I", len(data)) + data)
        elif kind is int:
            self._add_integer(value)
        elif kind is float:
            write(pickle.BINFLOAT + struct.pack(">d", value))
        elif kind is bool or value is None:
            write(_CONSTANTS[value])
        elif isinstance(value, tuple) or (is_key and isinstance(value, list | frozenset)):
            self._add_items(value, is_key, pickle.TUPLE)
        elif is_key and isinstance(value, dict):
            self._add_items(value.items(), is_key, pickle.TUPLE)
        elif kind is Call and value.arguments is None:
            self._add_global(value.name)
        elif id(value) in self._memo:
            write(self._memo[id(value)][1])
        else:
            self._add_object(value)
            self._remember(id(value), value)

    def _add_integer(self, value: int) -> None:
        if 0 <= value < 256:
            self.pieces.append(pickle.BININT1 + bytes([value]))
        elif -(2**31) <= value < 2**31:
            self.pieces.append(pickle.BININT + struct.pack("<i", value))
        elif (size := value.bit_length() // 8 + 1) <= _MAX_INTEGER_BYTES:
            data = value.to_bytes(size, "little", signed=True)
            self.pieces.append(pickle.LONG1 + bytes([size]) + data)
        else:
            self.add(hex(value))

    def _add_items(self, items: Iterable[Any], are_keys: bool, end: bytes) -> None:
        self.pieces.append(pickle.MARK)
        for item in items:
            self.add(item, are_keys)
        self.pieces.append(end)

    def _add_global(self, name: str) -> None:
        if name in self._memo:
            return self.pieces.append(self._memo[name][1])
        module, _, inner = name.rpartition(".")
        self.pieces.append(pickle.GLOBAL + f"{module}\n{inner}\n".encode())
        self._remember(name, name)

    def _remember(self, identity: int | str, value: Any) -> None:
        number = struct.pack("<I", len(self._memo))
        self._memo[identity] = value, pickle.LONG_BINGET + number
        self.pieces.append(pickle.LONG_BINPUT + number)

    def _add_call(self, name: str, *arguments: Any) -> None:
        if name == PERSISTENT:
            self.add(arguments[0])
            return self.pieces.append(pickle.BINPERSID)
        self._add_global(name)
        self._add_items(arguments, False, pickle.TUPLE + pickle.REDUCE)

    def _add_object(self, value: Any) -> None:
        value = value.call() if isinstance(value, Deferred) else value
        if isinstance(value, Call):
            self._add_call(value.name, *value.arguments or ())
        elif isinstance(value, dict):
            self._add_dict(value)
        elif isinstance(value, list):
            self.pieces.append(pickle.EMPTY_LIST)
            self._add_items(value, False, pickle.APPENDS)
        elif isinstance(value, set | frozenset):
            self._add_global("builtins.set")
            self._add_items(value, True, pickle.TUPLE + pickle.TUPLE1 + pickle.REDUCE)
        elif type(value) is bytes:  # The protocol that torch takes has no other way to say them.
            self._add_call("_codecs.encode", value.decode("latin-1"), "latin1")
        elif type(value) is bytearray:
            self._add_call("builtins.bytearray", bytes(value))
        elif type(value) is complex:
            self._add_call("builtins.complex", value.real, value.imag)
        else:  # Only a key gets here. It kept its type because a simpler one was another key's too.
            self.add(repr(value))

    def _add_dict(self, mapping: dict[Any, Any]) -> None:
        if type(mapping) in (collections.OrderedDict, collections.Counter):
            self._add_call(f"collections.{type(mapping).__name__}")
        else:
            self.pieces.append(pickle.EMPTY_DICT)
        if mapping:
            self.pieces.append(pickle.MARK)
            for key, item in mapping.items():
                self.add(key, is_key=True)
                self.add(item)
            self.pieces.append(pickle.SETITEMS)
        if type(mapping) is collections.OrderedDict and vars(mapping):
            self._add_dict(vars(mapping))
            self.pieces.append(pickle.BUILD)
