"""Words the verdict of a replay that has found no culprit."""

from typing import Any

from pystate.monitor._records.damage import Damage

_VERDICTS = {
    "clean": "The replay was clean: the fault did not repeat. Suspect code that runs between the "
    "calls that are watched, state that is not replayed, a faulty kernel, or the hardware.",
    "outside": "The calls that were replayed did not produce the value. It arose in code that was "
    "not replayed, such as a loss outside the model, or a method other than forward. To have the "
    "whole step blamed, start the script with `pystate run`, or give watch tape=True.",
    "failed": "The replay failed, so the operation is not known: {}",
    "skipped": "It was not replayed: {}",
}
_OWN_STATE = "The step changes {own_state}, so the replay began from another state than it did."
# These texts are keyed by a verdict and a detail. Each replaces the verdict's usual text if the
# incident has that detail.
_SPECIAL_VERDICTS = {
    ("clean", "other_weights"): "The replay was clean, which proves nothing on other weights.",
    ("clean", "other_device"): "The replay was clean, but on another kind of device that does not "
    "show that the fault is fixed. Replay it on the kind that the step ran on.",
    ("clean", "lacks_loss"): "The model's forward pass is finite now. The loss was computed "
    "outside the model and is not in the incident, so it and the backward pass were not checked.",
    ("clean", "former_fault"): "The replay was clean. If you changed the model, the change has "
    "fixed this step. If not, suspect state that is not replayed, or another device or version.",
    ("clean", "dropped_calls"): "The calls that were kept replayed clean, so the fault may have "
    "arisen in one that was dropped. Raise max_replay_bytes.",
    ("clean", "was_alone"): "This rank's own calls replayed clean, so the fault may have come from "
    "another rank, or from code that is not replayed. The other ranks took no part in this replay.",
    ("outside", "lacks_step"): "The calls that were saved did not produce the value. {lacks_step}",
    ("clean", "lacks_step"): "The calls that were saved replayed clean. {lacks_step}",
    ("clean", "own_state"): "The replay was clean. " + _OWN_STATE,
    ("outside", "own_state"): f"{_VERDICTS['outside']} {_OWN_STATE}",
    ("clean", "only_gradients"): "The replay was clean: its backward gave finite gradients. Look "
    "first at code that changes them before the optimizer's step, such as clipping, as that is not "
    "replayed. Else suspect state that is not replayed, a faulty kernel, or the hardware.",
    ("outside", "was_taped"): "The calls that were replayed did not produce the value. It arose "
    "where the tape cannot see: in TorchScript, under torch.func, in another thread, or outside "
    "torch. Or it depends on state that no replay can restore, such as an iterator.",
}


def explain_verdict(verdict: str, details: dict[str, Any], damage: list[Damage]) -> str:
    facts = details | {"only_gradients": {target for target, _ in damage} == {"gradient"}}
    for (special, key), text in _SPECIAL_VERDICTS.items():
        if verdict == special and facts.get(key):
            return text.format_map(facts)
    return _VERDICTS.get(verdict, "").format(details.get("reason"))
