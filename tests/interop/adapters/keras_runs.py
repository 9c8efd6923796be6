"""Keras 3 on the backend that KERAS_BACKEND names, as `python -m` this with a function's name."""

import hashlib
import sys
import warnings
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers

from checkpoint import (
    Checkpoint,
    CheckpointWarning,
    MismatchError,
    UnsavableError,
    list_variables,
)
from tests.interop.adapters import keras_layers, keras_models
from trackable import Trackable, Variable

DATA = np.random.default_rng(0).normal(size=(16, 6)).astype("f4")


def with_dropout():
    # On torch, dropout without a seed does not use Keras's generators.
    seed = 1 if keras.backend.backend() == "torch" else None
    model = keras.Sequential([keras.Input((4,)), layers.Dense(8), layers.Dropout(0.5, seed=seed)])
    model.add(layers.BatchNormalization())
    model.add(layers.Reshape((2, 4)))
    model.add(layers.GRU(3, dropout=0.2, seed=seed))
    model.add(layers.Dense(2))
    model.compile(keras.optimizers.AdamW(0.01, use_ema=True, ema_momentum=0.5), "mse")
    return model


def fit(model, epochs, **more):
    model.fit(DATA[:, :4], DATA[:, 4:], 8, epochs, verbose=0, shuffle=False, **more)
    variables = model.variables + model.optimizer.variables
    return hashlib.sha256(b"".join(each.numpy().tobytes() for each in variables)).hexdigest()


def first_half(folder):
    """Saves from inside `fit`, where JAX has emptied the variables."""
    model = with_dropout()
    saver = Checkpoint(model=model)

    def save(epoch, _):
        if epoch == 1:
            saver.write(folder / "run")

    print(fit(model, 4, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=save)]))


def second_half(folder):
    with_dropout()  # The next one gets other automatic names.
    model = with_dropout()
    restored = Checkpoint(model=model).read(folder / "run").assert_consumed().restored
    assert "model/layers/0/kernel/.OPTIMIZER_SLOT/model/optimizer/momentums" in restored
    assert {"model/layers/4/cell/bias", "model/optimizer/iterations"} <= set(restored)
    print(fit(model, 2))


def same(first, second):
    for ours, theirs in zip(first, second, strict=True):
        np.testing.assert_array_equal(ours.numpy(), theirs.numpy())


def own_files(folder):
    def state():
        model = keras_models.subclassed(keras)
        return {"model": model, "step": Variable(0), "seed": keras.random.SeedGenerator()}

    saved, fresh = state(), state()
    keras.random.normal((1,), seed=saved["seed"])
    path = Checkpoint(state=saved).write(folder / "c")
    # Files that users have hold these paths, so they must never change.
    assert [key.partition("/.ATTRIBUTES")[0] for key, _ in list_variables(path)][1:] == [
        *("state/model/dense/bias", "state/model/dense/kernel"),
        *("state/model/drop/seed_generator/state", "state/model/first/bias"),
        *("state/model/first/kernel", "state/model/out/bias", "state/model/out/kernel"),
        *("state/model/scale", "state/seed/state", "state/step"),
    ]
    Checkpoint(state=fresh).read(path).assert_consumed()
    same(saved["model"].variables, fresh["model"].variables)
    same([saved["seed"].state], [fresh["seed"].state])

    unbuilt = keras.Sequential([layers.Dense(2)])
    path = Checkpoint(m=keras.Sequential([keras.Input((3,)), layers.Dense(2)])).write(folder / "d")
    with pytest.raises(MismatchError, match="Build the model first"):
        Checkpoint(m=unbuilt).read(path)

    model, adam = saved["model"], keras.optimizers.Adam()
    adam.build(model.trainable_variables)
    path = Checkpoint(model=model, adam=adam).write(folder / "e")
    with pytest.raises(MismatchError, match=r"optimizer\.build"):
        Checkpoint(model=model, adam=keras.optimizers.Adam()).read(path)
    sgd = keras.optimizers.SGD(momentum=0.9)
    sgd.build(model.trainable_variables)
    with pytest.raises(MismatchError, match="SGD has no such slot"):
        Checkpoint(model=model, adam=sgd).read(path)

    holder = Trackable()
    holder.helper = type("Helper", (), {})()
    holder.helper.model = model
    with pytest.raises(UnsavableError, match="helper: this Helper holds a"):
        Checkpoint(holder=holder).write(folder / "f")

    adapted, blank = layers.Normalization(), layers.Normalization()
    adapted.adapt(DATA)
    blank.build(DATA.shape)
    Checkpoint(n=blank).read(Checkpoint(n=adapted).write(folder / "g")).assert_consumed()
    np.testing.assert_array_equal(*(keras.ops.convert_to_numpy(n(DATA)) for n in (adapted, blank)))


def layers_of_this_backend(folder):
    cases = list(keras_layers.cases())
    assert len(cases) >= 2
    for case in cases:
        keras_layers.compare(*case, folder)


