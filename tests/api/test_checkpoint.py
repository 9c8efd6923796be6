import collections
import os

import numpy as np
import pytest

import checkpoint
from checkpoint import (
    Checkpoint,
    CheckpointError,
    CheckpointOptions,
    CheckpointWarning,
    CorruptCheckpointError,
    MismatchError,
)
from tests.graph.test_serialization import Text
from tests.helpers import (
    FIXTURES,
    NUMERIC,
    VALUE,
    Node,
    adam_for,
    bits,
    damage,
    dense,
    files,
    random_array,
)
from trackable import Optimizer, Trackable, Variable


def test_we_write_the_bytes_that_tensorflow_wrote(prefix):
    layer = dense(1.5)
    Checkpoint(
        model=Node(layers=[layer], note=Variable("é")), opt=adam_for(layer.kernel, fill=2)
    ).write(prefix)
    assert files(prefix) == files(FIXTURES / "tensorflow" / "objects")


def test_we_restore_what_tensorflow_wrote():
    model, opt = Node(layers=[dense(0)], note=Variable("")), Optimizer()
    Checkpoint(model=model, opt=opt).read(FIXTURES / "tensorflow" / "objects").assert_consumed()
    assert (model.layers[0].bias.numpy().tolist(), model.note.numpy()) == ([-1.5] * 2, "é".encode())
    assert opt.get_slot(model.layers[0].kernel, "v").numpy().tolist() == [[20, 20]] * 3


