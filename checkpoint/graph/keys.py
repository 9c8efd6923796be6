"""The names under which an object graph's values are stored."""

from __future__ import annotations

GRAPH_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"
VARIABLE_VALUE = "VARIABLE_VALUE"
PYTHON_STATE = "py_state"
SAVE_COUNTER = "save_counter"
ATTRIBUTES = "/.ATTRIBUTES/"
VARIABLE_SUFFIX = ATTRIBUTES + VARIABLE_VALUE
PER_RANK = "PER_RANK"
PER_RANK_MARK = f"{ATTRIBUTES}{PER_RANK}-"
OPTIMIZER_SLOT = "/.OPTIMIZER_SLOT/"


def escape(name: str) -> str:
    """Make a name one step of a key. No escaped name begins with a single dot, as markers do."""
    return name.replace(".", "..").replace("/", ".S")


def attribute_key(object_name: str, attribute: str) -> str:
    return object_name + ATTRIBUTES + escape(attribute)


def slot_path(variable: str, optimizer: str, slot: str) -> str:
    return f"{variable}{OPTIMIZER_SLOT}{optimizer}/{slot}"


def join_path(parent: str, name: str) -> str:
    return f"{parent}/{name}" if parent and name else parent or name


def shown(path: str) -> str:
    """Return a path as messages give it."""
    return path or "(root)"
