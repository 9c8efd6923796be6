"""`Source`: a saved graph and its tensors, whatever file holds them."""

from __future__ import annotations

import abc
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol, Self

import numpy as np

from checkpoint.errors import CorruptCheckpointError, TensorNotFoundError
from checkpoint.graph.keys import GRAPH_KEY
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

# Checked bytes up to this total stay in memory, so that they need not be read a second time.
KEEP_BUDGET = 1 << 24


class TensorInfo(Protocol):
    @property
    def dtype(self) -> DType: ...

    @property
    def shape(self) -> Shape: ...


class Info(NamedTuple):
    dtype: DType
    shape: Shape


def unreadable(what: str) -> Info:
    """Return what to list for a member that cannot be read, so that it blocks only itself."""
    return Info(DType(-1, f"unreadable({what:.40})", 0, "object"), ())


class Source(abc.ABC):
    """One save. It keeps giving that save's values even if its files are replaced."""

    path: str
    threads: int | None = None
    has_checksums = True
    loads_own_types = False  # Whether `load` gives tensors the types that the file notes for them.
    metadata: Mapping[str, str] = types.MappingProxyType({})  # Text that is about the whole file.

    @property
    @abc.abstractmethod
    def description(self) -> str:
        """What kind of checkpoint this is, in a few words for people."""

    @property
    @abc.abstractmethod
    def tensors(self) -> Mapping[str, TensorInfo]: ...

    @abc.abstractmethod
    def check_readable(self, key: str, box: Box | None) -> None:
        """Raise unless the files can hold what the metadata claims. Reads no tensor data."""

    @abc.abstractmethod
    def fill(self, reads: Sequence[Read], workers: Workers) -> None:
        """Carry out `reads`, checking as they go. A failure may leave arrays partly written."""

    @abc.abstractmethod
    def close(self) -> None: ...

    def graph(self) -> SavedGraph:
        """Return a new copy of the object graph or, if there is none, the tree that names make."""
        from checkpoint.graph.saved.saved_graph import SavedGraph

        proto = self.graph_proto()
        with collector_paused():
            if proto is None:
                return self.graph_of_names()
            return SavedGraph.from_proto(proto, self.path)

    def graph_of_names(self) -> SavedGraph:
        from checkpoint.graph.saved.name_graph import NameGraph

        return NameGraph(self.tensors, "/" if any("/" in key for key in self.tensors) else ".")

    def graph_proto(self) -> TrackableObjectGraph | None:

        info = self.find(GRAPH_KEY)
        if info is None:
            return None
        if info.dtype is not dtypes.STRING or info.shape:
            raise CorruptCheckpointError(
                f"{self.path}: expected {GRAPH_KEY} to be one string, "
                f"found {describe(info.dtype, info.shape)}"
            )
        from checkpoint.graph.saved.graph_proto import parse_proto  # Readers start faster.

        return parse_proto(self.read(GRAPH_KEY).item(), self.path)

    def stored_size(self, key: str) -> int:
        info = self.info(key)
        return info.dtype.nbytes(info.shape)

    def verify(self, reads: Sequence[Read], workers: Workers) -> Callable[[], None]:
        """Check every byte that `reads` need, and return the function that carries them out."""
        with workers.passes(2):
            self.fill([read._replace(into=None) for read in reads], workers)

        def fill() -> None:
            with workers.passes(0):
                self.fill(reads, workers)

        return fill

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
        if info.dtype.as_datatype_enum not in dtypes.BY_NUMBER:
            raise CorruptCheckpointError(f"{self.path}: tensor {key!r} has dtype {info.dtype}")
        self.check_readable(key, box)
        shape = info.shape if box is None else regions.shape_of(box)
        return Read(key, np.empty(shape, info.dtype.dtype), box)

    def read(self, key: str, box: Box | None = None) -> Array:
        [array] = self.read_many([(key, box)], self.workers())
        return array

    def read_many(self, wanted: Sequence[tuple[str, Box | None]], workers: Workers) -> list[Array]:
        reads = [self.blank(key, box) for key, box in wanted]
        self.fill(reads, workers)
        return [read.into for read in reads if read.into is not None]

    def chunks(self, key: str) -> Iterator[Array]:
        """Yield a tensor's elements a piece at a time. Damage may show only after the last."""
        return chunks_of(self.read(key))

    def lazy(self, key: str) -> Lazy:
        info = self.info(key)
        return Lazy(lambda: self.read(key), info.dtype, info.shape)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class TensorFlowSource(Source):
    """TensorFlow's own files, whose names follow the rules of its `Saver`."""

    loads_own_types = True

    def graph_of_names(self) -> SavedGraph:
        from checkpoint.graph.saved.name_graph import SaverGraph

        return SaverGraph(self.tensors, "/")


class WholeTensors(Source):
    """A format that gives each tensor whole, and has checked its sizes on opening."""

    problems: Mapping[str, str] = types.MappingProxyType({})  # Why each `unreadable` member is.

    @abc.abstractmethod
    def load(self, key: str) -> Array: ...

    def check_readable(self, key: str, box: Box | None) -> None:
        self.info(key)
        if key in self.problems:
            raise CorruptCheckpointError(
                f"{self.path}: cannot read {key!r}: {self.problems[key]:.200}. Exclude it to read "
                "the rest"
            )

    def blank(self, key: str, box: Box | None = None) -> Read:
        self.check_readable(key, box)
        return super().blank(key, box)

    def read(self, key: str, box: Box | None = None) -> Array:
        self.check_readable(key, box)
        return self.load(key) if box is None else np.array(self.load(key)[regions.index_of(box)])

    def fill(self, reads: Sequence[Read], workers: Workers) -> None:
        infos = [self.info(read.key) for read in reads]
        sizes = [info.dtype.nbytes(info.shape) for info in infos]
        workers.expect(sum(sizes))
        for (key, into, box), size in zip(reads, sizes, strict=True):
            values = self.read(key, box)
            if into is not None:
                into[...] = values
            workers.advance(size)


def overlapping(boxes: Sequence[Box], wanted: Box, shape: Shape, subject: str) -> list[int]:
    """Return the positions of the stored slices that make up `wanted`."""
    full = regions.whole(shape)
    if not regions.volume(wanted):
        return []
    overlaps = [regions.intersect(box, wanted) for box in boxes]
    used = [box for box in overlaps if box is not None]
    if regions.tiles(used, wanted) and sum(map(regions.volume, boxes)) <= regions.volume(full):
        return [i for i, box in enumerate(overlaps) if box is not None]
    held, needed = sum(map(regions.volume, used)), regions.volume(wanted)
    if held >= needed:
        raise CorruptCheckpointError(f"{subject} is damaged: its stored slices overlap")
    raise CorruptCheckpointError(
        f"{subject} has a hole: its stored slices hold {held:,} of the {needed:,} elements "
        f"in {regions.describe_box(wanted)}"
    )


def place(values: Array, box: Box, into: Array, origin: Box) -> None:
    """Copy `values`, the `box` of a tensor, to where they overlap `into`, its `origin`."""
    common = regions.intersect(box, origin)
    if common is not None:
        target = into.view(into.dtype[0]) if into.dtype.names else into
        target[regions.index_of(common, origin)] = values[regions.index_of(common, box)]
