"""`save` and `load` against `torch.save` and `torch.load`: types, values, sharing, attributes."""

import collections
import io
import random
import re
import sys

import pytest
import torch
from torch import nn

import checkpoint
from checkpoint import Checkpoint, MismatchError, UnsavableError
from checkpoint.analysis import Recipe
from tests.helpers import FIXTURES
from tests.interop import ordinary_objects as objects
from tests.interop.ordinary_objects import KEPT, REFUSED, described, having, t

pytestmark = pytest.mark.filterwarnings("ignore:::torch", "ignore:.*(beta state|quantiz|prototype)")
FAST = checkpoint.CheckpointOptions(durable=False)
GOLDEN = FIXTURES / "golden" / "traits-v1"


def through_torch(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def through_us(value, folder):
    return checkpoint.load(checkpoint.save(value, folder / "ours", FAST))


def from_torchs_file(value, folder):
    # Beside a tensor, numpy's arrays stay what they are.
    torch.save({"value": value, "tensor": t()}, folder / "theirs.pt")
    return checkpoint.load(folder / "theirs.pt", framework="torch")["value"]


@pytest.mark.parametrize("name", KEPT)
def test_an_ordinary_object_comes_back_as_from_torch(name, tmp_path):
    value = KEPT[name]()
    expected = described(through_torch(value))
    assert described(through_us(value, tmp_path)) == expected
    assert described(through_us({"in": value}, tmp_path)["in"]) == expected
    assert described(from_torchs_file(value, tmp_path)) == expected


@pytest.mark.parametrize("name", REFUSED)
def test_the_few_objects_that_are_refused(name, tmp_path):
    make, words = REFUSED[name]
    with pytest.raises(UnsavableError, match=f"^x.*{re.escape(words)}"):
        checkpoint.save({"x": make()}, tmp_path / "ours")
    assert not list(tmp_path.iterdir())


def nesting(rng, made, depth=0):
    """`made` has the earlier parts, which may occur again, or be the base of a view."""
    choice = rng.random()
    dense = [x for x in made if type(x) is torch.Tensor and objects.is_dense(x) and x.ndim]
    if made and choice < 0.15:
        return rng.choice(made)
    if dense and choice < 0.3:
        view = rng.choice([lambda x: x[1:], lambda x: x[::2], lambda x: x.transpose(0, -1)])
        value = view(rng.choice(dense).detach())
    elif depth > 2 or (depth and choice < 0.7):
        value = KEPT[rng.choice(list(KEPT))]()
    else:
        items = [nesting(rng, made, depth + 1) for _ in range(rng.randint(2, 4))]
        keys = rng.sample(["a", "b.c", "a/b", "", "0", 0, 1, (0, 1), None], len(items))
        mappings = dict, collections.OrderedDict, objects.Config
        kind = rng.choice([*mappings, list, tuple, collections.deque, objects.History])
        value = kind(zip(keys, items, strict=True) if kind in mappings else items)
    made.append(value)
    return value


@pytest.mark.parametrize("seed", range(100))
def test_nestings_come_back_as_from_torch(seed, tmp_path):
    value = nesting(random.Random(seed), [])
    expected = described(through_torch(value))
    assert described(through_us(value, tmp_path)) == expected
    assert described(from_torchs_file(value, tmp_path)) == expected


def test_the_golden_file_of_traits():
    """`checkpoint.save(golden_objects(), GOLDEN, format="objects")` wrote it."""
    assert described(checkpoint.load(GOLDEN)) == described(through_torch(golden_objects()))


def golden_objects():
    names = [
        *("transposed", "conjugate", "tensor attribute", "subclass with attribute", "coo", "csr"),
        *("fortran array", "wide text array", "text objects", "ragged array", "dates", "np.str_"),
        *("structured array", "np.bytes_", "np.datetime64", "np.dtype", "pure path", "time zone"),
        *("enum", "slice", "decimal", "fraction", "uuid", "named tuple", "attribute dict"),
        *("noted state dict", "array twice", "row and column", "defaultdict of counters"),
    ]
    return {name: KEPT[name]() for name in names} | {"whole": {None: objects.noted_state_dict()}}


@pytest.mark.parametrize("base", [torch.Tensor, dict])
def test_a_class_that_is_not_defined_is_refused_and_never_imported(base, tmp_path, monkeypatch):
    (tmp_path / "its_module.py").write_text("class Its: pass")
    monkeypatch.syspath_prepend(tmp_path)
    kind = type("Its", (base,), {"__module__": "its_module"})
    value = t().as_subclass(kind) if base is torch.Tensor else kind(w=t())
    path = checkpoint.save({"x": value}, tmp_path / "ours")
    kind.__qualname__ = "Another"
    with pytest.raises(MismatchError, match=r"ours: cannot load x: it is a its_module\.Its"):
        checkpoint.load(path)
    bare = checkpoint.load(path, framework="numpy")["x"]
    assert (bare if base is torch.Tensor else bare["w"]).tolist() == [1, 2, 3]
    assert "its_module" not in sys.modules


def test_what_a_torch_file_has_and_we_cannot_make_is_refused(tmp_path):
    for name, words in (
        ("subclass with its own pickling", "own __setstate__"),
        ("large tensor as attribute", "attributes cannot be read"),
        ("defaultdict of a class", "its factory is"),
    ):
        with pytest.raises(MismatchError, match=f"cannot load value: .*{words}"):
            from_torchs_file(REFUSED[name][0](), tmp_path)
        assert "value" in checkpoint.load(tmp_path / "theirs.pt", framework="numpy")


@pytest.mark.parametrize("factory", [int, str, float, list])
def test_a_factory_that_torch_writes_under_its_python_2_name(factory, tmp_path):
    torch.save({"x": collections.defaultdict(factory, a=1)}, tmp_path / "theirs.pt")
    assert checkpoint.load(tmp_path / "theirs.pt")["x"].default_factory is factory


def test_a_tensor_of_parts_needs_a_live_one(tmp_path):
    from torch.testing._internal.two_tensor import TwoTensor

    torch.save(value := {"x": TwoTensor(t(), t() * 2)}, tmp_path / "theirs.pt")
    for path in checkpoint.save(value, tmp_path / "ours"), tmp_path / "theirs.pt":
        with pytest.raises(MismatchError, match=r"cannot load x: it is a .*TwoTensor"):
            checkpoint.load(path, framework="torch")
        assert checkpoint.load(path, framework="numpy")["x"]["b"].tolist() == [2, 4, 6]
    like = {"x": TwoTensor(torch.zeros(3), torch.zeros(3))}
    assert checkpoint.load(tmp_path / "ours", like=like)["x"].b.tolist() == [2, 4, 6]


def test_live_tensors_take_tensors_that_have_traits(tmp_path):
    flat = t(4)
    value = {"a": having(flat[:3], scale=t()), "b": flat[1:].as_subclass(objects.Marked)}
    torch.save(value, tmp_path / "theirs.pt")
    for path in checkpoint.save(value, tmp_path / "ours"), tmp_path / "theirs.pt":
        a, b = torch.zeros(3), torch.zeros(3)
        Checkpoint(a=a, b=b).read(path).assert_consumed()
        assert (a.tolist(), b.tolist()) == ([1, 2, 3], [2, 3, 4])


def test_like_takes_what_is_saved_in_one_piece(tmp_path):
    def new(value):
        return {
            "s": value.to_sparse(),
            "by_pair": {(0, 1): value},
            "by_split": {objects.Split.TRAIN: value + 1},
        }

    path = checkpoint.save(value := new(t()), tmp_path / "ours")
    assert described(checkpoint.load(path, like=new(torch.zeros(3)))) == described(value)


def test_the_stand_ins_of_objects_whose_classes_a_file_may_not_choose(tmp_path):
    loaded = through_us({name: make() for name, make in objects.STAND_INS.items()}, tmp_path)
    assert repr(loaded["dataclass"]) == "Settings(rate=0.1)"
    assert not isinstance(loaded["dataclass"], objects.Settings)
    assert type(loaded["module"]) is collections.OrderedDict
    assert list(loaded["module"]) == ["weight", "bias"]


def test_views_that_a_recipe_made_differ_keep_their_own_values(tmp_path):
    flat = t(4)
    path = checkpoint.save({"flat": flat, "part": flat[1:3]}, tmp_path / "ours")
    checkpoint.convert(path, tmp_path / "edited", recipe=Recipe().pad("part", 0, 3, 9))
    loaded = checkpoint.load(tmp_path / "edited")
    assert (loaded["flat"].tolist(), loaded["part"].tolist()) == ([1, 2, 3, 4], [2, 3, 9])
    assert checkpoint.load(path, include="part")["part"].tolist() == [2, 3]


def test_views_far_apart_take_no_more_memory_than_they_need(tmp_path):
    wide = torch.zeros(3, 1 << 22)
    loaded = through_us([wide[:, 0], wide[:, 1]], tmp_path)
    assert [each.untyped_storage().nbytes() for each in loaded] == [12, 12]
    with pytest.raises(UnsavableError, match="too large .* views span has 33,554,440 bytes"):
        checkpoint.save([wide[:, 0], wide[:, :2]], tmp_path / "refused")
    assert not (tmp_path / "refused").exists()
    torch.save([wide[:, 0], wide[:, :2]], tmp_path / "theirs")
    with pytest.raises(checkpoint.TooLargeError, match="theirs .* views span has 33,554,440 bytes"):
        checkpoint.load(tmp_path / "theirs")


def test_a_tensor_that_repeats_its_elements_past_the_limit_blocks_only_itself(tmp_path):
    torch.save({"wide": t(1).expand(1 << 23), "w": t(2)}, path := tmp_path / "f.pt")
    with pytest.raises(checkpoint.TooLargeError, match="f.pt: 'wide' .* 33,554,432 bytes"):
        checkpoint.load(path)
    assert checkpoint.load(path, exclude="wide")["w"].tolist() == [1, 2]


@pytest.mark.parametrize("name", ["f.pt", "f.safetensors"])
def test_a_module_with_more_names_than_load_gives_is_not_saved(name, tmp_path, monkeypatch):
    monkeypatch.setattr("checkpoint.graph.saved.name_count._FURTHER_NAMES", 20)
    monkeypatch.setattr("checkpoint.saving.single_file._MAX_FURTHER_PATHS", 2)
    wide = nn.Sequential(*(nn.Linear(1, 1) for _ in range(30)))
    assert list(through_us(wide, tmp_path)) == list(wide.state_dict())
    shared = nn.Linear(1, 1)
    for _ in range(7):
        shared = nn.Sequential(shared, shared)
    with pytest.raises(UnsavableError, match=f"{name} would be too large .* names"):
        checkpoint.save(shared, tmp_path / name)
    assert not (tmp_path / name).exists()


def test_views_of_another_dtype_share_memory(tmp_path):
    floats, bits = through_us([flat := t(), flat[1:].view(torch.int32)], tmp_path)
    bits.zero_()
    assert floats.tolist() == [1, 0, 0]


def test_sparse_indices_beyond_the_size_are_refused(tmp_path):
    wrong = torch.sparse_coo_tensor([[5]], [1.0], (2,), check_invariants=False)
    with pytest.raises(UnsavableError, match="size is inconsistent with indices"):
        through_us({"s": wrong}, tmp_path)
    with pytest.raises(checkpoint.CorruptCheckpointError, match="size is inconsistent"):
        from_torchs_file(wrong, tmp_path)


def test_a_quantized_model_gets_its_versions_from_every_kind_of_file(tmp_path):
    def quantized(seed):
        torch.manual_seed(seed)
        return torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(3, 2)))

    model = quantized(0)
    torch.save(model.state_dict(), tmp_path / "theirs.pt")
    checkpoint.convert(Checkpoint(model).write(tmp_path / "run"), tmp_path / "run.pt", "torch")
    checkpoint.convert(tmp_path / "theirs.pt", tmp_path / "again.pt", "torch")
    for state in (
        through_us(model.state_dict(), tmp_path),
        checkpoint.load(tmp_path / "theirs.pt", framework="torch"),
        torch.load(tmp_path / "run.pt"),
        torch.load(tmp_path / "again.pt"),
    ):
        (fresh := quantized(1)).load_state_dict(state)
        assert torch.equal(fresh(t(1, 3)), model(t(1, 3)))


