import os
import struct
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import checkpoint
from checkpoint import (
    Checkpoint,
    CheckpointError,
    CheckpointMaker,
    CheckpointOptions,
    CheckpointWarning,
    CorruptCheckpointError,
    MismatchError,
    load_checkpoint,
    merge_checkpoints,
    restore_tensors,
    save_tensors,
)
from checkpoint.formats.bundle.index import Entry, encode_index, encode_records
from checkpoint.formats.common.checksum import crc32c, join, mask
from checkpoint.tensor import dtypes
from tests.helpers import (
    FIXTURES,
    NUMERIC,
    SEP,
    Node,
    bits,
    damage,
    files,
    open_files,
    random_array,
)
from trackable import Optimizer, SaveSpec, Trackable, Variable

TENSORFLOW = FIXTURES / "tensorflow"
GRID = np.arange(24, dtype=np.float32).reshape(4, 6)
FAST = CheckpointOptions(durable=False)
FORMATS = pytest.mark.parametrize("format", ["v2", "v1"])


@given(st.binary(), st.binary())
def test_checksums_join(first, second):
    assert join(crc32c(first), crc32c(second), len(second)) == crc32c(first + second)


@pytest.mark.parametrize(("format", "name"), [("v2", "sliced"), ("v1", "v1")])
def test_slices_are_tensorflows_bytes(format, name, prefix):
    grid = {"4 6 2,2:-": GRID[2:], "4 6 0,2:0,6": GRID[:2]}
    save_tensors(
        prefix, {"grid": grid, "step": np.int64(-7), "words": ["a", "", "é" * 100]}, format
    )
    if format == "v1":
        assert Path(prefix).read_bytes() == (TENSORFLOW / name).read_bytes()
    else:
        assert files(prefix) == files(TENSORFLOW / name)
    read = restore_tensors(TENSORFLOW / name)
    assert (read["grid"].tolist(), read["step"], read["words"][2]) == (
        GRID.tolist(),
        -7,
        "é".encode() * 100,
    )


def cut(rng, box, times):
    """Split a box at random into parts that tile it."""
    axes = [axis for axis, (start, stop) in enumerate(box) if stop - start > 1]
    if not times or not axes:
        return [box]
    axis = rng.choice(axes)
    start, stop = box[axis]
    middle = int(rng.integers(start + 1, stop))
    halves = [(*box[:axis], half, *box[axis + 1 :]) for half in ((start, middle), (middle, stop))]
    return [part for half in halves for part in cut(rng, half, times - 1)]


def spec_of(shape, box):
    extents = [
        "-" if (a, b) == (0, n) else f"{a},{b - a}" for (a, b), n in zip(box, shape, strict=True)
    ]
    return " ".join([*map(str, shape), ":".join(extents)])


def in_parts(rng, array, times=3):
    boxes = cut(rng, tuple((0, size) for size in array.shape), times)
    return {spec_of(array.shape, box): array[tuple(slice(*b) for b in box)] for box in boxes}


