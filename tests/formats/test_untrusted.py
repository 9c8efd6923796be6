"""Damaged and hostile files give a CheckpointError, quickly, and never a wrong value."""

import io
import itertools
import pickle
import shutil
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import checkpoint
from checkpoint import CorruptCheckpointError
from checkpoint.formats.bundle.index import Entry, encode_index, encode_records
from checkpoint.graph.keys import GRAPH_KEY
from checkpoint.tensor import dtypes
from tests.fuzz import foreign_targets, jax_targets, rank_targets, wrapper_targets  # noqa: F401
from tests.fuzz.targets import SEPARATOR, TARGETS, TENSORFLOW
from tests.helpers import bits, flip

FILES = [
    (name, name + suffix)
    for name in ("objects", "sliced", "iterator")
    for suffix in (".index", ".data-00000-of-00001")
] + [("v1", "v1")]


def outcome(prefix, expected):
    """Return whether damage was reported. Whatever is read must be right."""
    try:
        reader = checkpoint.load_checkpoint(prefix)
        assert reader.get_variable_to_shape_map().keys() == expected.keys()
    except CorruptCheckpointError as error:
        assert str(prefix) in str(error)
        return True
    reported = False
    for key, value in expected.items():
        try:
            assert bits(reader.get_slice(key, ...)) == bits(value[()])
        except CorruptCheckpointError as error:
            assert str(prefix) in str(error)
            reported = True
    return reported


def test_bit_flips_and_truncations(tmp_path):
    shutil.copytree(TENSORFLOW, tmp_path, dirs_exist_ok=True)
    expected = {name: checkpoint.restore_tensors(TENSORFLOW / name) for name, _ in FILES}
    for name, tensors in expected.items():
        assert tensors and not outcome(tmp_path / name, tensors)
    rng, reported = np.random.default_rng(0), 0
    for trial, (name, file) in zip(range(2200), itertools.cycle(FILES)):
        path, whole = tmp_path / file, (TENSORFLOW / file).read_bytes()
        if trial < 2000:
            flip(path, rng.integers(len(whole)), int(rng.integers(8)))
            reported += outcome(tmp_path / name, expected[name])
        else:
            path.write_bytes(whole[: rng.integers(len(whole))])
            assert outcome(tmp_path / name, expected[name])
        path.write_bytes(whole)
    assert reported > 1800  # The rest hit padding, which nothing reads.


@pytest.mark.parametrize("name", TARGETS)
def test_unchanged_seeds_are_accepted_and_rubbish_is_not(name, tmp_path):
    parse, seeds = TARGETS[name]
    assert seeds()
    for seed in seeds():
        parse(seed, tmp_path)
    is_an_argument = name in ("recipe", "state_file_and_slice_spec")
    with pytest.raises(checkpoint.UsageError if is_an_argument else CorruptCheckpointError):
        parse(b"\xff rubbish", tmp_path)


@pytest.mark.parametrize("name", TARGETS)
@settings(max_examples=100)
@given(data=st.data())
def test_mutated_input_behind_valid_checksums(name, data, tmp_path):
    run, seeds = TARGETS[name].run, TARGETS[name].seeds
    mutated = bytearray(data.draw(st.sampled_from(seeds())))
    for _ in range(data.draw(st.integers(0, 3))):
        at = data.draw(st.integers(0, len(mutated)))
        mutated[at : at + data.draw(st.integers(0, 2))] = data.draw(st.binary(max_size=2))
    run(bytes(mutated), tmp_path)


def crafted(prefix, tensors, pieces=None, data=b"\0" * 64):
    Path(prefix + ".index").write_bytes(encode_index(encode_records(tensors, pieces or {}), 1))
    Path(prefix + ".data-00000-of-00001").write_bytes(data)
    return prefix


F32 = dtypes.FLOAT32
ROWS = [((i, 1), (0, -1)) for i in range(2000)]


