"""Files of Equinox and of older Orbax, and numpy's pickles, read with no framework."""

import collections
import dataclasses
import pickle
import shutil

import ml_dtypes
import numpy as np
import pytest

import checkpoint
from checkpoint import Checkpoint, CorruptCheckpointError, MismatchError
from tests.helpers import FIXTURES, bits
from trackable import Trackable, Variable

JAX = FIXTURES / "jax"
pytestmark = pytest.mark.filterwarnings("error")
LEAVES = [
    np.array([0.5, 3], ml_dtypes.bfloat16),
    np.array(3),
    np.array(2),
    np.arange(6, dtype="i2").reshape(2, 3).T,
    np.arange(6, dtype="f4").reshape(2, 3),
]


def blank():
    return {
        "weight": np.zeros((2, 3), "f4"),
        "turned": np.zeros((3, 2), "i2"),
        "name": "kept",
        "sizes": (0, 0),
        "half": np.zeros(2, ml_dtypes.bfloat16),
    }


@pytest.mark.parametrize("name", ["tree.eqx", "header.eqx"])
def test_an_equinox_file_gives_its_arrays_by_number(name, tmp_path, ckpt):
    path = shutil.copy(JAX / name, tmp_path / "renamed")
    data = checkpoint.load(path)
    header = {"width": 3, "note": "x" * 600} if name == "header.eqx" else None
    assert data.pop("header", None) == header
    assert {key: bits(array) for key, array in data.items()} == {
        str(number): bits(array) for number, array in enumerate(LEAVES)
    }
    ckpt("convert", path, tmp_path / "ours")
    assert "No differences" in ckpt("diff", path, tmp_path / "ours")


@pytest.mark.parametrize("name", ["tree.eqx", "header.eqx"])
@pytest.mark.parametrize("holder", ["root", "state"])
def test_an_equinox_file_restores_by_order(name, holder):
    Checkpoint(**{holder: (tree := blank())}).read(JAX / name).assert_consumed()
    assert (tree["name"], tree["sizes"]) == ("kept", (3, 2))
    assert [bits(tree[key]) for key in ("half", "turned", "weight")] == [
        bits(LEAVES[number]) for number in (0, 3, 4)
    ]


def test_the_header_restores_beside_the_tree():
    run = Checkpoint(state=blank(), header=None)
    run.read(JAX / "header.eqx").assert_consumed()
    assert run.header["width"] == 3


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"weight": np.zeros((3, 2), "f4")}, r"weight.*\[3, 2\].*\[2, 3\]"),
        ({"zeros": np.zeros(1)}, "expected 6, found 5, so none is left for zeros"),
    ],
)
def test_another_tree_is_refused_and_stays_as_it_was(more, message):
    with pytest.raises(MismatchError, match=message):
        Checkpoint(tree := blank() | more).read(JAX / "tree.eqx")
    assert not tree["half"].any()


def test_arrays_that_are_left_over_are_unused():
    del (tree := blank())["weight"]
    with pytest.warns(checkpoint.CheckpointWarning, match=r"4 \(saved\)"):
        assert Checkpoint(tree).read(JAX / "tree.eqx").unused == ["4 (saved)"]


def test_objects_without_an_order_need_a_rename(tmp_path):
    with open(path := tmp_path / "two", "wb") as file:
        np.save(file, np.ones(1))
        np.save(file, np.full(1, 2.0))
    with pytest.raises(MismatchError, match="ema, params have no order"):
        Checkpoint(params=np.zeros(1), ema=np.zeros(1)).read(path)
    model = Trackable()
    model.b, model.a = Variable(np.zeros(1)), Variable(np.zeros(1))
    with pytest.raises(MismatchError, match="found a Trackable.*rename"):
        Checkpoint(model).read(path)
    Checkpoint(model).read(path, rename={"0": "a", "1": "b"}).assert_consumed()
    assert (model.a.numpy(), model.b.numpy()) == (1, 2)


def test_an_equinox_file_that_was_cut_short(tmp_path):
    data = (JAX / "tree.eqx").read_bytes()
    for size in len(data) - 1, data.rindex(b"\x93NUMPY") + 3:
        (tmp_path / "cut").write_bytes(data[:size])
        with pytest.raises(CorruptCheckpointError, match="cut short|its array 4"):
            checkpoint.load(tmp_path / "cut")


@pytest.mark.parametrize("release", ["aggregate", "bare"])
@pytest.mark.parametrize("inner", ["", "7", "7/default", "7/default/checkpoint"])
def test_a_run_of_an_older_orbax(release, inner):
    like = {
        "dense": {"kernel": np.zeros((2, 3)), "bias": np.zeros(2, "i4")},
        "layers": [np.zeros(1), (np.zeros(1), None)],
        "step": 0,
        "name": "",
    }
    tree = checkpoint.load(JAX / release / inner, like=like)
    assert tree["dense"]["kernel"].tolist() == [[0, 1, 2], [3, 4, 5]]
    assert tree["dense"]["bias"].tolist() == [1, 2]
    assert (tree["layers"], tree["step"], tree["name"]) == ([1, (2, None)], 7, "mlp")


