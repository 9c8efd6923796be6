"""`Source`: a saved graph and its tensors, whatever file holds them."""

from __future__ import annotations

import types
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self

import numpy as np

from checkpoint.errors import CorruptCheckpointError, TensorNotFoundError, storage_errors
from checkpoint.formats.common.leaf_reads import LeafReads, stream
from checkpoint.formats.common.mapped_reads import Checked, Extent, MappedReads
from checkpoint.formats.leaves import Leaf, View
from checkpoint.graph.keys import GRAPH_KEY
from checkpoint.graph.saved.dialect import NAMES
from checkpoint.storage import ReadFile, Storage
from checkpoint.storage.spool import Spool
from checkpoint.support.collector import collector_paused
from checkpoint.support.phrases import did_you_mean
from checkpoint.support.workers import Workers
from checkpoint.tensor import dtypes, regions
from checkpoint.tensor.dtypes import DType
from checkpoint.tensor.regions import Box, Shape
from checkpoint.tensor.tensors import Array, Lazy, Read, chunks_of, describe

if TYPE_CHECKING:
    from checkpoint._proto.graph_pb2 import TrackableObjectGraph
    from checkpoint.graph.saved.saved_graph import SavedGraph
    from checkpoint.options import CheckpointOptions

MAX_HELD_FILES = 200  # Further files are opened for each read, to stay within process limits.


class TensorInfo(Protocol):
    @property
    def dtype(self) -> DType: ...

    @property
    def shape(self) -> Shape: ...


class Info(NamedTuple):
    dtype: DType
    shape: Shape


