"""A model's float32 weights, from the partitions that the ranks of DeepSpeed's ZeRO saved.

Each rank's optimizer state has flat buffers of master weights, and the model's state lists their
names and shapes. In stages 1 and 2 the parameters of a group are laid end to end, and that row is
cut into one partition for each rank. In stage 3 each parameter is cut up on its own, frozen ones
too, and the model's state dict has only empty placeholders.
"""

from __future__ import annotations

import collections
import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

from checkpoint.errors import CorruptCheckpointError, UsageError
from checkpoint.formats.common.streams import blaming
from checkpoint.formats.leaves import Leaf, View, checked_shape, unreadable_leaf
from checkpoint.formats.pytorch import flat_parts
from checkpoint.formats.pytorch.deepspeed_folder import SaveFiles
from checkpoint.formats.pytorch.flat_parts import FlatBuffer, Joined, Run
from checkpoint.formats.pytorch.layouts import TorchReader
from checkpoint.formats.source import Source
from checkpoint.formats.tree import hold_tree
from checkpoint.storage import Storage, pathnames
from checkpoint.support.phrases import is_text
from checkpoint.tensor import dtypes
from checkpoint.tensor.expansion import affordable
from checkpoint.tensor.regions import Shape

_FLOAT32 = dtypes.BY_NAME["float32"]
_OF_STAGE_3, _OF_STAGES_1_AND_2 = "fp32_flat_groups", "single_partition_of_fp32_groups"
_OLD = "the layout of an early version"

State = dict[Any, Any]


class ZeroSave(Source):
    description = "DeepSpeed ZeRO"


def open_save(storage: Storage, files: SaveFiles) -> Source:
    source, reader = ZeroSave(storage, files.folder), TorchReader(storage)
    try:
        with blaming(files.folder, "its DeepSpeed state"):
            weights = _Weights(source, reader, files)
            if weights.is_of_zero:
                hold_tree(source, weights.by_name(), reader.budget, traits=reader.traits)
                source.has_checksums = reader.has_checksums
                return source
    except BaseException:
        source.close()
        raise
    source.close()
    from checkpoint.formats.pytorch.torch_source import TorchSource

    return TorchSource(storage, files.model(), is_index=False)


def fill_placeholders(source: Source, reader: TorchReader, state: State) -> None:
    """If `state` is that of a rank's model in ZeRO-3, give it the weights from the files beside."""
    module, buffers = state.get("module"), state["buffer_names"]
    if not (isinstance(module, dict) and isinstance(buffers, list)):
        return
    buffers = {name for name in buffers if isinstance(name, str)}
    parameters = [v for k, v in module.items() if isinstance(v, Leaf) and k not in buffers]
    groups = _groups(state) if state.get("param_shapes") else []
    if not (parameters and all(map(_is_placeholder, parameters))) and not any(
        _is_placeholder(module.get(name)) and math.prod(shape)
        for group in groups
        for name, shape in group.items()
    ):
        return
    folder = pathnames.dirname(source.path) or "."
    files = SaveFiles(source.storage, folder) if source.storage.is_folder(folder) else None
    if files is None or not files.has_model_of_a_rank(pathnames.basename(source.path)):
        raise UsageError(
            f"{source.path} is one rank's model state from DeepSpeed ZeRO-3, which has only empty "
            "placeholders for the weights. Name the folder of the save, with all ranks' files"
        )
    module.update(_Weights(source, reader, files).by_name())


