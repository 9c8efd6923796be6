"""`PerRank`: state of which each process has its own."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from checkpoint.api.checkpoint import Checkpoint
from checkpoint.api.session import view_of
from checkpoint.distributed.process_groups import place_in_job
from checkpoint.errors import MismatchError, UnsavableError
from checkpoint.formats.common import iterator_state
from checkpoint.formats.leaves import in_memory
from checkpoint.formats.source import Source
from checkpoint.graph.keys import PER_RANK
from checkpoint.graph.live.current_save import in_this_save
from checkpoint.graph.live.view import LiveGraph
from checkpoint.graph.serialization import serialize_live_graph
from checkpoint.opening.opener import OpenPrefix
from checkpoint.saving.save_plan import with_graph
from checkpoint.storage import LocalStorage
from checkpoint.tensor import dtypes, tensors
from checkpoint.tensor.tensors import Array, Sliced
from trackable import SaveSpec, Trackable, legacy_saveable_name

_GROUP = "PerRank"
_VERSION = 1


# A legacy attribute stands for every key that begins with its own. So each rank can have a key of
# its own while all ranks have the same object graph.
@legacy_saveable_name(PER_RANK)
class PerRank(Trackable):
    """Holds `value`, which is anything a `Checkpoint` takes. Each rank gets its own back."""

    def __init__(self, value: Any) -> None:
        self._inner: Any = Checkpoint(value=value)

    @property
    def value(self) -> Any:
        """This rank's state. Read it again after a restore, which may have replaced it."""
        return self._inner.value

    @value.setter
    def value(self, value: Any) -> None:
        self._inner.value = value

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        return {}

    def _serialize_to_tensors(self) -> Mapping[str, Any]:
        return {f"-{place_in_job()}": SaveSpec(in_this_save(self._packed), dtype=dtypes.VARIANT)}

    def _packed(self) -> Array:
        """A whole small checkpoint in one tensor, laid out like a group of iterator state."""
        graph = serialize_live_graph(LiveGraph(view_of(self._inner)), None, None)
        arrays = {}
        for key, tensor in with_graph(graph).items():
            if isinstance(tensor, Sliced) or graph.registered_savers:
                raise UnsavableError(
                    "PerRank cannot hold slices or objects with a registered saver"
                )
            if (array := tensors.load(tensor, key)) is not None:
                arrays[key] = array
        header = np.array(json.dumps({"version": _VERSION, "keys": list(arrays)}), object)
        values = {"header": header} | {str(i): array for i, array in enumerate(arrays.values())}
        return iterator_state.encode({_GROUP: values})

    def _restore_from_tensors(self, restored_tensors: Mapping[str, Any]) -> None:
        [packed] = restored_tensors.values()
        values = iterator_state.decode(packed.reshape(-1), "a rank's state")[_GROUP]
        header = json.loads(values["header"].item())
        if header["version"] != _VERSION:
            raise MismatchError(
                f"expected rank state of version {_VERSION}, found {header['version']}"
            )
        prefix = OpenPrefix(f"the state of rank {place_in_job()}")
        prefix.source = Source(LocalStorage(), str(prefix))
        prefix.source.leaves = {
            key: in_memory(values[str(i)]) for i, key in enumerate(header["keys"])
        }
        self._inner.read(prefix)
