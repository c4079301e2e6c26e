"""Parses command lines and config files into dataclasses, under transformers' names."""

from pystate.arguments._fields import HfArg
from pystate.arguments._parser import HfArgumentParser

__all__ = ["HfArg", "HfArgumentParser"]
