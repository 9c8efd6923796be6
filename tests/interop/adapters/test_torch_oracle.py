"""Our restore, in a new process, equals torch's `load_state_dict`, and so do the next steps."""

import inspect
import json
import sys
import traceback
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

from checkpoint import Checkpoint, CheckpointOptions, CheckpointWarning
from tests.helpers import python
from tests.interop.adapters.torch_cases import CASES, LAYERS, classes_in


def exactly(value):
    """Return nested lists that are equal only if every type and bit is."""
    if isinstance(value, torch.ScriptObject):
        return exactly(value.__getstate__())
    if hasattr(value, "__tensor_flatten__"):
        inner = [getattr(value, name) for name in value.__tensor_flatten__()[0]]
        return [type(value).__name__, exactly(inner)]
    if isinstance(value, torch.Tensor):
        plain = value.dequantize() if value.is_quantized else value.detach()
        data = plain.contiguous().reshape(-1).view(torch.uint8).tolist()
        return [str(value.dtype), list(value.shape), data]
    if isinstance(value, dict):
        return sorted([repr(key), exactly(item)] for key, item in value.items())
    return list(map(exactly, value)) if isinstance(value, list | tuple) else repr(value)


def built(name, seed):
    torch.manual_seed(seed)
    return CASES[name]()


def states(run):
    return {name: each.state_dict() for name, each in run.objects.items()}


def future(run):
    now = exactly(states(run))
    torch.manual_seed(5)
    return [now, exactly([run.step() for _ in range(3)]), exactly(states(run))]


def save(name, prefix):
    run = built(name, 0)
    for _ in range(3):
        run.step()
    background = CheckpointOptions(enable_async=len(name) % 2 == 0, durable=False)
    (root := Checkpoint(**run.objects)).write(prefix, background)
    root.sync()
    torch.save(states(run), f"{prefix}.pt")
    return future(run)


def restore(name, prefix):
    ours, theirs = built(name, 1), built(name, 1)
    Checkpoint(**ours.objects).read(prefix).assert_consumed()
    for key, state in torch.load(f"{prefix}.pt", weights_only=False).items():
        theirs.objects[key].load_state_dict(state)
    return {"ours": future(ours), "theirs": future(theirs)}


def for_each_case(action, folder):
    results = {}
    for number, name in enumerate(CASES):
        with warnings.catch_warnings(), torch.compiler.set_stance("force_eager"):
            warnings.simplefilter("ignore")
            warnings.simplefilter("error", CheckpointWarning)
            try:
                results[name] = action(name, Path(folder, str(number)))
            except Exception:
                results[name] = traceback.format_exc()
    return results


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("oracle")
    uninterrupted = for_each_case(save, folder)
    python("-m", __name__, folder)
    return uninterrupted, json.loads((folder / "results.json").read_text())


@pytest.mark.parametrize("name", CASES)
def test_a_restore_equals_torchs_own(name, results):
    uninterrupted, restored = (each[name] for each in results)
    for result in uninterrupted, restored:
        if isinstance(result, str):
            pytest.fail(result)
    assert restored["ours"] == restored["theirs"]
    assert restored["ours"] == uninterrupted


def test_every_layer_with_state_is_a_case():
    """A class has state if its code, or that of a base class, makes a parameter or a buffer."""
    covered = {name for names in LAYERS for name in names.split(", ")}
    abstract = {"Container", "RNNBase", "RNNCellBase", "NLLLoss2d"}
    abstract |= {"FractionalMaxPool2d", "FractionalMaxPool3d"}  # Their buffer is for torch's tests.
    marks = "Parameter(", "register_buffer(", "Linear(", "_get_clones("
    with_state = {
        name
        for name in classes_in(nn, nn.Module)
        for base in getattr(nn, name).__mro__
        if base is not nn.Module and issubclass(base, nn.Module)
        if any(mark in inspect.getsource(base.__init__) for mark in marks)
    }
    assert len(with_state) > 50 and with_state - abstract - covered == set()


if __name__ == "__main__":
    Path(sys.argv[1], "results.json").write_text(json.dumps(for_each_case(restore, sys.argv[1])))
