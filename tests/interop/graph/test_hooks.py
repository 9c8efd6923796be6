"""Objects that save themselves: the same class on each side gives the same files."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.checkpoint import saveable_compat

import checkpoint
from tests.helpers import ROOT, files, python
from tests.interop.peer import OURS, THEIRS
from trackable import Trackable, legacy_saveable_name


def floats(*values):
    return np.array(values, np.float32)


def python_state(side, n):
    class Text(side.PythonState):
        state = f"héllo {n}".encode()

        def serialize(self):
            return self.state.decode()

        def deserialize(self, string_value):
            self.state = string_value

    return Text()


def new_hooks(side, n):
    class Pair(side.Bare):
        state = (n, n + 1)

        def _serialize_to_tensors(self):
            device = tf.constant(0).device
            lazy = side.SaveSpec(
                lambda: side.tensor(floats(self.state[1])), "", "", tf.float32, device
            )
            return {"z": side.tensor(floats(self.state[0])), "a": lazy}

        def _restore_from_tensors(self, restored):
            self.state = (float(restored["z"][0]), float(restored["a"][0]))

    return Pair()


def legacy_name(side, n):
    @side.legacy_saveable_name("leg")
    class Migrated(side.Bare):
        state = (n, n + 1)

        def _serialize_to_tensors(self):
            return {
                "-k": side.tensor(floats(self.state[0])),
                "-v": side.tensor(floats(self.state[1])),
            }

        def _restore_from_tensors(self, restored):
            self.state = (float(restored["-k"][0]), float(restored["-v"][0]))

    return Migrated()


def saveable(side, n, specs=(("", "-k"), ("", "-v")), attribute="leg"):
    class Saveable(side.SaveableObject):
        def __init__(self, owner, name):
            made = [
                side.SaveSpec(side.tensor(floats(value)), spec, name + suffix)
                for value, (spec, suffix) in zip(owner.state, specs, strict=True)
            ]
            super().__init__(owner, made, name)

        def restore(self, restored_tensors, restored_shapes):
            self.op.state = tuple(float(each[0]) for each in restored_tensors)

    class Old(side.Bare):
        state = (n, n + 1)

        def _gather_saveables_for_checkpoint(self):
            return {attribute: lambda name: Saveable(self, name)}

    return Old()


def sliced_saveable(side, n):
    return saveable(side, n, (("2 1,1", ""), ("2 0,1", "")))


def graph(side, make, n):
    first, second = make(side, n), make(side, n + 10)
    variable = side.variable(floats(n))
    root = side.Checkpoint(**{"a.b": first, "v": variable, "w": second})
    return root, lambda: (first.state, second.state, variable.numpy().tolist())


@pytest.mark.parametrize("make", [python_state, new_hooks, legacy_name, saveable, sliced_saveable])
def test_same_files_and_both_directions(make, tmp_path):
    written = {}
    for name, side in ("ours", OURS), ("theirs", THEIRS):
        root, saved = graph(side, make, 1.0)
        written[name] = root.write(str(tmp_path / name))
    assert files(written["ours"]) == files(written["theirs"])
    for side, name in (OURS, "theirs"), (THEIRS, "ours"):
        root, state = graph(side, make, 5.0)
        assert state() != saved()
        root.read(written[name]).assert_consumed()
        assert state() == saved()


@pytest.mark.parametrize("forced", [False, True])
@pytest.mark.parametrize("reader", [legacy_name, saveable])
def test_old_and_migrated_classes_read_both_forms(reader, forced, prefix):
    saveable_compat.force_checkpoint_conversion(forced)
    try:
        root, saved = graph(THEIRS, legacy_name, 1.0)
        root.write(prefix)
    finally:
        saveable_compat.force_checkpoint_conversion(False)
    root, state = graph(OURS, reader, 5.0)
    root.read(prefix).assert_consumed()
    assert state() == saved()


def test_registered_savers_cross(tmp_path):
    class Marked:
        pass

    def stacked(side, n):
        class Part(side.Bare, Marked):
            pass

        parts = [Part(), Part()]
        parts[0].part, parts[1].part = (n, n + 1), (n + 2, n + 3)
        return side.Checkpoint(parts=parts, v=side.variable(floats(n))), parts

    written = {}
    for name, side in ("ours", OURS), ("theirs", THEIRS):
        side.register("Stack", lambda obj: isinstance(obj, Marked))
        written[name] = stacked(side, 1.0)[0].write(str(tmp_path / name))
    assert len(files(written["ours"])) == 3
    assert files(written["ours"]) == files(written["theirs"])
    for side, name in (OURS, "theirs"), (THEIRS, "ours"):
        root, parts = stacked(side, 9.0)
        root.read(written[name]).assert_consumed()
        assert [part.part for part in parts] == [[1, 2], [3, 4]]


def test_a_real_lookup_table_crosses(prefix):
    @legacy_saveable_name("table")
    class Table(Trackable):
        items = ()

        def _serialize_to_tensors(self):
            return {
                "-keys": np.array([key for key, _ in self.items], object),
                "-values": np.array([value for _, value in self.items], np.int64),
            }

        def _restore_from_tensors(self, restored):
            self.items = sorted(zip(restored["-keys"], restored["-values"].tolist(), strict=True))

    theirs = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1)
    theirs.insert(["a", "b"], np.array([1, 2]))
    ours = Table()
    checkpoint.Checkpoint(t=ours).read(
        tf.train.Checkpoint(t=theirs).write(prefix)
    ).assert_consumed()
    assert ours.items == [(b"a", 1), (b"b", 2)]
    ours.items = ((b"c", 3),)
    tf.train.Checkpoint(t=theirs).read(
        checkpoint.Checkpoint(t=ours).write(prefix)
    ).assert_consumed()
    assert theirs.lookup(["a", "c"]).numpy().tolist() == [-1, 3]


def test_plain_scalars_are_variables_to_tensorflow(prefix):
    step, note = tf.Variable(0, dtype=tf.int64), tf.Variable("")
    checkpoint.Checkpoint(step=7, note="é").write(prefix)
    tf.train.Checkpoint(step=step, note=note).read(prefix).assert_consumed()
    assert (step.numpy(), note.numpy()) == (7, "é".encode())


@pytest.mark.parametrize(
    "order",
    ["tensorflow as tf, checkpoint.api.checkpoint", "checkpoint.api.checkpoint, tensorflow as tf"],
)
def test_one_process_with_tensorflow_in_either_order(order, prefix):
    program = f"""
import {order}
from trackable import Variable
checkpoint.Checkpoint(v=Variable(4.0)).write({prefix!r})
v = tf.Variable(0.0)
tf.train.Checkpoint(v=v).read({prefix!r}).assert_consumed()
print(v.numpy(), len(checkpoint.object_metadata({prefix!r}).nodes))
"""
    assert python("-c", program, cwd=ROOT).stdout == "4.0 2\n"
