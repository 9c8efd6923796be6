"""The public names, signatures and flags of whichever version is imported, as JSON."""

import inspect
import re
from pathlib import Path

import checkpoint
import trackable
from checkpoint.cli.commands import ckpt

MODULES = [trackable, checkpoint, checkpoint.data, checkpoint.analysis, checkpoint.save_util]
ONLY_RETURNED = {"CheckpointReader", "RestoreStatus", "Dataset", "DatasetIterator"}


def shown(default):
    return re.sub(" at 0x[0-9a-fA-F]+", "", repr(default))  # An address differs from run to run.


def parameters(function):
    return [
        [each.name, each.kind.name, None if each.default is each.empty else shown(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def members(cls, documented):
    """Yield the members that our classes define and that the docs mention."""
    for name in dir(cls):
        owner = next(base for base in cls.__mro__ if name in vars(base))
        is_ours = owner.__module__.startswith(("checkpoint", "trackable"))
        is_constructor = name == "__init__" and cls.__name__ not in ONLY_RETURNED
        if is_ours and (is_constructor or (name in documented and not name.startswith("__"))):
            member = getattr(cls, name)
            yield name, parameters(member) if inspect.isroutine(member) else None


def surface():
    docs = Path(checkpoint.__file__).parents[1] / "docs"
    text = "".join(page.read_text("utf-8") for page in docs.glob("*.md"))
    documented = set(re.findall(r"[`.](\w+)", text))
    names, bases = {}, {}
    for module in [*MODULES, checkpoint.analysis.ops]:
        label = module.__name__
        for name in module.__all__:
            value = getattr(module, name)
            names[f"{label}.{name}"] = parameters(value) if inspect.isfunction(value) else None
            if inspect.isclass(value):
                names |= {f"{label}.{name}.{m}": p for m, p in members(value, documented)}
                if issubclass(value, Exception):
                    bases[name] = [base.__name__ for base in value.__mro__]
    commands = {
        name: {
            each.name if each.param_type_name == "argument" else flag: {
                "required": each.required,
                "is_flag": getattr(each, "is_flag", False),
                "multiple": each.multiple,
                "choices": list(getattr(each.type, "choices", ())),
            }
            for each in command.params
            for flag in each.opts
        }
        for name, command in {"": ckpt, **ckpt.commands}.items()
    }
    return {"names": names, "error bases": bases, "commands": commands}
