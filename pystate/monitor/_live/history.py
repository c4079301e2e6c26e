"""The module ranges of the latest steps, and the samples that they come from."""

from collections import deque

from pystate.monitor._live.step_scans import StepRanges


class History:
    def __init__(self, length: int) -> None:
        self.steps: deque[StepRanges] = deque(maxlen=length)
        """An entry for every step, with the ranges of the latest sample."""
        self.samples: deque[StepRanges] = deque(maxlen=length)
        """Reports show these, so that no range stands under a step in which it was not measured."""

    def add(self, step: int, scanned: StepRanges, saw_module: bool) -> StepRanges | None:
        """Returns the step's sample, if it has one."""
        sample = StepRanges(step, scanned.outputs, scanned.gradients) if scanned.outputs else None
        if sample is not None:
            self.samples.append(sample)
        if self.samples and (sample is not None or saw_module):
            latest = self.samples[-1]
            self.steps.append(StepRanges(step, latest.outputs, latest.gradients, latest.step))
        return sample

    def recent_samples(self) -> list[StepRanges]:
        """If the user has cleared `steps`, the samples from before that are left out."""
        if len(self.steps) == self.steps.maxlen:
            return list(self.samples)
        shown = {id(one.outputs) for one in self.steps}
        return [one for one in self.samples if id(one.outputs) in shown]
