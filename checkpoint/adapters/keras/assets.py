"""The state that a Keras layer keeps in files, such as a vocabulary."""

from __future__ import annotations

import json
import tempfile
from pathlib import Path
from typing import Any

import keras

from checkpoint.adapters.keras import own_variables
from checkpoint.adapters.keras.snapshots import snapshot
from checkpoint.protocol.adapter import Adapted, StateAdapter
from checkpoint.support.undo import Undo

NAME = "assets"


def part_of(layer: Any, is_saved: bool = False) -> dict[str, Adapted]:
    """A vocabulary that the constructor got is configuration, but a saved one replaces it."""
    method = getattr(type(layer), "save_assets", None)
    if method is None or method is keras.layers.TextVectorization.save_assets:  # Its sublayer has.
        return {}
    if getattr(layer, "input_vocabulary", None) is not None and not is_saved:
        return {}
    return {NAME: Adapted(own_variables.Part(layer), _ASSETS)}


class _AssetsAdapter(StateAdapter):
    has_identity = False

    def state(self, obj: Any) -> Any:
        layer = obj.owner
        # A lookup layer has no variables, and stores the weights that go with its vocabulary.
        has_values = not (layer.variables or own_variables.has_custom_methods(layer))
        with tempfile.TemporaryDirectory() as folder:
            layer.save_assets(folder)
            paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
            files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        values = own_variables.store_of(layer) if has_values else {}
        return {"values": values, "files": files} | _tokens_unfit_for_lines(layer)

    def with_state(self, obj: Any, state: Any) -> Any:
        if state.get("values"):
            obj.owner.load_own_variables(state["values"])
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name).resolve()
            for relative, content in state.get("files", {}).items():
                path = (folder / relative).resolve()
                if folder not in path.parents:
                    raise ValueError(f"the asset {relative!r} would lie outside its folder")
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
            _load_assets(obj.owner, name, state)
        return obj

    def snapshot(self, obj: Any) -> Undo:
        return snapshot(obj.owner)


_ASSETS = _AssetsAdapter()


def _tokens_unfit_for_lines(layer: Any) -> dict[str, list[str]]:
    """Keras writes a token to a line, so one with a line break would move all later ones."""
    if not isinstance(layer, keras.layers.StringLookup):
        return {}
    tokens = map(str, layer.get_vocabulary(include_special_tokens=False))
    are_lines = all(token.splitlines() == [token] for token in tokens)
    return {} if are_lines else {"tokens": list(map(str, layer.get_vocabulary()))}


def _load_assets(layer: Any, folder: str, state: dict[str, Any]) -> None:
    # A lookup layer reads and writes no file while it has a vocabulary from its constructor.
    if (given := getattr(layer, "input_vocabulary", None)) is not None:
        before, layer.input_vocabulary = layer.get_vocabulary(), None
    if "given" in state:  # It is from the configuration in a `.keras` file.
        layer.set_vocabulary(*json.loads(state["given"]))
    elif (tokens := state.get("tokens")) is None:
        layer.load_assets(folder)
    else:
        weights = own_variables.store_of(layer).get("idf_weights")
        layer.set_vocabulary(tokens, None if weights is None else weights[: len(tokens)])
    if given is not None and layer.get_vocabulary() == before:
        layer.input_vocabulary = given
