"""Which tensors `trainable_only` leaves out, and the digest that stands for each."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from checkpoint.errors import UnsavableError, warn
from checkpoint.graph.live.node_values import values_of
from checkpoint.graph.live.walk import Walk
from checkpoint.graph.nodes import variables_with_slots
from checkpoint.protocol.adapter import Adapter, TensorAdapter
from checkpoint.support.phrases import some_of
from checkpoint.support.workers import Workers
from checkpoint.tensor import tensors
from checkpoint.tensor.digests import digests_of
from checkpoint.tensor.tensors import Array, Lazy, Sliced, describe


def frozen_nodes(walk: Walk) -> list[int]:
    """Return the frozen tensors, but none that an optimizer has trained before it was frozen."""
    found: list[int] = []
    spread: list[int] = []
    trained: set[int | None] = {*variables_with_slots(walk.slots)}
    trainers = zip(walk.objects, walk.adapters, strict=True)
    trained |= {walk.node_of(each) for obj, its in trainers for each in its.trained_by(obj)}
    is_optimizers = [False] * walk.first_slot
    for node, parent in enumerate(walk.parents[1 : walk.first_slot], 1):
        adapter, obj = walk.adapters[node], walk.objects[node]
        is_optimizers[node] = is_optimizers[parent] or adapter.is_optimizer
        if is_optimizers[node] or node in trained or not isinstance(adapter, TensorAdapter):
            continue
        if adapter.is_frozen(obj if adapter.stands_for is None else adapter.stands_for):
            (spread if adapter.is_spread(obj) else found).append(node)
    if spread:
        warn(
            f"trainable_only saves {some_of(list(map(walk.path, spread)))} although they are "
            "frozen, because no one process has all their bytes to take a digest of"
        )
    return found


def frozen_digests(held: Iterable[tuple[str, Any, Adapter]], workers: Workers) -> list[str | None]:
    """Return the text that stands for each labelled tensor. None if it has no numbers to hash."""
    forms: list[str | None] = []

    def with_numbers() -> Iterator[tuple[str, Array | Lazy]]:
        for label, obj, adapter in held:
            forms.append(None)
            if isinstance(adapter, TensorAdapter) and not adapter.is_spread(obj):
                with contextlib.suppress(UnsavableError):  # It may be on the meta device.
                    [value] = values_of(obj, adapter, label).tensors.values()
                    dtype = None if isinstance(value, Sliced) else tensors.dtype_of(value)
                    if dtype and dtype.size and not isinstance(value, Sliced):
                        forms[-1] = describe(dtype, value.shape)
                        yield label, value

    digests = iter(digests_of(with_numbers(), workers))
    return [form and f"{form} {next(digests).hex()}" for form in forms]