def vocabulary(folder):
    adapted, blank = (layers.TextVectorization(output_mode="tf_idf") for _ in range(2))
    adapted.adapt(["a save is never lost", "a restore is never wrong"])
    Checkpoint(text=blank).read(Checkpoint(text=adapted).write(folder / "v")).assert_consumed()
    np.testing.assert_array_equal(adapted(["never lost"]), blank(["never lost"]))


def optimizers_of_tensorflow(folder):
    """Keras 2 orders its slots differently, and Keras 3 saves dicts only through its optimizer."""
    import tensorflow as tf
    import tf_keras

    def trained(library, wrap=lambda adam: adam):
        model = keras_models.subclassed(library, with_a_dict=True)
        model.compile(wrap(library.optimizers.Adam()), "mse", run_eagerly=True)
        model.train_on_batch(keras_models.INPUTS[0].astype("f4"), keras_models.TARGETS)
        return model

    def moments(model, adam):
        places = {id(weight): i for i, weight in enumerate(model.trainable_weights)}
        weights = model.heads["y"].kernel, model.heads["b"].kernel, model.scale, model.out.bias
        return [*weights, *(adam._momentums[places[id(each)]] for each in weights)]

    old, new, adam = (
        trained(tf_keras),
        keras_models.subclassed(keras, True),
        keras.optimizers.Adam(),
    )
    adam.build(new.trainable_variables)
    path = tf.train.Checkpoint(model=old, adam=old.optimizer).write(str(folder / "two"))
    Checkpoint(model=new, adam=adam).read(path).assert_consumed()
    same(moments(old, old.optimizer), moments(new, adam))

    old, new = (trained(keras, keras.optimizers.LossScaleOptimizer) for _ in range(2))
    old.save_weights(folder / "scaled.weights.h5")
    for path in tf.train.Checkpoint(old).write(str(folder / "three")), folder / "scaled.weights.h5":
        Checkpoint(new).read(path).assert_consumed()
        same(old.weights + old.optimizer.variables, new.weights + new.optimizer.variables)
    new.compile("sgd", "mse")
    with pytest.raises(MismatchError, match="exclude it"):
        Checkpoint(new).read(path)
    Checkpoint(new).read(path, exclude="optimizer").assert_consumed()


def torch_optimizer(folder):
    import torch

    def state():
        model = keras.Sequential([keras.Input((6,)), layers.Dense(2)])
        return model, torch.optim.Adam(model.parameters())

    (model, adam), (fresh, fresh_adam) = state(), state()
    model(DATA).sum().backward()
    adam.step()
    path = Checkpoint(m=model, o=adam).write(folder / "t")
    Checkpoint(m=fresh, o=fresh_adam).read(path).assert_consumed()
    torch.testing.assert_close(fresh_adam.state_dict()["state"], adam.state_dict()["state"])


def release_file(_):
    from tests.release import make_fixtures, peer_runs

    for folder in make_fixtures.FOLDERS.values():
        model = peer_runs.keras_model()
        Checkpoint(model=model).read(folder / "keras_on_torch").assert_consumed()
        assert [each.mean() for each in model.get_weights()] == [4, 5]


def foreign_files(folder):
    """Each file must give the weights and moments that the model that wrote it had."""
    failures, tried = [], []
    for path in sorted(folder.glob("*.npz")):
        version, kind = path.stem.split("-")
        expected = np.load(path)
        for file in keras_models.files_of(folder, path.stem):
            tried.append(file)
            model = getattr(keras_models, kind)(keras)
            model.compile("adam", "mse")
            saver = Checkpoint(model=model) if file.endswith("-ckpt") else Checkpoint(model)
            try:
                with warnings.catch_warnings(record=True) as caught:
                    warnings.simplefilter("always", CheckpointWarning)
                    saver.read(file)
                said = [str(w.message) for w in caught if w.category is CheckpointWarning]
                if version == "legacy":  # Its settings are variables.
                    said = [each for each in said if "beta_1" not in each]
                if file.endswith("-export"):
                    said = [each for each in said if "for optimizer (" not in each]
                assert not said, said
                for number, weight in enumerate(keras_models.scale_last(model.weights)):
                    np.testing.assert_array_equal(weight.numpy(), expected[f"weight{number}"])
                if keras_models.has_optimizer(version, file):
                    assert int(model.optimizer.iterations.numpy()) == keras_models.STEPS
                    for number, moment in enumerate(keras_models.velocities(model)):
                        np.testing.assert_array_equal(moment.numpy(), expected[f"v{number}"])
            except Exception as error:
                failures.append(f"{file}: {error!r:.600}")
    assert not failures, "\n".join(failures)
    assert len(tried) >= 27, tried


if __name__ == "__main__":
    warnings.simplefilter("error", CheckpointWarning)
    for name in sys.argv[2:]:
        globals()[name](Path(sys.argv[1]))
