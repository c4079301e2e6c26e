"""Models that were pickled with DebugUnderflowOverflow's hooks name this module."""

from pystate.monitor._underflow.hooks import Site

__all__ = ["Site"]
