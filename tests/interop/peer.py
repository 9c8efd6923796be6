"""TensorFlow's counterparts of our classes. A missing peer fails here, at import."""

import types

import numpy as np
import tensorflow as tf
import tf_keras
from tensorflow.python.checkpoint import saveable_compat
from tensorflow.python.saved_model import registration
from tensorflow.python.trackable import data_structures
from tensorflow.python.training.saving import saveable_object

import checkpoint
import trackable
from checkpoint.tensor import dtypes


def to_tf(array, dtype=None):
    dtype = tf.as_dtype((dtype or dtypes.from_numpy(array.dtype)).as_datatype_enum)
    if dtype == tf.string:
        return tf.constant(array.reshape(-1).tolist(), tf.string, array.shape)
    proto = tf.make_tensor_proto(0)
    proto.Clear()
    proto.dtype, proto.tensor_content = dtype.as_datatype_enum, array.tobytes()
    proto.tensor_shape.CopyFrom(tf.TensorShape(array.shape).as_proto())
    return tf.io.parse_tensor(proto.SerializeToString(), dtype)


def tf_save(prefix, tensors):
    tf.raw_ops.SaveV2(
        prefix=prefix,
        tensor_names=list(tensors),
        shape_and_slices=[""] * len(tensors),
        tensors=list(tensors.values()),
    )
    return prefix


def tf_restore(prefix, name, dtype, spec=""):
    dtype = tf.as_dtype(dtypes.find_dtype(dtype).as_datatype_enum)
    [value] = tf.raw_ops.RestoreV2(
        prefix=prefix, tensor_names=[name], shape_and_slices=[spec], dtypes=[dtype]
    )
    return value.numpy()


class _SlotsOnly(tf_keras.optimizers.legacy.Optimizer):
    def __init__(self):
        super().__init__("optimizer")


def _register_ours(name, predicate):
    def save(trackables, file_prefix):
        values = {"stack": np.stack([np.asarray(t.part) for t in trackables.values()])}
        return [checkpoint.save_tensors(file_prefix, values)]

    def restore(trackables, merged_prefix):
        stack = checkpoint.load_variable(merged_prefix, "stack")
        for obj, part in zip(trackables.values(), stack, strict=True):
            obj.part = part.tolist()

    checkpoint.register_checkpoint_saver("Test", name, predicate, save, restore)


def _register_theirs(name, predicate):
    def save(trackables, file_prefix):
        parts = [tf.constant(t.part, tf.float64) for t in trackables.values()]
        return [tf_save(file_prefix, {"stack": tf.stack(parts)})]

    def restore(trackables, merged_prefix):
        stack = tf_restore(merged_prefix, "stack", "float64")
        for obj, part in zip(trackables.values(), stack, strict=True):
            obj.part = part.tolist()

    registration.register_checkpoint_saver("Test", name, predicate, save, restore)


OURS = types.SimpleNamespace(
    Checkpoint=checkpoint.Checkpoint,
    Node=trackable.Trackable,
    Bare=trackable.Trackable,
    Optimizer=trackable.Optimizer,
    PythonState=trackable.PythonState,
    SaveableObject=trackable.SaveableObject,
    SaveSpec=trackable.SaveSpec,
    legacy_saveable_name=trackable.legacy_saveable_name,
    untracked=trackable.untracked,
    variable=lambda array, name=None: trackable.Variable(array, name=name),
    tensor=lambda array: array,
    container=lambda value: value,
    register=_register_ours,
)
THEIRS = types.SimpleNamespace(
    Checkpoint=tf.train.Checkpoint,
    Node=tf.__internal__.tracking.AutoTrackable,
    Bare=tf.__internal__.tracking.Trackable,
    Optimizer=_SlotsOnly,
    PythonState=tf.train.experimental.PythonState,
    SaveableObject=saveable_object.SaveableObject,
    SaveSpec=saveable_object.SaveSpec,
    legacy_saveable_name=saveable_compat.legacy_saveable_name,
    untracked=data_structures.NoDependency,
    variable=lambda array, name=None: tf.Variable(to_tf(array), name=name),
    tensor=to_tf,
    container=data_structures.wrap_or_unwrap,
    register=_register_theirs,
)
