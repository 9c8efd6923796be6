"""Name-based files against TensorFlow's Save, SaveSlices, SaveV2, Restore and Merge operations."""

from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import checkpoint
from checkpoint import CheckpointOptions, restore_tensors, save_tensors
from checkpoint.formats.bundle.shards import tensorflow_can_join
from checkpoint.opening.opener import open_source
from checkpoint.tensor import dtypes
from tests.api.test_named_tensors import big_endian_bundle, in_parts
from tests.helpers import FIXTURES, NUMERIC, bits, corpus, digest, expected_of, files, random_array
from tests.interop import make_fixtures
from tests.interop.peer import tf_restore, tf_save, to_tf
from trackable import Variable

V1_DTYPES = ["float16", "float32", "float64", "complex64", "complex128", "bool", "string"]
V1_DTYPES += ["int8", "int16", "int32", "int64", "uint8", "uint16"]
JOINABLE = [d.name for d in NUMERIC if tensorflow_can_join(d, ())]


def random_tensors(rng, kinds, count=4):
    """Whole arrays, and the same with some of them in parts."""
    whole, given = {}, {}
    for i in range(count):
        name = f"{rng.choice(['w', 'é/x', 'a.b'])}{i}"
        shape = tuple(rng.choice([1, 2, 3, 70], rng.integers(4), p=[0.3, 0.3, 0.3, 0.1]).tolist())
        whole[name] = given[name] = random_array(rng, str(rng.choice(kinds)), shape)
        if shape and rng.random() < 0.7:
            given[name] = in_parts(rng, whole[name], 2)
    return whole, given


def op_inputs(given):
    rows = [
        (name, spec, to_tf(np.asarray(part)))
        for name, value in given.items()
        for spec, part in (value.items() if isinstance(value, dict) else [("", value)])
    ]
    return [list(column) for column in zip(*rows, strict=True)]


def their_v2(prefix, given):
    names, specs, tensors = op_inputs(given)
    tf.raw_ops.SaveV2(prefix=prefix, tensor_names=names, shape_and_slices=specs, tensors=tensors)
    return prefix


def their_v1(path, given):
    names, specs, data = op_inputs(given)
    tf.raw_ops.SaveSlices(filename=path, tensor_names=names, shapes_and_slices=specs, data=data)
    return path


def assert_both_read(ours, theirs, whole, rng):
    for name, array in whole.items():
        kind = dtypes.from_numpy(array.dtype)
        assert bits(tf_restore(ours, name, kind)) == bits(array[()])
        assert bits(checkpoint.load_variable(theirs, name)) == bits(array[()])
        for spec, part in in_parts(rng, array, 1).items() if array.ndim else ():
            assert bits(tf_restore(ours, name, kind, spec)) == bits(part)
            assert bits(restore_tensors(theirs, [name], slices={name: spec})[name]) == bits(part)


@pytest.mark.parametrize("seed", range(40))
def test_sliced_v2(seed, tmp_path):
    whole, given = random_tensors(rng := np.random.default_rng(seed), JOINABLE)
    ours, theirs = save_tensors(tmp_path / "a", given), their_v2(str(tmp_path / "b"), given)
    assert files(ours) == files(theirs)
    assert_both_read(ours, theirs, whole, rng)


@pytest.mark.parametrize("seed", range(40))
def test_sliced_v1(seed, tmp_path):
    whole, given = random_tensors(rng := np.random.default_rng(seed), V1_DTYPES)
    ours, theirs = save_tensors(tmp_path / "a", given, "v1"), their_v1(str(tmp_path / "b"), given)
    assert Path(ours).read_bytes() == Path(theirs).read_bytes()
    assert_both_read(ours, theirs, whole, rng)


def spread(given, count):
    """Deal the parts of each tensor out over several files."""
    shares = [{f"id{i}": np.array(i)} for i in range(count)]
    for number, (name, value) in enumerate(given.items()):
        if isinstance(value, dict):
            for i, (spec, part) in enumerate(value.items(), number):
                shares[i % count].setdefault(name, {})[spec] = part
        else:
            shares[number % count][name] = value
    return shares


@pytest.mark.parametrize("seed", range(20))
def test_sharded_v1(seed, tmp_path):
    whole, given = random_tensors(rng := np.random.default_rng(seed), V1_DTYPES)
    for i, share in enumerate(spread(given, 3)):
        save_tensors(tmp_path / f"a-{i:05d}-of-00003", share, "v1")
        their_v1(f"{tmp_path}/b-{i:05d}-of-00003", share)
    assert_both_read(f"{tmp_path}/a-?????-of-00003", f"{tmp_path}/b-?????-of-00003", whole, rng)


@pytest.mark.parametrize("seed", range(20))
def test_merged(seed, tmp_path):
    whole, given = random_tensors(rng := np.random.default_rng(seed), JOINABLE)
    shares = list(enumerate(spread(given, 3)))
    ours, theirs = str(tmp_path / "a"), str(tmp_path / "b")
    checkpoint.merge_checkpoints([save_tensors(f"{ours}{i}", s) for i, s in shares], ours)
    parts = [their_v2(f"{theirs}{i}", share) for i, share in shares]
    tf.raw_ops.MergeV2Checkpoints(checkpoint_prefixes=parts, destination_prefix=theirs)
    assert files(ours) == files(theirs)
    assert_both_read(ours, theirs, whole, rng)


def test_merging_an_input_with_an_unused_shard(tmp_path):
    parts = [save_tensors(tmp_path / "empty", {}), save_tensors(tmp_path / "one", {"t": 1})]
    assert tf_restore(checkpoint.merge_checkpoints(parts, tmp_path / "all"), "t", "int32") == 1


