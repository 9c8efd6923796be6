"""All that knows other libraries' types. The registry imports this before its first lookup."""

from __future__ import annotations

from checkpoint.adapters import generators, keras_to_torch, known_types
from checkpoint.adapters.methods import MethodPair, offering
from checkpoint.adapters.pytrees import PytreeAdapter, is_pytree
from checkpoint.protocol.registry import FRAMEWORKS, RECIPE_STEPS, Framework, register_builtin

for _pair in ("get_state", "set_state"), ("state_dict", "load_state_dict"):
    register_builtin(offering(*_pair), MethodPair(*_pair))
register_builtin(is_pytree, PytreeAdapter())
generators.register()
known_types.register()
RECIPE_STEPS["from_keras"] = keras_to_torch.convert

# A framework's adapters are imported when a class of one of these packages is first met.
FRAMEWORKS.update(
    torch=Framework(f"{__name__}.pytorch", has_tensors=True, marks_parameters=True),
    accelerate=Framework(f"{__name__}.pytorch"),  # Its loaders have no base class of torch's.
    jax=Framework(f"{__name__}.jax", has_tensors=True),
    jaxlib=Framework(f"{__name__}.jax"),
    flax=Framework(f"{__name__}.flax"),
    keras=Framework(f"{__name__}.keras"),
)
