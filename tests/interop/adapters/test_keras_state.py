"""A restore gives a Keras layer what Keras's own loading gives it."""

import gc
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers

import checkpoint
from checkpoint import Checkpoint, MismatchError, UnsavableError
from tests.interop.adapters import keras_layers, keras_models
from tests.interop.adapters.keras_layers import Holder, model_of
from tests.interop.adapters.keras_runs import same

X = keras_layers.floats(4)
GOLDEN = Path(__file__).parents[2] / "fixtures" / "golden" / "keras-own-variables-v1"


def test_every_built_in_layer_with_state_restores_as_with_load_weights(tmp_path, subtests, request):
    """None is refused. Quantizing collects garbage, which is slow unless the imports are frozen."""
    gc.freeze()
    request.addfinalizer(gc.unfreeze)
    cases = list(keras_layers.cases())
    names = {name for name, *_ in cases}
    assert {"PReLU", "Dropout", "Conv2D-lora", "Dense-gptq", "Embedding-int4-lora"} <= names
    assert len(names) > 100
    for case in cases:
        with subtests.test(case[0]):
            keras_layers.compare(*case, tmp_path)


@keras.saving.register_keras_serializable("tests")
class Scaled(layers.Dense):
    """It stores a variable, a copy of one, a number, and a file, and it derives an attribute."""

    def __init__(self, units=2, factor=None, **keywords):
        super().__init__(units, **keywords)
        self.factor, self.total, self.label = factor, None, "fresh"
        self.history = np.zeros(2)

    def call(self, x):
        return super().call(x) * (self.factor or 1)

    def save_own_variables(self, store):
        store["w"], store["more/b.ias"] = self.kernel, self.bias.numpy() * 2
        store["factor"] = float(self.factor)  # This fails on a fresh layer.

    def load_own_variables(self, store):
        self._kernel.assign(store["w"])
        self.bias.assign(store["more/b.ias"] / 2)
        self.factor, self.total = float(store["factor"]), store["w"].sum()
        self.history += 1
        if self.factor < 0:
            raise ValueError("the factor is negative")

    def save_assets(self, folder):
        Path(folder, "label.txt").write_text(self.label)

    def load_assets(self, folder):
        self.label = Path(folder, "label.txt").read_text()


def scaled(factor=None, units=2):
    layer = Scaled(units, factor, bias_initializer="normal", name="scaled")
    return keras.Sequential([keras.Input((4,)), layers.Dense(4), layer])


def write(model, kind, folder):
    if kind == "ours":
        return Checkpoint(model).write(folder / "ours")
    (model.save if kind == ".keras" else model.save_weights)(folder / f"peer{kind}")
    return folder / f"peer{kind}"


KINDS = pytest.mark.parametrize("kind", ["ours", ".keras"])


@KINDS
@pytest.mark.parametrize("factor", [None, 2.0])
def test_the_methods_of_a_subclass_run(kind, factor, tmp_path):
    saved, fresh = scaled(5.0), scaled(factor)
    saved.layers[1].label = "trained"
    path, layer = write(saved, kind, tmp_path), fresh.layers[1]
    Checkpoint(fresh).check(path).assert_consumed()
    assert layer.factor == factor
    Checkpoint(fresh).read(path).assert_consumed()
    assert (layer.factor, layer.label) == (5, "trained")
    assert layer.total == saved.layers[1].kernel.numpy().sum()
    np.testing.assert_array_equal(fresh(X), saved(X))


def test_the_store_is_saved_by_its_keys_and_one_that_fails_is_not_saved(tmp_path):
    keys = [key for key, _ in checkpoint.list_variables(write(scaled(5.0), "ours", tmp_path))]
    # Files that users have hold these paths, so they must never change.
    assert [key.partition("/.ATTRIBUTES")[0] for key in keys if key.startswith("layers/1")] == [
        *("layers/1/assets", "layers/1/bias", "layers/1/kernel"),
        *("layers/1/own_variables/factor", "layers/1/own_variables/more.Sb..ias"),
        "layers/1/own_variables/w",
    ]
    with pytest.raises(UnsavableError, match="NoneType"):
        write(scaled(), "ours", tmp_path)


@KINDS
def test_what_is_excluded_is_not_loaded_by_the_method_either(kind, tmp_path):
    saved, fresh = scaled(5.0), scaled(2.0)
    saved.layers[1].label, layer = "trained", fresh.layers[1]
    path, before = write(saved, kind, tmp_path), layer.get_weights()
    Checkpoint(fresh).read(path, exclude="layers/1")
    assert (layer.factor, layer.label) == (2, "fresh")
    np.testing.assert_equal(layer.get_weights(), before)
    Checkpoint(fresh).read(path, exclude="layers/1/kernel")
    assert (layer.factor, layer.label) == (5, "trained")
    np.testing.assert_equal(layer.get_weights(), [before[0], saved.get_weights()[3]])


