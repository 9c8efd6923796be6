"""One function for each parser, taking arbitrary bytes. Anything but a CheckpointError is a bug.

A target lets a refusal of its input through, so that a test can demand that its seeds are accepted.

Inputs are wrapped in correct checksums, so that mutations reach the code behind them.
"""

import contextlib
import io
import re
import shutil
import struct
import tempfile
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from crc32c import crc32c
from google.protobuf.message import DecodeError

import checkpoint
from checkpoint import Checkpoint, CheckpointError, CheckpointOptions
from checkpoint._proto.files_pb2 import BundleEntryProto
from checkpoint.formats.bundle import elements, table
from checkpoint.formats.common import wire
from checkpoint.formats.common.checksum import mask
from checkpoint.graph.keys import GRAPH_KEY
from checkpoint.opening.opener import open_source
from checkpoint.storage import LocalStorage
from checkpoint.tensor import dtypes, regions
from checkpoint.tensor.tensors import Variant
from tests.helpers import FIXTURES, Node, dense
from trackable import Optimizer, Variable

SEPARATOR = b"\xfe|\xfe"
FAST = CheckpointOptions(durable=False)
TENSORFLOW = FIXTURES / "tensorflow"
TARGETS = {}


class Target(NamedTuple):
    parse: Callable[[bytes, Path], None]  # Raises a CheckpointError if it refuses its input.
    seeds: Callable[[], list[bytes]]

    def run(self, data, folder):
        with contextlib.suppress(CheckpointError), warnings.catch_warnings():
            warnings.simplefilter("ignore", checkpoint.CheckpointWarning)
            self.parse(data, Path(folder))


def target(seeds):
    def register(function):
        TARGETS[function.__name__] = Target(function, seeds)
        return function

    return register


def accepted(action, *args):
    """Try all of several things. Returns the refusal of each, or None where there was none."""
    try:
        action(*args)
    except CheckpointError as error:
        return error
    return None


def refuse_unless(enough, refusals):
    """`enough` is `any` or `all`: how many of the attempts must have been accepted."""
    if not enough([refusal is None for refusal in refusals]):
        raise next(filter(None, refusals))


def records_of(path):
    keys, values = table.Table(LocalStorage().open(str(path))).read_all()
    return [field for record in zip(keys, values, strict=True) for field in record]


def as_table(fields):
    return b"".join(table.encode_table(sorted(zip(fields[::2], fields[1::2], strict=False))))


