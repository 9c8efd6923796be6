"""The files that hold a pickle and its storages: zip, legacy and tar, or the bare pickle."""

from __future__ import annotations

import io
import operator
import struct
from collections.abc import Callable, Iterable
from typing import IO, Any

from checkpoint.errors import CorruptCheckpointError
from checkpoint.formats.common import diagnosis
from checkpoint.formats.common.archive import Archive
from checkpoint.formats.common.streams import blaming, stream_of
from checkpoint.formats.common.tar_directory import tar_members, tar_names
from checkpoint.formats.leaves import Block
from checkpoint.formats.pytorch.pickled_tensors import (
    TorchInterpreter,
    TorchStorage,
    element_size,
    storage_kind,
)
from checkpoint.formats.pytorch.unpickler import JoblibArray, Unpickled, check_keys, unpickle
from checkpoint.formats.tree import Budget, SavedObject, TreeTraits
from checkpoint.storage import ReadFile, Storage
from checkpoint.storage.interface import BytesFile

_MAX_INFLATED_PICKLE = 1 << 30
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
PICKLE_NAME, NOTES_NAME = "data.pkl", "checkpoint.notes.json"
CONSTANTS = "constants"


def pickle_member(names: Iterable[str]) -> str | None:
    """The members are in one folder, which is named after the file as it was first called."""
    return next((name for name in names if name.partition("/")[2] == PICKLE_NAME), None)


def is_old_tar(storage: Storage, path: str) -> bool:
    return {"storages", "tensors", "pickle"} <= set(tar_names(storage, path))


