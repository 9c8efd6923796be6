"""Whole programs: the examples under SIGKILL, tf.data's state, and a pretrained model."""

import signal

import numpy as np
import pytest
import tensorflow as tf

import checkpoint
from checkpoint import Checkpoint
from checkpoint.data import Resumable, StateReader
from tests.data.test_data import STATE
from tests.docs import programs
from tests.helpers import ROOT, VALUE, bits, python
from tests.interop.launching import as_the_only_rank

KILLED_AT_13 = """
import builtins, os, runpy, signal, sys
builtins.print = lambda line, **_: "step 13:" in line and os.kill(os.getpid(), signal.SIGKILL)
runpy.run_path(sys.argv.pop(1))
"""


@pytest.mark.parametrize("example", ["train_torch.py", "train_jax.py"])
def test_a_killed_example_ends_bit_identical(example, tmp_path):
    script, straight, killed = (
        ROOT / "examples" / example,
        tmp_path / "straight",
        tmp_path / "killed",
    )
    lines = python(script, straight).stdout.splitlines()
    assert python("-c", KILLED_AT_13, script, killed, check=False).returncode == -signal.SIGKILL
    assert python(script, killed).stdout.splitlines() == lines[10:] and len(lines) == 30
    expected, prefix = checkpoint.restore_tensors(straight), checkpoint.latest_checkpoint(killed)
    reader = tf.train.load_checkpoint(prefix)
    assert reader.get_variable_to_shape_map().keys() == expected.keys()
    for key, value in expected.items():
        if key.endswith(STATE):
            names = {"tensor_names": [key], "shape_and_slices": [""], "dtypes": [tf.variant]}
            assert tf.raw_ops.RestoreV2(prefix=prefix, **names)[0].shape == value.shape
        elif not key.startswith("rng/"):  # The example leaves Python's generator unseeded.
            assert bits(reader.get_tensor(key)) == bits(value[()]), key
        else:
            assert bits(reader.get_tensor(key)) == bits(checkpoint.load_variable(prefix, key))


class Copied(Resumable):
    """Decodes every value of a state and writes it anew."""

    def restore_state(self, reader):
        keys = [k for k in reader.keys() if not k[1].endswith((".is_dataset", ".output_node"))]  # noqa: SIM118
        self.values = {key: reader.read_tensor(*key) for key in keys}

    def save_state(self, writer):
        for key, value in self.values.items():
            writer.write_tensor(*key, value)


def rows():
    words = tf.data.Dataset.from_tensor_slices([[f"w{i}", ""] for i in range(20)])
    return tf.data.Dataset.zip((tf.data.Dataset.range(20), words))


DATASETS = {
    "shuffle": lambda: rows().shuffle(6, seed=1).batch(2),
    "unbatch": lambda: rows().batch(3).unbatch().cache().repeat(2),
    "windows": lambda: tf.data.Dataset.range(30).window(3).shuffle(4, seed=1).flat_map(lambda w: w),
}


@pytest.mark.parametrize("name", DATASETS)
def test_tensorflow_resumes_from_state_that_we_encoded_again(name, tmp_path):
    live, fresh = iter(DATASETS[name]()), iter(DATASETS[name]())
    for _ in range(4):
        next(live)
    root = Checkpoint(data=Copied())
    root.read(tf.train.Checkpoint(data=live).write(str(tmp_path / "theirs"))).assert_consumed()
    tf.train.Checkpoint(data=fresh).read(root.write(tmp_path / "ours")).assert_consumed()
    rest = [[t.numpy().tolist() for t in tf.nest.flatten(list(each))] for each in (live, fresh)]
    assert rest[0] == rest[1] != []


def test_the_position_and_buffer_of_a_fresh_file(prefix):
    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False
    live = iter(tf.data.Dataset.range(100).shuffle(10, seed=1).with_options(options))
    seen = [int(next(live)) for _ in range(25)]
    reader = StateReader(
        checkpoint.load_variable(tf.train.Checkpoint(d=live).write(prefix), "d" + STATE)
    )
    names = dict.fromkeys(name for name, _ in reader.keys())  # noqa: SIM118
    position = reader.read_scalar(next(n for n in names if n.endswith("Range")), "next")
    buffer = reader.read_elements(next(n for n in names if n.endswith(":buffer")))
    assert sorted(seen + [int(element[0]) for element in buffer if element]) == list(
        range(position)
    )


def test_a_pretrained_model_gives_identical_outputs(minilm, prefix):
    pretrained, fresh, outputs = minilm
    assert not np.array_equal(outputs(fresh), outputs(pretrained))
    Checkpoint(model=fresh).read(Checkpoint(model=pretrained).write(prefix)).assert_consumed()
    assert np.array_equal(outputs(fresh), outputs(pretrained))


@pytest.mark.parametrize("page", programs(need_peers=True))
def test_the_docs_examples_that_need_peers(page, tmp_path):
    with as_the_only_rank() as env:
        python("-c", programs(need_peers=True)[page], cwd=tmp_path, env=env)


def test_a_signal_to_the_whole_process_group_with_loader_workers(tmp_path):
    program = """
import os, signal, torch
from checkpoint import Checkpoint, CheckpointManager, SaveOnSignal
loader = torch.utils.data.DataLoader(
    range(99), num_workers=1, worker_init_fn=lambda _: os.setpgid(0, 0)
)
run = Checkpoint(step=0)
with SaveOnSignal(CheckpointManager(run, "run", 1)) as guard:
    for run.step, _ in enumerate(loader):
        if run.step == 5:
            os.killpg(os.getpid(), signal.SIGTERM)
        guard.step_done()
"""
    done = python("-c", program, cwd=tmp_path, check=False, start_new_session=True)
    assert done.returncode == 143, done.stderr
    assert checkpoint.load_variable(tmp_path / "run", "step" + VALUE) == 5
