"""The forms that a save records, so that data can come back without a live value to fill."""

from __future__ import annotations

import collections
import contextlib
import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any, cast

import attrs

from checkpoint.graph.form import Form, parse_form, simple_text
from checkpoint.graph.live import builtin
from checkpoint.graph.live.bulk import Group
from checkpoint.graph.live.walk import Walk
from checkpoint.graph.nodes import ancestors, variables_with_slots
from checkpoint.protocol.adapter import Adapter, Kind, OptimizerAdapter, TensorAdapter
from checkpoint.support.phrases import is_spellable_integer
from checkpoint.tensor.tag import ARRAY
from checkpoint.values.document import factory_name, metadata_of
from checkpoint.values.encoder import encode_metadata
from checkpoint.values.refill import fields_of
from checkpoint.values.tensor_tags import tag_of
from checkpoint.values.traits import SURVEY

_CLASSES = (collections.OrderedDict, collections.Counter, dict, tuple, list)


def forms_of(
    walk: Walk, frozen: Mapping[int, str], groups: Sequence[Group]
) -> dict[int, str] | None:
    """Return the text of each node's form, or None if the file must be just TensorFlow's."""
    changed, traits = _changed_children(walk), SURVEY.get().traits
    if not (frozen or changed or traits or _needs_forms(walk, groups)):
        return None
    forms: dict[int, str] = {}
    for group in groups:
        if not (group.adapter.is_trackable or isinstance(group.adapter, builtin.ArrayAdapter)):
            with contextlib.suppress(TypeError):
                tags = group.adapter.type_tags_in_bulk(group.objects)
                texts = {tag: simple_text("tensor", tag) for tag in set(tags)}
                forms.update(zip(group.nodes, map(texts.__getitem__, tags), strict=True))
    for node in itertools.filterfalse(forms.__contains__, range(len(walk.objects))):
        if text := _form_text(walk, node, walk.objects[node], walk.adapters[node]):
            forms[node] = text
    for node, obj in enumerate(walk.objects) if traits else ():
        if id(obj) in traits and not walk.adapters[node].is_plain:  # A document has its own.
            form = parse_form(forms[node]) if node in forms else Form("tensor", str(ARRAY))
            forms[node] = attrs.evolve(form, traits=form.traits | traits[id(obj)]).text()
    for node, names in changed.items():
        forms[node] = attrs.evolve(Form(**json.loads(forms[node])), **names).text()
    for node, digest in frozen.items():
        forms[node] = Form("object", frozen=digest).text()
    if walk.attached and 0 in forms:
        forms[0] = attrs.evolve(Form(**json.loads(forms[0])), attached=walk.attached).text()
    return forms


def _changed_children(walk: Walk) -> dict[int, dict[str, Any]]:
    """Return by node the `changed` and `waiting` of its form.

    A restore makes the former itself. It cannot make a tensor that has slots, or one that its owner
    makes along with variables, so those wait as variables do.
    """
    changed, lazy = walk.lister.changed, walk.lister.changes.made_with_objects
    if not changed:
        return {}
    has_slots = ancestors(walk.edges, variables_with_slots(walk.slots))
    found = {}
    for node, identity in enumerate(map(id, walk.objects)):
        names = changed.get(identity)
        if edges := names and [edge for edge in walk.edges[node] if edge[0] in names]:
            waits = {name: has_slots[n] or name in lazy.get(identity, ()) for name, n in edges}
            found[node] = {
                "changed": [name for name in waits if not waits[name]],
                "waiting": [name for name in waits if waits[name]],
            }
    return found


def _needs_forms(walk: Walk, groups: Sequence[Group]) -> bool:
    """Tell whether the graph has something that TensorFlow has no word for."""
    if any(group.adapter.type_family for group in groups):  # This spares a look at each node.
        return True
    adapters = dict(zip(map(id, walk.adapters), walk.adapters, strict=True)).values()
    if any(a.has_own_rules or getattr(a, "type_family", None) for a in adapters):
        return True
    if any(a.value_kind is Kind.PYTHON_STATE for a in adapters) and _has_state_with_arrays(walk):
        return True
    holders = {id(adapter) for adapter in adapters if _holds_data(adapter)}
    nodes = (n for n, a in enumerate(walk.adapters) if id(a) in holders) if holders else ()
    if data := [node for node in nodes if not _has_trackables(walk, node)]:
        values = (n for n, a in enumerate(walk.adapters) if a.value_kind is not Kind.NONE)
        if any(map(ancestors(walk.edges, values).__getitem__, data)):
            return True
    # A handed array that could be taken for a number or for bytes.
    handed = [(walk.objects[node], walk.adapters[node]) for _, node in walk.edges[0]]
    return any(isinstance(a, builtin.ArrayAdapter) and _array_tag(obj, a) for obj, a in handed)


