import collections
import itertools
import os
import random

import numpy as np
import pytest

import checkpoint
from checkpoint import Checkpoint, CheckpointError, CheckpointOptions, MismatchError
from checkpoint.data import Dataset, Resumable, StateReader, StateWriter, full_name
from checkpoint.data.order import shuffled
from checkpoint.tensor import dtypes
from tests.helpers import FIXTURES, NUMERIC, bits, corpus, files, random_array

STATE = "/.ATTRIBUTES/ITERATOR_STATE"
FAST = CheckpointOptions(durable=False)
ROWS = {"x": np.arange(22.0).reshape(11, 2), "label": np.array(list("abcdefghijé"))}
PIPELINES = {
    "range": lambda: Dataset.range(2, 9, 2),
    "epochs": lambda: Dataset.from_arrays(ROWS).shuffle().batch(4).repeat(3),
    "across epochs": lambda: Dataset.range(7).shuffle().repeat(3).batch(4, drop_remainder=True),
    "endless": lambda: Dataset.range(5).repeat().shuffle(4, seed=0).map(np.square).shard(2, 1),
    "windows": lambda: Dataset.from_arrays(ROWS).window(3, 2).shuffle(3).repeat(2).shuffle(),
}


def plain(element):
    if isinstance(element, Dataset):
        return list(map(plain, element))
    if isinstance(element, dict):
        return {key: plain(value) for key, value in element.items()}
    return list(map(plain, element)) if isinstance(element, tuple | list) else element.tolist()


@pytest.mark.parametrize("name", PIPELINES)
def test_resuming_at_every_position_gives_the_rest(name, tmp_path):
    live, sequence = iter(PIPELINES[name]()), []
    for position in range(21):
        Checkpoint(data=live).write(tmp_path / str(position), FAST)
        sequence += map(plain, itertools.islice(live, 1))
    assert len(sequence) >= 4
    for position in range(21):
        resumed = iter(PIPELINES[name]())
        Checkpoint(data=resumed).read(tmp_path / str(position)).assert_consumed()
        assert list(map(plain, itertools.islice(resumed, 21 - position))) == sequence[position:]


def test_what_the_stages_yield():
    numbers = Dataset.range(7)
    assert plain(numbers.batch(3)) == [[0, 1, 2], [3, 4, 5], [6]]
    assert plain(numbers.window(3, 2, drop_remainder=True)) == [[0, 1, 2], [2, 3, 4], [4, 5, 6]]
    assert plain(numbers.shard(3, 1).repeat(2).map(lambda n: (n, -n))) == [[1, -1], [4, -4]] * 2
    assert plain(Dataset.range(0).shuffle().repeat().batch(2)) == []
    assert plain(Dataset.from_arrays(np.array([b"a\0", b"b"], object)).batch(2)) == [[b"a\0", b"b"]]
    with pytest.raises(CheckpointError, match="would overlap"):
        numbers.shuffle().shard(2, 0)
    first, second = plain(Dataset.range(50).shuffle(seed=1).repeat(2).batch(50))
    assert sorted(first) == sorted(second) == list(range(50)) and first != second
    assert sorted(plain(Dataset.range(9).shuffle(4))[4:8]) == [4, 5, 6, 7]


def test_shuffles_are_even():
    orders = collections.Counter(
        tuple(shuffled(i, 4, seed) for i in range(4)) for seed in range(2400)
    )
    assert len(orders) == 24 and 60 < min(orders.values()) < max(orders.values()) < 140


def test_the_state_of_a_million_shuffled_rows_is_small(prefix):
    rows = iter(Dataset.from_arrays(np.arange(10**6)).shuffle().batch(32).repeat())
    next(rows)
    assert sum(map(len, files(Checkpoint(data=rows).write(prefix)).values())) < 2000


@pytest.mark.parametrize(
    ("other", "stage"),
    [
        (Dataset.from_arrays(np.arange(9)).map(abs).batch(3), 2),
        (Dataset.from_arrays(np.arange(9)).map(np.square).batch(2), 1),
        (Dataset.from_arrays(np.arange(9)[::-1]).map(abs).batch(2), 0),
        (Dataset.from_arrays(np.arange(9)).map(abs), 2),
    ],
)
def test_another_pipeline_is_refused(other, stage, prefix):
    Checkpoint(a=1, data=iter(Dataset.from_arrays(np.arange(9)).map(abs).batch(2))).write(prefix)
    root = Checkpoint(a=0, data=iter(other))
    with pytest.raises(MismatchError, match=f"data .*another pipeline: at stage {stage}"):
        root.read(prefix)
    assert root.a == 0


