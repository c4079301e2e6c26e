"""Keeps older pickles loadable: DebugUnderflowOverflow's hooks were pickled under this name."""

from pystate.monitor._underflow.hooks import ModuleHooks as Site

__all__ = ["Site"]
