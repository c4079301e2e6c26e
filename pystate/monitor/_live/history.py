"""Keeps the module ranges of the latest steps, and the samples that they come from."""

from collections import deque

from pystate.monitor._live.step_scans import StepRanges


class History:
    """The latest `length` steps, and the latest `length` samples."""

    def __init__(self, length: int) -> None:
        self.steps: deque[StepRanges] = deque(maxlen=length)
        """An entry for every step, with the ranges of the latest sample."""
        self.samples: deque[StepRanges] = deque(maxlen=length)
        """The sampled steps only. Reports use these, to show a range where it was measured."""

    def add(self, step: int, scanned: StepRanges, saw_module: bool) -> StepRanges | None:
        """Record a step, and return its sample, or None if no module's output was scanned."""
        sample = StepRanges(step, scanned.outputs, scanned.gradients) if scanned.outputs else None
        if sample is not None:
            self.samples.append(sample)
        if self.samples and (sample is not None or saw_module):
            latest = self.samples[-1]
            self.steps.append(StepRanges(step, latest.outputs, latest.gradients, latest.step))
        return sample

    def recent_samples(self) -> list[StepRanges]:
        """The samples, without those from before the user last cleared `steps`."""
        if len(self.steps) == self.steps.maxlen:
            return list(self.samples)
        shown = {id(entry.outputs) for entry in self.steps}
        return [sample for sample in self.samples if id(sample.outputs) in shown]