@pytest.mark.parametrize("prefix", ["", "ckpt_", "gpt2_", "7b_v1.5_", "lstmpolicy_"])
def test_the_latest_step_whatever_its_prefix(prefix, tmp_path):
    for name in "9", "10", "11.orbax-checkpoint-tmp-5":
        shutil.copytree(JAX / "bare" / "7", tmp_path / (prefix + name))
    (tmp_path / "events.out.tfevents.17.host.5").touch()
    assert checkpoint.latest_checkpoint(tmp_path) == str(tmp_path / f"{prefix}10")
    (tmp_path / f"{prefix}9" / "commit_success.txt").touch()  # As in a bucket.
    assert checkpoint.latest_checkpoint(tmp_path) == str(tmp_path / f"{prefix}9")


@pytest.mark.parametrize("name", ["aggregate", "bare", "header.eqx"])
def test_in_a_bucket(name, tmp_path):
    store = pytest.importorskip("fsspec").filesystem("memory")
    store.put(str(JAX / name), url := f"memory://{tmp_path.name}/{name}", recursive=True)
    assert repr(checkpoint.load(url)) == repr(checkpoint.load(JAX / name))


def test_a_placeholder_cannot_lead_out_of_the_folder(tmp_path):
    shutil.copytree(JAX / "bare" / "7" / "default", tmp_path / "tree")
    file = tmp_path / "tree" / "checkpoint"
    file.write_bytes(file.read_bytes().replace(b"://dense.kernel", b"://../se.kernel"))
    (tmp_path / "tree" / "dense.kernel").rename(tmp_path / "se.kernel")
    with pytest.raises(CorruptCheckpointError, match="lead out of the folder"):
        checkpoint.load(tmp_path / "tree")


def test_an_aggregate_file_that_was_cut_short(tmp_path):
    (tmp_path / "checkpoint").write_bytes((JAX / "bare/7/default/checkpoint").read_bytes()[:-2])
    with pytest.raises(CorruptCheckpointError, match="cut short"):
        checkpoint.load(tmp_path)


CUBE = np.arange(24).reshape(2, 3, 4)
NESTED = [("a", "u1"), ("b", [("c", "f4", (2,)), ("d", "M8[s]")])]
ARRAYS = {
    "permuted": lambda: CUBE.astype("f4").transpose(1, 0, 2),
    "rotated": lambda: CUBE.astype(">i2").transpose(1, 2, 0),
    "permuted text": lambda: CUBE.astype("U2").transpose(2, 0, 1),
    "permuted records": lambda: CUBE.astype([("a", "i2")]).transpose(1, 2, 0),
    "nested records": lambda: np.array([(1, ([2, 3], 4))], NESTED),
    "one record": lambda: np.array([(1, ([2, 3], 4))], NESTED)[0],
    "strings": lambda: np.array([["cat", "é\0"], ["", "x" * 40]], "T"),
    "turned strings": lambda: CUBE.astype("T").T,
    "no strings": lambda: np.array([], "T"),
}


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("kind", ARRAYS)
def test_pickled_arrays_load_as_in_numpy(kind, protocol, tmp_path):
    if "strings" in kind and not hasattr(np.dtypes, "StringDType"):
        pytest.skip("needs numpy 2")
    (tmp_path / "a.pkl").write_bytes(data := pickle.dumps({"a": ARRAYS[kind]()}, protocol))
    ours, theirs = checkpoint.load(tmp_path / "a.pkl")["a"], pickle.loads(data)["a"]
    assert (type(ours), ours.shape) == (type(theirs), theirs.shape)
    assert np.can_cast(ours.dtype, theirs.dtype, "equiv") and np.all(ours == theirs)


def test_pickled_records_lose_only_their_gaps(tmp_path):
    array = np.array([(1, ([2, 3], 4))], np.dtype(NESTED, align=True))
    (tmp_path / "a.pkl").write_bytes(pickle.dumps({"a": array}))
    ours = checkpoint.load(tmp_path / "a.pkl")["a"]
    assert (ours.dtype, ours.tobytes()) == (np.dtype(NESTED), array.astype(NESTED).tobytes())


@pytest.mark.parametrize("order", "CF")
def test_a_pickled_masked_array_is_a_record_of_its_parts(order, tmp_path):
    array = np.ma.array(CUBE, mask=CUBE % 5 == 1, fill_value=7).copy(order)
    (tmp_path / "a.pkl").write_bytes(pickle.dumps({"a": array}))
    ours = checkpoint.load(tmp_path / "a.pkl")["a"]
    assert [bits(ours.data), bits(ours.mask), ours.fill_value] == [bits(CUBE), bits(array.mask), 7]


Moments = collections.namedtuple("Moments", "count mean")
Other = collections.namedtuple("Other", "count mean")
Empty = collections.namedtuple("Empty", "")


@dataclasses.dataclass
class Call:
    args: tuple


def state(value, kind=Moments):
    return [kind(value, np.full(2, value)), Empty(), Moments(value, (Empty(), 2 * value))]


def test_pickled_named_tuples_restore_by_position(tmp_path):
    path = tmp_path / "a.pkl"
    path.write_bytes(pickle.dumps({"opt": state(3), "call": Call((np.ones(1),))}))
    run = Checkpoint(opt=state(0), call=Call((np.zeros(1),)))
    run.read(path).assert_consumed()
    assert repr(run.opt) == repr(state(3)) and run.call.args == (1,)

    with pytest.raises(MismatchError, match="no value for opt/0 "):
        checkpoint.load(path, like={"opt": state(0, Other), "call": None})