def read_everything(path):
    def read(key, box):
        info, value = source.info(key), source.read(key, box)
        assert value.shape == (info.shape if box is None else regions.shape_of(box))
        if info.dtype is dtypes.VARIANT:
            repr(value)

    with open_source(path) as source:
        corners = {k: tuple((n // 2, n) for n in i.shape) for k, i in source.tensors.items()}
        refuse_unless(all, [accepted(read, k, box) for k in corners for box in (None, corners[k])])


def table_seeds():
    import cramjam

    index = (TENSORFLOW / "sliced.index").read_bytes()
    [(_, size)] = table.Table(LocalStorage().open(str(TENSORFLOW / "sliced.index")))._handles
    blocks = [index[:size] + b"\0", bytes(cramjam.snappy.compress_raw(index[:size])) + b"\1"]
    return [index, *(SEPARATOR.join([block, b""]) for block in blocks)]


@target(table_seeds)
def table_blocks(data, folder):
    """A whole file, or a data block and then optionally an index block, each with its type byte."""
    block, found, index = data.partition(SEPARATOR)
    if found and block:
        handle = wire.varint(0) + wire.varint(len(block) - 1)
        index = index or bytes([0, 1, len(handle), 255]) + handle + struct.pack("<IIB", 0, 1, 0)
        data = b"".join(each + struct.pack("<I", mask(crc32c(each))) for each in (block, index))
        footer = b"\0\0" + wire.varint(len(block) + 4) + wire.varint(len(index) - 1)
        data += footer.ljust(40, b"\0") + table.MAGIC
    (folder / "t.index").write_bytes(data)
    (folder / "t1").write_bytes(data)
    shutil.copy(TENSORFLOW / "sliced.data-00000-of-00001", folder / "t.data-00000-of-00001")
    refuse_unless(any, [accepted(read_everything, folder / name) for name in ("t", "t1")])


def bundle_seeds():
    return [
        SEPARATOR.join(
            [
                (TENSORFLOW / f"{name}.data-00000-of-00001").read_bytes(),
                *records_of(TENSORFLOW / f"{name}.index"),
            ]
        )
        for name in ("sliced", "objects", "iterator")
    ]


def with_checksum(value, data):
    with contextlib.suppress(DecodeError):
        entry = BundleEntryProto.FromString(value)
        if entry.dtype not in (7, 21) and entry.size > 0 <= entry.offset:
            entry.crc32c = mask(crc32c(data[entry.offset : entry.offset + entry.size]))
            return entry.SerializeToString()
    return value


@target(bundle_seeds)
def bundle(data, folder):
    """A data file, then the keys and values of its index."""
    stored, *fields = data.split(SEPARATOR)
    fields[3::2] = [with_checksum(value, stored) for value in fields[3::2]]
    (folder / "b.data-00000-of-00001").write_bytes(stored)
    (folder / "b.index").write_bytes(as_table(fields))
    read_everything(folder / "b")


class _Agreeable(bytes):
    def __ne__(self, other):
        return False

    __hash__ = bytes.__hash__


class _Stored(bytes):
    def __getitem__(self, index):
        return _Agreeable(bytes.__getitem__(self, index))


def element_seeds():
    strings = elements.encode_strings(np.array([b"a", b"", b"x" * 200], object))[0]
    state = checkpoint.load_variable(TENSORFLOW / "iterator", "data/.ATTRIBUTES/ITERATOR_STATE")
    return [b"\3" + strings, b"\2" + elements.encode_variants(state[:2])[0]]


@target(element_seeds)
def strings_and_variants(data, folder):
    """An element count, then stored bytes. The checksums inside them always compare equal."""
    count, stored = data[0] if data else 0, _Stored(data[1:])

    def strings():
        with wire.blaming("the strings"):
            if len(stored) < count + 4:  # The reader checks this much first.
                raise wire.Malformed("they are too short")
            wanted = np.arange(count)[count // 3 :: 2]
            found, _ = elements.decode_strings(
                lambda at, size: stored[at : at + size], len(stored), count, wanted, "<"
            )
        assert len(found) == len(wanted)

    def variants():
        with wire.blaming("the variants"):
            assert len(repr(elements.decode_variants(stored, count, "<")[0])) >= count

    refuse_unless(any, [accepted(strings), accepted(variants)])


@target(lambda: [SEPARATOR.join(records_of(TENSORFLOW / "v1"))])
def v1(data, folder):
    (folder / "v1").write_bytes(as_table(data.split(SEPARATOR)))
    read_everything(folder / "v1")


@target(lambda: [checkpoint.load_variable(TENSORFLOW / "objects", GRAPH_KEY)])
def object_graph(data, folder):
    tensors = checkpoint.restore_tensors(TENSORFLOW / "objects") | {GRAPH_KEY: data}
    root = Checkpoint(model=Node(layers=[], note=Variable("")), opt=Optimizer())
    status = root.read(checkpoint.save_tensors(folder / "g", tensors, options=FAST))
    root.model.layers.append(dense(0))
    repr(status)
    # A changed graph may leave values over. But the status must be true to the live objects, and
    # its assertion to its lists. These are plain assertions, which `run` does not suppress.
    layer, restored = root.model.layers[0], status.restored
    for name in "kernel", "bias":
        assert getattr(layer, name).any() == (f"model/layers/0/{name}" in restored)
    refusal = accepted(status.assert_consumed)
    assert (refusal is None) == (not status.missing and not status.unused)
    refuse_unless(all, [refusal])


GOLDEN = FIXTURES / "golden" / "python-value-v1"


def python_value_seeds():
    paths = GOLDEN, FIXTURES / "golden" / "python-value-v2"
    return [checkpoint.load_variable(path, "state/.ATTRIBUTES/PYTHON_VALUE") for path in paths]


@target(python_value_seeds)
def python_value(data, folder):
    tensors = checkpoint.restore_tensors(GOLDEN) | {"state/.ATTRIBUTES/PYTHON_VALUE": data}
    Checkpoint(state={}).read(checkpoint.save_tensors(folder / "p", tensors, options=FAST))


def iterator_seeds():
    prefixes = TENSORFLOW / "iterator", FIXTURES / "golden" / "dataset-iterator-v1"
    states = [checkpoint.load_variable(p, "data/.ATTRIBUTES/ITERATOR_STATE") for p in prefixes]
    return [element.serialized for state in states for element in state]


@target(iterator_seeds)
def iterator_state(data, folder):
    reader = checkpoint.data.StateReader([Variant(data)])
    for name, key in reader.keys():  # noqa: SIM118
        repr(reader.read_tensor(name, key))
        accepted(reader.read_elements, name)  # Few groups are buffers.


def other_format_seeds():
    with tempfile.TemporaryDirectory() as folder:
        checkpoint.convert(TENSORFLOW / "sliced", f"{folder}/c.safetensors", exclude="words")
        return [
            (ours := Path(folder, "c.safetensors").read_bytes()[8:]),
            ours.replace(b'"  :{', b'":{', 1).replace(b"}  }", b"}}", 1),
            b'{"weight_map": {"grid": "whole.safetensors"}}',
        ]


@target(other_format_seeds)
def safetensors(data, folder):
    """A header and the data after it, or a JSON index."""
    size = data.rfind(b"}") + 1
    if sealed := re.match(rb'(.*?"checkpoint.crc32c":").{8}(.*?}  } *)', data, re.DOTALL):
        size = sealed.end()
        data = sealed[1] + b"%08x" % crc32c(sealed[2]) + data[sealed.start(2) :]
    (folder / "c.safetensors").write_bytes(struct.pack("<Q", size) + data)
    (folder / "c.index.json").write_bytes(data)
    if not (whole := folder / "whole.safetensors").exists():
        checkpoint.convert(TENSORFLOW / "sliced", whole, exclude="words")
    paths = folder / "c.safetensors", folder / "c.index.json"
    refuse_unless(any, [accepted(checkpoint.diff, path, path) for path in paths])


def npz_seeds():
    np.save(numbers := io.BytesIO(), np.arange(6.0).reshape(2, 3).T)
    np.save(words := io.BytesIO(), np.array(["é", "ab"]))
    np.savez_compressed(archive := io.BytesIO(), a=np.ones(3), b=np.int8(1))
    return [each.getvalue() for each in (numbers, words, archive)]


@target(npz_seeds)
def npz(data, folder):
    """A whole archive, or one member of it."""
    (folder / "whole.npz").write_bytes(data)
    with zipfile.ZipFile(folder / "member.npz", "w") as archive:
        archive.writestr("a.npy", data)
    refuse_unless(
        any, [accepted(read_everything, folder / f"{n}.npz") for n in ("whole", "member")]
    )


@target(lambda: [(FIXTURES / "golden" / "recipe-v1.toml").read_bytes()])
def recipe(data, folder):
    checkpoint.analysis.Recipe.from_toml(data.decode(errors="replace"))


FORMS = FIXTURES / "golden" / "forms-v1"


@target(lambda: [checkpoint.load_variable(FORMS, GRAPH_KEY)])
def forms(data, folder):
    tensors = checkpoint.restore_tensors(FORMS) | {GRAPH_KEY: data}
    repr(Checkpoint(x={}).read(checkpoint.save_tensors(folder / "f", tensors, options=FAST)))


def text_seeds():
    state = (
        b'model_checkpoint_path: "c:\\\\a\\\\m-?????-of-00002"\nall_model_checkpoint_paths: "m-1"\n'
    )
    return [b"4 6 0,2:-", state + b"all_model_checkpoint_timestamps: 1.5\n"]


@target(text_seeds)
def state_file_and_slice_spec(data, folder):
    def slice_spec():
        shape, extents = regions.parse_shape_and_slice(data.decode("latin-1"))
        assert regions.within(regions.box_of(extents, shape), shape)

    def state_file():
        if b"/" in data or b"\\" in data.replace(b"\\\\", b""):
            raise CheckpointError("it could lead out of our own folder")
        (folder / "checkpoint").write_bytes(data)
        with warnings.catch_warnings(action="ignore"):  # The saves that it names do not exist.
            checkpoint.latest_checkpoint(folder)
        assert checkpoint.get_checkpoint_state(folder).model_checkpoint_path

    refuse_unless(any, [accepted(slice_spec), accepted(state_file)])
