"""Models that were pickled with DebugUnderflowOverflow's hooks name this module and class."""

from pystate.monitor._underflow.hooks import ModuleHooks as Site

__all__ = ["Site"]
