"""Finding the values that differ between ranks, among those that every rank holds whole."""

from __future__ import annotations

import functools
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from checkpoint.catalog.data_graph import is_module
from checkpoint.formats.bundle.elements import string_items
from checkpoint.graph.keys import ATTRIBUTES, GRAPH_KEY, PER_RANK_MARK, VARIABLE_SUFFIX
from checkpoint.graph.rank_keys import Role, rank_key
from checkpoint.graph.saved.graph_proto import parse_proto
from checkpoint.graph.saved.saved_graph import SavedGraph
from checkpoint.protocol.registry import frameworks
from checkpoint.support.collector import collector_paused
from checkpoint.support.workers import Workers
from checkpoint.tensor import digests, dtypes, tensors
from checkpoint.tensor.regions import Shape
from checkpoint.tensor.tensors import Array, Lazy, Sliced, Tensor
from checkpoint.values import document

# A tag names its tensor's device, and each rank has another.
_DEVICE_IN_FORM = re.compile(rb"(device=[a-z]+):[0-9]+")
_DEVICE_IN_DOCUMENT = re.compile(rb'(device=[a-z]+):[0-9]+(?=[^"\\]*":[0-9]+})')
_SMALL = 1 << 16  # Bytes.
_DOCUMENT = ATTRIBUTES + document.ATTRIBUTE


class Replicas:
    """One rank's side of the comparison. The values of one object differ or agree together."""

    def __init__(self, named: Mapping[str, Tensor]) -> None:
        self._named = dict(named)
        self._keys: dict[str, list[str]] = {}  # By the object's path.
        for key, tensor in named.items():
            if not isinstance(tensor, Sliced) and PER_RANK_MARK not in key:
                self._keys.setdefault(key.partition(ATTRIBUTES)[0], []).append(key)

    @property
    def paths(self) -> list[str]:
        return list(self._keys)

    def digests(self, forms: bytes, workers: Workers) -> bytes:
        """Return 8 bytes for each object. Those of the graph are of its `forms`."""
        found = {GRAPH_KEY: _DEVICE_IN_FORM.sub(rb"\1", forms)}
        as_is = dtypes.stored_as_is
        large: list[tuple[str, Array | Lazy]] = []
        for key in itertools.chain.from_iterable(self._keys.values()):
            value: Tensor | None = self._named[key]
            if type(value) is np.ndarray and value.nbytes <= _SMALL and as_is(value.dtype):
                # Most tensors of a large graph.
                found[key] = _layout(value.dtype, value.shape) + digests.slab_hash(value.tobytes())
            elif key == GRAPH_KEY:
                continue
            elif (value := self._settled(key)) is None:
                found[key] = b""
            else:
                dtype = tensors.dtype_of(value)
                assert dtype is not None
                found[key] = _layout(dtype.dtype, value.shape)
                if dtype.size:
                    large.append((key, value))
                else:
                    found[key] += _digest_of_elements(key, value)
        for (key, _), digest in zip(large, digests.digests_of(large, workers), strict=True):
            found[key] += digest
        return b"".join(
            xxhash.xxh3_64_digest(
                found[keys[0]]
                if keys[0].endswith(VARIABLE_SUFFIX) and len(keys) == 1
                else ascii([(key, found[key]) for key in keys]).encode()
            )
            for keys in self._keys.values()
        )

    def _settled(self, key: str) -> Array | Lazy | None:
        """Return a value whose dtype and shape are known. One that must be computed is kept."""
        value = self._named[key]
        assert not isinstance(value, Sliced)
        if not isinstance(value, Lazy) or (value.dtype and value.shape is not None):
            return value
        array = tensors.load(value, key)
        if array is None:
            self._named[key] = Lazy(lambda: None)
            return None
        kept = Lazy(lambda: array, value.dtype or tensors.dtype_of(array), array.shape)
        self._named[key] = kept
        return kept

    def compare(self, all_digests: Sequence[bytes]) -> bytes:
        """On rank 0, return the verdict: the position and the role of each object that differs."""
        first, *others = (np.frombuffer(each, np.uint64) for each in all_digests)
        differs = np.zeros(first.shape, bool)
        for other in others:
            differs |= other != first
        serialized = self._named[GRAPH_KEY].item()  # type: ignore[union-attr]
        with collector_paused():
            graph = SavedGraph.from_proto(parse_proto(serialized, "this save"), "this save")
            nodes = {
                key.partition(ATTRIBUTES)[0]: node
                for node, attributes in graph.attributes.items()
                for key in attributes.values()
            }
        trained = {node for each in graph.slots.values() for v, _, s in each for node in (v, s)}
        trained.update(child for node in graph.slots for child in graph.children[node].values())
        paths, roles = self.paths, []
        for position in np.flatnonzero(differs).tolist():
            path = paths[position]
            values = [self._named[key] for key in self._keys[path]]
            if path == GRAPH_KEY:
                role = Role.BUFFER
            elif path not in nodes or nodes[path] in trained:
                role = Role.PARAMETER
            else:
                role = _role(graph, nodes[path], values)
            roles.append((position, role))
        return json.dumps(roles).encode()

    def split(
        self, verdict: bytes, rank: int, size: int
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Return the values that the ranks share out, and this rank's own under their new keys."""
        common, own, paths = dict(self._named), {}, self.paths
        for position, role in json.loads(verdict):
            for key in self._keys[paths[position]]:
                own[rank_key(key, Role(role), rank, size)] = common.pop(key)
        return common, own


@functools.lru_cache(maxsize=1024)
def _layout(dtype: np.dtype[Any], shape: Shape) -> bytes:
    return f"{dtype}{shape}".encode()


def _digest_of_elements(key: str, value: Array | Lazy) -> bytes:
    array = tensors.load(value, key)
    assert array is not None
    if tensors.dtype_of(value) is dtypes.VARIANT:
        items = [variant.serialized for variant in array.flat]
    else:
        items = string_items(array)
    if key.endswith(_DOCUMENT):
        items = [_DEVICE_IN_DOCUMENT.sub(rb"\1", item) for item in items]
    return digests.joined(map(digests.slab_hash, items))


def _role(graph: SavedGraph, node: int, values: Sequence[Tensor]) -> Role:
    """Tell what an object is that no optimizer is known to hold or train."""
    form = graph.forms.get(node)
    tag = form.tag if form else None
    if tag and (tag.is_parameter or tag.needs_grad):
        return Role.PARAMETER
    framework = frameworks().get(tag.family) if tag else None
    holder = graph.origins.get(node, (-1, ""))[0]
    if framework and framework.marks_parameters and is_module(graph, holder):
        return Role.BUFFER
    # Where nothing says what floats are, they may be weights. A Python number has no form.
    is_variable = bool(form and graph.tensor_key(node))
    for value in values:
        dtype = tensors.dtype_of(value)
        is_inexact = dtype and (dtype.is_floating or dtype.dtype.kind == "c")
        if is_inexact and (value.shape or is_variable):
            return Role.PARAMETER
    return Role.STATE
