"""Runs to restore both by us and by torch. Each case is a function from nothing to a `Run`."""

import functools

import torch
import torchao.optim
import torchao.quantization
import torchmetrics
from torch import nn
from torch.ao import quantization
from torch.ao.quantization import quantize_fx
from torch.nn.utils import parametrizations, prune
from torch.optim import lr_scheduler, swa_utils
from torch.testing._internal.two_tensor import TwoTensor


class Run:
    """A model with its inputs, and the other objects that have a state dict."""

    def __init__(self, model, *inputs, opt=torch.optim.Adam, **others):
        self.inputs = inputs
        self.objects = {"model": model, **others}
        if opt and any(p.requires_grad for p in model.parameters()):
            self.objects["opt"] = opt(model.parameters())

    def step(self):
        model, opt = self.objects["model"], self.objects.get("opt")
        inputs = [torch.rand(x) if isinstance(x, tuple) else x for x in self.inputs]

        def loss():
            output = model(*inputs)
            output = output[0] if isinstance(output, tuple) else output
            output = output.dequantize() if output.is_quantized else output
            value = (output - 0.3).square().sum()
            if opt:
                opt.zero_grad()
                value.backward()
            return value.detach()

        value = opt.step(loss) if opt else loss()
        if sched := self.objects.get("sched"):
            sched.step(*[1.0] if isinstance(sched, lr_scheduler.ReduceLROnPlateau) else [])
        return value


def _layers():
    tokens, sequence, heads = torch.tensor([[0, 2], [1, 2]]), (3, 2, 4), (4, 2)
    encoder = functools.partial(nn.TransformerEncoderLayer, *heads, 8)
    decoder = functools.partial(nn.TransformerDecoderLayer, *heads, 8)
    table = {
        "Linear": ((4, 3), (2, 4)),
        "LazyLinear": ((3,), (2, 4)),
        "Bilinear": ((4, 4, 3), (2, 4), (2, 4)),
        "Embedding": ((3, 4), tokens),
        "EmbeddingBag": ((3, 4), tokens),
        "PReLU": ((), (2, 4)),
        "LayerNorm": ((4,), (2, 4)),
        "RMSNorm": ((4,), (2, 4)),
        "GroupNorm": ((2, 4), (2, 4, 3)),
        "SyncBatchNorm": ((4,), (3, 4)),
        "MultiheadAttention": (heads, sequence, sequence, sequence),
        "TransformerEncoderLayer": ((*heads, 8), sequence),
        "TransformerDecoderLayer": ((*heads, 8), sequence, sequence),
        "Transformer": ((*heads, 1, 1, 8), sequence, sequence),
        "AdaptiveLogSoftmaxWithLoss": ((8, 4, [2]), (2, 8), torch.tensor([0, 3])),
        **dict.fromkeys(("RNN", "LSTM", "GRU"), ((4, 3, 2), sequence)),
        **{name + "Cell": ((4, 3), (2, 4)) for name in ("RNN", "LSTM", "GRU")},
    }
    for n in 1, 2, 3:
        image, tracking = (2, 2, *[3] * n), (1e-5, 0.1, True, True)
        for name in f"Conv{n}d", f"ConvTranspose{n}d":
            table |= {name: ((2, 3, 2), image), "Lazy" + name: ((3, 2), image)}
        for name in f"BatchNorm{n}d", f"InstanceNorm{n}d":
            table |= {name: ((2, *tracking), image), "Lazy" + name: (tracking, image)}

    def layer(name, arguments, *inputs):
        module = getattr(nn, name)(*arguments)
        if "LazyInstance" in name:  # torch cannot run one that was loaded before its first call.
            module(torch.rand(inputs[0]))
        return Run(module, *inputs)

    def weighted(name, target):
        return Run(getattr(nn, name)(weight=torch.rand(4)), (2, 4), target)

    classes, targets = torch.tensor([0, 3]), torch.ones(2, 4)
    losses = dict.fromkeys(["NLLLoss", "CrossEntropyLoss", "MultiMarginLoss"], classes)
    losses |= dict.fromkeys(["BCELoss", "BCEWithLogitsLoss", "MultiLabelSoftMarginLoss"], targets)
    return {
        **{name: functools.partial(layer, name, *row) for name, row in table.items()},
        **{name: functools.partial(weighted, name, target) for name, target in losses.items()},
        "TransformerEncoder": lambda: Run(nn.TransformerEncoder(encoder(), 2), sequence),
        "TransformerDecoder": lambda: Run(nn.TransformerDecoder(decoder(), 2), sequence, sequence),
        "LinearCrossEntropyLoss": lambda: Run(nn.LinearCrossEntropyLoss(4, 4), (2, 4), classes),
        "ModuleList, ModuleDict, ParameterList, ParameterDict": lambda: Run(Containers(), (2, 4)),
        "Sequential, DataParallel": lambda: Run(nn.DataParallel(small()), (3, 4)),
    }


