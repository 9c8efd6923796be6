"""Every built-in Keras layer that has state, in each of its variants, and how to compare two."""

import functools
import inspect
import operator

import keras
import numpy as np
import pytest
from keras import layers

from checkpoint import Checkpoint

WORDS = [["cat", "cat", "cat", "dog", "dog", "emu"], ["emu", "emu", "emu", "cat", "cat", "dog"]]
NUMBERS = [[7, 7, 7, 8, 8, 9], [9, 9, 9, 7, 7, 8]]


def floats(*shape):
    return np.random.default_rng(0).random((2, *shape)).astype("f4")


SEQUENCE, IMAGE, VOLUME, IDS = floats(4, 4), floats(4, 4, 3), floats(3, 3, 3, 2), np.array([[1, 3]])

# A value for each parameter that some layer requires.
ARGUMENTS = {
    **dict.fromkeys(["units", "filters", "kernel_size", "num_heads", "key_dim", "head_dim"], 2),
    **dict.fromkeys(["num_query_heads", "num_key_value_heads", "pool_size", "output_size"], 2),
    **dict.fromkeys(["height", "width", "num_bins", "max_number", "n"], 2),
    **dict.fromkeys(["factor", "height_factor", "width_factor", "rate", "stddev", "scale"], 0.5),
    "input_dim": 5,
    "output_dim": 4,
    "activation": "relu",
    "axes": 1,
    "dims": (2, 1),
    "target_shape": (-1,),
    "function": abs,
}


def torch_module():
    from torch import nn

    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))


def jax_layer():
    def init(rng, inputs):
        return {"w": np.ones((4, 2), "f4")}, {"shift": np.ones(2, "f4")}

    def call(params, state, inputs):
        return inputs @ params["w"] + state["shift"], state

    return layers.JaxLayer(call, init)


def flax_layer():
    from flax import linen

    return layers.FlaxLayer(linen.Dense(2))


def dense():
    return layers.Dense(2)


# The layers that need other arguments or inputs than `default_case` would give them.
SPECIAL = {
    "Attention": (lambda: layers.Attention(use_scale=True, score_mode="concat"), [[SEQUENCE] * 2]),
    "AdditiveAttention": (layers.AdditiveAttention, [[SEQUENCE] * 2]),
    "MultiHeadAttention": (lambda: layers.MultiHeadAttention(2, 2), [SEQUENCE] * 2),
    "GroupedQueryAttention": (lambda: layers.GroupQueryAttention(2, 2, 1), [SEQUENCE] * 2),
    "EinsumDense": (lambda: layers.EinsumDense("abc,cd->abd", (4, 2), bias_axes="d"), [SEQUENCE]),
    "Embedding": (lambda: layers.Embedding(5, 4), [IDS]),
    "ReversibleEmbedding": (lambda: layers.ReversibleEmbedding(5, 4, tie_weights=False), [IDS]),
    "GroupNormalization": (lambda: layers.GroupNormalization(2), [SEQUENCE]),
    "SpectralNormalization": (lambda: layers.SpectralNormalization(dense()), [SEQUENCE]),
    "TimeDistributed": (lambda: layers.TimeDistributed(dense()), [SEQUENCE]),
    "Pipeline": (lambda: layers.Pipeline([dense(), dense()]), [SEQUENCE]),
    "Bidirectional": (lambda: layers.Bidirectional(layers.GRU(2)), [SEQUENCE]),
    "RNN": (lambda: layers.RNN(layers.GRUCell(2), stateful=True), [SEQUENCE]),
    "StackedRNNCells": (lambda: layers.RNN([layers.GRUCell(2), layers.LSTMCell(2)]), [SEQUENCE]),
    "GRUCell": (lambda: layers.RNN(layers.GRUCell(2)), [SEQUENCE]),
    "LSTMCell": (lambda: layers.RNN(layers.LSTMCell(2)), [SEQUENCE]),
    "SimpleRNNCell": (lambda: layers.RNN(layers.SimpleRNNCell(2)), [SEQUENCE]),
    "ConvLSTM1D": (lambda: layers.ConvLSTM1D(2, 2), [IMAGE]),
    "ConvLSTM2D": (lambda: layers.ConvLSTM2D(2, 2), [VOLUME]),
    "ConvLSTM3D": (lambda: layers.ConvLSTM3D(2, 2), [floats(2, 2, 2, 2, 1)]),
    "STFTSpectrogram": (lambda: layers.STFTSpectrogram("real", 4, 2, 4), [floats(8, 1)]),
    "Discretization": (lambda: layers.Discretization(num_bins=3), [SEQUENCE]),
    "StringLookup": (layers.StringLookup, [np.array([["cat", "emu", "gnu"]], object)]),
    "IntegerLookup": (layers.IntegerLookup, [np.array([[7, 9, 4]])]),
    "TextVectorization": (layers.TextVectorization, [np.array(["cat emu gnu"], object)]),
    "CategoryEncoding": (lambda: layers.CategoryEncoding(5), [IDS]),
    "HashedCrossing": (lambda: layers.HashedCrossing(2), [(IDS[0], IDS[0])]),
    "Hashing": (lambda: layers.Hashing(2), [IDS]),
    "RandomPosterization": (lambda: layers.RandomPosterization(4), [IMAGE]),
    "RepeatVector": (lambda: layers.RepeatVector(2), [floats(4)]),
    "MelSpectrogram": (lambda: layers.MelSpectrogram(4, 2, num_mel_bins=2), [floats(8)]),
    "TorchModuleWrapper": (lambda: layers.TorchModuleWrapper(torch_module()), [SEQUENCE]),
    "JaxLayer": (jax_layer, [SEQUENCE]),
    "FlaxLayer": (flax_layer, [SEQUENCE]),
}
# The backends to compare these on. All others run only on TensorFlow's, which has strings.
BACKENDS = {"TorchModuleWrapper": "torch", "JaxLayer": "jax", "FlaxLayer": "jax"}
BACKENDS["Conv1D"] = "tensorflow torch jax numpy"
# The first runs a SavedModel, and has no variables but that file's. The others compute nothing.
NOT_COMPARED = {"TFSMLayer", "Layer", "Wrapper", "InputLayer"}


