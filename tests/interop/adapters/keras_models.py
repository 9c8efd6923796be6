"""Models with every layer that `Recipe.from_keras` knows. `python -m` this saves them."""

import sys
from pathlib import Path

import numpy as np

STEPS = 3
RANDOM = np.random.default_rng(0)
INPUTS = [
    RANDOM.integers(0, 11, (8, 5)).astype("i4"),
    RANDOM.normal(size=(8, 6, 6, 2)).astype("f4"),
    RANDOM.normal(size=(8, 3, 3, 3, 2)).astype("f4"),
]
TARGETS = RANDOM.normal(size=(8, 3)).astype("f4")
RATE, EPSILON = 0.01, 1e-12


def functional(keras):
    layers = keras.layers
    words, image, volume = (keras.Input(x.shape[1:], dtype=x.dtype.name) for x in INPUTS)
    x = layers.Conv1D(6, 2, name="conv1")(layers.Embedding(11, 4, name="embed")(words))
    x = layers.Bidirectional(layers.LSTM(3, return_sequences=True), name="bilstm")(x)
    x = layers.Bidirectional(layers.GRU(4, return_sequences=True), name="bigru")(x)
    x = layers.LayerNormalization(name="norm")(
        layers.MultiHeadAttention(2, 4, name="attention")(x, x)
    )
    x = layers.GRU(2, name="gru")(layers.LSTM(5, return_sequences=True, name="lstm")(x))
    y = layers.BatchNormalization(name="bn")(
        layers.Conv2D(3, (3, 2), use_bias=False, name="conv2")(image)
    )
    y = layers.DepthwiseConv2D(2, depth_multiplier=2, name="depthwise")(y)
    y = layers.Conv2DTranspose(4, (2, 3), strides=2, name="up")(y)
    y = layers.Dense(7, name="flat")(layers.Flatten()(y))
    z = layers.GlobalAveragePooling3D()(layers.Conv3D(9, (2, 1, 3), name="conv3")(volume))
    output = layers.Dense(3, name="output")(layers.Concatenate()([x, y, z]))
    return keras.Model([words, image, volume], output)


def sequential(keras):
    layers = keras.layers
    inner = keras.Sequential([keras.Input((4,)), layers.Dense(4), layers.BatchNormalization()])
    middle = [layers.Dense(4), layers.Dropout(0.1), layers.Dense(4), inner]
    return keras.Sequential([keras.Input((5,)), *middle, layers.Dense(3)])


def subclassed(keras, with_a_dict=False):
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.scale = self.add_weight(shape=(3,), name="scale")
            self.first = keras.layers.Dense(3)
            self.drop = keras.layers.Dropout(0.1)
            self.dense = keras.layers.Dense(3)
            self.out = keras.layers.Dense(3)
            self.heads = {key: keras.layers.Dense(3) for key in ("y", "b") if with_a_dict}

        def call(self, x):
            x = self.out(self.dense(self.drop(self.first(x)))) * self.scale
            return self.heads["y"](self.heads["b"](x)) if with_a_dict else x

    model = Net()
    model(INPUTS[0].astype("f4"))
    return model


def scale_last(weights):
    """Keras 2 and 3 list a model's own weight at different ends."""
    return sorted(weights, key=lambda weight: "scale" in weight.name)


def velocities(model):
    places = {id(weight): i for i, weight in enumerate(model.trainable_weights)}
    return [model.optimizer._velocities[places[id(w)]] for w in scale_last(model.trainable_weights)]


def files_of(folder, stem):
    endings = ["-ckpt", "-saved", "-export", ".h5", ".weights.h5", ".keras"]
    paths = [str(folder / (stem + ending)) for ending in endings]
    return [path for path in paths if Path(path).exists() or Path(path + ".index").exists()]


def has_optimizer(version, file):
    is_new_layout = file.endswith((".weights.h5", ".keras"))
    return not (file.endswith("-export") or (version == "legacy" and is_new_layout))


def save_all(folder, version):
    import tensorflow as tf

    keras = __import__("keras" if version == "3" else "tf_keras")
    keras.utils.set_random_seed(0)
    optimizers = keras.optimizers.legacy if version == "legacy" else keras.optimizers
    for build in [functional] if version == "legacy" else [functional, sequential, subclassed]:
        model, adam = build(keras), optimizers.Adam(RATE, epsilon=EPSILON)
        inputs = INPUTS if build is functional else INPUTS[0].astype("f4")
        model.compile(adam, "mse", run_eagerly=True)
        for _ in range(STEPS):
            model.train_on_batch(inputs, TARGETS)
        stem = str(folder / f"{version}-{build.__name__}")
        tf.train.Checkpoint(model=model).write(stem + "-ckpt")
        if version != "legacy":
            model.save(stem + ".keras")
            model.save_weights(stem + ".weights.h5")
        if build is not subclassed:
            model.save(stem + ".h5")
        if build is functional and version == "3":
            model.export(stem + "-export", verbose=False)
            tf.saved_model.save(model, stem + "-saved")
        elif build is functional and version == "2":
            model.save(stem + "-saved", save_traces=False)
        trained = model.trainable_weights
        second = (
            [adam.get_slot(w, "v") for w in trained] if version == "legacy" else velocities(model)
        )
        expected = {f"weight{i}": each.numpy() for i, each in enumerate(scale_last(model.weights))}
        expected |= {f"v{i}": each.numpy() for i, each in enumerate(second)}
        expected["before"] = model(inputs).numpy()
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(inputs) - TARGETS) ** 2)
        adam.apply_gradients(zip(tape.gradient(loss, trained), trained, strict=True))
        np.savez(stem + ".npz", after=model(inputs).numpy(), **expected)


if __name__ == "__main__":
    for each in "3", "2", "legacy":
        save_all(Path(sys.argv[1]), each)