@pytest.mark.parametrize(
    ("tensors", "pieces", "message"),
    [
        ({"t": Entry(F32, (2**40,), size=2**42)}, {}, "has 64 bytes, but tensor 't' needs"),
        ({"t": Entry(F32, (2**40,), size=8)}, {}, "cannot be the 8 bytes"),
        ({"t": Entry(dtypes.STRING, (2**40,), size=64)}, {}, "cannot be the 64 bytes"),
        ({"t": Entry(F32, (2**40, 0, 2**40))}, {}, "impossibly large"),
        ({"t": Entry(dtypes.by_number(99), (1,), size=4)}, {}, r"unknown\(99\)"),
        ({"t": Entry(F32, (2**40,), slices=(((0, 1),),))}, {}, "has a hole"),
        ({"t": Entry(F32, (4,), slices=(((0, 2),), ((1, 2),)))}, {}, "overlap"),
        ({"t": Entry(F32, (4,), slices=(((3, 2),),))}, {}, "does not lie within"),
        (
            {"t": Entry(F32, (2000, 16), slices=tuple(ROWS))},
            {("t", row): Entry(F32, (1, 16), size=64) for row in ROWS},
            "has 64 bytes",
        ),
    ],
)
def test_claims_are_checked_before_memory_is_taken(tensors, pieces, message, prefix):
    crafted(prefix, tensors, pieces)
    tracemalloc.start()
    try:
        with pytest.raises(CorruptCheckpointError, match=message):
            checkpoint.load_variable(prefix, "t")
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


def test_a_tensor_with_more_axes_than_numpy_has(prefix):
    crafted(prefix, {"t": Entry(F32, (1,) * 65, size=4)}, {})
    with pytest.raises(checkpoint.TooLargeError, match="index .* 65 axes; the limit is 64"):
        checkpoint.load_variable(prefix, "t")


def test_a_snappy_block_cannot_claim_any_size(tmp_path):
    from tests.fuzz.targets import table_blocks

    with pytest.raises(CorruptCheckpointError, match="6 compressed bytes claim to hold 4294967295"):
        table_blocks(b"\xff\xff\xff\xff\x0f\0\1" + SEPARATOR, tmp_path)


def test_a_node_id_outside_the_graph(prefix):
    graph = checkpoint.Checkpoint(v=np.ones(1)).object_graph()
    graph.nodes[0].children[0].node_id = -5
    checkpoint.save_tensors(prefix, {GRAPH_KEY: graph.SerializeToString()})
    with pytest.raises(CorruptCheckpointError, match="2 nodes but refers to node -5"):
        checkpoint.Checkpoint(v=np.ones(1)).read(prefix)


def zipped(name):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(name, "")
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (b"\x89HDF\r\n\x1a\n" + bytes(99), "(HDF5|its weights)"),
        (zipped("model.weights.h5"), "(.keras archive|its weights)"),
        (zipped("archive/data.pkl"), "(torch.save|its pickle)"),
        (zipped("archive/data.pkl")[:-30], "zip archive that was cut short"),
        (pickle.dumps([1], 2)[:-1], "pickle"),
        (b"just some text", "it begins with b'just some text'"),
        (b'\x08\0\0\0\0\0\0\0{"a":{}}', "safetensors"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        ((TENSORFLOW / "objects.index").read_bytes()[:100], "cut short"),
        (b"", "empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_are_named_for_what_they_are(content, named, tmp_path):
    for name in "model", "other.index":
        (tmp_path / name).write_bytes(content)
        with pytest.raises(CorruptCheckpointError, match=f"{name}.*{named}"):
            checkpoint.load_checkpoint(tmp_path / name)


def test_names_from_a_file_cannot_drive_the_terminal(prefix):
    checkpoint.save_tensors(prefix, {"a\x1b[2J": 1})
    with pytest.raises(checkpoint.MismatchError) as error:
        checkpoint.restore_tensors(prefix, dtypes={"a\x1b[2J": "int8"})
    assert "a\\x1b[2J: expected int8" in str(error.value)
