"""Adapters for other libraries' types. A framework's are imported when one of its types is met."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable

from checkpoint.adapters import generators
from checkpoint.adapters.methods import MethodPair
from checkpoint.adapters.pytrees import PytreeAdapter, is_pytree
from checkpoint.protocol.registry import register_builtin, register_loader
from trackable import Trackable


def _offering(*methods: str) -> Callable[[type], bool]:
    def test(cls: type) -> bool:
        offers = all(callable(getattr(cls, method, None)) for method in methods)
        return offers and not issubclass(cls, Trackable)

    return test


for _pair in ("get_state", "set_state"), ("state_dict", "load_state_dict"):
    register_builtin(_offering(*_pair), MethodPair(*_pair))
register_builtin(is_pytree, PytreeAdapter())
generators.register()
for _package, _module in {
    "torch": "pytorch",
    "jax": "jax",
    "jaxlib": "jax",
    "flax": "flax",
    "keras": "keras",
}.items():
    register_loader(_package, functools.partial(importlib.import_module, f"{__name__}.{_module}"))