class TorchReader:
    """Reads any number of files into trees, under one budget."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self.budget, self.traits = Budget(), TreeTraits()
        self.has_checksums = True  # Until a file without them is read.
        # What the code of a TorchScript module has beside its state, under the code's names.
        self.constants: dict[str, Any] = {}
        self.named_storages: set[str] = set()  # The members of a zip that a pickle has named.

    def archive(self, file: ReadFile) -> Archive | None:
        is_zip = file.read(0, min(file.size, 4)) == b"PK\x03\x04"
        archive = Archive(file, self._storage) if is_zip else None
        if archive and min((m.header_offset for m in archive.members.values()), default=0):
            raise CorruptCheckpointError(
                f"{file.path} is damaged, or holds several saves one after the other"
            )
        return archive

    def tree(self, file: ReadFile, archive: Archive | None = None) -> Any:
        """`archive` is that of the file, if it has been opened already."""
        with blaming(file.path, "its pickle"):
            if archive := archive or self.archive(file):
                return self._zip(file, archive)
            self.has_checksums = False
            head = file.read(0, min(file.size, 512))
            if diagnosis.is_tar(head) and not head.startswith(b"\x80"):
                return self._tar(file)
            try:
                pickled, resolve = self._legacy(file)
            except JoblibArray:
                raise diagnosis.unread(file.path, "a joblib file", "Use joblib.load") from None
            return self.interpreter(file, resolve).tree(pickled)

    def interpreter(self, file: ReadFile, resolve: Callable[[Any], Any]) -> TorchInterpreter:
        def read_embedded(data: bytes) -> TorchStorage:
            pickled, resolve_inner = self._legacy(BytesFile(file.path, data), Budget())
            return resolve_inner(*pickled.arguments)

        return TorchInterpreter(self.budget, resolve, read_embedded, self.traits)

    def _zip(self, file: ReadFile, archive: Archive) -> Any:
        name = pickle_member(archive.members)
        if name is None:
            raise ValueError(f"it has no {PICKLE_NAME}")
        folder = name.removesuffix(PICKLE_NAME)
        # After `set_crc32_options(False)`, torch writes zero for every checksum.
        archive.has_checksums = any(member.CRC for member in archive.members.values())
        self.has_checksums &= archive.has_checksums
        order = folder + "byteorder"
        big_endian = order in archive.members and archive.read(order, 100) == b"big"

        def tree(stem: str) -> Any:
            """Each pickle has its storages in a folder of the same name."""

            def resolve(identity: Any) -> TorchStorage:
                _, storage_class, key, location, _ = identity
                block = archive.block(f"{stem}/{key:.200s}")
                return TorchStorage(block, storage_kind(storage_class), location, big_endian)

            member = stem + ".pkl"
            size = archive.block(member).size
            stored_size = min(archive.members[member].compress_size, self._stored_size(file))
            with io.BytesIO(archive.read(member, _MAX_INFLATED_PICKLE)) as stream:
                pickled, identities = unpickle(stream, size, self.budget, stored_size)
            keys = (each[2] for each in identities if type(each) is tuple and len(each) == 5)
            self.named_storages.update(f"{stem}/{key:.200}" for key in keys if type(key) is str)
            return self.interpreter(file, resolve).tree(pickled)

        data = tree(folder + "data")
        if folder + "constants.pkl" in archive.members:
            constants = {f"c{n}": each for n, each in enumerate(tree(folder + "constants"))}
            has_state = any(each.startswith(folder + "data/") for each in archive.members)
            if constants and _is_frozen(data, has_state) and CONSTANTS not in data.fields:
                data.fields[CONSTANTS] = constants
            else:
                self.constants = constants
        return data

    def _stored_size(self, file: ReadFile) -> int:
        """A pickle may do as much work as its bytes pay for before any inflation."""
        return min(file.size, self._storage.packed_size or file.size)

    def _unpickle(self, stream: IO[bytes], file: ReadFile, budget: Budget) -> Unpickled:
        return unpickle(stream, file.size, budget, self._stored_size(file))

    def _legacy(
        self, file: ReadFile, budget: Budget | None = None
    ) -> tuple[Any, Callable[[Any], TorchStorage]]:
        """Five pickles: a magic number, a version, the system, the data and the storages' keys.

        The storages follow in that order, each after its number of elements. They are
        little-endian on every system.
        """
        stream, budget = stream_of(file, self._storage), budget or self.budget
        blocks: dict[Any, Block] = {}

        def resolve(identity: Any) -> TorchStorage:
            _, storage_class, key, location, _, *view = identity
            kind = storage_kind(storage_class)
            start = operator.index(view[0][1]) * element_size(kind) if view and view[0] else 0
            return TorchStorage(blocks[key], kind, location, start=start)

        first = self._unpickle(stream, file, budget).value
        if type(first) is not int or first != _LEGACY_MAGIC:
            return first, resolve
        _, _, data, keys = (self._unpickle(stream, file, budget) for _ in range(4))
        stored = data.persistent_ids
        check_keys([*(each[2] for each in stored), *keys.value], budget)
        kinds = {each[2]: storage_kind(each[1]) for each in stored}
        position = stream.tell()
        for key in keys.value:
            blocks[key] = _counted_block(file, position, kinds[key])
            position += 8 + blocks[key].size
        return data.value, resolve

    def _tar(self, file: ReadFile) -> Any:
        """Before torch 0.1.10, storages and tensors had members of their own beside the pickle."""
        stream = stream_of(file, self._storage)
        starts = {name: each.offset for name, each in tar_members(file, self._storage).items()}

        def pickled() -> Any:
            value = self._unpickle(stream, file, self.budget).value
            check_keys([value], self.budget)
            return value

        def integers(count: int) -> tuple[int, ...]:
            return struct.unpack(f"<{count}q", stream.read(8 * count))

        storages: dict[int, TorchStorage] = {}
        tensors: dict[int, Any] = {}
        interpreter = self.interpreter(
            file, lambda key: tensors.get(int(key)) or storages[int(key)]
        )
        stream.seek(starts["storages"])
        for _ in range(pickled()):
            key, location, storage_class = pickled()
            block = _counted_block(file, stream.tell(), kind := storage_kind(storage_class))
            storages[key] = TorchStorage(block, kind, location)
            stream.seek(block.offset + block.size)
        for key, root, offset, _ in pickled():
            start = operator.index(offset) * element_size(storages[root].kind)
            storages[operator.index(key)] = storages[operator.index(root)]._replace(start=start)
        stream.seek(starts["tensors"])
        for _ in range(pickled()):
            key, storage_key, _ = pickled()
            rank = min(integers(1)[0] & 0xFFFFFFFF, 65)
            sizes, strides, [offset] = integers(rank), integers(rank), integers(1)
            tensors[key] = interpreter.view(storages[storage_key], offset, sizes, strides)
        stream.seek(starts["pickle"])
        return interpreter.tree(self._unpickle(stream, file, self.budget).value)


def _is_frozen(module: Any, has_state: bool) -> bool:
    """Freezing turns a module's weights into constants, and takes its `training` flag away."""
    if not isinstance(module, SavedObject):
        return False
    return not (has_state and "training" in module.other_attributes)


def _counted_block(file: ReadFile, position: int, kind: str) -> Block:
    count = int.from_bytes(Block(file, position, 8).read(0, 8), "little")
    return Block(file, position + 8, count * element_size(kind))