def _has_state_with_arrays(walk: Walk) -> bool:
    """A restore must be able to tell the arrays of a `PythonState` from its variables."""
    beneath: set[int] = set()
    for node, adapter in enumerate(walk.adapters):
        is_inside = walk.parents[node] in beneath
        if is_inside and isinstance(adapter, builtin.ArrayAdapter):
            return True
        is_inner_container = is_inside and adapter.is_container
        if is_inner_container or adapter.value_kind is Kind.PYTHON_STATE:
            beneath.add(node)
    return False


def _holds_data(adapter: Adapter) -> bool:
    return adapter.is_container and builtin.is_handed(adapter)


def _has_trackables(walk: Walk, node: int) -> bool:
    return walk.lister.has_trackables(walk.objects[node])


def _array_tag(array: Any, adapter: TensorAdapter) -> str | None:
    tag = tag_of(array, adapter)
    return str(tag) if tag != ARRAY or not array.ndim else None


def _form_text(walk: Walk, node: int, obj: Any, adapter: Adapter) -> str | None:
    """Plain values and ordinary numpy arrays need none."""
    if adapter.is_trackable:
        return simple_text("trackable")
    if adapter.is_plain:
        return None
    if adapter.is_container:
        return _container_text(walk, node, obj, adapter)
    if adapter.value_kind is Kind.TENSOR:
        return _tensor_text(obj, adapter)
    groups = cast(OptimizerAdapter, adapter).groups(obj) if adapter.is_optimizer else ()
    nodes = [walk.nodes_of(group) for group in groups]
    if (metadata := adapter.metadata(obj)) or nodes:
        entries = encode_metadata(metadata, walk.lister)
        return Form("object", adapter.type_tag(obj), metadata=entries, groups=nodes).text()
    return simple_text("object", adapter.type_tag(obj))


def _tensor_text(obj: Any, adapter: Adapter) -> str | None:
    if isinstance(adapter, builtin.ArrayAdapter):
        tag = _array_tag(obj, adapter)
        return tag and simple_text("tensor", tag)
    try:
        return simple_text("tensor", adapter.type_tag(obj))
    except TypeError:  # It cannot be rebuilt from its values alone.
        return simple_text("object")


def _container_text(walk: Walk, node: int, obj: Any, adapter: Adapter) -> str:
    if _has_trackables(walk, node):
        return simple_text("trackable")
    names = [name for name, _ in walk.edges[node] if node or name not in walk.attached]
    if _holds_data(adapter) and (form := _container_form(obj, adapter, names)):
        return attrs.evolve(form, metadata=encode_metadata(metadata_of(obj), walk.lister)).text()
    return simple_text("object", "container")


def _container_form(obj: Any, adapter: Adapter, saved_names: list[str]) -> Form | None:
    items = adapter.children(obj).items()
    empty = {str(n): i for i, (n, item) in enumerate(items) if isinstance(item, tuple) and not item}
    is_sequence = isinstance(obj, list | tuple | collections.deque)
    if is_sequence and len(saved_names) + len(empty) != len(obj):
        return None  # Some items are not saved, so the others would move.
    known = SURVEY.get().traits  # An empty named tuple, such as optax's, has a class too.
    inner = {str(n): known[id(item)] for n, item in items if id(item) in known and str(n) in empty}
    traits = {"empty_tuples": inner} if inner else {}
    return attrs.evolve(_bare_form(obj), empty_tuples=empty, traits=traits)


def _bare_form(obj: Any) -> Form:
    if not isinstance(obj, dict | list | tuple | collections.deque):
        return Form("container", "dict", type(obj).__name__)  # A record.
    if isinstance(obj, collections.deque):
        return Form("container", "deque", obj.maxlen)
    if isinstance(obj, tuple) and fields_of(obj):
        return Form("container", "namedtuple", type(obj).__name__)
    name, factory = next(kind.__name__ for kind in _CLASSES if isinstance(obj, kind)), None
    if isinstance(obj, collections.defaultdict):
        name, factory = "defaultdict", factory_name(obj)
    integers = (
        [str(key) for key in obj if is_spellable_integer(key)] if isinstance(obj, dict) else []
    )
    return Form("container", name, factory, integers)
