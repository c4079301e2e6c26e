"""Runs the two models as often as it takes to say which errors are beyond rounding, and where."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from pystate.comparison._live.compared_model import ComparedModel
from pystate.comparison._live.float64 import Float64Tracer
from pystate.comparison._live.operations import Culprit, Operation, OperationLog, find_culprit
from pystate.comparison._live.patched_backward import PatchedBackward
from pystate.comparison._live.patched_run import Measurement, PatchedRun
from pystate.comparison._live.reference_run import ReferenceRun
from pystate.comparison._live.runs import ROOT, CallKey, CallTracer, RunSettings
from pystate.comparison._rounding import FINEST_EPS, TOLERANCE

T = TypeVar("T", bound=CallTracer)
_NOISE_FACTOR = 3  # An error counts if it is this many times what simulated rounding causes.
_FLOAT32_EPS = torch.finfo(torch.float32).eps
_MAX_SUMMATION_ERROR = 1000  # An error of more eps than this is not blamed on the order of a sum.


@dataclass
class DivergenceSearch:
    """Compares the activations of two models. `run` fills in the fields that have defaults.

    Modules go by their names in the reference. `rename` maps such a name to the candidate's.
    """

    reference: ComparedModel
    candidate: ComparedModel
    settings: RunSettings
    rename: Callable[[str], str]
    tolerance: float | None
    measurements: list[Measurement] = field(default_factory=list)
    beyond_rounding: list[Measurement] = field(default_factory=list)
    first_errors: list[Measurement] = field(default_factory=list)
    """Each module's first measurement that is beyond rounding."""
    reference_outputs: list[Tensor] = field(default_factory=list)
    unreadable_outputs: list[str] = field(default_factory=list)
    paired_modules: set[str] = field(default_factory=set)
    """The modules whose calls correspond in the two models."""
    unequal_calls: dict[str, tuple[int, int]] = field(default_factory=dict)
    """The call counts in the reference and in the candidate, for the modules where they differ."""
    shape_mismatches: list[str] = field(default_factory=list)
    """The modules whose first input has another shape in the candidate."""
    used_randomness: bool = False

    def run(self) -> None:
        recording = ReferenceRun(self.reference, self.candidate, self.settings)
        recording.run()
        run = self._run_candidate(recording, None)
        self._find_paired_modules(recording, run)
        # If both models call a module, but not equally often, its calls were paired wrongly.
        if any(all(counts) for counts in self.unequal_calls.values()):
            run = self._run_candidate(recording, self.paired_modules)
        self.measurements = run.measurements
        self.used_randomness = recording.used_randomness or run.used_randomness
        self.reference_outputs = [value.tensor for value in recording.calls[ROOT].outputs.values()]
        self.unreadable_outputs = recording.unreadable_outputs
        self.beyond_rounding = self._find_beyond_rounding(recording)
        first_by_module: dict[str, Measurement] = {}
        for error in self.beyond_rounding:
            first_by_module.setdefault(error.owner[0], error)
        self.first_errors = list(first_by_module.values())

    def find_culprits(self, errors: Collection[Measurement]) -> list[Culprit]:
        """Runs both models again with their operations logged, and finds each error's culprit."""
        reference_log, candidate_log = self._rerun(OperationLog, errors)
        culprits = []
        for error in errors:
            reference = _operations_before(error, reference_log)
            candidate = _operations_before(error, candidate_log)
            # The threshold is the geometric mean of a rounding error and the measured error.
            halfway = math.sqrt(min(error.relative, 1) * TOLERANCE * error.eps)
            culprits.append(find_culprit(reference, candidate, min(halfway, error.relative / 2)))
        return culprits

    def _find_paired_modules(self, recording: ReferenceRun, run: PatchedRun) -> None:
        in_both = set(self.reference.hooked.values()) & set(self.candidate.hooked.values())
        self.unequal_calls = {
            name: (recording.call_counts[name], run.call_counts[name])
            for name in sorted(in_both)
            if recording.call_counts[name] != run.call_counts[name]
        }
        self.shape_mismatches = list(dict.fromkeys(name for name, _ in run.shape_mismatches))
        self.paired_modules = in_both - self.unequal_calls.keys() - set(self.shape_mismatches)
        self.paired_modules.add("")

    def _rerun(self, tracer_class: type[T], errors: Collection[Measurement]) -> tuple[T, T]:
        """Runs both models again, tracing the calls that own these errors.

        Returns the reference's tracer and the candidate's.
        """
        hooked = {
            module: name
            for module, name in self.reference.hooked.items()
            if name in self.paired_modules
        }
        wanted = {(error.owner, error.phase) for error in errors}
        reference = replace(self.reference, hooked=hooked)
        recording = ReferenceRun(reference, self.candidate, self.settings)
        reference_tracer = tracer_class(recording, wanted)
        recording.run(reference_tracer)
        run = self._new_patched_run(self.candidate, recording, self.paired_modules)
        candidate_tracer = tracer_class(run, wanted)
        run.run(candidate_tracer)
        return reference_tracer, candidate_tracer

    def _new_patched_run(
        self,
        model: ComparedModel,
        recording: ReferenceRun,
        paired_modules: Collection[str] | None,
        add_noise: Callable[[Tensor], Tensor] | None = None,
    ) -> PatchedRun:
        run = PatchedRun(model, recording, paired_modules, add_noise)
        # A run with noise is one of the reference, whose names stay as they are.
        rename = run.rename = self.rename if add_noise is None else str
        run.after_forward = lambda patched, outputs: PatchedBackward(patched, rename).run(outputs)
        return run

    def _run_candidate(
        self, recording: ReferenceRun, paired_modules: Collection[str] | None
    ) -> PatchedRun:
        run = self._new_patched_run(self.candidate, recording, paired_modules)
        try:
            run.run()
        except Exception:
            # If a difference such as another shape has been found, it has caused the exception.
            if not any(measurement.description for measurement in run.measurements):
                raise
        return run

    def _find_beyond_rounding(self, recording: ReferenceRun) -> list[Measurement]:
        """The errors that are above the tolerance and the noise, and that persist in float64."""
        if self.tolerance is not None:
            return [
                error for error in self.measurements if error.relative > self.tolerance * error.eps
            ]
        suspects = [error for error in self.measurements if error.relative > _tolerance_for(error)]
        noise = self._measure_noise(suspects, recording)

        def is_beyond(error: Measurement) -> bool:
            own_noise = noise.get(_identity_of(error, error.eps), 0)
            return error.relative > max(_tolerance_for(error), _NOISE_FACTOR * own_noise)

        suspects = [error for error in suspects if error.description or is_beyond(error)]
        doubtful = [error for error in suspects if _may_be_summation_error(error)]
        if not doubtful or any(error.description for error in suspects):
            return suspects
        _, candidate_tracer = self._rerun(Float64Tracer, doubtful)
        run = candidate_tracer.model_run
        assert isinstance(run, PatchedRun)
        cleared = {
            _identity_of(error, error.eps) for error in run.measurements if not is_beyond(error)
        }
        cleared &= {_identity_of(error, error.eps) for error in doubtful}
        return [error for error in suspects if _identity_of(error, error.eps) not in cleared]

    def _measure_noise(
        self, suspects: list[Measurement], recording: ReferenceRun
    ) -> dict[tuple[object, ...], float]:
        """The errors that the reference makes when 1 eps of noise is added at each boundary.

        An ill-conditioned module magnifies rounding errors, and this shows by how much.
        """
        noise: dict[tuple[object, ...], float] = {}
        for eps in sorted({error.eps for error in suspects if error.description is None}):
            add_noise = partial(_with_noise, eps, torch.Generator().manual_seed(0))
            run = self._new_patched_run(self.reference, recording, self.paired_modules, add_noise)
            run.run()
            for measurement in run.measurements:
                key = _identity_of(measurement, eps, self.rename)
                noise[key] = max(noise.get(key, 0), measurement.relative)
        return noise


