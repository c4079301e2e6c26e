"""Stored models name DebugUnderflowOverflow's hooks by this module and this class name."""

from pystate.monitor._underflow.hooks import ModuleHooks as Site

__all__ = ["Site"]
