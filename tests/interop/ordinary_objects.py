"""Ordinary objects, and a description of all that a program can notice of one."""

import argparse
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import pathlib
import types
import uuid
import zoneinfo
from collections import Counter, OrderedDict, defaultdict, deque

import numpy as np
import torch
from torch import nn

Point = collections.namedtuple("Point", "x y")
Empty = collections.namedtuple("Empty", "")


class Color(enum.Enum):
    RED = 1
    BLUE = "blue"


class Level(enum.IntEnum):
    LOW = 1


class Split(enum.StrEnum):
    TRAIN = "train"


class Marked(torch.Tensor):
    pass


class Stateful(torch.Tensor):
    def __setstate__(self, state):
        vars(self).update(state or {})


class Config(dict):
    pass


class AttrDict(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class History(list):
    pass


class Pair(tuple):
    pass


class Labelled(np.ndarray):
    pass


@dataclasses.dataclass
class Settings:
    rate: float


def having(obj, **attributes):
    vars(obj).update(attributes)
    return obj


def t(*shape):
    return torch.arange(float(np.prod(shape or 3))).reshape(shape or 3) + 1


def of(value, use):
    return use(value)


def noted_state_dict():
    state = nn.Sequential(nn.BatchNorm1d(2), nn.ReLU()).state_dict()
    state._metadata["0"] |= {"dtype": torch.float16, "shape": torch.Size([2]), "axes": (0, 1)}
    return state


def tied_state_dict():
    net = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 3))
    net[1].weight = net[0].weight
    return net.state_dict()


def adam_state_dict():
    opt = torch.optim.Adam([weight := nn.Parameter(t())])
    weight.sum().backward()
    opt.step()
    return opt.state_dict()


def cycle():
    items = [t()]
    items.append(items)
    return items


