"""The names of `tf.train`, each beside the installed TensorFlow's."""

import inspect
import os
import re

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import checkpoint
import trackable
from tests.docs import ROOT
from tests.interop.peer import OURS, THEIRS, tf_keras

V1 = tf.compat.v1.train
ABOUT_CHECKPOINTS = re.compile(
    "checkpoint|shard|trackable|pythonstate|saver$|saverdef|warm|vocab|meta_graph|_variables?$",
    re.I,
)


def arguments(function):
    parameters = inspect.signature(function).parameters.values()
    return [p.name for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]


def test_each_name_and_argument_is_here_or_in_the_docs(prefix):
    pairs = [
        (getattr(theirs, name), getattr(ours, name, None), name)
        for theirs, ours in [
            (tf.train, checkpoint),
            (V1, checkpoint),
            (tf.train.experimental, checkpoint.experimental),
        ]
        for name in dir(theirs)
        if ABOUT_CHECKPOINTS.search(name)
    ]
    path = checkpoint.Checkpoint(v=trackable.Variable(1)).write(prefix)
    statuses = (peer.Checkpoint().read(path).expect_partial() for peer in (THEIRS, OURS))
    readers = tf.train.load_checkpoint(path), checkpoint.load_checkpoint(path)
    pairs += [(*map(type, statuses), "status"), (*map(type, readers), "reader")]
    assert len(pairs) > 30
    absent = set()
    for theirs, ours, name in pairs:
        if ours is None:
            absent.add(name)
        elif inspect.isclass(theirs):
            members = [each for each in dir(theirs) if each[0] != "_" and each[0].islower()]
            pairs += [(getattr(theirs, m), getattr(ours, m, None), m) for m in members]
        if ours is not None and inspect.isfunction(getattr(theirs, "__init__", None)):
            theirs, ours = theirs.__init__, ours.__init__
        is_only_given = name in ("status", "reader", "ShardableTensor")  # Users never make one.
        if ours is not None and inspect.isfunction(theirs) and not is_only_given:
            absent |= set(arguments(theirs)) - set(arguments(ours)) - {"self"}
    listed = (ROOT / "docs" / "tensorflow.md").read_text().partition("## Absent")[2]
    assert " ".join(name for name in sorted(absent) if f"`{name}`" not in listed) == ""


PATHS = ["a", "b", "inner/a", "inner/b", "inner/deep/a"]
ACTIONS = st.one_of(
    st.tuples(st.just("restore"), st.integers(0, 2)),
    st.tuples(st.sampled_from(["add", "assign"]), st.sampled_from(PATHS)),
)


def holder_of(peer, root, path):
    for name in path.split("/")[:-1]:
        if not hasattr(root, name):
            setattr(root, name, peer.Node())
        root = getattr(root, name)
    return root, path.rpartition("/")[2]


def after(peer, files, actions):
    root, variables = peer.Node(), {}
    root.always = peer.variable(np.float32(0))
    saver = peer.Checkpoint(root=root)
    for number, (action, target) in enumerate(actions):
        if action == "restore":
            more = {"on_missing": "ignore"} if peer is OURS else {}
            saver.read(files[target], **more).expect_partial()
        elif target not in variables:
            variables[target] = peer.variable(np.float32(-1))
            setattr(*holder_of(peer, root, target), variables[target])
        elif action == "assign":
            variables[target].assign(np.float32(100 + number))
    return {path: float(variable.numpy()) for path, variable in variables.items()}


@settings(max_examples=150)
@given(
    st.lists(st.sets(st.sampled_from(PATHS)), min_size=3, max_size=3),
    st.lists(ACTIONS, max_size=12),
)
def test_overlapping_and_deferred_restores_end_as_in_tensorflow(
    tmp_path_factory, contents, actions
):
    folder, files = tmp_path_factory.mktemp("restores"), []
    for number, paths in enumerate(contents):
        root = THEIRS.Node()
        for path in ["always", *sorted(paths)]:
            setattr(*holder_of(THEIRS, root, path), tf.Variable(float(number)))
        files.append(tf.train.Checkpoint(root=root).write(str(folder / str(number))))
    assert after(OURS, files, actions) == after(THEIRS, files, actions)


def model_of(peer, extra):
    model = peer.Node()
    model.inner = peer.Node()
    model.inner.w = peer.variable(np.arange(6, dtype="f4"))
    setattr(model, extra, peer.variable(np.float32(2)))
    return model


def test_the_views_give_tensorflows_nodes(prefix):
    path = tf.train.Checkpoint(root=model_of(THEIRS, "saved")).write(prefix)
    results = []
    for peer, train in (OURS, checkpoint), (THEIRS, tf.train):
        view, live = train.CheckpointView(path), model_of(peer, "live")
        matched, only_saved, only_live = view.diff(live)
        assert matched[0] is live and [id(each) for each in only_live] == [id(live.live)]
        objects = train.TrackableView(live).descendants()
        places = {
            node: [id(x) for x in objects].index(id(o)) for node, o in view.match(live).items()
        }
        children = list(train.TrackableView.children(live))
        results.append((view.descendants(), view.children(0), only_saved, places, children))
    assert results[0] == results[1]


class OneFileEach(checkpoint.ShardingCallback):
    def __call__(self, tensors):
        return [{each.checkpoint_key: {each.slice_spec: each.tensor}} for each in tensors]


