"""`Form`: what a saved node says of its object's type. docs/formats.md specifies the encoding."""

from __future__ import annotations

import functools
import json
from typing import Any, Literal, get_args

import attrs
from attrs.validators import deep_iterable, deep_mapping, in_, instance_of

from checkpoint.tensor.tag import Tag

VERSION = 1

# "trackable" also stands for a container that holds one, and "object" for all that is not data.
FormKind = Literal["tensor", "container", "object", "trackable"]
_NAMES: Any = deep_iterable(instance_of(str), instance_of(list | tuple))
_NUMBERS: Any = deep_iterable(instance_of(int), instance_of(list))


@attrs.frozen
class Form:
    kind: FormKind = attrs.field(validator=in_(get_args(FormKind)))
    # A tensor's tag, or a container's class.
    type: str = attrs.field(default="", validator=instance_of(str))
    # A named tuple's name, a deque's `maxlen` or a defaultdict's factory.
    detail: str | int | None = attrs.field(default=None, validator=instance_of(str | int | None))
    integer_keys: list[str] = attrs.field(factory=list, validator=_NAMES)
    # The position of each empty tuple among a container's items, by its name. They are no nodes.
    empty_tuples: dict[str, int] = attrs.field(
        factory=dict, validator=deep_mapping(instance_of(str), instance_of(int), instance_of(dict))
    )
    # The root's children that were attached to it, and are not its own.
    attached: list[str] = attrs.field(factory=list, validator=_NAMES)
    # What `Adapter.metadata` gave, or the `_metadata` of a state dict, by the path from this node.
    metadata: dict[str, dict[str, Any]] = attrs.field(
        factory=dict, validator=deep_mapping(instance_of(str), instance_of(dict), instance_of(dict))
    )
    # The children that are data, and were saved because they had changed since construction.
    changed: list[str] = attrs.field(factory=list, validator=_NAMES)
    # Those that an object which is not built yet must make itself, before they are filled.
    waiting: list[str] = attrs.field(factory=list, validator=_NAMES)
    # Only version 0.2 wrote this: the text of each plain number on a `Trackable`.
    numbers: dict[str, str] = attrs.field(
        factory=dict, validator=deep_mapping(instance_of(str), instance_of(str), instance_of(dict))
    )
    # For an optimizer with a state dict: the nodes of its variables, group by group, in its own
    # order. -1 stands for one that is not in the graph.
    groups: list[list[int]] = attrs.field(
        factory=list, validator=deep_iterable(_NUMBERS, instance_of(list))
    )
    # For a tensor that `trainable_only` left out: its dtype, its shape and its digest.
    frozen: str = attrs.field(default="", validator=instance_of(str))
    # What `load` gives the value besides its items or elements. See `values/traits.py`.
    traits: dict[str, Any] = attrs.field(factory=dict, validator=instance_of(dict))

    @property
    def tag(self) -> Tag | None:
        return Tag.parse(self.type) if self.kind == "tensor" else None

    def text(self) -> str:
        given = attrs.asdict(self, recurse=False, filter=lambda _, value: value or value == 0)
        return json.dumps(given, separators=(",", ":"))


@functools.lru_cache(maxsize=1024)
def simple_text(kind: FormKind, type: str = "") -> str:
    return Form(kind, type).text()


def parse_form(text: str) -> Form:
    try:
        return Form(**json.loads(text))
    except (TypeError, RecursionError) as error:
        raise ValueError(error) from None