def test_outside_state_follows_the_policy(prefix):
    rng = np.random.default_rng()

    def jitter(n):
        return n + rng.random()

    noisy = Dataset.range(3).map(jitter)
    with pytest.warns(checkpoint.CheckpointWarning, match=r"stage 1, map\(jitter\)"):
        Checkpoint(data=noisy.iterator(external_state="warn")).write(prefix)
    Checkpoint(data=iter(noisy)).read(prefix)
    Checkpoint(data=noisy.iterator(external_state="ignore")).write(prefix)
    Checkpoint(rng=rng, data=iter(Dataset.range(3).map(jitter, external_state=False))).write(prefix)
    for dataset in (
        noisy,
        Dataset.range(3).map(lambda n: random.random()),
        Dataset.range(3).map(lambda n: np.random.rand()),
        Dataset.range(3).map(abs, external_state=True),
    ):
        with pytest.raises(checkpoint.UnsavableError, match="stage 1, map"):
            Checkpoint(data=iter(dataset)).write(prefix)
    assert len(os.listdir(os.path.dirname(prefix))) == 2


class Lookahead(Resumable):
    """A user's iterator with a buffer whose elements have a dataset as a component."""

    def __init__(self):
        self.source, self.buffer = (
            Dataset.from_arrays(ROWS).window(4).shuffle(seed=3).iterator(),
            [],
        )

    def read_ahead(self):
        self.buffer.append([np.float32(len(self.buffer)), next(self.source).batch(3)])

    def save_state(self, writer):
        self.source.save_state(writer)
        writer.write_elements("Lookahead", self.buffer)

    def restore_state(self, reader):
        self.source.restore_state(reader)
        self.buffer = reader.read_elements("Lookahead")


def test_a_buffer_of_datasets_and_the_golden_file_of_version_1(prefix):
    golden, live, resumed = FIXTURES / "golden" / "dataset-iterator-v1", Lookahead(), Lookahead()
    live.read_ahead()
    live.read_ahead()
    assert files(Checkpoint(data=live).write(prefix)) == files(golden)
    Checkpoint(data=resumed).read(golden).assert_consumed()
    assert plain(resumed.buffer) == plain(live.buffer)
    assert plain(next(resumed.source)) == plain(next(live.source))
    assert plain(Dataset.range(10).shuffle(seed=1).batch(10)) == [[6, 7, 9, 5, 2, 8, 1, 3, 0, 4]]


def test_the_writer_and_the_reader():
    writer, rng = StateWriter(), np.random.default_rng(0)
    arrays = {dtype.name: random_array(rng, dtype, (2, 3)) for dtype in [*NUMERIC, dtypes.STRING]}
    for name, array in arrays.items():
        writer.write_tensor("tensors", name, array)
    writer.write_scalar("a::b", "count", 2**40)
    writer.write_scalar(full_name("a::b", "text"), "é")
    for bad, cause in (
        (("a@@b", "k", 1), "a name cannot contain '@@'"),
        (("a", "k", [1]), "expected a scalar"),
        (("no key", 1), "expected a name and a key"),
    ):
        with pytest.raises(checkpoint.UsageError, match=cause):
            writer.write_scalar(*bad)
    with pytest.raises(checkpoint.UnsavableError, match=r"map\(abs\) cannot be a saved value"):
        writer.write_tensor("a", "k", Dataset.range(1).map(abs))
    reader = StateReader(writer.release())
    assert all(bits(reader.read_tensor("tensors", name)) == bits(a) for name, a in arrays.items())
    assert reader.read_scalar("a::b", "count") == 2**40 and not reader.contains("a", "k")
    assert (
        reader.read_scalar("a::b", "text")
        == reader.read_scalar(full_name("a::b", "text"))
        == "é".encode()
    )
    with pytest.raises(KeyError, match="no 'cont' under 'a::b'. Did you mean 'count'"):
        reader.read_scalar("a::b", "cont")
    with pytest.raises(CheckpointError, match="has been released"):
        writer.write_scalar("a", "k", 1)


def test_tensorflows_position_and_shuffle_buffer():
    reader = StateReader(
        checkpoint.load_variable(FIXTURES / "tensorflow" / "iterator", "data" + STATE)
    )
    [source] = [name for name, key in reader.keys() if key == "next"]  # noqa: SIM118
    [buffer] = {name for name, _ in reader.keys() if name.endswith(":buffer")}  # noqa: SIM118
    held = [int(element[0]) for element in reader.read_elements(buffer) if element]
    assert (reader.read_scalar(source, "next"), held) == (8, [3, 6, 7])  # Two are prefetched.


@corpus("objects-data-iterator")
def test_the_older_uncompressed_form(folder):
    reader = StateReader(checkpoint.load_variable(folder, "iterator" + STATE))
    assert reader.read_scalar("Iterator::Model::BatchV2::ForeverRepeat::TensorSlice", "i") == 8