DTYPES = (
    "float64",
    "float16",
    "bfloat16",
    "int8",
    "int64",
    "uint8",
    "uint16",
    "bool",
    "complex64",
    "float8_e4m3fn",
)
TENSORS = {
    **{name: lambda name=name: t().to(getattr(torch, name)) for name in DTYPES},
    "scalar tensor": lambda: torch.tensor(1.5),
    "empty tensor": lambda: torch.zeros(0, 2),
    "not finite": lambda: torch.tensor([float("nan"), float("-inf"), -0.0]),
    "leaf with grad": lambda: t().requires_grad_(),
    "result with grad": lambda: t().requires_grad_() * 2,
    "parameter": lambda: nn.Parameter(t()),
    "frozen parameter": lambda: nn.Parameter(t(), requires_grad=False),
    "buffer": lambda: nn.Buffer(t(), persistent=False),
    "transposed": lambda: t(2, 3).T,
    "channels last": lambda: t(2, 3, 2, 2).contiguous(memory_format=torch.channels_last),
    "expanded": lambda: t().expand(2, 3),
    "conjugate": lambda: (t() * 1j).conj(),
    "attribute": lambda: having(t(), scale=0.25, axes=(0, 1), dtype_before=torch.int8),
    "tensor attribute": lambda: having(t(), scale=t(2)),
    "parameter attribute": lambda: having(nn.Parameter(t()), no_decay=True),
    "tensor subclass": lambda: t().as_subclass(Marked),
    "subclass with attribute": lambda: having(t().as_subclass(Marked), unit="m"),
    "coo": lambda: t(2, 2).to_sparse(),
    "uncoalesced": lambda: torch.sparse_coo_tensor([[0, 0]], t(2), (2,), check_invariants=True),
    "hybrid coo": lambda: t(2, 2).to_sparse(1),
    "csr": lambda: t(2, 2).to_sparse_csr(),
    "csc": lambda: t(2, 2).to_sparse_csc(),
    "bsr": lambda: t(2, 2).to_sparse_bsr((1, 2)),
    "bsc": lambda: t(2, 2).to_sparse_bsc((1, 2)),
    "sparse parameter": lambda: nn.Parameter(t(2, 2).to_sparse()),
    "quantized": lambda: torch.quantize_per_tensor(t(), 0.5, 1, torch.qint8),
    "per channel": lambda: torch.quantize_per_channel(t(2, 2), t(2), t(2).long(), 0, torch.qint8),
}
NUMPY = {
    "array": lambda: np.arange(6.0).reshape(2, 3),
    "0-d array": lambda: np.array(2),
    "empty array": lambda: np.zeros((0, 2), "f2"),
    "fortran array": lambda: np.asfortranarray(np.arange(6).reshape(2, 3)),
    "text array": lambda: np.array(["é", "ab"]),
    "wide text array": lambda: np.array(["a"], "U9"),
    "bytes array": lambda: np.array([b"a", b"bc"]),
    "text objects": lambda: np.array(["cat", "dog"], object),
    "bytes objects": lambda: np.array([b"cat"], object),
    "ragged array": lambda: np.array([np.ones(1), np.ones(2)], object),
    "mixed objects": lambda: np.array([["a", b"b"], [None, 1]], object),
    "dates": lambda: np.array(["2020-01-02", "NaT"], "M8[D]"),
    "structured array": lambda: np.array([(1, 2.5)], [("a", "i4"), ("b", "f8")]),
    "array subclass": lambda: np.arange(3).view(Labelled),
    "np.str_": lambda: np.str_("cat"),
    "empty np.str_": lambda: np.str_(""),
    "np.bytes_": lambda: np.bytes_(b"cat"),
    "np.float32": lambda: np.float32(0.1),
    "np.float64": lambda: np.float64(0.1),
    "np.int64": lambda: np.int64(3),
    "np.bool": lambda: np.True_,
    "np.complex64": lambda: np.complex64(1j),
    "np.datetime64": lambda: np.datetime64("2020-01-02T03:04"),
    "np.timedelta64": lambda: np.timedelta64(5, "ms"),
    "np.dtype": lambda: np.dtype("f4"),
}
PLAIN = {
    "plain values": lambda: [None, True, 1, 2**70, -0.0, float("nan"), 1j, "é", b"\xff", range(3)],
    "bytearray": lambda: bytearray(b"a"),
    "sets": lambda: [{1, "a"}, frozenset({(1, 2)})],
    "counter": lambda: Counter("aab"),
    "empty containers": lambda: [[], (), {}, set(), OrderedDict()],
    "torch's atoms": lambda: [torch.float16, torch.device("cpu"), torch.Size([2])],
    "path": lambda: pathlib.Path("a/b"),
    "pure path": lambda: pathlib.PurePosixPath("a/b"),
    "times": lambda: [datetime.datetime(2020, 1, 2), datetime.date.min, datetime.timedelta(1)],
    "utc": lambda: datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC),
    "time zone": lambda: datetime.datetime(2020, 1, 2, tzinfo=zoneinfo.ZoneInfo("Europe/Paris")),
    "enum": lambda: [Color.RED, Color.BLUE],
    "int enum": lambda: Level.LOW,
    "namespace": lambda: argparse.Namespace(lr=0.1),
    "slice": lambda: slice(1, None),
    "decimal": lambda: decimal.Decimal("0.10"),
    "fraction": lambda: fractions.Fraction(1, 3),
    "uuid": lambda: uuid.UUID(int=5),
}
NESTED = {
    "named tuple": lambda: Point(t(), 2),
    "empty named tuple": lambda: (Point(t(), Empty()), Empty()),
    "plain named tuple": lambda: Point(1, 2),
    "torch's result": lambda: t(2, 2).max(0),
    "deque": lambda: deque([t()], maxlen=3),
    "defaultdict": lambda: defaultdict(list, a=[t()]),
    "defaultdict of counters": lambda: defaultdict(Counter, a=Counter("a")),
    "namespace of tensors": lambda: types.SimpleNamespace(w=t()),
    "dict subclass": lambda: Config(w=t(), n=1),
    "plain dict subclass": lambda: Config(n=1),
    "empty dict subclass": lambda: Config(),
    "attribute dict": lambda: AttrDict(w=t()),
    "list subclass": lambda: History([t(), 1]),
    "tuple subclass": lambda: Pair((t(), 1)),
    "ordered dict with attribute": lambda: having(OrderedDict(w=t()), note="a"),
    "state dict": lambda: nn.Sequential(nn.BatchNorm1d(2), nn.ReLU()).state_dict(),
    "empty state dict": lambda: nn.ReLU().state_dict(),
    "noted state dict": noted_state_dict,
    "tied state dict": tied_state_dict,
    "optimizer's state dict": adam_state_dict,
    "generators' states": lambda: [torch.get_rng_state(), np.random.RandomState(0).get_state()],
    "integer keys": lambda: {1: t(), -2: t(2)},
    "1 and '1'": lambda: {1: t(), "1": t(2)},
    "a/b and a, b": lambda: {"a/b": t(), "a.b": t(1), "a": {"b": t(2)}},
    "device and its name": lambda: {torch.device("cpu"): t(), "cpu": t(2)},
    "other keys": lambda: {(0, "a"): t(), None: t(1), 0.5: t(2), True: t(4), b"a": 1},
    "numpy keys": lambda: {np.str_("a"): t(), np.int64(1): t(2)},
    "text enum keys": lambda: {Split.TRAIN: t(), "test": t(2)},
    "unusual metadata": lambda: having(OrderedDict(w=t()), _metadata={"v": 2, 1: Color.RED}),
    "tuple twice": lambda: of(([1], t()), lambda pair: [pair, {None: pair}]),
    "enum keys": lambda: {Color.RED: t(), 1: t(2)},
    "tensor keys": lambda: of(t(), lambda w: {"w": w, "state": {w: 1}}),
    "tensor twice": lambda: of(t(), lambda w: [w, {"a": w}]),
    "array twice": lambda: of(np.ones(2), lambda a: {"a": a, "history": [1, a, a]}),
    "list twice": lambda: of([1], lambda items: [items, items]),
    "dict twice": lambda: of({"a": 1}, lambda d: {"d": d, "deep": {"d": d}, "w": t()}),
    "slice of a tensor": lambda: of(t(6), lambda w: {"flat": w, "part": w[2:4]}),
    "overlapping slices": lambda: of(t(6), lambda w: [w[:4], w[2:]]),
    "chunks": lambda: t(6).chunk(3),
    "row and column": lambda: of(t(3, 3), lambda w: [w[1], w[:, 1]]),
    "tensor and transpose": lambda: of(t(2, 3), lambda w: [w, w.T]),
    "parameter and its data": lambda: of(nn.Parameter(t()), lambda p: {"d": p.detach(), "p": p}),
    "attribute on one view": lambda: of(t(), lambda w: {"a": w, "b": having(w[:], n=1)}),
    "negated view": lambda: of(t() * 1j, lambda w: [w.imag, w.conj().imag]),
    "two shared subclasses": lambda: [Config(a=1), Config(a=2)] * 2,
    "tensor and conjugate": lambda: of(t() * 1j, lambda w: [w, w.conj()]),
}
# `save` refuses these, in these words.
REFUSED = {
    "subclass with its own pickling": (lambda: t().as_subclass(Stateful), "own __setstate__"),
    "function as attribute": (lambda: having(t(), load=print), "attributes cannot be saved"),
    "large tensor as attribute": (lambda: having(t(), b=t(2**18 + 1)), "save it as an item"),
    "dict subclass with attribute": (lambda: having(Config(), a=1), "lose its attribute 'a'"),
    "defaultdict of a class": (lambda: defaultdict(Config), "built-in type as its factory"),
    "masked array": (lambda: np.ma.array([1, 2], mask=[0, 1]), "mask"),
    "meta tensor": (lambda: t().to("meta"), "no data yet"),
    "nested tensor": (lambda: torch.nested.nested_tensor([t(1), t(2)]), "nested tensor"),
    "cycle": (cycle, "contains itself"),
    "function": (lambda: print, "has no saved form"),
}
# These come back as the stand-ins that the docs describe: a file never chooses such a class.
STAND_INS = {"dataclass": lambda: Settings(0.1), "module": lambda: nn.Linear(1, 1)}
KEPT = TENSORS | NUMPY | PLAIN | NESTED