class _ClosedOnFailure(type):
    """An error's traceback keeps a half-built source alive, and with it its open files."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        source: Any = object.__new__(cls)  # type: ignore[arg-type]
        try:
            source.__init__(*args, **kwargs)
        except BaseException:
            for file in vars(source).get("_open_files", ()):
                file.close()
            raise
        return source


class Source(metaclass=_ClosedOnFailure):
    """One open save. It keeps giving that save's values even if its files are replaced.

    A format subclasses this, and puts a `Leaf` for each tensor into `leaves`. For nested data,
    `formats.tree.hold_tree` does that. A format that finds its bytes in a way of its own, as
    TensorFlow's do, overrides `tensors`, `check_readable`, `fill` and `verify` instead.
    """

    has_checksums = False
    is_native = False  # Whether we write this format, so that its types are ours to give back.
    # The package whose own format this is. `load` gives what that would: its tensors, if it is
    # installed, and state dicts for objects.
    package: str | None = None
    is_converted = False  # Whether even our plain arrays are that package's tensors in the file.
    pickled_names: Container[str] = ()  # The strings that stand for a class or a function.
    metadata: Mapping[str, str] = types.MappingProxyType({})  # Text that is about the whole file.
    # Without an object graph: how names are matched, and further names of the stored tensors.
    name_dialect = NAMES
    ties: Mapping[str, str] = types.MappingProxyType({})

    def __init__(self, storage: Storage, path: str) -> None:
        self.path, self.storage, self.threads = path, storage, storage.tuning.threads
        self.leaves: dict[str, Leaf] = {}
        self.tree_graph: SavedGraph | None = None  # That of nested data.
        self.noted_graph: bytes | None = None  # The object graph, if it is in our notes.
        self._open_files: list[ReadFile] = []
        self._spool = Spool(storage.tuning)

    @property
    def description(self) -> str:
        """What kind of checkpoint this is, in a few words for people."""
        return type(self).__name__

    @property
    def tensors(self) -> Mapping[str, TensorInfo]:
        return self.leaves

    def open_file(self, path: str) -> ReadFile:
        """Open a file for as long as this source is open."""
        with storage_errors(f"read {path}"):
            file = self.storage.open(path, hold=len(self._open_files) < MAX_HELD_FILES)
        self._open_files.append(self._spool.around(file))
        return self._open_files[-1]

    def close(self) -> None:
        self._spool.close()
        for file in self._open_files:
            file.close()

    def check_readable(self, key: str, box: Box | None) -> None:
        """Raise unless the files can hold what the metadata claims. Reads no tensor data."""
        self.info(key)
        self.leaves[key].stored_parts(box, self.path, key)

    def fill(self, reads: Sequence[Read], workers: Workers) -> None:
        """Carry out `reads`, checking as they go. A failure may leave arrays partly written."""
        work = self._leaf_reads(reads)
        workers.expect(work.size(only_checked=False))
        work.run(workers, only_checking=False)

    def verify(self, reads: Sequence[Read], workers: Workers) -> Callable[[], None]:
        """Check every byte that `reads` need, and return the function that carries them out."""
        work = self._leaf_reads(reads)
        workers.expect(work.size(only_checked=True) + work.size(only_checked=False))
        self._spool.is_keeping = True
        work.run(workers, only_checking=True)

        def fill() -> None:
            self._spool.is_keeping = False
            work.run(workers, only_checking=False)

        return fill

    def _leaf_reads(self, reads: Sequence[Read]) -> LeafReads:
        work = LeafReads(self.path)
        for key, into, box in reads:
            if key not in self.leaves:
                self.info(key)
            work.add(key, self.leaves[key], into, box)
        work.arrange(self.storage.tuning)
        return work

    def graph(self, with_ties: bool = False) -> SavedGraph:
        """Return a new copy of the object graph or, if there is none, the tree that names make.

        Only a restore asks for the names in `ties`. They are no values of the file.
        """
        from checkpoint.graph.form import Form  # Reading one tensor starts faster without these.
        from checkpoint.graph.saved.saved_graph import SavedGraph

        if self.tree_graph is not None:
            return self.tree_graph.copy()
        proto = self.graph_proto()
        with collector_paused():
            if proto is not None:
                return SavedGraph.from_proto(proto, self.path)
            has_slashes = self.is_native or any("/" in key for key in self.tensors)
            separator = "/" if has_slashes else "."
            ties = self.ties if with_ties else {}
            graph = SavedGraph.from_names(self.tensors, separator, self.name_dialect, ties)
        for key, leaf in self.leaves.items():
            if leaf.tag:
                graph.forms[graph.nodes_by_name[key]] = Form("tensor", str(leaf.tag))
        return graph

    def renames_for(self, names: Iterable[str]) -> Mapping[str, str]:
        """Return the renames that the file's own library makes for a live root with these names."""
        return {}

    def graph_proto(self) -> TrackableObjectGraph | None:
        info = self.find(GRAPH_KEY)
        if info is None and self.noted_graph is None:
            return None
        if info and (info.dtype is not dtypes.STRING or info.shape):
            raise CorruptCheckpointError(
                f"{self.path}: expected {GRAPH_KEY} to be one string, "
                f"found {describe(info.dtype, info.shape)}"
            )
        from checkpoint.graph.saved.graph_proto import parse_proto  # Readers start faster.

        return parse_proto(self.noted_graph or self.read(GRAPH_KEY).item(), self.path)

    def stored_size(self, key: str) -> int:
        info = self.info(key)
        if info.dtype is dtypes.STRING and key in self.leaves:
            return sum(map(len, self.read(key).flat))
        return info.dtype.nbytes(info.shape)

    def identity(self) -> bytes:
        """Return something short that differs between saves, for processes to compare."""
        return b""

    def workers(self, options: CheckpointOptions | None = None) -> Workers:
        return Workers(options, self.threads)

    def find(self, key: str) -> TensorInfo | None:
        return self.tensors.get(key)

    def info(self, key: str) -> TensorInfo:
        info = self.find(key)
        if info is None:
            hint = did_you_mean(str(key), self.tensors)
            raise TensorNotFoundError(f"{self.path} has no tensor {key!r}.{hint}")
        return info

    def blank(self, key: str, box: Box | None = None) -> Read:
        """Return a read into new memory, which is allocated only if the files can fill it."""
        info = self.info(key)
        self.check_readable(key, box)
        if info.dtype.as_datatype_enum not in dtypes.BY_NUMBER:
            raise CorruptCheckpointError(f"{self.path}: tensor {key!r} has dtype {info.dtype}")
        shape = info.shape if box is None else regions.shape_of(box)
        return Read(key, np.empty(shape, info.dtype.dtype), box)

    def read(self, key: str, box: Box | None = None) -> Array:
        [array] = self.read_many([(key, box)], self.workers())
        return array

    def read_many(self, wanted: Sequence[tuple[str, Box | None]], workers: Workers) -> list[Array]:
        reads = [self.blank(key, box) for key, box in wanted]
        self.fill(reads, workers)
        return [read.into for read in reads if read.into is not None]

    def map_many(self, wanted: Sequence[tuple[str, Box | None]], workers: Workers) -> list[Array]:
        """Like `read_many`, but give private views of the files wherever that is possible."""
        mapped, arrays, reads = MappedReads(), [], []
        for key, box in wanted:
            info, extent = self.info(key), None if box else self.extent(key)
            array = mapped.view(key, info.dtype, info.shape, extent) if extent else None
            if array is None:
                reads.append(self.blank(key, box))
            arrays.append(np.asarray(reads[-1].into) if array is None else array)
        mapped.check(workers)
        self.fill(reads, workers)
        return arrays

    def extent(self, key: str) -> Extent | None:
        """Say where a tensor's elements are, if they lie in a file as they would in memory."""
        leaf = self.leaves.get(key)
        if not (isinstance(leaf, View) and leaf.span and leaf.block.is_stored_plainly):
            return None
        if leaf.problem or leaf.adjustments or leaf.big_endian == np.little_endian:
            return None
        block = leaf.block
        within = None
        if block.crc is not None:
            within = Checked(block.offset, block.size, block.crc, block.scheme)
        return Extent(block.file, block.offset + leaf.start, leaf.strides_in_bytes(), within)

    def chunks(self, key: str) -> Iterator[Array]:
        """Yield a tensor's elements a piece at a time. Damage may show only after the last."""
        leaf = self.leaves.get(key)
        if isinstance(leaf, View) and leaf.is_stored_plainly and not leaf.big_endian:
            self.check_readable(key, None)
            return stream(key, leaf)
        return chunks_of(self.read(key))

    def lazy(self, key: str) -> Array | Lazy:
        info = self.info(key)
        return Lazy(lambda: self.read(key), info.dtype, info.shape)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def verify_by_reading_twice(
    source: Source, reads: Sequence[Read], workers: Workers
) -> Callable[[], None]:
    """`Source.verify` for a source that can keep nothing from the check for the fill."""
    with workers.passes(2):
        source.fill([read._replace(into=None) for read in reads], workers)

    def fill() -> None:
        with workers.passes(0):
            source.fill(reads, workers)

    return fill