def small(*extra):
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), *extra)


class Containers(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.ModuleList([nn.Linear(4, 4)]), nn.ModuleDict({"k": nn.Linear(4, 4)})
        self.c, self.d = nn.ParameterList([torch.rand(4)]), nn.ParameterDict({"k": torch.rand(4)})

    def forward(self, x):
        return self.b["k"](self.a[0](x)) * self.c[0] + self.d["k"]


def optimized(name):
    if name == "SparseAdam":
        return Run(
            nn.Embedding(3, 4, sparse=True), torch.tensor([0, 2]), opt=torch.optim.SparseAdam
        )
    extra = {"SGD": {"momentum": 0.9}, "Adam": {"amsgrad": True}, "LBFGS": {"max_iter": 2}}
    opt = functools.partial(getattr(torch.optim, name), lr=0.01, **extra.get(name, {}))
    return Run(nn.Linear(4, 3, bias=name != "Muon"), (2, 4), opt=opt)


SCHEDULES = {
    "LambdaLR": lambda _: [lambda epoch: 0.9**epoch],
    "MultiplicativeLR": lambda _: [lambda _: 0.9],
    "StepLR": lambda _: [2],
    "MultiStepLR": lambda _: [[2, 4]],
    "ConstantLR": lambda _: [0.5, 4],
    "LinearLR": lambda _: [],
    "ExponentialLR": lambda _: [0.9],
    "PolynomialLR": lambda _: [9],
    "CosineAnnealingLR": lambda _: [5],
    "CosineAnnealingWarmRestarts": lambda _: [2, 2],
    "CyclicLR": lambda _: [0.01, 0.1, 2],
    "OneCycleLR": lambda _: [0.1, 20],
    "ReduceLROnPlateau": lambda _: ["min", 0.5, 1],
    "SequentialLR": lambda o: [[lr_scheduler.LinearLR(o), lr_scheduler.StepLR(o, 1)], [4]],
    "SWALR": lambda _: [0.05],
}


def scheduled(name):
    run = Run(nn.Linear(4, 3), (2, 4))
    opt = run.objects["opt"]
    if name == "ChainedScheduler":
        parts = [lr_scheduler.LinearLR(opt), lr_scheduler.StepLR(opt, 2)]
        run.objects["sched"] = lr_scheduler.ChainedScheduler(parts)
    else:
        kind = swa_utils.SWALR if name == "SWALR" else getattr(lr_scheduler, name)
        run.objects["sched"] = kind(opt, *SCHEDULES[name](opt))
    return run


class Counted(nn.Linear):
    """It adds an entry by a hook."""

    def __init__(self):
        super().__init__(4, 4)
        self.seen = 0
        self.register_state_dict_post_hook(lambda m, d, p, _: d.update({p + "seen": m.seen}))
        self.register_load_state_dict_pre_hook(
            lambda m, d, p, *_: setattr(m, "seen", d.pop(p + "seen"))
        )

    def forward(self, x):
        self.seen += 1
        return super().forward(x) * self.seen


class Transposed(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "weight"] = self.weight.detach().T.contiguous()
        destination[prefix + "weight.note"] = torch.ones(1)

    def _load_from_state_dict(self, state, prefix, *rest):
        state[prefix + "weight"] = state[prefix + "weight"].T * state.pop(prefix + "weight.note")
        super()._load_from_state_dict(state, prefix, *rest)


class Growing(nn.Module):
    """It resizes a buffer on loading, and derives a value from it afterwards."""

    def __init__(self):
        super().__init__()
        self.register_buffer("bank", torch.zeros(0))
        self.total = 0.0
        self.register_load_state_dict_post_hook(lambda m, _: setattr(m, "total", m.bank.sum()))

    def _load_from_state_dict(self, state, prefix, *rest):
        self.bank.resize_(state[prefix + "bank"].shape)
        super()._load_from_state_dict(state, prefix, *rest)

    def forward(self, x):
        output = x + self.total
        self.bank = torch.cat([self.bank, x.detach().mean()[None]])
        self.total = self.bank.sum()
        return output


class Renaming(nn.Module):
    """It overrides both public methods, with none of their keywords."""

    def __init__(self):
        super().__init__()
        self.net = small()

    def forward(self, x):
        return self.net(x)

    def state_dict(self):
        return {"old." + key: value for key, value in self.net.state_dict().items()}

    def load_state_dict(self, state):
        self.net.load_state_dict({key.removeprefix("old."): value for key, value in state.items()})


def hooked_around_wrappers():
    model = small(nn.DataParallel(Counted()), torch.compile(Growing(), backend="eager"))
    model.register_state_dict_pre_hook(lambda *_: None)
    return Run(model, (3, 4))


def reparametrized():
    wrappers = [
        parametrizations.weight_norm,
        parametrizations.orthogonal,
        parametrizations.spectral_norm,
        nn.utils.spectral_norm,
        nn.utils.weight_norm,
        lambda layer: prune.random_unstructured(layer, "weight", 0.3),
    ]
    return Run(nn.Sequential(*(wrap(nn.Linear(4, 4)) for wrap in wrappers)), (2, 4))


def quantization_aware():
    model = nn.Sequential(nn.Linear(4, 3))
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    return Run(quantization.prepare_qat(model), (8, 4))


def statically_quantized():
    model, x = (
        nn.Sequential(nn.Conv2d(2, 2, 2), nn.Flatten(), nn.Linear(8, 3)),
        torch.rand(4, 2, 3, 3),
    )
    model = quantize_fx.prepare_fx(model.eval(), quantization.get_default_qconfig_mapping(), (x,))
    model(x)
    return Run(quantize_fx.convert_fx(model), (4, 2, 3, 3), opt=None)


def dynamically_quantized(layer, shape):
    return Run(quantization.quantize_dynamic(nn.Sequential(layer())), shape, opt=None)


def torchao_weights():
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
    torchao.quantization.quantize_(model, torchao.quantization.Int8WeightOnlyConfig())
    model[1].register_load_state_dict_post_hook(lambda *_: None)
    return Run(model.requires_grad_(False), (2, 64))


def two_tensors():
    model = nn.Linear(4, 4, bias=False)
    model.weight = nn.Parameter(TwoTensor(torch.rand(4, 4), torch.rand(4, 4)))
    return Run(model, (2, 4))


class Measured(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean, self.all = torchmetrics.MeanMetric(), torchmetrics.CatMetric()
        self.mean.persistent(True)
        self.all.persistent(True)

    def forward(self, x):
        self.mean.update(x)
        self.all.update(x.sum())
        return self.mean.compute() + self.all.compute().sum()


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", (torch.rand(4) * 100).to(torch.float8_e8m0fnu))

    def forward(self, x):
        return x * self.scale.float()


def torchao_optimizer(kind):
    return Run(nn.Linear(128, 64), (2, 128), opt=kind)


def classes_in(module, base):
    found = {n: c for n, c in vars(module).items() if isinstance(c, type) and issubclass(c, base)}
    return [name for name, cls in found.items() if cls is not base and name[0] != "_"]


LAYERS = _layers()
SCHEDULERS = [*classes_in(lr_scheduler, lr_scheduler.LRScheduler), "SWALR"]
CASES = {
    **LAYERS,
    **{n: functools.partial(optimized, n) for n in classes_in(torch.optim, torch.optim.Optimizer)},
    **{name: functools.partial(scheduled, name) for name in SCHEDULERS},
    "hooks": lambda: Run(small(Counted(), Transposed(), Growing()), (3, 4)),
    "hooks around wrappers": hooked_around_wrappers,
    "overriding methods": lambda: Run(Renaming(), (3, 4)),
    "reparametrized": reparametrized,
    "scripted": lambda: Run(torch.jit.script(small()), (3, 4)),
    "averaged": lambda: Run(swa_utils.AveragedModel(small()), (3, 4)),
    "quantization aware": quantization_aware,
    "statically quantized": statically_quantized,
    "dynamic Linear": lambda: dynamically_quantized(lambda: nn.Linear(4, 3), (2, 4)),
    "dynamic LSTM": lambda: dynamically_quantized(lambda: nn.LSTM(4, 3), (2, 1, 4)),
    "torchao weights": torchao_weights,
    "torchao AdamW8bit": lambda: torchao_optimizer(torchao.optim.AdamW8bit),
    "torchao Adam4bit": lambda: torchao_optimizer(torchao.optim.Adam4bit),
    "two tensors": two_tensors,
    "torchmetrics": lambda: Run(Measured(), (3,)),
    "e8m0": lambda: Run(Scaled(), (4,)),
}
