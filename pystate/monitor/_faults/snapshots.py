"""Saves a step of a watched run: for a fault, for an alert, or for `capture()`."""

from dataclasses import replace
from pathlib import Path

from pystate._common.alert_kinds import SPIKE, VALIDATION
from pystate._common.distributed import own_rank
from pystate._common.lines import Line, warn_user
from pystate._common.text import describe_failure
from pystate.monitor._incidents.incident import CAPTURE, Incident, with_note
from pystate.monitor._incidents.provenance import provenance_of
from pystate.monitor._incidents.saving import IncidentData, save_incident
from pystate.monitor._incidents.weights import choose_weights
from pystate.monitor._records.alert import Alert
from pystate.monitor._records.damage import Damage
from pystate.monitor._records.recording import RecordedCall
from pystate.monitor._stacks.ranks import RankGroup
from pystate.monitor._step.run import Run
from pystate.monitor._step.step import Step

_AFTER_THE_UPDATE = "It was saved after the update, so the weights are those that the update left."
_NOT_RUN_AGAIN = "it was in a validation pass, and the run went on. Use `pystate replay`."
_NO_BATCH = (
    "capture() found no call of the model, so it saved no batch. Call it between the forward and "
    "the optimizer's step."
)


def save(
    run: Run,
    incident: Incident,
    data: IncidentData,
    ranks: RankGroup | None,
    *,
    with_weights: bool = True,
) -> Incident:
    """Save an incident. If that fails, the incident gets a note and no path.

    With `ranks`, every rank must call this, but only the incident's own rank writes.
    """
    assert run.options.out is not None
    model_index = run.inventory.model_index
    # After a replay that broke off, the ranks' wrappers would make different collectives.
    may_gather = ranks is not None and not incident.cannot_go_on
    try:
        with run.paused():
            if with_weights and incident.phase != "optimizer":
                data.weights = choose_weights(
                    model_index, run.inventory.layout, run.options.max_weight_bytes, may_gather
                )
                incident = with_note(incident, data.weights.note) if data.weights.note else incident
            if incident.rank == own_rank():
                data.history, data.curves = [*run.log.samples, *data.history], run.log.curves()
                incident = save_incident(incident, data, model_index, run.options.out)
    except Exception as error:
        incident = with_note(incident, f"It could not be saved: {describe_failure(error)}")
    if ranks is None:
        return incident
    return next(saved for rank, saved in ranks.share((own_rank(), incident)) if rank == saved.rank)


def save_spike(run: Run, alert: Alert, data: IncidentData, ranks: RankGroup | None) -> Alert:
    """Return `alert` with the path, or with the reason why saving failed."""
    if run.options.out is None:
        return alert
    incident = _without_culprit(run, alert.step, alert.rank, SPIKE)
    incident.details["message"] = alert.message
    if run.inventory.layout.ranks is not None:
        incident.details["ranks"] = len(run.inventory.layout.ranks.members)
    incident = replace(incident, module=next(iter(alert.names), None), rows=alert.rows)
    return _with_path(alert, save(run, incident, data, ranks))


def save_validation(run: Run, alert: Alert, data: IncidentData, target: str, line: Line) -> Alert:
    """Like `save_spike`. `target` is what a replay is to explain: the loss or the output."""
    if run.options.out is None or not data.recordings:
        return alert
    details = provenance_of(run.inventory.model_index.model)
    details |= {"message": alert.message, "occasion": VALIDATION, "reason": _NOT_RUN_AGAIN}
    incident = Incident(alert.step, alert.rank, "forward", None, None, line[0], line[1])
    damage = [Damage(target, "")]
    incident = replace(incident, verdict="skipped", rows=alert.rows, damage=damage, details=details)
    return _with_path(alert, save(run, incident, data, None))


def _with_path(alert: Alert, saved: Incident) -> Alert:
    if saved.path is None:
        return replace(alert, message=f"{alert.message} {saved.details['notes'][-1]}")
    return replace(alert, path=saved.path)


def capture(run: Run, step: Step, previous: Step) -> Path:
    """Save the running step and return its folder, without waiting for any other rank."""
    if run.options.out is None:
        raise ValueError("capture() has nowhere to save, as watch was given out=None.")
    incident = _without_culprit(run, run.step_number, own_rank(), CAPTURE)
    recordings = model_calls_of(run, step)[0]
    if not recordings and (recordings := model_calls_of(run, previous)[0]):
        incident = with_note(replace(incident, step=incident.step - 1), _AFTER_THE_UPDATE)
    saved = save(run, incident, IncidentData.of(recordings), None)
    if saved.path is None:
        raise OSError(f"capture(): {saved.details['notes'][-1]}")
    if not recordings:
        warn_user(_NO_BATCH)
    return saved.path


def model_calls_of(run: Run, step: Step) -> tuple[list[RecordedCall], bool]:
    """The model's calls, and whether replaying them repeats all of backward through them."""
    run.inventory.model_index.refresh()
    return step.calls.of_the_model(run.inventory.model_index) if step.calls else ([], False)


def _without_culprit(run: Run, step: int, rank: int, kind: str) -> Incident:
    details = provenance_of(run.inventory.model_index.model)
    return Incident(step, rank, "backward", None, None, None, None, kind=kind, details=details)
