"""Rules of the source's layout that the import layers cannot express."""

import inspect
import re

import pytest

import checkpoint
import trackable
from tests.docs import ROOT

SOURCE = ROOT / "checkpoint"
CORE = [
    "protocol",
    "values",
    "graph",
    "runs",
    "opening",
    "catalog",
    "saving",
    "restoring",
    "api",
    "manager",
]
FRAMEWORKS = re.compile(
    "torch|jax|keras|flax|orbax|transformers|lightning|omegaconf", re.IGNORECASE
)


@pytest.mark.parametrize("folder", CORE)
def test_the_core_names_no_framework(folder):
    texts = {path.name: path.read_text("utf-8") for path in (SOURCE / folder).rglob("*.py")}
    assert len(texts) > 1
    assert {
        name: found for name, text in texts.items() if (found := FRAMEWORKS.findall(text))
    } == {}


@pytest.mark.parametrize("tests", ["tests", "tests/interop"])
def test_the_tests_mirror_the_source(tests):
    def packages(folder):
        return {path.parent.name for path in folder.glob("*/__init__.py")}

    others = {"trackable", "interop", "release", "fuzz"}
    assert len(packages(ROOT / tests)) > 5 and packages(ROOT / tests) - others <= packages(SOURCE)


def public_members():
    modules = [trackable, checkpoint, checkpoint.data, checkpoint.analysis, checkpoint.save_util]
    for value in (getattr(module, name) for module in modules for name in module.__all__):
        if inspect.isclass(value) or inspect.isfunction(value):
            yield value.__name__, value
        for base in value.__mro__ if inspect.isclass(value) else ():
            is_ours = base.__module__.startswith(("checkpoint", "trackable"))
            for name, member in vars(base).items() if is_ours else ():
                is_code = inspect.isfunction(member) or isinstance(member, property | classmethod)
                if is_code and not name.startswith("_"):
                    yield f"{value.__name__}.{name}", getattr(value, name)


def test_every_public_member_has_a_docstring():
    members = dict(public_members())
    assert len(members) > 250
    assert [name for name, member in members.items() if not inspect.getdoc(member)] == []
