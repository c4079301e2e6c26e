"""Plan how to shard a model across devices, and run it that way."""

from pystate.parallel._cluster import Cluster
from pystate.parallel._plan import Plan
from pystate.parallel._planning import plan
from pystate.parallel._settings import (
    get_algo_parameters,
    reset_algo_parameters,
    set_algo_parameters,
)
from pystate.parallel._unsharding import unshard

__all__ = [
    "Cluster",
    "Plan",
    "get_algo_parameters",
    "plan",
    "reset_algo_parameters",
    "set_algo_parameters",
    "unshard",
]