@KINDS
@pytest.mark.parametrize("failing", ["method", "assets"])
def test_a_failed_restore_leaves_every_layer_as_it_was(kind, failing, tmp_path, monkeypatch):
    def parts(seed, factor):
        holder = Holder(layers.TextVectorization(output_mode="tf_idf"))
        holder._tracker.unlock()
        holder.lora = model_of(keras_layers.dense, [X], [keras_layers.enable_lora], seed)
        holder.z = scaled(factor)
        holder.z.layers[1].label = "trained" if seed else "fresh"
        return holder

    saved, fresh = parts(1, -1.0 if failing == "method" else 5.0), parts(0, 2.0)
    saved.layer.adapt(["a save is never lost"])
    path, before, layer = write(saved, kind, tmp_path), fresh.get_weights(), fresh.z.layers[1]
    lookup, load = dict(vars(fresh.layer._lookup_layer)), layers.StringLookup.load_assets

    def load_and_fail(self, folder):
        load(self, folder)
        raise ValueError("the vocabulary is negative")

    monkeypatch.setattr(layers.StringLookup, "load_assets", load_and_fail)
    with pytest.raises(MismatchError, match=f"{'factor' if failing == 'method' else 'ary'} is neg"):
        Checkpoint(fresh).read(path)
    np.testing.assert_equal(fresh.get_weights(), before)
    assert (layer.factor, layer.total, layer.label, *layer.history) == (2, None, "fresh", 0, 0)
    after = vars(fresh.layer._lookup_layer)
    assert after.keys() == lookup.keys() and all(after[name] is lookup[name] for name in lookup)


def with_lora(seed, units=2, **settings):
    layer = layers.Dense(units)
    model = keras.Sequential([keras.Input((4,)), layer, layers.Dense(2)])
    if settings:
        layer.enable_lora(1, **settings)
    for each in model.weights:
        each.assign(np.random.default_rng(seed).normal(size=each.shape))
    return model


def test_a_lora_layer_that_is_skipped_or_excluded_keeps_its_update(tmp_path):
    path = write(with_lora(0, lora_alpha=2), ".weights.h5", tmp_path)
    skipping = {"on_mismatch": "skip", "on_missing": "ignore"}
    for units, keywords in (3, skipping), (2, {"exclude": "layers/0"}):
        fresh = with_lora(1, units, lora_alpha=2)
        before = fresh.layers[0].get_weights()
        Checkpoint(fresh).read(path, **keywords)
        np.testing.assert_equal(fresh.layers[0].get_weights(), before)
    for call in "check", "read":
        with pytest.raises(MismatchError, match=r"expected float32\[4, 3\]"):
            getattr(Checkpoint(with_lora(1, 3, lora_alpha=2)), call)(path)


def test_our_save_of_a_lora_layer_is_refused_where_its_update_would_count_differently(tmp_path):
    saved = with_lora(0, lora_alpha=2)
    path, plain = write(saved, "ours", tmp_path), with_lora(1)
    with pytest.raises(MismatchError, match=r"lora_alpha=2\.0, but has no LoRA"):
        Checkpoint(plain).read(path)
    with pytest.raises(MismatchError, match=r"lora_alpha=2\.0, but has lora_alpha=4\.0"):
        Checkpoint(with_lora(1, lora_alpha=4)).read(path)
    Checkpoint(plain).read(path, exclude="**/lora_*").assert_consumed()
    np.testing.assert_array_equal(plain.layers[0].kernel, saved.layers[0]._kernel)


@KINDS
@pytest.mark.parametrize("given", [None, ["dog", "cat"]])
def test_a_saved_vocabulary_fills_a_fresh_layer_and_replaces_a_given_one(kind, given, tmp_path):
    saved, fresh = layers.StringLookup(), layers.StringLookup(vocabulary=given)
    saved.adapt(np.array(["cat", "cat", "dog"]))
    Checkpoint(Holder(fresh)).read(write(Holder(saved), kind, tmp_path)).assert_consumed()
    assert fresh.get_vocabulary() == ["[UNK]", "cat", "dog"]
    assert fresh.get_config()["vocabulary"] is None


@KINDS
def test_the_methods_of_a_model_and_of_an_optimizer_run(kind, tmp_path):
    class Counting:
        count = 0

        def save_own_variables(self, store):
            super().save_own_variables(store)
            store["count"] = self.count

        def load_own_variables(self, store):
            super().load_own_variables({key: store[key] for key in store.keys() - {"count"}})
            self.count = int(store["count"])

    def make():
        model = type("Net", (Counting, keras.Sequential), {})([keras.Input((4,)), layers.Dense(2)])
        model.compile(
            type("Adam", (Counting, keras.optimizers.Adam), {})(), "mse", run_eagerly=True
        )
        return model

    saved, fresh = make(), make()
    saved.train_on_batch(X, X[:, :2])
    saved.count, saved.optimizer.count = 3, 4
    Checkpoint(fresh).read(write(saved, kind, tmp_path)).assert_consumed()
    assert (fresh.count, fresh.optimizer.count) == (3, 4)
    same(saved.weights + saved.optimizer.variables, fresh.weights + fresh.optimizer.variables)