def _identity_of(
    measurement: Measurement, eps: float, rename: Callable[[str], str] = str
) -> tuple[object, ...]:
    """A key that is equal for the same tensor's measurements in different runs."""
    location = measurement.location
    role = location.role if location.role in ("input", "output") else rename(location.role)
    return eps, measurement.owner, measurement.phase, location.call, role, location.path


def _tolerance_for(measurement: Measurement) -> float:
    """The relative error that always counts as rounding."""
    if measurement.is_integer:
        return 0
    # A rerun in float64 cannot clear these two: a statistic is still summed into its own buffer.
    is_final = measurement.eps <= (_FLOAT32_EPS if measurement.is_of_a_buffer else FINEST_EPS)
    return measurement.eps * (_MAX_SUMMATION_ERROR if is_final else TOLERANCE)


def _may_be_summation_error(error: Measurement) -> bool:
    """Only float32 is in doubt: half dtypes accumulate in float32, so their sums add no error."""
    return error.eps == _FLOAT32_EPS and error.relative < _MAX_SUMMATION_ERROR * error.eps


def _with_noise(eps: float, generator: torch.Generator, values: Tensor) -> Tensor:
    """Scales each element by a random factor within `eps` of 1.

    Whole numbers stay as they are: they are exact in any dtype, and may be flags or masks.
    """
    factors = torch.empty(values.shape, dtype=torch.float64, device="cpu")
    factors.uniform_(1 - eps, 1 + eps, generator=generator)
    wide = torch.promote_types(values.dtype, torch.float32 if values.is_mps else torch.float64)
    noisy = (values * factors.to(values.device, wide)).to(values.dtype)
    if not values.is_floating_point():
        return noisy
    return values.where(values == values.round(), noisy)


def _operations_before(error: Measurement, log: OperationLog) -> list[Operation]:
    """The owner's operations that can have made the error.

    If the error is in a submodule's input, only the operations before that call can have.
    """
    operations = log.operations[error.owner, error.phase]
    if (error.phase, error.location.role) != ("forward", "input"):
        return operations
    index = _index_of_call(log.model_run.calls, error.location.call)
    return [operation for operation in operations if operation.calls_before <= index]


def _index_of_call(calls: Collection[CallKey], key: CallKey) -> int:
    return next((index for index, call in enumerate(calls) if call == key), len(calls))