def built_in_classes():
    found = (each for each in vars(layers).values() if inspect.isclass(each))
    return {each.__name__: each for each in found if issubclass(each, keras.Layer)}


def required_parameters(cls):
    parameters = inspect.signature(cls).parameters.values()
    return [
        p.name for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD
    ]


def default_case(name, cls):
    """A new layer that requires an unknown argument fails here, and must be given a case."""
    arguments = {each: ARGUMENTS[each] for each in required_parameters(cls)}
    is_image = "2D" in name or "image_preprocessing" in cls.__module__
    inputs = VOLUME if "3D" in name else IMAGE if is_image else SEQUENCE
    is_merging = "merging" in cls.__module__
    return functools.partial(cls, **arguments), [[inputs] * 2 if is_merging else inputs]


def cases():
    """Yield the name, a function that makes the layer, its inputs, and the steps after building."""
    for name, cls in built_in_classes().items():
        backends = BACKENDS.get(name, "tensorflow").split()
        if name in NOT_COMPARED or keras.backend.backend() not in backends:
            continue
        make, inputs = SPECIAL.get(name) or default_case(name, cls)
        layer = make()
        if not hasattr(layer, "adapt"):
            build(layer, inputs)
            if not layer.variables and cls.save_own_variables is keras.Layer.save_own_variables:
                continue
        yield name, make, inputs, []
        if hasattr(cls, "enable_lora"):
            yield f"{name}-lora", make, inputs, [enable_lora]
        for mode in filter(None, getattr(layer, "variable_serialization_spec", None) or ()):
            if mode in ("gptq", "awq"):  # These take calibration, unless the layer is made so.
                policy = f"{mode}/4/2_from_float32"
                yield f"{name}-{mode}", functools.partial(with_policy, make, policy), inputs, []
                continue
            quantize = operator.methodcaller("quantize", mode)
            yield f"{name}-{mode}", make, inputs, [quantize]
            if hasattr(cls, "enable_lora") and mode in ("int8", "int4"):
                yield f"{name}-{mode}-lora", make, inputs, [quantize, enable_lora]
        if "idf_weights" in inspect.signature(cls).parameters:
            yield f"{name}-tf_idf", functools.partial(cls, output_mode="tf_idf"), inputs, []


