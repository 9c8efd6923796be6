"""Live Keras 3 models, and Keras's weights in torch. Keras writes the files and the answers."""

import ast
import fcntl
import functools
import os
import re
import types

import numpy as np
import pytest
import torch
from torch import nn

import checkpoint
from checkpoint import Checkpoint, MismatchError
from checkpoint.adapters.keras_to_torch.differences import differences
from checkpoint.analysis import Recipe
from tests.helpers import python
from tests.interop.adapters import keras_models
from trackable import Optimizer, Variable


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """They take a while to make, so all the workers of a run share them."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "keras"
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            unfinished = tmp_path_factory.mktemp("keras")
            python("-m", "tests.interop.adapters.keras_models", unfinished)
            unfinished.rename(folder)
    return folder


def on(backend, folder, *functions):
    settings = {"KERAS_BACKEND": backend}
    return python(
        "-m", "tests.interop.adapters.keras_runs", folder, *functions, env=settings
    ).stdout


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_a_run_with_dropout_resumes_bit_for_bit_in_a_new_process(backend, tmp_path):
    uninterrupted = on(backend, tmp_path, "first_half")
    assert len(uninterrupted.strip()) == 64
    assert on(backend, tmp_path, "second_half") == uninterrupted


@pytest.mark.parametrize("backend", ["jax", "torch", "numpy", "tensorflow"])
def test_live_models_restore_from_our_files_and_from_those_of_keras(backend, files, tmp_path):
    more = {
        "torch": ["torch_optimizer", "release_file", "layers_of_this_backend"],
        "tensorflow": ["vocabulary", "optimizers_of_tensorflow"],
    }.get(backend, ["layers_of_this_backend"])
    for each in files.iterdir():
        (tmp_path / each.name).symlink_to(each)
    on(backend, tmp_path, "foreign_files", "own_files", *more)


class Net(nn.Module):
    def __init__(self, eps=1e-3):
        super().__init__()
        self.embed, self.conv1 = nn.Embedding(11, 4), nn.Conv1d(4, 6, 2)
        self.bilstm = nn.LSTM(6, 3, batch_first=True, bidirectional=True)
        self.bigru = nn.GRU(6, 4, batch_first=True, bidirectional=True)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.norm = nn.LayerNorm(8, eps=eps)
        self.lstm, self.gru = nn.LSTM(8, 5, batch_first=True), nn.GRU(5, 2, batch_first=True)
        self.conv2, self.bn = nn.Conv2d(2, 3, (3, 2), bias=False), nn.BatchNorm2d(3, eps=eps)
        self.depthwise = nn.Conv2d(3, 6, 2, groups=3)
        self.up, self.flat = nn.ConvTranspose2d(6, 4, (2, 3), stride=2), nn.Linear(216, 7)
        self.conv3, self.output = nn.Conv3d(2, 9, (2, 1, 3)), nn.Linear(18, 3)

    def forward(self):
        words, image, volume = map(torch.from_numpy, keras_models.INPUTS)
        x = self.conv1(self.embed(words).mT).mT
        x = self.bigru(self.bilstm(x)[0])[0]
        x = self.gru(self.lstm(self.norm(self.attention(x, x, x)[0]))[0])[0][:, -1]
        y = self.up(self.depthwise(self.bn(self.conv2(image.movedim(-1, 1)))))
        z = self.conv3(volume.movedim(-1, 1)).mean((2, 3, 4))
        return self.output(torch.cat([x, self.flat(y.flatten(1)), z], 1))


LAYERS = {name: f"net/{name}" for name, _ in Net().named_children()}
RECIPE = Recipe.from_keras(LAYERS, flattened={"flat": 4, "output": 1})
FILES = [
    *(f"3-functional{e}" for e in ["-ckpt", "-saved", "-export", ".h5", ".weights.h5", ".keras"]),
    *(f"2-functional{e}" for e in ["-ckpt", "-saved", ".h5", ".keras"]),
    *(f"legacy-functional{e}" for e in ["-ckpt", ".h5"]),
]


def test_all_layers_and_the_next_step_of_adam_agree_from_each_kind_of_file(files, subtests):
    for name in FILES:
        with subtests.test(name):
            check_conversion(files, name)


def check_conversion(files, name):
    net, expected = Net().eval(), np.load(files / f"{name.split('-')[0]}-functional.npz")
    adam = torch.optim.Adam(net.parameters(), keras_models.RATE, eps=keras_models.EPSILON)
    state = {"net": net} if name.endswith("-export") else {"net": net, "optimizer": adam}
    Checkpoint(**state).read(files / name, recipe=RECIPE).assert_consumed()
    np.testing.assert_allclose(net().detach(), expected["before"], atol=1e-5, rtol=0)
    if "optimizer" in state:
        for path, parameter in net.named_parameters():  # Keras trains one bias, and torch two.
            parameter.requires_grad = "lstm.bias_hh" not in path
        ((net() - torch.from_numpy(keras_models.TARGETS)) ** 2).mean().backward()
        adam.step()
        assert np.abs(expected["after"] - expected["before"]).max() > 0.01
        np.testing.assert_allclose(net().detach(), expected["after"], atol=1e-4, rtol=0)


def test_without_a_mapping_one_is_proposed_and_it_works(files):
    for name in "3-functional.keras", "2-functional-ckpt", "2-functional.weights.h5":
        net = Net().eval()
        with pytest.raises(MismatchError) as raised:
            Checkpoint(net=net).read(files / name, recipe=Recipe.from_keras())
        layers = ast.literal_eval(re.search(r"from_keras\((\{.*\})\)", str(raised.value))[1])
        names = {path: name for name, path in layers.items()}
        recipe = Recipe.from_keras(layers, flattened={names["net/flat"]: 4, names["net/output"]: 1})
        Checkpoint(net=net).read(files / name, recipe=recipe).assert_consumed()
        expected = np.load(files / f"{name[0]}-functional.npz")["before"]
        np.testing.assert_allclose(net().detach(), expected, atol=1e-5, rtol=0)


def test_only_what_forward_cannot_make_up_for_is_a_difference():
    def found(module, **settings):
        return list(differences(types.SimpleNamespace(settings=settings, weights={}), module))

    assert not found(nn.Conv1d(1, 1, 1), activation="relu", padding="same")
    assert not found(nn.Linear(1, 1), activation="gelu")
    assert not found(nn.LSTM(1, 1), go_backwards=True, merge_mode="sum")
    assert found(nn.RNN(1, 1), activation="relu") == ["set nonlinearity='relu', not 'tanh'"]
    assert found(nn.GRU(1, 1), activation="relu") == [
        "the layer has activation='relu', and torch's module only 'tanh'"
    ]


def test_what_will_differ_and_what_does_not_fit_is_named(files):
    for name in "3-functional.keras", "2-functional.h5":
        net = Net(eps=1e-5)
        net.up.stride, before = (1, 1), net.up.weight.clone()
        with pytest.raises(MismatchError) as raised:
            Checkpoint(net=net).read(files / name, recipe=RECIPE)
        said = str(raised.value)
        assert said.count("set eps=0.001, not 1e-05") == 2 and torch.equal(net.up.weight, before)
        assert "net/up, for 'up': set stride=[2, 2], not [1, 1]" in said
        assert "ignore_settings=['norm', 'bn', 'up']" in said
        meant = functools.partial(Recipe.from_keras, LAYERS, flattened={"flat": 4, "output": 1})
        with pytest.raises(MismatchError, match=r"ignore_settings=\['norm', 'bn'\]"):
            Checkpoint(net=net).read(files / name, recipe=meant(ignore_settings="up"))
        with pytest.raises(checkpoint.UsageError, match="ignore_settings has down"):
            meant(ignore_settings="down")
        Checkpoint(net=net).read(files / name, recipe=meant(ignore_settings=["norm", "bn", "up"]))
        Checkpoint(net=(same := Net())).read(files / name, recipe=RECIPE)
        assert torch.equal(net.up.weight, same.up.weight)
        with pytest.raises(MismatchError, match="flattened={'flat': 4}"):
            Checkpoint(net=Net()).read(files / name, recipe=Recipe.from_keras(LAYERS))
    for layers, message in [
        ({"lstm": "net/gru"}, "'lstm' does not fit the GRU at 'net/gru'"),
        ({"conv": "net/conv1"}, "no layer 'conv'"),
        ({"gru": "gru"}, "no live module at 'gru'"),
        ({"gru": "net"}, "no rule"),
    ]:
        with pytest.raises(MismatchError, match=message):
            Checkpoint(net=Net()).read(files / name, recipe=Recipe.from_keras(layers))
    with pytest.raises(checkpoint.CheckpointError, match="needs live torch modules"):
        checkpoint.convert(files / name, files / "x", recipe=RECIPE, dry_run=True)


def test_a_flatten_is_noticed_in_a_nested_model_and_a_norm_after_it_is_reordered(tmp_path):
    import tf_keras as keras

    norm, last = keras.layers.BatchNormalization(name="norm"), keras.layers.Dense(2, name="last")
    head = keras.Sequential([keras.layers.Reshape((-1,)), norm, last])
    old = keras.Sequential([keras.Input((6, 6, 2)), keras.layers.Conv2D(3, 3, name="conv"), head])
    norm.set_weights(np.random.default_rng(0).random((4, 48)) + 0.5)
    old.save(path := str(tmp_path / "old.keras"))
    net = nn.Sequential(
        nn.Conv2d(2, 3, 3), nn.Flatten(), nn.BatchNorm1d(48, 1e-3), nn.Linear(48, 2)
    )

    def read(**flattened):
        layers = {"conv": "0", "norm": "2", "last": "3"}
        Checkpoint(net).read(path, recipe=Recipe.from_keras(layers, flattened=flattened))

    with pytest.raises(MismatchError, match="flattened={'last': 3}"):
        read()
    with pytest.raises(MismatchError, match="Add 'norm': 3"):
        read(last=3)
    read(last=3, norm=3)
    images = keras_models.INPUTS[1]
    found = net.eval()(torch.from_numpy(images).movedim(-1, 1)).detach()
    np.testing.assert_allclose(found, old(images), atol=1e-5)


def trained_with(library, optimizer):
    layers = [library.layers.Dense(2, name="a"), library.layers.Dense(1, name="b")]
    old = library.Sequential([library.Input((5,)), *layers])
    old.compile(optimizer, "mse", run_eagerly=True)
    for _ in range(9):
        old.train_on_batch(keras_models.INPUTS[0].astype("f4"), keras_models.TARGETS[:, :1])
    return old


def into_torch(path, optimizer=torch.optim.Adam):
    net = nn.Sequential(nn.Linear(5, 2), nn.Linear(2, 1))
    opt = optimizer(net.parameters())
    recipe = Recipe.from_keras({"a": "net/0", "b": "net/1"})
    Checkpoint(net=net, opt=opt).read(path, recipe=recipe).assert_consumed()
    return [opt.state[each] for each in net.parameters()]


@pytest.mark.parametrize("more", [{}, {"use_ema": True, "amsgrad": True}])
def test_with_gradient_accumulation_torch_gets_the_number_of_updates(more, tmp_path):
    import keras
    import tensorflow as tf

    adam = keras.optimizers.Adam(gradient_accumulation_steps=4, **more)
    old = trained_with(keras, adam)
    old.save(tmp_path / "old.keras")
    states = into_torch(tmp_path / "old.keras")
    for state, first, second in zip(states, adam._momentums, adam._velocities, strict=True):
        assert state["step"] == int(adam.iterations) == 2
        np.testing.assert_array_equal(state["exp_avg"], first.numpy().T)
        np.testing.assert_array_equal(state["exp_avg_sq"], second.numpy().T)
    # Neither of these files says how many batches make an update.
    with pytest.raises(MismatchError, match="found the number of batches"):
        into_torch(tf.train.Checkpoint(model=old).write(str(tmp_path / "old")))
    old.save_weights(tmp_path / "old.weights.h5")
    with pytest.raises(MismatchError, match="gradient accumulation"):
        into_torch(tmp_path / "old.weights.h5")


def test_an_optimizer_that_would_lose_its_state_is_refused(tmp_path):
    import keras

    trained_with(keras, "rmsprop").save(tmp_path / "old.keras")
    with pytest.raises(MismatchError, match="leave it out of the Checkpoint"):
        into_torch(tmp_path / "old.keras", torch.optim.RMSprop)
    trained_with(keras, "sgd").save(tmp_path / "old.keras")
    assert into_torch(tmp_path / "old.keras", torch.optim.SGD) == [{}] * 4


def test_layers_without_names_go_by_path_and_a_gru_that_resets_first_is_refused(prefix):
    shapes = {"kernel": (2, 9), "recurrent_kernel": (3, 9), "bias": (9,)}
    cell = Checkpoint(**{name: Variable(np.ones(s, "f4")) for name, s in shapes.items()})
    path, gru = Checkpoint(encoder=Checkpoint(cell=cell)).write(prefix), nn.GRU(2, 3)
    recipe = Recipe.from_keras({"encoder": ""})
    with pytest.raises(MismatchError, match="reset_after=False"):
        Checkpoint(gru).read(path, recipe=recipe)
    cell.bias = Variable(np.ones((2, 9), "f4"))
    Checkpoint(gru).read(Checkpoint(encoder=Checkpoint(cell=cell)).write(prefix), recipe=recipe)
    assert gru.bias_ih_l0.sum() == gru.bias_hh_l0.sum() == 9


def test_slots_of_another_name_are_refused_until_a_recipe_renames_them(prefix):
    weight, saved = Variable(np.ones(2, "f4")), Optimizer()
    saved.iter = Variable(np.int64(7))
    saved.add_slot(weight, "m", 0.25)
    saved.add_slot(weight, "v", 0.5)
    path = Checkpoint(w=weight, opt=saved).write(prefix)
    parameter = nn.Parameter(torch.zeros(2))
    adam = torch.optim.Adam([parameter])
    with pytest.raises(MismatchError, match="calls this slot 'exp_avg'"):
        Checkpoint(w=parameter, opt=adam).read(path)
    recipe = Recipe().rename_slot("opt", "m", "exp_avg").rename_slot("opt", "v", "exp_avg_sq")
    recipe = recipe.add_slot("opt", "step", source="opt/iter").add_slot("opt", "more", 3)
    recipe = recipe.drop("opt/iter")
    Checkpoint(w=parameter, opt=adam).read(path, recipe=recipe, exclude="opt/hyperparameters")
    found = {name: slot.tolist() for name, slot in adam.state[parameter].items()}
    assert found == {"exp_avg": [0.25] * 2, "exp_avg_sq": [0.5] * 2, "step": 7, "more": [3, 3]}
