"""Keras 3's variables, layers and optimizers. Importing this registers their adapters."""

import keras

from checkpoint.adapters.keras import members, objects, variables
from checkpoint.protocol.registry import register_builtin

if int(keras.__version__.partition(".")[0]) >= 3:
    register_builtin(keras.Variable, variables.adapter_for_backend())
    register_builtin(keras.random.SeedGenerator, members.SeedGeneratorAdapter())
    register_builtin(keras.metrics.Metric, objects.LayerAdapter())
    register_builtin(keras.layers.Layer, objects.LayerAdapter())
    register_builtin(keras.optimizers.Optimizer, objects.KerasOptimizerAdapter())