def test_a_module_gets_back_the_metadata_that_json_would_change(tmp_path):
    notes, seen = {"dtype": torch.float16, "shape": torch.Size([2]), "axes": (0, 1)}, []
    module = nn.Linear(1, 1)
    module.register_state_dict_post_hook(lambda _, state, prefix, entry: entry.update(notes))
    module.register_load_state_dict_pre_hook(
        lambda _, state, prefix, entry, *rest: seen.append(entry)
    )
    torch.save(module.state_dict(), tmp_path / "theirs.pt")
    for path in Checkpoint(module).write(tmp_path / "run"), tmp_path / "theirs.pt":
        Checkpoint(module).read(path).assert_consumed()
        assert described(seen.pop()) == described({"version": 1} | notes)


def test_keys_that_look_alike_are_all_loaded_and_compared(tmp_path):
    keys = [
        torch.device("cpu"),
        "cpu",
        1,
        "1",
        "a/b",
        objects.Color,
        "tests.interop.ordinary_objects.Color",
    ]

    def saved(name, changed=None):
        data = {key: t(1) * (-1 if key == changed else i) for i, key in enumerate(keys)}
        torch.save({"data": data | {"a": {"b": t(1)}}}, tmp_path / name)
        return tmp_path / name

    loaded = checkpoint.load(first := saved("first.pt"))["data"]
    assert len(loaded) == len(keys) + 1 and (loaded[keys[0]], loaded[keys[-1]]) == (0, 6)
    assert checkpoint.diff(first, saved("same.pt")) == []
    for key in keys:
        assert [each.kind for each in checkpoint.diff(first, saved("other.pt", key))] == ["values"]


