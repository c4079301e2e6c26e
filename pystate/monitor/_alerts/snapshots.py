"""Saves a step that has no fault in the format of an incident, for a spike or for `capture()`."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pystate._common.distributed import own_rank
from pystate._common.lines import warn_user
from pystate.monitor._alerts.alert import SPIKE, Alert
from pystate.monitor._alerts.reruns import Reruns
from pystate.monitor._incidents.incident import CAPTURE, Incident, with_note
from pystate.monitor._incidents.investigation import Investigator
from pystate.monitor._incidents.provenance import provenance_of
from pystate.monitor._incidents.saving import IncidentData
from pystate.monitor._live.curves import Curves
from pystate.monitor._live.history import History
from pystate.monitor._live.ranks import RankGroup
from pystate.monitor._live.recording import RecordedCall
from pystate.monitor._tape.boundaries import without_tape

_AFTER_THE_UPDATE = "It was saved after the update, so the weights are those that the update left."
_NO_BATCH = (
    "capture() found no call of the model, so it saved no batch. Call it between the forward and "
    "the optimizer's step."
)


@dataclass
class Snapshots:
    """Saves the current step's calls, batch and weights, so that `load_incident` can replay it."""

    investigator: Investigator
    reruns: Reruns
    history: History
    curves: Curves

    def save_spike(
        self,
        alert: Alert,
        recordings: list[RecordedCall],
        batch: Any,
        healthy_row: float | None,
        ranks: RankGroup | None,
    ) -> Alert:
        """Save the step, and return `alert` with the path or with the reason why saving failed.

        If `ranks` is given, all of them must call this. The rank that `alert` names writes the
        files.
        """
        if self.investigator.out is None:
            return alert
        details = {"message": alert.message, "healthy_row": healthy_row and float(healthy_row)}
        if ranks is not None:
            details["ranks"] = len(ranks.members)
        module = next(iter(alert.names), None)
        incident = _incident_without_culprit(alert.step, alert.rank, SPIKE, details)
        incident = replace(incident, module=module, rows=alert.rows)
        saved = self._save(incident, recordings, batch, ranks)
        if saved.path is None:
            return replace(alert, message=f"{alert.message} {saved.details['notes'][-1]}")
        return replace(alert, path=saved.path)

    def capture(self, step: int) -> Path:
        """Save the current step and return its folder, without waiting for any other rank."""
        if self.investigator.out is None:
            raise ValueError("capture() has nowhere to save, as watch was given out=None.")
        recordings = self.reruns.calls().model_calls
        incident = _incident_without_culprit(step, own_rank(), CAPTURE, {})
        if not recordings and (recordings := self.reruns.previous_calls()):
            incident = with_note(replace(incident, step=step - 1), _AFTER_THE_UPDATE)
        saved = self._save(incident, recordings, None, None)
        if saved.path is None:
            raise OSError(f"capture(): {saved.details['notes'][-1]}")
        if not recordings:
            warn_user(_NO_BATCH)
        return saved.path

    def _save(
        self,
        incident: Incident,
        recordings: list[RecordedCall],
        batch: Any,
        ranks: RankGroup | None,
    ) -> Incident:
        incident.details.update(provenance_of(self.investigator.model_index.model))
        if not batch:
            batch = (recordings[-1].args, recordings[-1].kwargs) if recordings else None
        incident_data = IncidentData(
            recordings, batch, history=self.history.samples, curves=self.curves
        )
        incident_data.layout = self.reruns.layouts.find()
        with self.reruns.observer.pause(), without_tape():
            return self.investigator.save(incident, incident_data, ranks)


def _incident_without_culprit(step: int, rank: int, kind: str, details: dict[str, Any]) -> Incident:
    return Incident(step, rank, "backward", None, None, None, None, kind=kind, details=details)
