"""For formats that hold nested data: the graph and the leaves that saving such data would give.

A tree is made of dicts, sequences and plain values, of `Leaf`s, and of the three classes here.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs

from checkpoint.errors import CorruptCheckpointError, TooLargeError, UnsavableError, over_limit
from checkpoint.formats.leaves import Leaf, View, in_memory
from checkpoint.formats.source import Source
from checkpoint.graph import keys
from checkpoint.graph.form import Form
from checkpoint.graph.saved.dialect import NESTED_DATA
from checkpoint.graph.saved.saved_graph import SavedGraph
from checkpoint.support.phrases import is_text
from checkpoint.tensor import regions
from checkpoint.tensor.tag import ARRAY, SCALAR, Tag
from checkpoint.tensor.tensors import Lazy
from checkpoint.values import document
from checkpoint.values.document import MAX_DEPTH, NUMBERS, Encoder, too_deep
from checkpoint.values.traits import Traits

_FREE_VALUES = 1 << 20  # What any file may expand to, however small it is.
_USUAL_PATH = 128
_SEQUENCES = (list, tuple, collections.deque)
# A budget that is spent is among these, and raises again when it is next used.
_UNREADABLE = (UnsavableError, CorruptCheckpointError, TooLargeError)
_MUTABLE = (dict, list, set, collections.deque, bytearray)
# The keys by which the state dicts of torch's optimizers, schedulers and scalers are known.
_OF_AN_OBJECT = frozenset({"param_groups", "last_epoch", "_growth_tracker"})


class SavedObject:
    """An instance of a class that we do not have. A module's fields are what its state dict has."""

    def __init__(self, name: str, fields: dict[Any, Any], is_module: bool = False) -> None:
        self.name, self.fields, self.is_module = name, fields, is_module
        self.other_attributes: dict[Any, Any] = {}
        self.needs_node = is_module  # Whether its live counterpart is no plain data.


class Tagged:
    """A value that plain data has a tag for, such as a path, with what goes under that tag."""

    def __init__(self, tag: str, *content: Any) -> None:
        self.tag, self.content = tag, content


class NoLeaves:
    """A None that may have been any empty container, such as optax's EmptyState. It is no value."""


class TreeTraits:
    """The traits of a tree's values."""

    def __init__(self) -> None:
        self.by_id: dict[int, Traits] = {}
        self.numbers = itertools.count()  # For shared values and for blocks of memory.
        self.names: set[str] = set()  # The texts that stand for a class or a function.
        self._values: list[Any] = []  # They are kept, so that each `id` stays theirs.

    def of(self, value: Any) -> Traits:
        if id(value) not in self.by_id:
            self._values.append(value)
        return self.by_id.setdefault(id(value), {})

    def note_repeat(self, value: Any) -> None:
        """Note that it occurs in another place too. That matters only for what can change."""
        queue = [value]
        for each in queue:  # It grows as we go.
            is_array = isinstance(each, Tagged) and each.tag in ("parts", "ndarray")
            if is_array or isinstance(each, (*_MUTABLE, Leaf, SavedObject)):
                self.of(each).setdefault("same", next(self.numbers))
            elif type(each) is tuple and id(each) not in self.by_id:
                self.of(each)
                queue += each

    def note_keys(self, mapping: Any, objects: Mapping[str, Any], budget: Budget) -> None:
        """Note the objects whose texts are keys of `mapping`."""
        with contextlib.suppress(*_UNREADABLE):
            encoder = _TreeEncoder("key", budget, {}, is_inline=True)
            self.of(mapping)["keys"] = encoder.encode(objects, ())

    def note_attributes(self, value: Any, attributes: dict[Any, Any], budget: Budget) -> None:
        try:
            encoder = _TreeEncoder("__dict__", budget, {}, is_inline=True)
            self.of(value)["attributes"] = encoder.encode(attributes, ())
        except _UNREADABLE as error:
            self.of(value)["lost"] = f"its attributes cannot be read: {error}"


class Budget:
    """Shared parts let a small file stand for any amount of data. This bounds the work on it."""

    def __init__(self, size: int = 0) -> None:
        self._spent, self._limit = 0, _FREE_VALUES
        self.earn(size)

    def earn(self, size: int) -> None:
        """Allow for `size` more bytes of the file."""
        self._limit += 4 * size

    def spend(self, values: int = 1, characters: int = 0) -> None:
        self._spent += values + characters // 16
        if self._spent > self._limit:
            raise over_limit(
                "its data, with each shared part repeated,", None, self._limit, "values"
            )


def nested(values: Iterable[tuple[Sequence[str | int], Any]], budget: Budget) -> Any:
    """Make a tree of values with their paths. A step that is an integer is a place in a list."""
    top: dict[Any, Any] = {}
    for path, value in values:
        if len(path) > MAX_DEPTH:
            raise too_deep()
        if not all(type(step) in (str, int) for step in path):
            raise ValueError("a path is not made of names and numbers")
        holder: Any = top
        steps: list[Any] = ["root", *path]
        for step, following in itertools.zip_longest(steps, path):
            if isinstance(holder, list):
                budget.spend(max(step + 1 - len(holder), 0))
                holder += [None] * (step + 1 - len(holder))
            if following is None:
                holder[step] = value
            elif (holder[step] if isinstance(holder, list) else holder.get(step)) is None:
                holder[step] = [] if type(following) is int else {}
            holder = holder[step]
        budget.spend(len(path))
    return top.get("root", {})


