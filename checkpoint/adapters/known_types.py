"""What is known of other libraries' types by their names alone, without importing the libraries."""

from __future__ import annotations

import contextlib
import copy
import importlib
import sys
from collections.abc import Callable, Mapping
from typing import Any

from checkpoint.protocol.registry import UNSAVABLE, Unsavable
from checkpoint.values.config_types import ATOMS, RECORDS, Atom, DeclaredRecord, Record

# The state of frameworks for which there is no adapter. A save must not pass over it in silence.
_FOREIGN_STATE = [
    *("tensorflow.Variable", "tensorflow.AutoTrackable", "tensorflow.OwnedIterator"),
    *("tensorflow.Generator", "tf_keras.OptimizerV2", "keras.OptimizerV2"),
    *("paddle.Layer", "paddle.Tensor", "paddle.Optimizer", "mxnet.Block", "mxnet.Parameter"),
    *("mlx.Module", "mlx.Optimizer", "mlx.array", "mindspore.Cell", "mindspore.Parameter"),
]


def _torch_atom(name: str, to_data: Callable[[Any], Any], make: Callable[[Any, Any], Any]) -> Atom:
    def from_data(data: Any, _: Any) -> Any:
        try:
            return make(importlib.import_module("torch"), data)
        except ImportError:
            return data
        except RuntimeError as error:  # This is torch's answer to a device that it does not know.
            raise ValueError(error) from None

    return Atom(f"torch.{name}", to_data, from_data, "torch")


def _torch_dtype(torch: Any, name: str) -> Any:
    found = vars(torch).get(name)
    if not isinstance(found, torch.dtype):
        raise ValueError(f"torch has no dtype {name!r}")
    return found


def _list_config(items: Any, like: Any) -> Any:
    return type(like)(items) if type(like).__name__ == "ListConfig" else items


class _TransformersConfig(Record):
    def fields(self, obj: Any) -> dict[Any, Any]:
        # The private attributes say where it was loaded from and which kernels this machine has.
        return {name: value for name, value in vars(obj).items() if not name.startswith("_")}


class _DictConfig(Record):
    def fields(self, obj: Any) -> dict[Any, Any]:
        return dict(obj.items_ex(resolve=False))

    def assign(self, obj: Any, fields: Mapping[Any, Any]) -> None:
        current = self.fields(obj)
        with self._unlocked(obj):
            for name, value in fields.items():
                # Assigning copies the value, which would cut off those who hold the old one.
                if name not in current or current[name] is not value:
                    obj[name] = value

    def remove(self, obj: Any, name: Any) -> None:
        with self._unlocked(obj):
            del obj[name]

    def with_fields(self, obj: Any, fields: Mapping[Any, Any]) -> Any:
        new = copy.deepcopy(obj)
        self.assign(new, fields)
        return new

    def _unlocked(self, obj: Any) -> contextlib.AbstractContextManager[Any]:
        override = sys.modules["omegaconf"].flag_override
        return override(obj, ["readonly", "struct"], [False, False])  # type: ignore[no-any-return]


def register() -> None:
    UNSAVABLE.update(dict.fromkeys(_FOREIGN_STATE, Unsavable()))
    UNSAVABLE["torch.DataLoader"] = Unsavable(
        is_state=False, advice="It does not know its position; use torchdata's StatefulDataLoader"
    )
    for atom in (
        _torch_atom("dtype", lambda dtype: str(dtype).removeprefix("torch."), _torch_dtype),
        _torch_atom("device", str, lambda torch, name: torch.device(name)),
        _torch_atom("Size", tuple, lambda torch, sizes: torch.Size(sizes)),
    ):
        ATOMS[atom.tag] = atom
    ATOMS["omegaconf.ListConfig"] = Atom(
        "ListConfig",
        lambda items: sys.modules["omegaconf"].OmegaConf.to_container(items, resolve=False),
        _list_config,
    )
    RECORDS["omegaconf.DictConfig"] = _DictConfig()
    # Its attributes that are no fields describe this machine's devices.
    RECORDS["transformers.TrainingArguments"] = DeclaredRecord(with_attributes=False)
    for name in "Pretrained", "PreTrained", "Generation":
        RECORDS[f"transformers.{name}Config"] = _TransformersConfig()
