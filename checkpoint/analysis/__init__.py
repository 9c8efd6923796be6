"""Inferring the dtypes and shapes that operations will give, before any tensor is read."""

from checkpoint.analysis import ops
from checkpoint.analysis.analyser import Analyser
from checkpoint.analysis.facts import FactConflict, TensorFact, unify
from checkpoint.analysis.recipe import Recipe

__all__ = ["Analyser", "FactConflict", "Recipe", "TensorFact", "ops", "unify"]
