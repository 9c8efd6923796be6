import json
import os
import signal

import numpy as np
import pytest
import tensorflow as tf

import checkpoint
from checkpoint import Checkpoint
from checkpoint.opening.opener import open_source
from tests.helpers import VALUE
from tests.interop.distributed import ranks
from tests.interop.launching import launch


def test_fsdp_with_adam_from_4_ranks_to_3_to_2_to_1_and_tensorflow(tmp_path):
    launch(ranks.fsdp_save, 4, tmp_path)
    launch(ranks.fsdp_restore, 3, tmp_path)
    launch(ranks.fsdp_restore, 2, tmp_path)
    prefix, run = str(tmp_path / "c"), ranks.torch_run(1, sharded=False)
    run.read(prefix).assert_consumed()
    assert np.array_equal(ranks.whole_values(run), np.load(tmp_path / "expected.npy"))
    reader = tf.train.load_checkpoint(prefix)
    for key, value in checkpoint.restore_tensors(prefix).items():
        assert np.array_equal(reader.get_tensor(key), value)
    with open_source(prefix) as bundle:
        key = "model/0/weight" + VALUE
        assert [bundle.index.pieces[key, x].shard for x in bundle.tensors[key].slices] == [
            0,
            1,
            2,
            3,
        ]
    checkpoint.convert(prefix, tmp_path / "whole")
    with open_source(tmp_path / "whole") as bundle:
        assert not bundle.index.pieces and checkpoint.diff(prefix, bundle.path) == []


def test_a_manager_with_background_saves_and_state_for_each_rank(tmp_path):
    launch(ranks.managed, 2, tmp_path)


def test_a_rank_that_fails_or_dies(tmp_path):
    launch(ranks.failing, 2, tmp_path, codes=[0, -signal.SIGKILL])
    assert len(os.listdir(tmp_path)) == 3
    with open_source(tmp_path / "c") as bundle:  # Replicated values are spread, and written once.
        assert [bundle.tensors[name + VALUE].shard for name in "ab"] == [0, 1]


def test_jax_processes_and_meshes(tmp_path):
    launch(ranks.jax_meshes, 2, tmp_path)
    root = Checkpoint(
        state={name: np.zeros_like(ranks.GRID) for name in ("rows", "both", "copies")}, step=0
    )
    root.read(tmp_path / "c").assert_consumed()
    for name, value in root.state.items():
        theirs = tf.train.load_variable(str(tmp_path / "c"), f"state/{name}{VALUE}")
        assert np.array_equal(value, ranks.GRID) and np.array_equal(theirs, ranks.GRID)
    stored = sum(path.stat().st_size for path in tmp_path.glob("c.data*"))
    assert (
        stored - checkpoint.object_metadata(tmp_path / "c").ByteSize() < 3 * ranks.GRID.nbytes + 32
    )


def test_jax_devices_of_one_process(tmp_path):
    launch(ranks.jax_devices, 1, tmp_path)
    assert np.array_equal(tf.train.load_variable(str(tmp_path / "c"), "w" + VALUE), ranks.GRID)


def test_tensor_parallel_and_two_dimensional_meshes(tmp_path):
    launch(ranks.parallel_models, 4, tmp_path)
    for prefix in str(tmp_path / "c"), str(tmp_path / "placements"):
        reader = tf.train.load_checkpoint(prefix)
        for key, value in checkpoint.restore_tensors(prefix).items():
            assert np.array_equal(reader.get_tensor(key), value)
    stored = sum(path.stat().st_size for path in tmp_path.glob("placements.data*"))
    graph = checkpoint.object_metadata(prefix).ByteSize()
    assert stored - graph < 25 * 7 * 3 * 4 + 16  # Each value is written once.


def test_ranks_save_to_a_bucket(s3):
    launch(ranks.in_a_bucket, 2, json.dumps(s3.settings))
    assert [path.rpartition("/")[2] for path in s3.fs.ls("bucket/ranks")] == [
        "checkpoint",
        "checkpoint.notes.json",
        "ckpt-2.data-00000-of-00002",
        "ckpt-2.data-00001-of-00002",
        "ckpt-2.index",
    ]


@pytest.mark.parametrize("engine, size", [("torch", 3), ("jax", 2)])
def test_a_signal_to_one_rank_stops_all_after_the_same_step(tmp_path, engine, size):
    outputs = launch(ranks.preempted, size, tmp_path, engine)
    [steps] = {output.partition("Last steps: ")[2].splitlines()[0] for output in outputs}
    uneven, late, *collectives = json.loads(steps)
    assert 3 <= uneven < 1000 and late == 3 and collectives in ([], [3], [4])


def test_ranks_stay_in_step_through_failures(tmp_path):
    launch(ranks.out_of_step, 2, tmp_path)


def test_managers_stay_alike_on_all_ranks(tmp_path):
    launch(ranks.managers_alike, 2, tmp_path)


def test_other_ways_to_hold_a_part(tmp_path):
    launch(ranks.other_parts, 2, tmp_path)
    whole = tf.train.load_variable(str(tmp_path / "c"), "table/.ATTRIBUTES/v")
    assert whole.tolist() == [0] * 50 + [1] * 50
