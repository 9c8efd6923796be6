"""The `.pt2` archives of `torch.export`. A program is its state dict, with its constants beside it.

JSON lists give each tensor as a view of a member, or name a member that is a whole torch file.
"""

from __future__ import annotations

import collections
import json
from typing import Any

from checkpoint.formats.common.streams import blaming
from checkpoint.formats.leaves import Leaf, unreadable_leaf
from checkpoint.formats.pytorch.export_format import OLD_WEIGHTS, PROGRAM
from checkpoint.formats.pytorch.layouts import CONSTANTS, TorchReader
from checkpoint.formats.pytorch.pickled_tensors import TorchStorage
from checkpoint.formats.source import Source
from checkpoint.formats.tree import hold_tree
from checkpoint.formats.wrappers.wrapper import Wrapper
from checkpoint.storage import Storage

_MAX_LIST = 100_000_000
_FIRST_DTYPES = "uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64"
_LATER_DTYPES = "uint16 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu"
# By their numbers in the schema of torch.export, which are not those of torch's C++.
_DTYPES = {
    **dict(enumerate([*_FIRST_DTYPES.split(), "complex128", "bool", "bfloat16"], 1)),
    **dict(enumerate([*_LATER_DTYPES.split(), "uint32", "uint64"], 28)),
}


class ExportSource(Source):
    description = "torch.export"
    package = "torch"

    def __init__(self, storage: Storage, path: str) -> None:
        super().__init__(storage, path)
        with Wrapper(self.open_file(path), storage) as wrapper, blaming(path, "its weights"):
            self._wrapper, self._reader = wrapper, TorchReader(wrapper)
            self._files: dict[str, Any] = {}
            # The raw members are views of the archive's own file, which this keeps open.
            self._open_files.append(wrapper.hold())
            weights, constants = self._programs()
            if len(weights) == 1:
                [weights], [constants] = weights.values(), constants.values()
            budget, traits = self._reader.budget, self._reader.traits
            beside = {CONSTANTS: constants}
            hold_tree(self, weights, budget, has_text_keys=False, traits=traits, beside=beside)
        self.has_checksums, self.pickled_names = self._reader.has_checksums, traits.names

    def _programs(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the state dicts and the constants, each by the name of its program."""
        names = self._wrapper.names
        if old := next((name for name in OLD_WEIGHTS if name in names), None):
            other = old.replace("state_dict", "constants")
            return {"": self._file(old)}, {"": self._file(other) if other in names else {}}
        programs = [(found[1], found[2]) for name in names if (found := PROGRAM.fullmatch(name))]
        return (
            {name: self._values(folder, name, "weights") for folder, name in programs},
            {name: self._values(folder, name, "constants") for folder, name in programs},
        )

    def _file(self, name: str) -> Any:
        if name not in self._files:
            self._open_files.append(member := self._wrapper.member(name))
            self._files[name] = self._reader.tree(member) if member.size else {}
        return self._files[name]

    def _values(self, top: str, program: str, kind: str) -> Any:
        archive, folder = self._wrapper.archive, f"{top}data/{kind}/"
        if (whole := f"{folder}{program}.pt") in archive.members:  # As torch 2.8 wrote it.
            return self._file(whole)
        text = archive.read(name := f"{folder}{program}_{kind}_config.json", _MAX_LIST)
        self._reader.budget.earn(archive.members[name].compress_size)
        order = top + "byteorder"
        big_endian = order in archive.members and archive.read(order, 100) == b"big"
        interpreter = self._reader.interpreter(archive.file, lambda _: None)

        def raw(member: str, meta: dict[str, Any], is_parameter: bool) -> Leaf:
            block, device = archive.block(member), meta["device"]
            sizes, steps = ([n["as_int"] for n in meta[each]] for each in ("sizes", "strides"))
            if not block.size and all(sizes):
                return unreadable_leaf("meta", "it was a fake or meta tensor, so it has no data")
            place = ":".join(str(device[n]) for n in ("type", "index") if device.get(n) is not None)
            stored = TorchStorage(block, "Untyped", place, big_endian)
            dtype = _DTYPES.get(meta["dtype"], f"number {meta['dtype']}")
            offset, needs_grad = meta["storage_offset"]["as_int"], meta["requires_grad"] is True
            leaf = interpreter.view(
                stored, offset, sizes, steps, dtype, is_parameter and needs_grad
            )
            if leaf.tag and is_parameter:
                leaf.tag = leaf.tag.adding(is_parameter=True)
            return leaf

        values: dict[str, Any] = collections.OrderedDict()
        for key, entry in json.loads(text)["config"].items():
            member = folder + entry["path_name"]
            if not entry["use_pickle"]:
                values[key] = raw(member, entry["tensor_meta"], entry["is_param"] is True)
            elif entry["tensor_meta"] or entry["path_name"].startswith("custom_obj_"):
                values[key] = self._file(member)
        interpreter.tree(None)  # It notes which tensors share their memory.
        return values
