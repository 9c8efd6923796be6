"""One process with a save of two ranks, which `small` in the tests of differing ranks wrote."""

import numpy as np
import pytest

import checkpoint
from checkpoint import Checkpoint, CheckpointOptions, CheckpointWarning, MismatchError, PerRank
from checkpoint.saving.replicas import Replicas
from checkpoint.support.workers import Workers
from tests.helpers import FIXTURES, VALUE, files

GOLDEN = FIXTURES / "golden" / "ranks-v1"
REFUSAL = "model/expert: each of the 2 ranks .*saved_rank=N"
SECOND = CheckpointOptions(saved_rank=1)


def fresh():
    sizes = {"gate": 20, "expert": 2, "mean": 2}
    model = Checkpoint(**{name: np.zeros(size, np.float32) for name, size in sizes.items()})
    return Checkpoint(model=model, position=0, seen=None, own=PerRank(-1), epoch=0)


@pytest.mark.parametrize("verify_first", [True, False])
@pytest.mark.parametrize("call", ["read", "check"])
def test_parameters_are_refused_before_anything_changes(call, verify_first):
    run = fresh()
    with pytest.raises(MismatchError, match=REFUSAL):
        getattr(run, call)(GOLDEN, CheckpointOptions(verify_first=verify_first))
    assert run.epoch == 0 and not run.model.gate.any()


@pytest.mark.parametrize("how", [{"exclude": "model/expert"}, {"on_mismatch": "skip"}])
def test_buffers_are_those_of_rank_0_and_other_state_is_missing(how):
    run = fresh()
    with pytest.raises(MismatchError, match="Only other ranks saved own, position, seen"):
        run.read(GOLDEN, on_missing="raise", **how)
    with pytest.warns(CheckpointWarning, match="Only other ranks saved own, position, seen"):
        status = run.read(GOLDEN, **how)
    assert (run.model.mean.tolist(), run.model.gate[0], run.epoch) == ([10, 10], 7, 3)
    assert (run.position, run.seen, run.own.value, run.model.expert[0]) == (0, None, -1, 0)
    assert sorted(status.missing) == ["own", "position", "seen"]
    assert status.skipped == ["model/expert"]


@pytest.mark.parametrize("rank", [0, 1])
def test_picking_a_rank(rank):
    (run := fresh()).read(GOLDEN, CheckpointOptions(saved_rank=rank)).assert_consumed()
    assert (run.model.expert[0], run.model.mean[0]) == (rank + 1, rank + 10)
    assert (run.position, run.seen["ids"], run.own.value) == (100 + rank, {rank}, rank)


def test_a_manager_keeps_the_save_whose_rank_state_nothing_took(tmp_path):
    for suffix, content in files(FIXTURES / "golden" / "two-ranks-of-0.2.0").items():
        (tmp_path / f"ckpt-0{suffix}").write_bytes(content)
    manager = checkpoint.CheckpointManager(fresh(), tmp_path, 1)
    with pytest.warns(CheckpointWarning, match="Only other ranks saved own"):
        manager.restore_or_initialize()
    with pytest.warns(CheckpointWarning, match="ckpt-0 has own, .* kept for good"):
        manager.save()
    manager.save()
    (run := fresh()).read(tmp_path / "ckpt-0", SECOND).assert_consumed()
    assert run.own.value == 1


def test_a_rank_that_did_not_save():
    with pytest.raises(checkpoint.UsageError, match="from 0 to 1 for .*, found 2"):
        fresh().read(GOLDEN, CheckpointOptions(saved_rank=2))
    with pytest.raises(checkpoint.UsageError, match="saved_rank: expected"):
        CheckpointOptions(saved_rank=-1)


def test_an_object_that_is_attached_later_or_built_whole_takes_no_ranks_parameter():
    run = Checkpoint(epoch=0)
    run.read(GOLDEN)
    with pytest.raises(MismatchError, match=REFUSAL):
        run.model = fresh().model
    with pytest.raises(MismatchError, match=REFUSAL):
        Checkpoint(model=Checkpoint(expert=None)).read(GOLDEN)