def hold_tree(
    source: Source,
    tree: Any,
    budget: Budget,
    itemize: bool = False,
    has_text_keys: bool = True,
    traits: TreeTraits | None = None,
    beside: Any = None,
) -> Mapping[int, int]:
    """Give `source` its leaves and graph. Returns the node of each tensor and container, by `id`.

    With `itemize`, even a container of only plain values has a node for each item. With
    `has_text_keys`, the format turns integer keys into text, and a restore turns them back. The
    tensors in `beside` are no part of the state: they can be read by key, but are in no graph.
    """
    try:
        builder = _GraphBuilder(tree, budget, itemize, has_text_keys, traits or TreeTraits())
        builder.add_other_tensors(beside)
    except UnsavableError as error:
        raise ValueError(error) from None
    source.leaves, source.tree_graph = builder.leaves, builder.graph
    return builder.nodes


class _GraphBuilder:
    def __init__(
        self, tree: Any, budget: Budget, itemize: bool, has_text_keys: bool, traits: TreeTraits
    ) -> None:
        self._traits = traits.by_id
        self.leaves: dict[str, Leaf] = {}
        self.graph = SavedGraph(NESTED_DATA)
        self._budget, self._itemize, self._has_text_keys = budget, itemize, has_text_keys
        self.nodes: dict[int, int] = {}  # By `id`, so that what was shared stays shared.
        self._needs_nodes: dict[int, bool] = {}
        self._tensor_forms: dict[Tag | None, Form] = {}
        self._suffixes: collections.Counter[str] = collections.Counter()
        self._left_aside: list[tuple[str, Any]] = []
        self._add(tree, "", 0)

    def _add(self, value: Any, path: str, depth: int) -> int:
        if id(value) in self.nodes:
            return self.nodes[id(value)]
        self._budget.spend(1, _beyond_usual(path))
        node = self.graph.add_node()
        if _is_tensor(value):
            self.nodes[id(value)] = node
            self._add_variable(node, path, value)
            if value.tag not in self._tensor_forms:
                self._tensor_forms[value.tag] = Form("tensor", str(value.tag or ARRAY))
            self.graph.forms[node] = self._tensor_forms[value.tag]
        elif isinstance(value, NoLeaves):
            self.graph.forms[node] = Form("container", "None")
        elif self._is_itemized(value, depth):
            self.nodes[id(value)] = node
            self.graph.forms[node] = _form_of(value, self._budget)
            for name, item in _items(value):
                child = self._add(item, keys.join_path(path, str(name)), depth + 1)
                self.graph.link(node, str(name), child)
            if isinstance(value, SavedObject):
                self._left_aside.append((path, value.other_attributes))
        elif (scalar := document.as_scalar(value)) is not None:
            self._budget.spend(0, len(value) if isinstance(value, str) else 0)
            self._add_variable(node, path, in_memory(scalar))
        else:
            self._add_document(node, path, value)
        if node in self.graph.forms and (traits := self._traits.get(id(value))):
            self.graph.forms[node] = attrs.evolve(self.graph.forms[node], traits=traits)
        return node

    def _free_key(self, path: str, ending: str = "") -> str:
        """Two paths are alike if a name has a slash in it."""
        key = path = path.encode(errors="backslashreplace").decode() or "value"
        while key + ending in self.leaves or key == keys.GRAPH_KEY:
            self._suffixes[path] += 1
            key = f"{path}~{self._suffixes[path] + 1}"
        return key

    def _add_variable(self, node: int, path: str, leaf: Leaf) -> None:
        key = self._free_key(path)
        self.leaves[key] = leaf
        self.graph.attributes[node] = {keys.VARIABLE_VALUE: key}

    def _add_document(self, node: int, path: str, value: Any) -> None:
        encoder = _TreeEncoder(keys.shown(path), self._budget, self._traits)
        encoded = encoder.document(value, self._has_text_keys)
        named = {document.ATTRIBUTE: in_memory(encoded), **encoder.tensors}
        start = self._free_key(path, keys.ATTRIBUTES + document.ATTRIBUTE) + keys.ATTRIBUTES
        self._budget.spend(0, _beyond_usual(start) * len(named))
        self.leaves |= {start + name: leaf for name, leaf in named.items()}
        self.graph.attributes[node] = {name: start + name for name in named}

    def _is_itemized(self, value: Any, depth: int) -> bool:
        """Plain data stays in one piece, so that it can restore into a value of another length."""
        if not isinstance(value, (dict, SavedObject, *_SEQUENCES)):
            return False
        names = [name for name, _ in _items(value)]
        if not all(type(name) in (str, int) and is_text(str(name)) for name in names):
            return False
        is_root = depth == 0 and isinstance(value, dict)
        is_empty = isinstance(value, SavedObject) and not names  # As optax's EmptyState is.
        wanted = self._holds_state(value, depth) or self._itemize or is_root or is_empty
        return wanted and len(set(map(str, names))) == len(names)

    def _holds_state(self, value: Any, depth: int) -> bool:
        """Tell whether something in `value` may have a live counterpart of its own."""
        if depth > MAX_DEPTH:
            raise too_deep()
        if isinstance(value, Leaf):
            return _is_tensor(value)
        if isinstance(value, Tagged):
            return value.tag == "parts"
        if not isinstance(value, (dict, SavedObject, *_SEQUENCES)):
            return False
        if id(value) not in self._needs_nodes:
            self._needs_nodes[id(value)] = getattr(value, "needs_node", False) or any(
                self._holds_state(item, depth + 1)
                or (isinstance(item, dict) and any(name in item for name in _OF_AN_OBJECT))
                for _, item in _items(value)
                if type(item) not in NUMBERS
            )
        return self._needs_nodes[id(value)]

    def add_other_tensors(self, beside: Any) -> None:
        """A module's tensors that are not in its state dict can be read, but are in no graph."""
        self._left_aside.append(("", beside))
        seen = {*self.nodes, *map(id, self.leaves.values())}
        for path, value in self._left_aside:  # It grows as we go.
            if id(value) in seen:
                continue
            seen.add(id(value))
            if _is_tensor(value):
                self.leaves[self._free_key(path)] = value
            elif isinstance(value, Tagged) and value.tag == "parts":  # Quantized or sparse.
                parts = {name: _as_tensor(part) for name, part in value.content[1]}
                self._left_aside.append((path, parts))
            elif isinstance(value, (dict, SavedObject, *_SEQUENCES)):
                for name, item in _items(value):
                    self._budget.spend(1, len(path))
                    self._left_aside.append((keys.join_path(path, f"{name!s:.200}"), item))
                if isinstance(value, SavedObject):
                    self._left_aside.append((path, value.other_attributes))


