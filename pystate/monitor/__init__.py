"""Live monitoring of a model: NaN and inf, loss spikes, and other silent failures of training."""

from pystate.monitor._attach import watch
from pystate.monitor._coverage import Coverage
from pystate.monitor._incidents.incident import Incident, NonFiniteError
from pystate.monitor._incidents.saving import load_incident
from pystate.monitor._records.alert import Alert, SpikeError
from pystate.monitor._underflow.frames import detect_overflow, get_abs_min_max
from pystate.monitor._underflow.underflow_overflow import DebugUnderflowOverflow
from pystate.monitor._watch import Watch

__all__ = [
    "Alert",
    "Coverage",
    "DebugUnderflowOverflow",
    "Incident",
    "NonFiniteError",
    "SpikeError",
    "Watch",
    "detect_overflow",
    "get_abs_min_max",
    "load_incident",
    "watch",
]