def test_load():
    with pytest.raises(MismatchError, match=REFUSAL):
        checkpoint.load(GOLDEN, framework="numpy")
    data = checkpoint.load(GOLDEN, framework="numpy", exclude="model/expert")
    assert data["position"] == {"rank 0": 100, "rank 1": 101}
    assert data["seen"]["rank 1"] == {"files": ["part 1"], "ids": {1}}
    assert data["model"]["mean"].tolist() == [10, 10]
    assert checkpoint.load(GOLDEN, framework="numpy", options=SECOND)["model"]["expert"][0] == 2
    with pytest.raises(MismatchError, match=REFUSAL):
        checkpoint.load_variable(GOLDEN, "model/expert")
    assert checkpoint.load_variable(GOLDEN, "seen/files", SECOND) == ["part 1"]


def test_ls_tree_verify_and_diff(ckpt):
    listed = ckpt("ls", GOLDEN)
    assert f"model/expert{VALUE}/.RANK/parameter-1-of-2" in listed and "--rank N" in listed
    assert ".RANK" not in ckpt("ls", GOLDEN, "--rank", 1)
    values = {node["path"]: node["value"] for node in ckpt("tree", GOLDEN, "--json")["nodes"]}
    assert values["model/expert"] == "float32[2], a parameter for each of 2 ranks"
    assert values["model/mean"] == "float32[2], a buffer for each of 2 ranks"
    assert values["position"] == "int64[], a state for each of 2 ranks"
    assert values["model/gate"] == "float32[20]"
    assert ckpt("verify", GOLDEN, "--json")["damage"] == []
    assert ckpt("diff", GOLDEN, GOLDEN, "--json") == {"differences": []}


def test_convert_keeps_every_rank_or_asks_for_one(ckpt, tmp_path):
    checkpoint.convert(GOLDEN, tmp_path / "copy")
    assert checkpoint.diff(GOLDEN, tmp_path / "copy") == []
    assert checkpoint.load_variable(tmp_path / "copy", "model/mean", SECOND).tolist() == [11, 11]
    weights = tmp_path / "w.safetensors"
    for how in {"weights_only": True}, {"dtype": "float16"}:
        with pytest.raises(MismatchError, match=REFUSAL):
            checkpoint.convert(GOLDEN, tmp_path / "lost", include="model", **how)
    checkpoint.convert(GOLDEN, weights, weights_only=True, exclude="model/expert")
    assert {k: v[0] for k, v in checkpoint.load(weights).items()} == {"gate": 7, "mean": 10}
    ckpt("convert", GOLDEN, weights, "--weights-only", "--rank", 1, "--force")
    taken = {key: value[0] for key, value in checkpoint.load(weights).items()}
    assert taken == {"gate": 7, "mean": 11, "expert": 2}


def test_average_asks_for_a_rank(tmp_path):
    with pytest.raises(MismatchError, match="each of the 2 ranks"):
        checkpoint.average([GOLDEN, GOLDEN], tmp_path / "mean")
    checkpoint.average([GOLDEN, GOLDEN], tmp_path / "mean", options=SECOND)
    assert checkpoint.load_variable(tmp_path / "mean", "model/expert").tolist() == [2, 2]


def test_ranks_do_not_differ_by_the_number_of_their_device():
    def digests(device, number=1):
        text = b'{"value":[{"torch:device=%b":0},%d]}' % (device, number)
        named = {"a/.ATTRIBUTES/PYTHON_VALUE": np.array(text, object)}
        named["_CHECKPOINTABLE_OBJECT_GRAPH"] = np.array(b"", object)
        return Replicas(named).digests(b"torch:parameter,device=" + device, Workers())

    assert digests(b"cuda:0") == digests(b"cuda:12") != digests(b"cuda:0", 2)
