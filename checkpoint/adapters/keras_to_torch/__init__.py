"""The step of `Recipe.from_keras`. It imports neither framework, and only looks at live modules."""

from typing import Any


def convert(bench: Any, live: Any, layers: Any, flattened: Any, ignore_settings: Any) -> None:
    """Run the recipe step `from_keras`. Programs that have none start faster without its code."""
    from checkpoint.adapters.keras_to_torch.conversion_step import KerasConversion

    KerasConversion(bench, live).apply(layers, flattened, ignore_settings)
