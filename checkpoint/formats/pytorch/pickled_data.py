"""From the `Call`s of a pickle to a tree of data. An unknown class keeps its name and its state."""

from __future__ import annotations

import collections
import datetime
import functools
import os
import pathlib
import re
from collections.abc import Callable, Iterable
from typing import Any

from checkpoint.formats.pytorch import pickled_arrays
from checkpoint.formats.pytorch.unpickler import Call, check_keys
from checkpoint.formats.tree import Budget, SavedObject, Tagged, TreeTraits
from checkpoint.values.config_types import time_zone
from checkpoint.values.document import FACTORIES, MAX_DEPTH, METADATA, is_usual_metadata, too_deep

_AS_THEY_ARE = frozenset({type(None), bool, int, float, str, bytes, bytearray})
_MEMBERS = ("_parameters", "_buffers", "_modules")
_OF_AN_OPTIMIZER = ("defaults", "state", "param_groups")
_CONTAINERS: dict[str, Any] = {
    f"builtins.{kind.__name__}": kind for kind in (set, frozenset, list, tuple)
}
_MAPPINGS: dict[str, Any] = {
    "builtins.dict": dict,
    "collections.OrderedDict": collections.OrderedDict,
    "collections.Counter": collections.Counter,
}
_PATH = re.compile(r"pathlib\.(_local\.)?(Pure)?(Posix|Windows)?Path")


def _time_zone(pickled: Any) -> datetime.tzinfo | None:
    if not (isinstance(pickled, Call) and pickled.arguments):
        return None
    first = pickled.arguments[0]
    if pickled.name == "datetime.timezone":
        return datetime.timezone(datetime.timedelta(*first.arguments))
    # Pickle gets `ZoneInfo._unpickle` through `getattr`, and `Call` keeps only the outer name.
    if pickled.name.endswith(("getattr", "ZoneInfo._unpickle")) and isinstance(first, str):
        return time_zone(first)
    return None


def _is_optimizer(state: dict[Any, Any]) -> bool:
    if not all(name in state for name in _OF_AN_OPTIMIZER):
        return False
    groups = state["param_groups"]
    return (
        isinstance(state["state"], dict | Call)
        and isinstance(groups, list)
        and all(isinstance(each, dict) and isinstance(each.get("params"), list) for each in groups)
    )