LAYOUTS = {
    "c": lambda a: a.copy(),
    "fortran": np.asfortranarray,
    "reversed": lambda a: a[::-1].copy()[::-1],
    "strided": lambda a: np.repeat(a, 2, axis=1)[:, ::2],
    "big-endian": lambda a: (
        a.byteswap().view(a.dtype.newbyteorder()) if a.dtype.isbuiltin == 1 else a.copy()
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("shape", [(3, 5), (300, 251)])
def test_any_memory_layout_of_every_dtype(layout, shape, tmp_path):
    rng = np.random.default_rng(0)
    arrays = {d.name: random_array(rng, d, shape) for d in NUMERIC}
    plain = Checkpoint(**arrays).write(tmp_path / "plain")
    odd = Checkpoint(**{name: layout(a) for name, a in arrays.items()}).write(tmp_path / "odd")
    assert files(odd) == files(plain)
    targets = {name: layout(np.zeros_like(a)) for name, a in arrays.items()}
    Checkpoint(**targets).read(plain).assert_consumed()
    assert all(bits(targets[name]) == bits(layout(arrays[name])) for name in arrays)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("order", "CF")
def test_a_tensor_of_many_pieces(threads, order, prefix):
    array = np.random.default_rng(0).random((2501, 1001)).copy(order)
    calls, target = [], np.zeros_like(array)
    options = CheckpointOptions(threads=threads, progress=lambda *both: calls.append(both))
    Checkpoint(a=array).write(prefix, options)
    assert calls == sorted(calls) and calls[-1][0] == calls[-1][1] >= array.nbytes
    Checkpoint(a=target).read(prefix, options)
    assert np.array_equal(target, array)


def test_bare_arrays_are_restored_in_place_unless_read_only(prefix):
    Checkpoint(m=Node(a=np.ones(2), b=(np.full(2, 2.0),), names=np.array(["é", "bc"]))).write(
        prefix
    )
    a = np.zeros(2)
    model = Node(a=a, b=(np.broadcast_to(0.0, 2),), names=np.array(["xx", "yy"]))
    Checkpoint(m=model).read(prefix).assert_consumed()
    assert model.a is a
    assert (a.tolist(), model.b[0].tolist(), model.names.tolist()) == ([1, 1], [2, 2], ["é", "bc"])
    with pytest.raises(MismatchError, match="m/names .*do not fit"):
        Checkpoint(m=Node(names=np.array(["x", "y"]))).read(prefix)


def test_save_counts_and_records(tmp_path):
    root = Checkpoint(v=Variable(1))
    assert [root.save(tmp_path / "c") for _ in range(2)] == [
        str(tmp_path / "c-1"),
        str(tmp_path / "c-2"),
    ]
    assert checkpoint.latest_checkpoint(tmp_path) == str(tmp_path / "c-2")
    fresh = Checkpoint(v=Variable(0))
    fresh.restore(tmp_path).assert_consumed()
    assert fresh.save(tmp_path / "c") == str(tmp_path / "c-3")
    reading = Checkpoint(v=Variable(0))
    status = reading.read(tmp_path)
    assert status.unused == ["save_counter"]
    assert reading.save_counter == 3 and status.unused == []


def test_a_failed_save_does_not_count(tmp_path):
    (tmp_path / "file").touch()
    root = Checkpoint(v=Variable(1))
    with pytest.raises(checkpoint.StorageError, match="file is not a folder"):
        root.save(tmp_path / "file" / "c")
    assert root.save_counter == 0


def test_restoring_none_does_nothing():
    status = Checkpoint(v=Variable(1)).restore(None)
    assert (status.restored, status.missing) == ([], ["v", "save_counter"])
    with pytest.raises(AssertionError, match="no checkpoint was given"):
        status.assert_nontrivial_match()


def test_root(tmp_path):
    path = Checkpoint(dense(2), step=Variable(5), epoch=3).save(tmp_path / "c")
    assert ("kernel" + VALUE, [3, 2]) in checkpoint.list_variables(path)
    root = Checkpoint(dense(0), step=Variable(0), epoch=0)
    status = root.restore(path).assert_consumed()
    assert sorted(status.restored) == ["bias", "epoch", "kernel", "save_counter", "step"]
    assert (root.root.kernel[0, 0], root.step, root.epoch, root.save_counter) == (2, 5, 3, 1)
    with pytest.raises(CheckpointError, match="already has another child named 'bias'"):
        Checkpoint(dense(0), bias=Variable(0))


def test_status_lists_and_assertions(prefix):
    Checkpoint(a=dense(1), old=Variable(1)).write(prefix)
    with pytest.warns(CheckpointWarning, match="no value for new") as caught:
        status = Checkpoint(a=dense(0), new=Variable(0)).read(prefix)
    assert len(caught) == 1 and caught[0].filename == __file__
    assert (status.restored, status.missing, status.unused) == (
        ["a/kernel", "a/bias"],
        ["new"],
        ["old"],
    )
    assert status.expect_partial().assert_nontrivial_match() is status
    with pytest.raises(AssertionError, match="not restored from .*: new$"):
        status.assert_existing_objects_matched()
    with pytest.raises(AssertionError, match="nothing has taken these from .*: old$"):
        Checkpoint(a=dense(0)).read(prefix).assert_existing_objects_matched().assert_consumed()


def test_one_error_lists_every_conflict_and_nothing_changes(prefix):
    layer = dense(1)
    Checkpoint(a=layer, b=dense(1), c=dense(1), n=1, opt=adam_for(layer.bias), t=Text("")).write(
        prefix
    )
    root = Checkpoint(
        a=dense(0), b=dense(0, n=4), c=Variable(0), n=0, opt=Optimizer(), t=Variable("")
    )
    root.b.bias = Variable(np.zeros(2))
    with pytest.raises(MismatchError) as error:
        root.restore(prefix)
    assert str(error.value).splitlines() == [
        f"{prefix} does not fit, so nothing was restored:",
        "  c: expected a value, found an object with children",
        "  t: expected a variable, found a PythonState string",
        "  b/kernel: expected float32[4, 2], found float32[3, 2]",
        "  b/bias: expected float64[2], found float32[2]",
    ]
    assert (root.a.kernel.sum(), root.n, root.opt.get_slot_names()) == (0, 0, [])


@pytest.mark.parametrize("size", [3, 100_000])
def test_damage_is_found_before_anything_changes(size, prefix):
    Checkpoint(a=dense(1), t=Text("saved"), z=np.ones(size)).write(prefix)
    damage(prefix, "z" + VALUE)
    root = Checkpoint(a=dense(0), t=Text("live"), z=np.zeros(size))
    with pytest.raises(
        CorruptCheckpointError, match=r"ckpt.data-00000-of-00001: tensor 'z/.*checksum"
    ):
        root.read(prefix)
    assert (root.a.kernel.sum(), root.t.text, root.z.sum()) == (0, "live", 0)
    with pytest.raises(CorruptCheckpointError, match="checksum.*overwritten"):
        root.read(prefix, CheckpointOptions(verify_first=False))


class Buffer(Trackable):
    def __init__(self, items, limit=9):
        self.items, self.limit = items, limit

    def _serialize_to_tensors(self):
        return {"a.b/c": np.array(self.items, np.int64)}

    def _restore_from_tensors(self, restored):
        self.items = restored["a.b/c"].tolist()
        if len(self.items) > self.limit:
            raise ValueError("too many")


def test_hooks_may_change_size_and_a_failing_one_undoes_the_rest(prefix):
    Checkpoint(a=Text("saved"), b=Buffer([1, 2, 3]), history=[1], v=Variable(1)).write(prefix)
    root = Checkpoint(a=Text("live"), b=Buffer([9], limit=2), history=[5], v=Variable(0))
    with pytest.raises(
        MismatchError, match="b did not accept its saved value: ValueError: too many"
    ):
        root.read(prefix)
    assert (root.a.text, root.b.items, root.history, root.v) == ("live", [9], [5], 0)
    root.b.limit = 3
    root.read(prefix).assert_consumed()
    assert (root.a.text, root.b.items, root.history, root.v) == ("saved", [1, 2, 3], [1], 1)


def test_a_saver_that_is_not_registered_is_named(prefix):
    from checkpoint.graph.live.registered_savers import SAVERS

    def save(trackables, file_prefix):
        return checkpoint.save_tensors(file_prefix, {"n": len(trackables)})

    checkpoint.register_checkpoint_saver("Test", "count", lambda o: type(o) is Node, save, print)
    Checkpoint(a=Node()).write(prefix)
    assert sorted(os.listdir(os.path.dirname(prefix))) == [
        "ckpt.data-00000-of-00002", "ckpt.data-00001-of-00002", "ckpt.index",
    ]  # fmt: skip
    SAVERS.clear()
    with pytest.raises(MismatchError, match="a: it was saved by the saver 'Test.count'"):
        Checkpoint(a=Node()).read(prefix)


@pytest.mark.parametrize(
    "live", [{"net": dense(0)}, {"net": Node()}, {"model": Node(other=Variable(0))}]
)
def test_a_restore_that_matches_nothing_raises(live, tmp_path):
    path = Checkpoint(model=dense(1)).save(tmp_path / "c")
    root = Checkpoint(**live)
    with pytest.raises(MismatchError, match="nothing in .* matches"):
        root.restore(path)
    assert len(root.object_graph().nodes[0].children) == 1


def test_one_saved_value_fills_every_live_variable(prefix):
    tied = Variable(3)
    Checkpoint(a=tied, b=tied).write(prefix)
    root = Checkpoint(a=Variable(0), b=Variable(0))
    root.read(prefix).assert_consumed()
    assert (root.a, root.b) == (3, 3)


def test_two_saved_values_for_one_live_variable_warn(prefix):
    Checkpoint(a=Variable(1), b=Variable(2)).write(prefix)
    tied = Variable(0)
    with pytest.warns(CheckpointWarning, match="separate values.*a and b"):
        assert Checkpoint(a=tied, b=tied).read(prefix).unused == ["b"]
    assert tied == 1


def test_a_chain_5000_deep(prefix):
    def chain(n):
        node = last = Node(v=Variable(n))
        for i in range(5000):
            node = Node(n=node) if i % 3 else [(node,)]
        return Checkpoint(head=node), last

    chain(7)[0].write(prefix)
    root, last = chain(0)
    root.read(prefix).assert_consumed()
    assert last.v == 7


def test_a_list_of_100000_variables(prefix):
    Checkpoint(all=[Variable(i) for i in np.arange(100_000)]).write(prefix)
    root = Checkpoint(all=[Variable(np.int64(0)) for _ in range(100_000)])
    root.read(prefix).assert_consumed()
    assert list(map(int, root.all)) == list(range(100_000))


def test_a_subclass_treats_its_own_attributes_as_configuration(prefix):
    class Net(Checkpoint):
        def __init__(self, n):
            super().__init__(epoch=n)
            self.units, self.activation, self.w = n, np.tanh, Variable(n)

    Net(1).write(prefix)
    net = Net(2)
    net.read(prefix).assert_consumed()
    assert (net.epoch, net.units, net.w) == (1, 2, 1)


def test_namedtuples_keep_their_type(prefix):
    State = collections.namedtuple("State", "step weights")
    Checkpoint(state=State(4, {"w": np.ones(1)})).write(prefix)
    root = Checkpoint(state=State(0, {"w": np.zeros(1)}))
    root.read(prefix).assert_consumed()
    assert type(root.state) is State and root.state == (4, {"w": [1]})


def test_a_missing_checkpoint_suggests_near_ones(tmp_path):
    Checkpoint().save(tmp_path / "ckpt")
    with pytest.raises(FileNotFoundError, match="no checkpoint at .*ckpt. Did you mean 'ckpt-1'"):
        Checkpoint().read(tmp_path / "ckpt")
    assert checkpoint.latest_checkpoint(tmp_path / "absent") is None


def test_a_failing_progress_callback_cannot_stop_a_restore_halfway(prefix, caplog):
    def progress(done, total):
        if done > total * 0.6:
            raise RuntimeError("cancelled")

    Checkpoint(a=np.ones(3 * 10**6)).write(prefix)
    root = Checkpoint(a=np.zeros(3 * 10**6))
    root.read(prefix, CheckpointOptions(threads=1, progress=progress))
    assert root.a.all() and "cancelled" in caplog.text