def enable_lora(layer):
    layer.enable_lora(1, lora_alpha=3)


def build(layer, inputs):
    if is_image_layer(layer):
        layer.build(inputs[0].shape)
    else:
        layer(*inputs)


def with_policy(make, policy):
    layer = make()
    return type(layer).from_config(layer.get_config() | {"dtype": policy})


class Holder(keras.Model):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer
        self.built = True

    def get_config(self):
        return {}


def model_of(make, inputs, steps, seed):
    """Return a model around the layer, with a state that depends on `seed`, which is 0 or 1."""
    layer = make()
    if isinstance(layer, layers.IntegerLookup):
        layer.adapt(np.array(NUMBERS[seed]).reshape(-1, 1))
    elif isinstance(layer, layers.StringLookup | layers.TextVectorization):
        layer.adapt(np.array(WORDS[seed]).reshape(-1, 1))
    elif hasattr(layer, "adapt"):
        layer.adapt(inputs[0] * (1 + seed))
    # A `.keras` file has the configuration, and so the boundaries, only of a listed layer.
    is_listed = isinstance(layer, layers.Discretization)
    model = keras.Sequential([keras.Input((4, 4)), layer]) if is_listed else Holder(layer)
    build(layer, inputs)
    for step in steps:
        step(layer)
    random = np.random.default_rng(seed)
    for each in layer.variables:
        is_index = "g_idx" in each.name
        values = random.uniform(0.5, 1.5, each.shape) * (1 if "float" in each.dtype else 20)
        each.assign(each if is_index else np.asarray(values).astype(each.dtype))
    if isinstance(layer, layers.TorchModuleWrapper):
        layer.module[1].running_mean.fill_(seed + 1)
    if isinstance(layer, layers.Normalization):
        layer.finalize_state()
    return model


def is_image_layer(layer):
    """These are slow to call, so only their variables are compared."""
    return "image_preprocessing" in type(layer).__module__


def state_of(model, inputs, seeds=False):
    """Return the weights, all else that the layer knows, and what it computes."""
    layer = model.layers[-1]
    state = [each.numpy().copy() for each in (layer.variables if seeds else layer.weights)]
    state += [layer.get_vocabulary()] if hasattr(layer, "get_vocabulary") else []
    if isinstance(layer, layers.TorchModuleWrapper):
        layer.module.eval()
        state += [each.numpy().copy() for each in layer.module.state_dict().values()]
    if not (is_image_layer(layer) or getattr(layer, "stateful", False)):
        more = {"training": False} if isinstance(layer, layers.TorchModuleWrapper) else {}
        state.append(keras.ops.convert_to_numpy(layer(*inputs, **more)))
    return state


# What `adapt` gave these is in no `.weights.h5`. They keep their own, as with `load_weights`.
ADAPTED = ("StringLookup", "IntegerLookup", "TextVectorization", "Discretization")


def compare(name, make, inputs, steps, folder):
    def fresh():
        return model_of(make, inputs, steps, 1)

    saved, peer, ours = model_of(make, inputs, steps, 0), fresh(), fresh()
    with pytest.raises(AssertionError):
        np.testing.assert_equal(state_of(ours, inputs, True), state_of(saved, inputs, True))
    Checkpoint(model=ours).read(Checkpoint(model=saved).write(folder / "ours")).assert_consumed()
    np.testing.assert_equal(state_of(ours, inputs, True), state_of(saved, inputs, True))

    ours = fresh()
    saved.save_weights(weights := folder / "peer.weights.h5")
    peer.load_weights(weights)
    if name.startswith(ADAPTED):
        Checkpoint(ours).read(weights, on_missing="ignore")
        np.testing.assert_equal(state_of(ours, inputs), state_of(peer, inputs))
        ours, peer = fresh(), saved
        saved.save(weights := folder / "peer.keras")
    Checkpoint(ours).read(weights).assert_consumed()
    np.testing.assert_equal(state_of(ours, inputs), state_of(peer, inputs))