def described(value):
    """Return plain data that is equal for two values which a program cannot tell apart."""
    numbers, tensors = {}, []

    def visit(value):
        kind = type(value)
        if isinstance(value, torch.Tensor):
            tensors.append(value)
            return (
                kind,
                value.dtype,
                value.requires_grad,
                of_tensor(value),
                visit(dict(vars(value))),
            )
        if isinstance(value, dict | list | set | deque | bytearray | np.ndarray):
            if id(value) in numbers:
                return "again", numbers[id(value)][0]
            numbers[id(value)] = len(numbers), value
        if isinstance(value, np.ndarray):
            held = list(map(visit, value.flat)) if value.dtype == object else value.tobytes()
            return kind, value.dtype, value.shape, value.flags.fnc, held
        attributes = getattr(value, "__dict__", {})
        if isinstance(value, dict):
            extra = [(name, visit(item)) for name, item in attributes.items()]
            pairs = [(visit(key), visit(item)) for key, item in value.items()]
            return kind, pairs, getattr(value, "default_factory", None), extra
        if isinstance(value, set | frozenset):
            return kind, sorted(map(repr, value))
        if isinstance(value, list | tuple | deque):
            return kind, list(map(visit, value)), getattr(value, "maxlen", None)
        if isinstance(value, types.SimpleNamespace | argparse.Namespace):
            return kind, visit(dict(attributes))
        return kind, repr(value)

    def of_tensor(tensor):
        data = tensor.detach().as_subclass(torch.Tensor) if is_dense(tensor) else tensor.detach()
        if data.is_quantized:
            return data.qscheme(), data.int_repr().tolist(), data.dequantize().tolist()
        if not is_dense(data):
            is_coalesced = data.layout is torch.sparse_coo and data.is_coalesced()
            return (
                data.layout,
                data._nnz(),
                is_coalesced,
                data.dense_dim(),
                data.to_dense().tolist(),
            )
        steps = [step for size, step in zip(data.shape, data.stride(), strict=True) if size > 1]
        span = sum((n - 1) * step for n, step in zip(data.shape, data.stride(), strict=True)) + 1
        # The gaps in a slice are kept only where another tensor lies in them.
        return (
            data.shape,
            steps if 0 < span <= data.numel() else None,
            data.is_conj(),
            repr(data.tolist()),
        )

    description = visit(value)
    return description, shared_elements([each for each in tensors if is_dense(each)])


def is_dense(tensor):
    return tensor.layout is torch.strided and not tensor.is_quantized


def shared_elements(tensors):
    """Give the elements of all tensors numbers, which are equal where the memory is the same."""
    numbers, found = {}, []
    for tensor in tensors:
        for index in np.ndindex(*tensor.shape):
            offset = tensor.storage_offset() + int(np.dot(index, tensor.stride()))
            found.append(
                numbers.setdefault((tensor.untyped_storage().data_ptr(), offset), len(numbers))
            )
    return found