class Interpreter:
    """Knows Python's and numpy's types. A subclass adds torch's."""

    def __init__(self, budget: Budget, traits: TreeTraits | None = None) -> None:
        self.budget, self.traits = budget, traits or TreeTraits()
        self._depth = 0
        # By `id`, with the original, so that the `id` stays its own.
        self._done: dict[int, tuple[Any, Any]] = {}
        self._postponed: list[tuple[SavedObject, dict[Any, Any]]] = []

    def tree(self, pickled: Any) -> Any:
        tree = self.value(pickled)
        # These often refer to other modules, which must have found their own places first.
        for module, attributes in self._postponed:
            module.other_attributes = self._pairs(attributes.items())
        return tree

    def value(self, pickled: Any) -> Any:
        if type(pickled) in _AS_THEY_ARE:
            return pickled
        if id(pickled) not in self._done:
            if self._depth > 2 * MAX_DEPTH:
                raise too_deep()
            self._done[id(pickled)] = pickled, SavedObject("cycle", {})
            self._depth += 1
            self._done[id(pickled)] = pickled, self._new_value(pickled)
            self._depth -= 1
        else:
            self.traits.note_repeat(self._done[id(pickled)][1])
        return self._done[id(pickled)][1]

    def _new_value(self, pickled: Any) -> Any:
        if isinstance(pickled, Call):
            name = pickled.name
            return self.name(name) if pickled.arguments is None else self.call(name, pickled)
        if isinstance(pickled, dict):
            return self._pairs(pickled.items())
        if isinstance(pickled, set | frozenset):
            return type(pickled)(map(self._key, pickled))
        if isinstance(pickled, list | tuple):
            return type(pickled)(self._values(pickled))
        raise ValueError(f"it holds a {type(pickled).__name__}")

    def _values(self, items: Any) -> list[Any]:
        self.budget.spend(len(items))
        is_flat = _AS_THEY_ARE.issuperset(map(type, items))
        return list(items if is_flat else map(self.value, items))

    def _key(self, pickled: Any) -> Any:
        """A key must be hashable when it comes back, so an object's is its text."""
        self.budget.spend()
        key = self.value(pickled)
        if isinstance(key, SavedObject):
            arguments = key.fields.get("args", ())
            simple = [f"{each!s:.100}" for each in arguments[:9] if type(each) in _AS_THEY_ARE]
            return f"{key.name}({', '.join(simple)})" if simple else key
        if type(key) is not str:
            check_keys([key], self.budget)
        return key

    def _pairs(self, pairs: Iterable[Any]) -> dict[Any, Any]:
        found: dict[Any, Any] = {}
        stand_ins: set[str] = set()  # The keys that are the text of an object or of a class.
        objects: dict[str, SavedObject] = {}
        for pickled, item in pairs:
            key = self._key(pickled)
            if type(key) is str and isinstance(pickled, Call):
                key = self._free_key(key, found)
                stand_ins.add(key)
                if isinstance(made := self._done[id(pickled)][1], SavedObject):
                    objects[key] = made
            elif type(key) is str and key in stand_ins:  # The real string gets its spelling.
                stand_ins.remove(key)
                stand_ins.add(moved := self._free_key(key, found))
                found[moved] = found.pop(key)
                objects |= {moved: objects.pop(key)} if key in objects else {}
            elif key in found and type(key) is not str and key is not pickled:
                key = self._free_key(f"{key!s:.200}", found)
            found[key] = self.value(item)
        if objects:
            self.traits.note_keys(found, objects, self.budget)
        return found

    def _free_key(self, text: str, taken: dict[Any, Any]) -> str:
        while text in taken:
            self.budget.spend(1, len(text))
            text += "~"
        return text

    def name(self, name: str) -> Any:
        """Return what stands for a class or function that is itself a value."""
        self.traits.names.add(name)
        return name

    def call(self, name: str, call: Call) -> Any:
        arguments = call.arguments or ()
        first = arguments[0] if arguments else ()
        if name in _MAPPINGS or name == "collections.defaultdict":
            return self._mapping(name, call)
        if name in _CONTAINERS:
            is_set = name.endswith("set")
            items = [*first, *call.items]
            return _CONTAINERS[name](map(self._key, items) if is_set else self._values(items))
        if name == "collections.deque":
            return collections.deque(self._values([*first, *call.items]), *arguments[1:2])
        if name in ("builtins.complex", "builtins.range"):
            return complex(*arguments) if "complex" in name else range(*arguments)
        if name in ("_codecs.encode", "builtins.bytes", "builtins.bytearray"):
            return self._bytes(name, first)
        if name.endswith("reg._reconstructor") and isinstance(first, Call):
            return self._reconstructed(first.name, call)
        if name == "builtins.getattr" and isinstance(first, Call) and first.arguments is None:
            return Tagged("enum", first.name.rpartition(".")[2], *[self.value(arguments[1])] * 2)
        if _PATH.fullmatch(name):
            self.budget.spend(0, sum(map(len, arguments)))
            is_windows = "Windows" in name
            path = (pathlib.PureWindowsPath if is_windows else pathlib.PurePosixPath)(*arguments)
            is_only_text = is_windows and ("Pure" in name or os.name != "nt")
            tagged = Tagged("WindowsPath" if is_only_text else "Path", path.as_posix())
            if "Pure" in name:
                self.traits.of(tagged)["pure"] = True
            return tagged
        if found := self._atom(name, call):
            return found
        if name.startswith("datetime.") and (found := self._time(name.partition(".")[2], call)):
            return found
        array = pickled_arrays.array_of(name, call, self.value, self.budget, self.traits)
        return self._object(name, call) if array is None else array

    def _mapping(self, name: str, call: Call) -> Any:
        first = call.arguments[0] if call.arguments else ()
        if name not in _MAPPINGS:
            factory = (
                FACTORIES.get(first.name.partition(".")[2]) if isinstance(first, Call) else None
            )
            mapping = self._as(
                functools.partial(collections.defaultdict, factory), self._pairs(call.pairs)
            )
            if factory is None and isinstance(first, Call):
                self.traits.of(mapping)["lost"] = f"its factory is {first.name:.100}"
            return mapping
        given = first.items() if isinstance(first, dict) else first
        mapping = self._as(_MAPPINGS[name], self._pairs([*given, *call.pairs]))
        if isinstance(call.state, dict) and type(mapping) is collections.OrderedDict:
            attributes = self._pairs(call.state.items())
            vars(mapping)[METADATA] = metadata = attributes.get(METADATA)
            for entry in metadata.values() if isinstance(metadata, dict) else ():
                self.budget.spend(1 + (len(entry) if isinstance(entry, dict) else 0))
            if is_usual_metadata(metadata):
                del attributes[METADATA]
            if attributes:
                self.traits.note_attributes(mapping, attributes, self.budget)
        return mapping

    def _as(self, make: Callable[[Any], Any], pairs: dict[Any, Any]) -> Any:
        mapping = make(pairs)
        if traits := self.traits.by_id.get(id(pairs)):
            self.traits.of(mapping).update(traits)
        return mapping

    def _bytes(self, name: str, given: Any) -> bytes | bytearray:
        data = b"" if given == () else self.value(given)
        if not isinstance(data, str | bytes):
            raise ValueError(f"it makes bytes of a {type(data).__name__}")
        self.budget.spend(0, len(data))
        data = data.encode("latin-1") if isinstance(data, str) else data
        return bytearray(data) if name.endswith("bytearray") else data

    def _reconstructed(self, name: str, call: Call) -> Any:
        """The first two protocols give a class, its built-in base, and what that base holds."""
        _, _, held = call.arguments or ()
        made = Call(name, () if held is None or isinstance(held, dict) else (held,))
        made.state, made.items = call.state, call.items
        made.pairs = [*held.items(), *call.pairs] if isinstance(held, dict) else call.pairs
        return self.value(made)

    def _time(self, kind: str, call: Call) -> Tagged | None:
        arguments = call.arguments or ()
        if kind == "timedelta":
            return Tagged(kind, self._values(arguments))
        zone = _time_zone(arguments[1]) if len(arguments) == 2 else None
        if kind not in ("datetime", "date", "time") or len(arguments) != (2 if zone else 1):
            return None  # One with another library's time zone stays a record.
        make: Callable[..., Any] = getattr(datetime, kind)
        time = make(pickled_arrays.raw_bytes(self.value(arguments[0])), *([zone] if zone else []))
        tagged = Tagged(kind, time.isoformat())
        if kind == "datetime" and (key := getattr(zone, "key", None)):
            self.traits.of(tagged)["zone"] = key
        return tagged

    def _atom(self, name: str, call: Call) -> Tagged | None:
        arguments = call.arguments or ()
        kinds = tuple(map(type, arguments))
        if (name, kinds) in (("decimal.Decimal", (str,)), ("fractions.Fraction", (int, int))):
            return Tagged(name.partition(".")[2], list(arguments))
        if name == "uuid.UUID" and isinstance(call.state, dict) and "int" in call.state:
            return Tagged("UUID", [f"{call.state['int']:032x}"])
        return Tagged("slice", self._values(arguments)) if name == "builtins.slice" else None

    def _object(self, name: str, call: Call) -> Any:
        state = call.state
        is_pair = isinstance(state, tuple) and len(state) == 2
        if is_pair and isinstance(state[0], dict | None) and isinstance(state[1], dict):
            self.budget.spend(len(state[0] or ()) + len(state[1]))
            state = (state[0] or {}) | state[1]  # The attributes, and those in `__slots__`.
        if isinstance(state, dict):
            if name.startswith("omegaconf.") and (inner := state.keys() & {"_content", "_val"}):
                return self.value(state[min(inner)])
            if name.startswith("__torch__") or all(each in state for each in _MEMBERS):
                return self._module(name, state)
            if _is_optimizer(state):
                return self._optimizer(state)
        if (call.pairs or call.items) and not (state or call.arguments):
            held = self._pairs(call.pairs) if call.pairs else self._values(call.items)
            # Such a file must load where its classes are not installed.
            self.traits.of(held).update({"class": name, "optional": True})
            return held
        fields = self._pairs(state.items()) if isinstance(state, dict) else {}
        fields |= self._pairs(call.pairs)
        extras = {"args": call.arguments, "items": call.items}
        extras = {key: each for key, each in extras.items() if each}
        if not isinstance(state, dict | None):
            extras["state"] = state
        for key, each in extras.items():
            fields[f"_pickled_{key}" if key in fields else key] = self.value(each)
        made = SavedObject(name, fields)
        made.needs_node = name.startswith("jaxlib.") and name.endswith(".PyTreeDef")
        if call.pairs and isinstance(state, Call | dict) and not call.arguments:
            self._note_dict_subclass(made, call)
        return made

    def _note_dict_subclass(self, made: SavedObject, call: Call) -> None:
        """Its attributes must be its items again, because a file may not choose any others."""
        items = dict(call.pairs)
        if call.state is call:
            del made.fields["_pickled_state" if "state" in items else "state"]
            mirrors: Any = True
        elif isinstance(call.state, dict) and all(
            type(name) is str and name in items and items[name] is held
            for name, held in call.state.items()
        ):
            mirrors = list(call.state)
        else:
            return
        self.traits.of(made).update({"class": made.name, "optional": True, "mirrors": mirrors})

    def _optimizer(self, state: dict[Any, Any]) -> dict[Any, Any]:
        """Return its state dict, which has each parameter's number in the place of the tensor."""
        numbers: dict[int, int] = {}
        groups = []
        for group in state["param_groups"]:
            self.budget.spend(len(group["params"]))
            settings = self._pairs(item for item in group.items() if item[0] != "params")
            params = [numbers.setdefault(id(each), len(numbers)) for each in group["params"]]
            groups.append(settings | {"params": params})
        held = state["state"]
        pairs = held.items() if isinstance(held, dict) else held.pairs
        others = (item for item in state.items() if item[0] not in _OF_AN_OPTIMIZER)
        return {
            "state": self._pairs((numbers.get(id(key), key), item) for key, item in pairs),
            "param_groups": groups,
        } | self._pairs(item for item in others if not str(item[0]).startswith("_"))

    def _module(self, name: str, state: dict[Any, Any]) -> SavedObject:
        self.budget.spend(len(state))
        if name.startswith("__torch__"):  # A TorchScript module has its members as attributes.
            members = self._pairs(item for item in state.items() if isinstance(item[1], Call))
            others = {key: item for key, item in state.items() if key not in members}
        else:
            members = {k: v for each in _MEMBERS for k, v in self.value(state[each]).items()}
            others = {key: item for key, item in state.items() if key not in _MEMBERS}
        self.budget.spend(len(members))
        left_out = self.value(state.get("_non_persistent_buffers_set")) or ()
        fields = {k: v for k, v in members.items() if v is not None and k not in left_out}
        module = SavedObject(name, fields, is_module=True)
        if left_out:
            others["_buffers"] = state.get("_buffers")
        self._postponed.append((module, others))
        return module