@pytest.mark.parametrize("as_state_dict", [False, True])
def test_a_whole_pickled_optimizer_is_its_state_dict(as_state_dict, tmp_path):
    def trained(steps):
        model = nn.Linear(3, 3)
        opt = torch.optim.Adam([{"params": [model.bias], "lr": steps}, {"params": [model.weight]}])
        for _ in range(steps):
            model(t()).square().sum().backward()
            opt.step()
        return model, opt

    model, opt = trained(2)
    path = tmp_path / "theirs.pt"
    torch.save({"model": model.state_dict() if as_state_dict else model, "opt": opt}, path)
    expected = described(opt.state_dict())
    assert described(checkpoint.load(path, framework="torch")["opt"]) == expected
    fresh, its_opt = trained(0)
    Checkpoint(model=fresh, opt=its_opt).read(path).assert_consumed()
    assert described(its_opt.state_dict()) == expected


@pytest.mark.parametrize("storage", ["LazyTensorStorage", "LazyMemmapStorage", "ListStorage"])
def test_a_replay_buffer_restores(storage, tmp_path):
    from tensordict import TensorDict
    from torchrl import data

    def new():
        return data.TensorDictReplayBuffer(storage=getattr(data, storage)(8))

    def content(buffer):
        buffer.extend(TensorDict({"obs": t(1, 2), "next": {"obs": t(1, 2)}}, [1]))
        rows = buffer[torch.arange(len(buffer))]
        return rows.batch_size, rows["obs"].tolist(), rows["next", "obs"].tolist()

    buffer, expected, loaded, restored = new(), new(), new(), new()
    buffer.extend(TensorDict({"obs": t(3, 2), "next": {"obs": -t(3, 2)}}, [3]))
    expected.load_state_dict(through_torch(buffer.state_dict()))
    loaded.load_state_dict(through_us(buffer.state_dict(), tmp_path))
    path = Checkpoint(buffer=buffer).write(tmp_path / "run")
    Checkpoint(buffer=restored).read(path).assert_consumed()
    assert content(loaded) == content(restored) == content(expected)