@pytest.mark.parametrize("policy", [OneFileEach(), checkpoint.MaxShardSizePolicy(16)])
def test_tensorflow_reads_what_a_sharding_callback_arranged(policy, prefix, tmp_path):
    calls = []
    options = checkpoint.CheckpointOptions(
        experimental_io_device="/job:localhost",
        experimental_sharding_callback=policy,
        experimental_write_callbacks=[calls.append, lambda: calls.append("bare")],
    )
    checkpoint.Checkpoint(root=model_of(OURS, "x")).write(prefix, options=options)
    assert calls == [prefix, "bare"] and len(list(tmp_path.glob("*.data-*"))) >= 3
    fresh = model_of(THEIRS, "x")
    fresh.inner.w.assign(tf.zeros(6))
    tf.train.Checkpoint(root=fresh).read(prefix).assert_consumed()
    assert fresh.inner.w.numpy().tolist() == list(range(6))


def test_a_sharding_callback_that_loses_a_tensor_writes_nothing(prefix, tmp_path):
    options = checkpoint.CheckpointOptions(
        experimental_sharding_callback=lambda t: OneFileEach()(t[1:])
    )
    with pytest.raises(ValueError, match="left out the tensor"):
        checkpoint.Checkpoint(root=model_of(OURS, "x")).write(prefix, options=options)
    assert not os.listdir(tmp_path)


def test_skipping_slots_saves_and_restores_as_in_tensorflow(tmp_path):
    results = []
    for peer, train in (OURS, checkpoint), (THEIRS, tf.train):
        options = train.CheckpointOptions(experimental_skip_slot_variables=True)
        weight, optimizer = peer.variable(np.float32(1)), peer.Optimizer()
        slot = optimizer.add_slot(weight, "m")
        saver = peer.Checkpoint(w=weight, opt=optimizer)
        whole = saver.write(str(tmp_path / f"whole{len(results)}"))
        skipped = saver.write(str(tmp_path / f"skipped{len(results)}"), options=options)
        weight.assign(5.0)
        slot.assign(5.0)
        saver.read(whole, options=options).expect_partial()
        results.append((checkpoint.list_variables(skipped), weight.numpy(), slot.numpy()))
    assert results[0] == results[1]


def test_the_state_helpers_and_readers_agree_with_tensorflows(tmp_path):
    folder = str(tmp_path)
    variables = {"w": trackable.Variable([1.0, 2.0]), "n": trackable.Variable(3)}
    maker = checkpoint.CheckpointMaker(variables)
    paths = [maker.save(f"{folder}/m", global_step=step) for step in (1, 2)]
    assert paths[1] == f"{folder}/m-2"
    for where in folder, "relative":
        given = where, f"{where}/m-2", [f"{where}/m-1"]
        ours, theirs = (t.generate_checkpoint_state_proto(*given) for t in (checkpoint, V1))
        assert ours.SerializeToString() == theirs.SerializeToString()
    checkpoint.update_checkpoint_state(folder, paths[1], paths)
    assert list(tf.train.get_checkpoint_state(folder).all_model_checkpoint_paths) == paths
    assert checkpoint.get_checkpoint_mtimes(paths) == pytest.approx(
        V1.get_checkpoint_mtimes(paths), abs=1
    )
    ours, theirs = (t.NewCheckpointReader(paths[0]) for t in (checkpoint, V1))
    assert sorted(ours.debug_string().splitlines()) == sorted(theirs.debug_string().splitlines())
    assert ours.has_tensor(b"w") and ours.get_tensor(b"n") == 3
    first, second = trackable.Variable([0.0, 0.0]), trackable.Variable(0, name="count")
    checkpoint.init_from_checkpoint(folder, {"w": first})
    checkpoint.warm_start(folder, [second], var_name_to_prev_var_name={"count": "n"})
    assert first.numpy().tolist() == [1, 2] and second.numpy() == 3
    checkpoint.remove_checkpoint(paths[0])
    for train in checkpoint, V1:
        assert list(map(train.checkpoint_exists, paths)) == [False, True]


def test_a_module_lists_its_variables_in_tensorflows_order():
    def names(module_class, variable):
        root, child = module_class(), module_class()
        child.z, child.a = variable(0.0, name="z"), variable(0.0, False, name="a")
        root.parts = {"y": [child], "x": variable(initial_value=lambda: 0.0, name="x")}
        root.b = variable(0.0, name="b", shape=())
        assert root.b.shape.as_list() == [] and root.b.read_value() == 0
        lists = root.variables, root.trainable_variables
        return [[each.name.removesuffix(":0") for each in found] for found in lists]

    assert names(trackable.Module, trackable.Variable) == names(tf.Module, tf.Variable)


def test_the_position_of_a_tf_data_iterator_is_refused_with_the_reason(prefix):
    theirs = iter(tf.data.Dataset.range(5))
    next(theirs)
    ours = iter(checkpoint.data.Dataset.range(5))
    with pytest.raises(checkpoint.CheckpointError, match=r"tf\.data"):
        checkpoint.Checkpoint(it=ours).read(tf.train.Checkpoint(it=theirs).write(prefix))


def test_tensorflows_own_state_is_an_error_and_not_left_out(prefix):
    for state in (
        tf.Variable(1.0),
        tf.Module(),
        [tf_keras.layers.Dense(1)],
        tf_keras.optimizers.SGD(),
    ):
        holder = trackable.Trackable()
        holder.step, holder.state = trackable.Variable(0), state
        with pytest.raises(checkpoint.UnsavableError, match=r"state.*cannot be saved"):
            checkpoint.Checkpoint(holder=holder).write(prefix)
        holder.state = trackable.untracked(state)
        checkpoint.Checkpoint(holder=holder).write(prefix)