@pytest.mark.parametrize("limit", [1, 100, 1000])
def test_tensorflow_reads_whatever_we_shard(limit, prefix):
    rng = np.random.default_rng(limit)
    tensors = {d.name: random_array(rng, d, (3, 2, 5)) for d in [*NUMERIC, dtypes.STRING]}
    tensors |= {"empty": np.zeros((0, 3)), "scalar": np.array(1.0), "rank9": np.ones((2,) * 9)}
    save_tensors(prefix, tensors, options=CheckpointOptions(durable=False, max_shard_size=limit))
    for name, array in tensors.items():
        assert bits(tf_restore(prefix, name, array.dtype)) == bits(array[()])
    with open_source(prefix) as bundle:
        cut = {entry.shard for entry in bundle.index.pieces.values()}
        assert all(Path(bundle.data_path(shard)).stat().st_size <= max(limit, 16) for shard in cut)


def test_max_shard_size_on_objects_crosses(tmp_path):
    array = np.arange(240, dtype=np.float32).reshape(12, 20)
    policy = tf.train.experimental.MaxShardSizePolicy(200)
    options = tf.train.CheckpointOptions(experimental_sharding_callback=policy)
    theirs = tf.train.Checkpoint(v=tf.Variable(array)).write(str(tmp_path / "b"), options)
    root, back = checkpoint.Checkpoint(v=Variable(array * 0)), tf.Variable(array * 0)
    root.read(theirs).assert_consumed()
    ours = root.write(tmp_path / "a", CheckpointOptions(max_shard_size=200))
    tf.train.Checkpoint(v=back).read(ours).assert_consumed()
    assert np.array_equal(back.numpy(), array) and min(len(files(ours)), len(files(theirs))) > 5


def test_an_index_and_a_v1_file_of_many_blocks(tmp_path):
    tensors = {f"layer_{i * 7919 % 20011}/{'x' * (i % 200)}": np.array(i) for i in range(20_000)}
    theirs = tf_save(str(tmp_path / "b"), {name: tf.constant(v) for name, v in tensors.items()})
    assert files(save_tensors(tmp_path / "a", tensors)) == files(theirs)
    assert restore_tensors(theirs) == tensors
    large = {f"t{i}": np.ones(n, np.float32) for i, n in enumerate([9, 140_000, 9, 70_000, 9, 0])}
    ours, theirs = save_tensors(tmp_path / "c", large, "v1"), their_v1(str(tmp_path / "d"), large)
    assert Path(ours).read_bytes() == Path(theirs).read_bytes()


def test_tensorflow_agrees_about_big_endian(prefix):
    for name, array in big_endian_bundle(prefix).items():
        assert bits(tf_restore(prefix, name, array.dtype)) == bits(array)


@pytest.mark.parametrize(("format", "version"), [("v2", 2), ("v1", 1)])
def test_maker_and_saver_are_interchangeable(format, version, tmp_path):
    values = {"w": np.ones((2, 3), np.float32), "dense/b": np.arange(3), "step": np.int32(7)}
    variables = [Variable(value, name=name) for name, value in values.items()]
    maker = checkpoint.CheckpointMaker(variables)
    ours = maker.save(tmp_path / "a", format)
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        theirs = {n: tf.compat.v1.Variable(v * 0, name=n) for n, v in values.items()}
        saver = tf.compat.v1.train.Saver(write_version=version)
        saver.restore(session, ours)
        np.testing.assert_equal(session.run(theirs), values)
        written = saver.save(session, str(tmp_path / "b"), write_meta_graph=False)
    assert (
        files(ours) == files(written)
        if version == 2
        else Path(ours).read_bytes() == Path(written).read_bytes()
    )
    for variable in variables:
        variable *= 0
    maker.restore(tmp_path)
    np.testing.assert_equal({v.name: v.numpy() for v in variables}, values)


@corpus("names", "objects", "v1")
def test_tensorflow_reads_our_copy_of_each_real_checkpoint(folder, prefix):
    source, expected = expected_of(folder)
    tensors = restore_tensors(source)
    reader = tf.train.load_checkpoint(save_tensors(prefix, tensors))
    kinds = {key: dtype.name for key, dtype in reader.get_variable_to_dtype_map().items()}
    assert kinds == {key: tensor["dtype"] for key, tensor in expected["tensors"].items()}
    for key, tensor in expected["tensors"].items():
        if tensor["sha256"]:
            assert digest(reader.get_tensor(key)) == tensor["sha256"]
        else:  # TensorFlow has no Python value for a variant, but it can save one again.
            restore = {"tensor_names": [key], "shape_and_slices": [""], "dtypes": [tf.variant]}
            copies = [
                tf_save(f"{prefix}-{i}", {key: tf.raw_ops.RestoreV2(prefix=path, **restore)[0]})
                for i, path in enumerate([source, prefix])
            ]
            assert files(copies[0]) == files(copies[1])
    if expected["kind"] == "v1":
        copy = tf.train.load_checkpoint(save_tensors(prefix + "-v1", tensors, "v1"))
        assert all(
            digest(copy.get_tensor(k)) == t["sha256"] for k, t in expected["tensors"].items()
        )


def test_the_fixtures_are_what_tensorflow_writes(tmp_path):
    make_fixtures.main(tmp_path)
    for name in "objects", "sliced":
        assert files(tmp_path / name) == files(FIXTURES / "tensorflow" / name)
    assert (tmp_path / "v1").read_bytes() == (FIXTURES / "tensorflow" / "v1").read_bytes()