def test_layers_in_a_dict_come_right_from_keras_2_unless_the_file_does_not_say_so(tmp_path):
    import tf_keras

    old, new = (keras_models.subclassed(each, with_a_dict=True) for each in (tf_keras, keras))
    old.save_weights(path := str(tmp_path / "old.weights.h5"))
    with pytest.raises(MismatchError, match="does not say which wrote it"):
        Checkpoint(new).read(path)
    old.save(path := str(tmp_path / "old.keras"))
    Checkpoint(new).read(path).assert_consumed()
    inputs = keras_models.INPUTS[0].astype("f4")
    np.testing.assert_allclose(new(inputs), old(inputs), rtol=1e-6)


@pytest.mark.parametrize("mode", ["int", "tf_idf"])
def test_our_save_keeps_a_token_that_has_a_line_break(mode, tmp_path):
    saved, fresh = (layers.StringLookup(output_mode=mode) for _ in range(2))
    words = np.array([["a\u2028b", "a\u2028b", "c\nd", "e"]])
    saved.adapt(words)
    Checkpoint(fresh).read(write(saved, "ours", tmp_path)).assert_consumed()
    assert fresh.get_vocabulary() == saved.get_vocabulary()
    np.testing.assert_array_equal(fresh(words), saved(words))


def test_the_golden_file_of_a_store_and_of_tokens_opens():
    fresh, words = scaled(), layers.StringLookup()
    Checkpoint(model=fresh, words=words).read(GOLDEN).assert_consumed()
    assert [each.mean() for each in fresh.get_weights()] == [0, 1, 2, 3]
    layer = fresh.layers[1]
    assert (layer.factor, layer.total, layer.label) == (5, 16, "trained")
    assert words.get_vocabulary() == ["[UNK]", "a\nb", "c"]


def test_trainable_only_leaves_out_the_copy_of_a_frozen_variable(tmp_path):
    saved, fresh = scaled(5.0), scaled(2.0)
    fresh.set_weights(saved.get_weights())
    saved.layers[1].kernel.trainable = False
    options = checkpoint.CheckpointOptions(trainable_only=True)
    path = Checkpoint(saved).write(tmp_path / "ours", options=options)
    assert not [key for key, _ in checkpoint.list_variables(path) if "own_variables/w" in key]
    Checkpoint(fresh).read(path).assert_consumed()
    np.testing.assert_array_equal(fresh(X), saved(X))


@pytest.mark.parametrize("cls", [layers.StringLookup, layers.TextVectorization])
@pytest.mark.parametrize("mode", ["int", "tf_idf"])
def test_a_vocabulary_in_the_configuration_of_a_file_restores(cls, mode, tmp_path):
    def make(words, weights):
        layer = cls(
            vocabulary=words, output_mode=mode, idf_weights=weights * (mode != "int") or None
        )
        return keras.Sequential([keras.Input((1,), dtype="string"), layer])

    path = write(make(["cat", "dog"], [1.0, 2.0]), ".keras", tmp_path)
    fresh, x = make(["dog", "cat"], [3.0, 5.0]), keras.ops.convert_to_tensor([["cat"]], "string")
    Checkpoint(fresh).read(path).assert_consumed()
    np.testing.assert_array_equal(fresh(x), keras.models.load_model(path)(x))


def test_a_file_without_a_store_lacks_only_the_entries_that_are_no_variables(tmp_path):
    import tensorflow as tf

    plain = keras.Sequential([keras.Input((4,)), layers.Dense(4), layers.Dense(2)])
    for path in write(plain, "ours", tmp_path), tf.train.Checkpoint(plain).write(f"{tmp_path}/tf"):
        fresh = scaled(2.0)
        missing = Checkpoint(fresh).read(path, on_missing="ignore").missing
        assert sorted(each.removeprefix("layers/1/") for each in missing) == [
            *("assets", "own_variables/factor", "own_variables/more/b.ias")
        ]
        same(fresh.weights, plain.weights)


@pytest.mark.parametrize("kind", ["Adam", "Adagrad"])
def test_going_back_to_before_the_first_step_clears_the_slots(kind, prefix):
    model = keras.Sequential([keras.Input((2,)), layers.Dense(2)])
    root = Checkpoint(model=model, opt=getattr(keras.optimizers, kind)())
    root.write(prefix)
    root.opt.apply([np.ones(each.shape, "f4") for each in model.weights], model.weights)
    root.read(prefix).assert_consumed()
    (fresh := getattr(keras.optimizers, kind)()).build(model.weights)
    np.testing.assert_equal(*([v.numpy() for v in opt.variables] for opt in (root.opt, fresh)))