class _Weights:
    def __init__(self, source: Source, reader: TorchReader, files: SaveFiles) -> None:
        self._source, self._reader, self._files = source, reader, files
        self._stored_size = 0
        self._model = self._state(files.model())
        self._refuse_other_parallelism()
        self.is_of_zero = files.is_partitioned or self._model.get("param_shapes") is not None

    def _state(self, path: str) -> State:
        state = self._reader.tree(file := self._source.open_file(path))
        if not isinstance(state, dict):
            raise CorruptCheckpointError(f"{path}: expected DeepSpeed's state, found other data")
        self._stored_size += file.size
        return state

    def _refuse_other_parallelism(self) -> None:
        """The names of the files show this too, but only if all of them are there."""
        model, name = self._model, pathnames.basename(self._files.model())
        degrees: State = model.get("checkpoint_parallel_dimensions") or {}
        if model.get("ds_autoep_layers") or model.get("autoep_layers") or model.get("num_experts"):
            self._files.refuse("a mixture of experts", name)
        if degrees.get("pp_degree", 1) > 1 or model["module"] is None:
            self._files.refuse("pipeline parallelism", name)
        if (degrees.get("tp_degree") or model.get("mp_world_size") or 1) > 1:
            self._files.refuse("tensor parallelism", name)

    def by_name(self) -> dict[str, Any]:
        optimizers = self._optimizer_states()
        if "param_shapes" not in self._model:
            self._files.refuse(_OLD, pathnames.basename(self._files.model()))
        groups = _groups(self._model)
        self._reader.budget.spend(sum(map(len, groups)))
        if self._files.is_partitioned:
            known = self._of_stage_3(groups, optimizers) | self._frozen(len(optimizers))
        else:
            known = dict(self._of_stages_1_and_2(groups, optimizers))
            frozen = self._model.get("frozen_param_fragments") or {}
            known |= {name: flat_parts.widened(view) for name, view in frozen.items()}
        # Partitions may be views of the same few bytes.
        largest = max((each.dtype.nbytes(each.shape) for each in known.values()), default=0)
        if largest > affordable(self._stored_size):
            raise ValueError(f"its files are too small for a weight of {largest:,} bytes")
        weights = self._with_other_names(known)
        if not all(isinstance(name, str) and is_text(name) for name in weights):
            raise ValueError("a weight's name is not text")
        uses = collections.Counter(each for each in weights.values() if isinstance(each, Leaf))
        for tied in (leaf for leaf, count in uses.items() if count > 1):
            self._reader.traits.note_repeat(tied)
        return weights

    def _optimizer_states(self) -> list[State]:
        files, states = self._files, list[State]()
        count = 1
        while len(states) < count:
            state = self._state(path := files.optimizer(len(states)))["optimizer_state_dict"]
            if not {_OF_STAGE_3, _OF_STAGES_1_AND_2} & state.keys():
                files.refuse(_OLD, pathnames.basename(path))
            given = state["partition_count"]
            counts = set(map(operator.index, given if isinstance(given, list) else [given]))
            if len(counts) > 1:
                files.refuse("a mixture of experts", pathnames.basename(path))
            if (states and counts != {count}) or files.is_partitioned != (_OF_STAGE_3 in state):
                files.refuse_mixture(pathnames.basename(path))
            [count] = counts
            states.append(state)
        files.expect_ranks(count)
        return states

    def _of_stages_1_and_2(
        self, groups: Sequence[dict[str, Shape]], optimizers: Sequence[State]
    ) -> Iterator[tuple[str, Leaf]]:
        if {len(each[_OF_STAGES_1_AND_2]) for each in optimizers} != {len(groups)}:
            raise ValueError(f"a rank does not have the model's {len(groups)} parameter groups")
        self._reader.budget.spend(len(groups) * len(optimizers))
        all_gaps, unit = optimizers[0].get("param_alignment_paddings"), 2 * len(optimizers)
        for number, shapes in enumerate(groups):
            flat = FlatBuffer([each[_OF_STAGES_1_AND_2][number] for each in optimizers])
            gaps = [0] * len(shapes) if all_gaps is None else all_gaps[number]
            start = stop = 0
            for (name, shape), gap in zip(shapes.items(), gaps, strict=True):
                stop = start + math.prod(shape)
                yield name, Joined(_FLOAT32, shape, functools.partial(flat.runs, start, stop))
                start = stop + checked_shape([gap])[0]
            # The row is padded to a multiple of `unit`, and not every version saves that padding.
            if stop > flat.size or _share(start, unit) != _share(flat.size, unit):
                raise ValueError(
                    f"expected {start:,} elements in the partitions of group {number}, "
                    f"found {flat.size:,}"
                )

    def _of_stage_3(
        self, groups: Sequence[dict[str, Shape]], optimizers: Sequence[State]
    ) -> dict[str, Leaf]:
        flats = [FlatBuffer(each[_OF_STAGE_3]) for each in optimizers]
        weights: dict[str, Leaf] = {}
        start = 0
        for name, shape in (item for group in groups for item in group.items()):
            size = math.prod(shape)
            weights[name] = Joined(_FLOAT32, shape, functools.partial(_across, flats, start, size))
            start += _share(size, len(flats))
        for rank, flat in enumerate(flats):
            if flat.size != start:
                raise CorruptCheckpointError(
                    f"{self._files.optimizer(rank)}: expected {start:,} elements in its "
                    f"partitions, found {flat.size:,}"
                )
        return weights

    def _frozen(self, ranks: int) -> dict[str, Leaf]:
        if not (shapes := _shapes(self._model.get("frozen_param_shapes") or {})):
            return {}
        models = [self._model, *(self._state(self._files.model(n)) for n in range(1, ranks))]
        self._reader.budget.spend(len(shapes) * ranks)
        for rank, model in enumerate(models):
            if model.get("global_steps") != self._model.get("global_steps"):
                self._files.refuse_mixture(pathnames.basename(self._files.model(rank)))
        weights: dict[str, Leaf] = {}
        for name, shape in shapes.items():
            fragments = [model["frozen_param_fragments"][name] for model in models]
            flat, size = FlatBuffer(fragments), math.prod(shape)
            if flat.size < size or len({each.dtype for each in fragments}) > 1:
                raise ValueError(f"the parts of {name!r} do not make up its shape {shape}")
            dtype = flat_parts.widened_type(fragments[0])
            weights[name] = Joined(dtype, shape, functools.partial(flat.runs, 0, size))
            weights[name].tag = flat_parts.tag_of(fragments[0])
        return weights

    def _with_other_names(self, known: dict[str, Leaf]) -> dict[str, Any]:
        """Add the rest of the state dict: buffers, ties, and what no optimizer was given.

        DeepSpeed lists no tie for a module that has two names, but the stored tensors show it.
        """
        module, is_partitioned = self._model["module"], self._files.is_partitioned
        buffers, ties = set(self._model["buffer_names"]), self._model.get("shared_params") or {}

        def identity(stored: Any) -> object:
            return stored.block if is_partitioned and _is_placeholder(stored) else id(stored)

        owners = collections.defaultdict(list)
        for name in known.keys() & module.keys():
            owners[identity(module[name])].append(known[name])
        weights: dict[str, Any] = {}
        for name, stored in module.items():
            same = owners[identity(stored)]
            if name in known or ties.get(name) in known:
                weights[name] = known[name if name in known else ties[name]]
            elif name in ties and ties[name] not in module:
                continue  # It is frozen, and the save was told to leave those out.
            elif not isinstance(stored, View):
                weights[name] = stored
            elif len(same) == 1:
                weights[name] = same[0]
            elif is_partitioned and _is_placeholder(stored) and name not in buffers:
                weights[name] = unreadable_leaf(
                    "placeholder", "ZeRO-3 saves no values of a parameter that no optimizer has"
                )
            else:
                weights[name] = flat_parts.widened(stored)
                same.append(weights[name])
        return weights | known | {name: known[to] for name, to in ties.items() if to in known}


def _across(flats: Sequence[FlatBuffer], start: int, size: int) -> Iterator[Run]:
    """Every rank has an equal share at the same place. The last ones end in padding."""
    share = _share(size, len(flats))
    for rank, flat in enumerate(flats):
        yield from flat.runs(start, start + min(share, size - rank * share))


def _share(size: int, count: int) -> int:
    return -(-size // count)


def _is_placeholder(value: Any) -> bool:
    return isinstance(value, View) and value.shape == (0,)


def _groups(model: State) -> list[dict[str, Shape]]:
    groups = model["param_shapes"]
    return [_shapes(each) for each in ([groups] if isinstance(groups, dict) else groups)]


def _shapes(sizes: State) -> dict[str, Shape]:
    return {name: checked_shape(getattr(n, "content", [n])[0]) for name, n in sizes.items()}
