"""Finds where two models, or two recorded runs, start to differ."""

from pystate.comparison._compare import compare
from pystate.comparison._result import Comparison, Divergence

__all__ = ["Comparison", "Divergence", "compare"]
