"""Native kernels that scan, summarise and concatenate tensors, each with a plain-torch fallback."""

from pystate.kernels._copy import pad_concat
from pystate.kernels._info import build_info
from pystate.kernels._result import Scan
from pystate.kernels._scan import scan, scan_many
from pystate.kernels._stats import Stats, stats

__all__ = ["Scan", "Stats", "build_info", "pad_concat", "scan", "scan_many", "stats"]