@settings(max_examples=200)
@given(data=st.data(), dtype=st.sampled_from([*NUMERIC, dtypes.STRING]), seed=st.integers(0, 999))
def test_random_regions_equal_numpys(data, dtype, seed, prefix):
    rng = np.random.default_rng(seed)
    shapes = hnp.array_shapes(max_dims=4, max_side=6) | st.sampled_from([(2,) * 10, (3, 150, 170)])
    shape = data.draw(shapes if dtype.size else hnp.array_shapes(max_dims=4, max_side=6))
    array = random_array(rng, dtype, shape)
    limit = data.draw(st.sampled_from([None, max(array.nbytes // 3, 1)]))
    parts = in_parts(rng, array, data.draw(st.integers(0, 3)))
    save_tensors(
        prefix, {"t": parts}, options=CheckpointOptions(durable=False, max_shard_size=limit)
    )
    reader = load_checkpoint(prefix)
    for _ in range(3):
        index = data.draw(hnp.basic_indices(shape))
        assert bits(reader.get_slice("t", index)) == bits(array[index])


def test_a_region_of_a_large_tensor_takes_memory_in_proportion(prefix):
    import tracemalloc

    words = np.array([bytes([i]) * 400_000 for i in range(100)], object)
    save_tensors(prefix, {"t": np.arange(10**7).reshape(1000, -1), "s": words}, options=FAST)
    reader = load_checkpoint(prefix, CheckpointOptions(threads=2))
    tracemalloc.start()
    column, some = reader.get_slice("t", np.s_[:, 7]), reader.get_slice("s", np.s_[50:52])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert column.tolist() == list(range(7, 10**7, 10**4)) and list(some) == list(words[50:52])
    assert peak < 15e6


def test_a_region_touches_only_the_pieces_it_overlaps(prefix):
    save_tensors(prefix, {"t": GRID}, options=CheckpointOptions(max_shard_size=48))
    os.remove(prefix + ".data-00001-of-00002")
    assert restore_tensors(prefix, slices={"t": "4 6 1,1:2,3"})["t"].tolist() == [[8, 9, 10]]
    with pytest.raises(FileNotFoundError, match="data-00001-of-00002 is missing.*'t'"):
        load_checkpoint(prefix).get_slice("t", np.s_[1:3])


@FORMATS
def test_slices_as_python_slices_and_holes(format, prefix):
    save_tensors(prefix, {"t": GRID[1:3]}, format, slices={"t": ((4, 6), np.s_[1:3])})
    for spec in np.s_[2:3, :2], ((4, 6), np.s_[2:3, :2]), " 4  6 2,1 : 0,2:":
        assert restore_tensors(prefix, slices={"t": spec})["t"].tolist() == [[12, 13]]
    with pytest.raises(CorruptCheckpointError, match="'t' has a hole: .* 12 of the 24"):
        restore_tensors(prefix)


@pytest.mark.parametrize(
    ("tensors", "slices", "message"),
    [
        ({"t": GRID}, {"t": "4 6 0,2:-"}, r"has shape \(2, 6\), found \(4, 6\)"),
        ({"t": GRID}, {"t": "4 6 1,4:-"}, "does not lie within"),
        ({"t": GRID}, {"t": ((4, 6), np.s_[:5])}, "does not lie within"),
        ({"t": GRID}, {"t": ((8, 6), np.s_[::2])}, "step 1"),
        ({"t": GRID}, {"t": "4 6 -"}, "expected the full shape"),
        ({"t": GRID}, {"u": "4 6 -:-"}, "not among the tensors"),
        ({"t": {"4 0,3": GRID[0, :3], "4 2,2": GRID[0, :2]}}, {}, r"\[0:3\] and \[2:4\] overlap"),
        ({"t": {"4 0,2": GRID[0, :2], "5 2,2": GRID[0, :2]}}, {}, "slices of one tensor"),
        ({"t": GRID}, {"t": "999999999999 999999999999 0,4:0,6"}, "impossibly large"),
        ({"t": np.array(["\ud800"])}, {}, "not valid text"),
        ({"": GRID}, {}, "not empty"),
    ],
)
def test_bad_slices_and_names_write_nothing(tensors, slices, message, tmp_path):
    with pytest.raises(CheckpointError, match=message):
        save_tensors(tmp_path / "c", tensors, slices=slices)
    assert os.listdir(tmp_path) == []


def test_all_mismatches_are_reported_before_any_data_is_read(prefix):
    save_tensors(prefix, {"dense/kernel": GRID, "b": GRID, "c": GRID, "d": GRID})
    os.remove(prefix + ".data-00000-of-00001")
    with pytest.raises(MismatchError) as error:
        restore_tensors(
            prefix,
            ["dense/kernal", "b", "c", "d"],
            dtypes={"b": np.int8},
            slices={"c": "5 6 0,1:-", "d": np.s_[:9]},
        )
    assert str(error.value).splitlines()[1:] == [
        "  dense/kernal: there is no such tensor. Did you mean 'dense/kernel'?",
        "  b: expected int8, found float32[4, 6]",
        "  c: expected shape[5, 6], found float32[4, 6]",
        "  d: slice(None, 9, None) does not lie within an axis of size 4 of (4, 6)",
    ]


def test_the_reader(prefix, tmp_path):
    quantized = np.array([1], np.int8).view([("qint8", np.int8)])
    save_tensors(prefix, {"dense/kernel": GRID, "s": "hi", "q": quantized})
    with load_checkpoint(prefix) as reader:
        save_tensors(prefix, {"s": "overwritten"})
        kinds = reader.get_variable_to_dtype_map()
        assert kinds == {"dense/kernel": np.float32, "s": "string", "q": "qint8"}
        assert np.zeros(1, kinds["q"]).dtype == reader.get_tensor("q").dtype == np.int8
        assert reader.get_tensor("s") == b"hi" and not reader.has_tensor("t")
        with pytest.raises(KeyError, match="no tensor 'kernel'. Did you mean 'dense/kernel'"):
            reader.get_tensor("kernel")
    assert open_files(tmp_path) == []
    with pytest.raises(CheckpointError, match="closed"):
        reader.get_tensor("s")
    assert checkpoint.load_variable(prefix, "s:0") == b"overwritten"
    with pytest.raises(CheckpointError, match="name-based"):
        checkpoint.object_metadata(prefix)


def big_endian_bundle(prefix):
    values = {"c": np.array([1 + 2j], "c8"), "f": np.arange(20_000.0), "i": np.array([1, -2], "i2")}
    data, entries = b"", {}
    for name, array in values.items():
        stored = array.byteswap().tobytes()
        kind = dtypes.from_numpy(array.dtype)
        entries[name] = Entry(kind, array.shape, 0, len(data), len(stored), mask(crc32c(stored)))
        data += stored
    lengths = struct.pack(">II", 2, 0)
    rest = struct.pack(">I", mask(crc32c(lengths))) + b"hi"
    entries["s"] = Entry(dtypes.STRING, (2,), 0, len(data), 8, mask(crc32c(lengths + rest)))
    Path(prefix + ".data-00000-of-00001").write_bytes(data + b"\2\0" + rest)
    Path(prefix + ".index").write_bytes(
        encode_index(encode_records(entries, {}), 1, big_endian=True)
    )
    return values | {"s": np.array([b"hi", b""], object)}


def test_a_big_endian_bundle(prefix):
    expected = big_endian_bundle(prefix)
    assert {k: bits(v) for k, v in restore_tensors(prefix).items()} == {
        k: bits(v) for k, v in expected.items()
    }


def test_variants_are_records_that_copy_unchanged(prefix):
    tensors = restore_tensors(TENSORFLOW / "iterator")
    state = tensors["data/.ATTRIBUTES/ITERATOR_STATE"]
    assert {record.type_name for record in state} == {"tensorflow::Iterator"}
    assert all(record.metadata.startswith(b"Iterator") for record in state)
    assert files(save_tensors(prefix, dict(reversed(tensors.items())))) == files(
        TENSORFLOW / "iterator"
    )


def test_v1_shards_open_on_demand(tmp_path):
    for shard in range(3):
        tensors = {"t": {f"3 {shard},1": [shard]}, f"only{shard}": shard}
        save_tensors(tmp_path / f"m[1]-{shard:05d}-of-00003", tensors, "v1")
    pattern = tmp_path / "m[1]-?????-of-00003"
    reader = load_checkpoint(pattern, preferred_shard=2)
    assert (reader.get_tensor("only2"), reader.get_slice("t", 2)) == (2, 2)
    assert open_files(tmp_path) == [str(tmp_path / "m[1]-00002-of-00003")]
    for path in pattern, tmp_path, tmp_path / "m[1]", tmp_path / "m[1]-00001-of-00003":
        assert checkpoint.load_variable(path, "t").tolist() == [0, 1, 2]
    (tmp_path / "m[1]-00001-of-00003").write_bytes(b"\0\0")
    assert checkpoint.load_variable(pattern, "only2") == 2
    with pytest.raises(CorruptCheckpointError, match="00001-of-00003.*cut short"):
        checkpoint.load_variable(pattern, "only1")
    os.remove(tmp_path / "m[1]-00001-of-00003")
    assert checkpoint.load_variable(pattern, "only2") == 2
    with pytest.raises(FileNotFoundError, match="00001-of-00003"):
        checkpoint.load_variable(pattern, "t")


@pytest.mark.parametrize(
    "array", [np.zeros(1, dtypes.BY_NAME["bfloat16"].dtype), np.zeros((1,) * 9)]
)
def test_v1_refuses_what_tensorflow_could_not_read(array, prefix):
    with pytest.raises(checkpoint.UnsavableError, match="t: .*use the default format"):
        save_tensors(prefix, {"t": array}, "v1")


def test_v1_over_v2_replaces_it(prefix, tmp_path):
    save_tensors(prefix, {"t": 1})
    save_tensors(prefix, {"t": 2}, "v1")
    assert (os.listdir(tmp_path), checkpoint.load_variable(prefix, "t")) == (["ckpt"], 2)


def test_merge(tmp_path):
    parts = [
        save_tensors(
            tmp_path / "parts" / str(i),
            {"t": {f"4 6 {2 * i},2:-": GRID[2 * i : 2 * i + 2]}, f"n{i}": i},
        )
        for i in range(2)
    ]
    empty = save_tensors(tmp_path / "parts" / "empty", {})
    with pytest.raises(FileNotFoundError, match="absent"):
        merge_checkpoints([*parts, tmp_path / "absent"], tmp_path / "all")
    with pytest.raises(MismatchError, match=f"'n0' is int32.* in .*parts{SEP}0"):
        merge_checkpoints([*parts, parts[0]], tmp_path / "all")
    merged = merge_checkpoints(
        [empty, *parts, tmp_path / "absent"], tmp_path / "all", allow_missing_files=True
    )
    assert sorted(os.listdir(tmp_path)) == [
        "all.data-00000-of-00002",
        "all.data-00001-of-00002",
        "all.index",
    ]
    extra = save_tensors(tmp_path / "extra", {"n2": 2})
    read = restore_tensors(merge_checkpoints([merged, extra], f"{tmp_path}/./all"))
    assert (read["t"].tolist(), read["n0"], read["n1"], read["n2"]) == (GRID.tolist(), 0, 1, 2)


def test_more_shards_than_files_held_open(prefix, tmp_path):
    save_tensors(
        prefix, {"t": np.arange(300)}, options=CheckpointOptions(durable=False, max_shard_size=8)
    )
    reader = load_checkpoint(prefix)
    assert reader.get_tensor("t").tolist() == list(range(300)) and len(open_files(tmp_path)) == 200
    save_tensors(
        prefix,
        {"t": np.arange(300) + 1},
        options=CheckpointOptions(durable=False, max_shard_size=8),
    )
    with pytest.raises(checkpoint.StorageError, match="replaced after it was opened"):
        reader.get_tensor("t")


class Partitioned(Trackable):
    def __init__(self, fill, *rows):
        self.parts = {f"4 6 {a},{b - a}:-": (GRID[a:b] * fill).tolist() for a, b in rows}

    def _serialize_to_tensors(self):
        return {"VARIABLE_VALUE": {s: SaveSpec(np.float32(p)) for s, p in self.parts.items()}}

    def _restore_from_tensors(self, restored):
        self.parts = {spec: part.tolist() for spec, part in restored["VARIABLE_VALUE"].items()}


def test_partitioned_and_whole_variables_restore_into_each_other(prefix):
    whole, parts = Variable(GRID * 0), Partitioned(0, (0, 3), (3, 4))
    Checkpoint(t=whole).read(
        Checkpoint(t=Partitioned(1, (0, 1), (1, 4))).write(prefix)
    ).assert_consumed()
    Checkpoint(t=parts).read(Checkpoint(t=whole).write(prefix)).assert_consumed()
    assert parts.parts == Partitioned(1, (0, 3), (3, 4)).parts


@FORMATS
def test_maker(format, prefix):
    w, b = Variable(GRID, name="w"), Variable(1, name="b")
    maker = CheckpointMaker([w, b])
    maker.save(prefix, format)
    w.assign(GRID * 0)
    maker.restore(prefix)
    assert np.array_equal(w, GRID)
    other, wrong = Variable(GRID * 0), Variable(0.0)
    with pytest.raises(MismatchError, match=r"b: expected float32\[\], found int32\[\]"):
        CheckpointMaker({"w": other, "b": wrong}).restore(prefix)
    assert other.sum() == 0
    with pytest.raises(CheckpointError, match="both named 'w'"):
        CheckpointMaker([w, Variable(0, name="w")])


def test_maker_checks_everything_first(prefix):
    variables = {"a": np.ones(2), "z": np.ones(2)}
    damage(CheckpointMaker(variables).save(prefix), "z")
    variables["a"][:] = 5
    with pytest.raises(CorruptCheckpointError, match="'z'.* checksum"):
        CheckpointMaker(variables).restore(prefix)
    assert variables["a"].tolist() == [5, 5]


@FORMATS
def test_checkpoint_falls_back_to_names(format, prefix, tmp_path):
    names = {"dense/kernel": 1, "dense/kernel/m": 2, "late": 3, "model/bare": 4, "spare": 5}
    save_tensors(prefix, names, format)
    model, opt = (
        Node(w=Variable(0, name="dense/kernel"), bare=np.zeros((), np.int32), layers=[]),
        Optimizer(),
    )
    opt.add_slot(model.w, "m")
    status = Checkpoint(model=model, opt=opt).restore(prefix).assert_consumed()
    model.layers.append(Node(v=Variable(0, name="late")))
    assert (model.w, opt.get_slot(model.w, "m"), model.layers[0].v, model.bare) == (1, 2, 3, 4)
    assert status.unused == ["spare"]
    with pytest.warns(CheckpointWarning, match="model/other"):
        model.other = Variable(0, name="unknown")
    with pytest.raises(MismatchError, match="b: it has the same name as a"):
        Checkpoint(a=Variable(0, name="late"), b=Variable(0, name="late")).read(prefix)
    with pytest.raises(MismatchError, match="nothing in"):
        Checkpoint(a=Variable(0)).read(prefix)


@pytest.mark.skipif(not os.environ.get("CHECKPOINT_HUGE"), reason="needs 9 GB of memory")
def test_a_tensor_over_4_gib(prefix):
    array = np.arange(2**29 + 2**20, dtype=np.int64)
    save_tensors(prefix, {"before": 1, "huge": array, "after": 2})
    reader = load_checkpoint(prefix)
    assert np.array_equal(reader.get_tensor("huge"), array) and reader.get_tensor("after") == 2
    assert reader.get_slice("huge", -1) == array.size - 1
