"""Real checkpoints, with the digests that TensorFlow reads. Set CHECKPOINT_CORPUS to run these."""

import warnings

import numpy as np
import pytest

import checkpoint
from checkpoint import Checkpoint
from tests.helpers import CORPUS, VALUE, Node, corpus, digest, expected_of
from trackable import Optimizer, Variable

pytestmark = pytest.mark.skipif(CORPUS is None, reason="CHECKPOINT_CORPUS is not set")


@corpus("names", "objects", "v1")
def test_every_tensor_matches_its_digest(folder):
    prefix, expected = expected_of(folder)
    reader = checkpoint.load_checkpoint(prefix)
    dtypes, shapes = reader.get_variable_to_dtype_map(), reader.get_variable_to_shape_map()
    found = {
        key: {
            "dtype": dtype.name,
            "shape": shapes[key],
            "sha256": None if dtype.name == "variant" else digest(reader.get_tensor(key)),
        }
        for key, dtype in dtypes.items()
    }
    assert found == expected["tensors"]


@corpus("names", "objects", "v1")
def test_the_folder_alone_finds_the_checkpoint(folder):
    prefix, expected = expected_of(folder)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = checkpoint.load_checkpoint(folder).path
    assert found == prefix.replace("-00000-of-", "-?????-of-")
    assert len(caught) == ("state-names-other-checkpoint" in expected["features"])
    for each in caught:
        assert each.category is checkpoint.CheckpointWarning
        assert "not in the folder; using" in str(each.message)


@corpus("mishap-bfloat16")
def test_a_missing_shard_spares_the_others(folder):
    reader = checkpoint.load_checkpoint(folder)
    assert reader.get_tensor("global_step") == 0
    other = next(key for key in reader.get_variable_to_shape_map() if key != "global_step")
    with pytest.raises(FileNotFoundError, match="data-00001-of-00002 is missing"):
        reader.get_tensor(other)


@corpus("mishap-data-is-lfs")
def test_a_git_lfs_pointer_is_named(folder):
    listed = checkpoint.list_variables(folder)
    assert listed
    for key, _ in listed:
        with pytest.raises(checkpoint.CorruptCheckpointError, match="Git LFS pointer"):
            checkpoint.load_variable(folder, key)


class Blank:
    """Makes zeroed variables for a corpus checkpoint, and checks them against its digests."""

    def __init__(self, folder):
        self.prefix, expected = expected_of(folder)
        self.tensors = expected["tensors"]
        self.made = {}

    def node(self, path, *names):
        for name in names:
            tensor = self.tensors[f"{path}/{name}{VALUE}"]
            self.made[f"{path}/{name}"] = Variable(np.zeros(tensor["shape"], tensor["dtype"]))
        return Node(**{name: self.made[f"{path}/{name}"] for name in names})

    def assert_restored(self):
        for path, variable in self.made.items():
            assert digest(variable.numpy()) == self.tensors[path + VALUE]["sha256"]


@corpus("objects-keras2-save-weights-slots")
def test_keras_2_weights_and_slots(folder):
    blank, optimizer = Blank(folder), Optimizer()
    names = [f"layer_with_weights-{i}" for i in range(4)]
    model = Node(**{name: blank.node(name, "kernel", "bias") for name in names})
    weights = dict(blank.made)
    settings = blank.node("optimizer", "iter", "beta_1", "beta_2", "decay", "learning_rate")
    vars(optimizer).update(vars(settings))
    Checkpoint(model, optimizer=optimizer).read(blank.prefix).assert_consumed()
    for path, weight in weights.items():
        for slot in "mv":
            blank.made[f"{path}/.OPTIMIZER_SLOT/optimizer/{slot}"] = optimizer.get_slot(
                weight, slot
            )
    blank.assert_restored()


@corpus("objects-keras3-dense")
def test_keras_3_weights(folder):
    blank = Blank(folder)
    layers = [None, *(blank.node(f"_layers/{i}", "_kernel", "bias") for i in (1, 2))]
    status = Checkpoint(Node(_layers=layers)).read(folder).assert_existing_objects_matched()
    assert status.unused == ["optimizer/_iterations", "optimizer/_learning_rate"]
    blank.assert_restored()


@corpus("objects-sonnet-convnet-snappy")
def test_sonnet_weights(folder):
    blank = Blank(folder)
    norms = [blank.node(f"module/_bn_modules/{i}", "offset", "scale") for i in range(2)]
    for i, norm in enumerate(norms):
        for name in "moving_mean", "moving_variance":
            path = f"module/_bn_modules/{i}/{name}"
            setattr(norm, name, blank.node(path, "_counter", "_hidden", "average"))
    module = Node(
        _bn_modules=norms,
        _conv_modules=[blank.node(f"module/_conv_modules/{i}", "w", "b") for i in range(2)],
        _logits_module=blank.node("module/_logits_module", "w", "b"),
    )
    Checkpoint(module=module).restore(folder).assert_consumed()
    blank.assert_restored()
