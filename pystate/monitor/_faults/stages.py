"""Passes a culprit between the stages of a pipeline, which share a NaN but not a model."""

import pickle
import time
from contextlib import suppress
from dataclasses import replace

import torch.distributed as dist

from pystate._common import torch_internals
from pystate._common.distributed import has_group, own_rank
from pystate._common.received import received_sorts
from pystate.monitor._blame.advice import RECEIVED_SOURCE
from pystate.monitor._incidents.incident import Incident

_PATIENCE = 10  # In seconds. The other stage has a replay to make, and may not be watched.


def tell_other_stages(incident: Incident) -> None:
    if _is_in_a_pipeline() and incident.rank == own_rank() and not _may_be_received(incident):
        told = replace(incident, details=incident.details | {"ranks": dist.get_world_size()})
        with suppress(RuntimeError):
            torch_internals.default_store().set(_key_of(incident), pickle.dumps(told))


def culprit_of_another_stage(incident: Incident) -> Incident | None:
    """The other rank's incident, if this one's value may have been received."""
    if not (_is_in_a_pipeline() and _may_be_received(incident)):
        return None
    store, deadline = torch_internals.default_store(), time.monotonic() + _PATIENCE
    with suppress(RuntimeError):  # The rank that holds the store may have ended.
        while time.monotonic() < deadline:
            if store.check([_key_of(incident)]):
                other: Incident = pickle.loads(store.get(_key_of(incident)))
                return other
            time.sleep(0.01)
    return None


def _is_in_a_pipeline() -> bool:
    return bool(received_sorts) and has_group()


def _may_be_received(incident: Incident) -> bool:
    return incident.verdict != "found" or incident.details.get("source") == RECEIVED_SOURCE


def _key_of(incident: Incident) -> str:
    return f"pystate/stages/{incident.step}"