def _beyond_usual(path: str) -> int:
    """A None takes one byte of a pickle, which must pay for its node and for a usual name."""
    return max(len(path) - _USUAL_PATH, 0)


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Leaf) and not (value.tag and value.tag.family == SCALAR.family)


def _as_tensor(part: Any) -> Any:
    """Return a number such as a scale as a tensor, and anything else as it is."""
    scalar = document.as_scalar(part) if type(part) in (int, float) else None
    return part if scalar is None else in_memory(scalar)


def _items(value: Any) -> Iterable[tuple[Any, Any]]:
    held = value.fields if isinstance(value, SavedObject) else value
    return held.items() if isinstance(held, dict) else enumerate(held)


def _form_of(value: Any, budget: Budget) -> Form:
    if isinstance(value, _SEQUENCES):
        return Form("container", type(value).__name__, getattr(value, "maxlen", None))
    integers = [str(name) for name, _ in _items(value) if type(name) is int]
    if isinstance(value, SavedObject):
        return (
            Form("object") if value.is_module else Form("container", "dict", value.name, integers)
        )
    is_default = isinstance(value, collections.defaultdict)
    factory = document.factory_name(value) if is_default else None
    metadata = _TreeEncoder("metadata", budget, {}).metadata(document.metadata_of(value))
    return Form("container", type(value).__name__, factory, integers, metadata=metadata)


class _TreeEncoder(Encoder):
    def __init__(
        self, label: str, budget: Budget, traits: Mapping[int, Traits], is_inline: bool = False
    ) -> None:
        super().__init__(label, traits, is_inline)
        self._budget = budget

    def encode(self, value: Any, path: tuple[Any, ...]) -> Any:
        size = len(value) if isinstance(value, str | bytes | bytearray) else 0
        self._budget.spend(1, value.bit_length() // 4 if type(value) is int else size)
        return super().encode(value, path)

    def numbers(self, items: Any) -> list[Any]:
        self._budget.spend(len(items))
        return super().numbers(items)

    def too_deep(self) -> Exception:
        return too_deep()

    def configuration(self, value: Any, path: tuple[Any, ...]) -> dict[str, Any] | None:
        if isinstance(value, SavedObject):
            return {"record": [self.encode(value.name, path), self.pairs(value.fields, path)]}
        return {value.tag: self.items(value.content, path)} if isinstance(value, Tagged) else None

    def other(self, value: Any, path: tuple[Any, ...]) -> Any:
        if isinstance(value, NoLeaves):
            return None
        if not isinstance(value, Leaf):
            raise ValueError(f"{self.label} holds a {type(value).__name__}")
        return self.attach(value.tag or ARRAY, self._lazy(value) if self.is_inline else value)

    def _lazy(self, leaf: Leaf) -> Lazy:
        def read() -> Any:
            leaf.stored_parts(None, "the file", self.label)
            if isinstance(leaf, View):
                self._budget.spend(0, leaf.span // 16)
                leaf.block.check(self.label)
            self._budget.spend(0, leaf.dtype.nbytes(leaf.shape) // 16)
            return leaf.load(regions.whole(leaf.shape))

        return Lazy(read, leaf.dtype, leaf.shape)
