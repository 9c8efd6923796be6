"""State that changes on a `Trackable`, with the frameworks' tensors, and as TensorFlow reads it."""

import jax.numpy as jnp
import pytest
import tensorflow as tf
import torch

from checkpoint import Checkpoint, CheckpointWarning
from tests.helpers import Node
from trackable import Variable


def test_tensorflow_reads_a_counter_as_a_variable(prefix):
    (model := Node(w=Variable(2.0), step=0)).step += 5
    Checkpoint(model=model).write(prefix)
    peer = tf.train.Checkpoint(w=tf.Variable(0.0), step=tf.Variable(0, dtype=tf.int64))
    tf.train.Checkpoint(model=peer).read(prefix).assert_consumed()
    assert (peer.w.numpy(), peer.step.numpy()) == (2, 5)


@pytest.mark.parametrize("tensor", [torch.tensor, jnp.array])
def test_tensors_that_training_made_reach_a_fresh_object(tensor, prefix):
    trained, fresh = (Node(w=Variable(1), losses=[], best=None, total=0) for _ in range(2))
    trained.losses += [tensor(0.5), tensor(0.25)]
    trained.best, trained.total = {"w": tensor([1.0])}, tensor(3)
    Checkpoint(fresh).read(Checkpoint(trained).write(prefix)).assert_consumed()
    values = [*fresh.losses, fresh.best["w"], fresh.total]
    assert [each.tolist() for each in values] == [0.5, 0.25, [1.0], 3]
    assert {type(each) for each in values} == {type(trained.total)}


def test_a_late_parameter_is_filled_and_a_late_tensor_is_not(prefix):
    trained, fresh = (Node(w=Variable(1), p=None) for _ in range(2))
    trained.p = torch.nn.Parameter(torch.ones(2))
    Checkpoint(model=trained, counts=torch.ones(2)).write(prefix)
    (root := Checkpoint(model=fresh)).read(prefix)
    assert fresh.p is None
    fresh.p = torch.nn.Parameter(torch.zeros(2))
    with pytest.warns(CheckpointWarning, match="counts did not exist"):
        root.counts = torch.zeros(2)
    assert (fresh.p.tolist(), root.counts.tolist()) == ([1, 1], [0, 0])
