"""`Scene`: what an exception's frames and the running step show of a crash."""

import inspect
import linecache
import re
import traceback
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from types import FrameType
from typing import Any

from torch import Tensor, nn

from pystate._common.lines import is_outside_torch_and_pystate, is_pystate_file, is_user_code
from pystate._common.nested import Path, describe_path
from pystate._common.text import dtype_name, module_label
from pystate._common.wrappers import unwrapped
from pystate.monitor._blame.raised import frames_of, text_of
from pystate.monitor._records.recording import RecordedCall
from pystate.monitor._step.forms import form_of, tensors_by_path
from pystate.monitor._step.run import Run
from pystate.monitor._step.step import Step

_PLUMBING = re.compile(
    r"torch/(overrides|_jit_internal|utils/_device|_tensor)\.py$|^<eval_with_key>|torchinductor_"
)
_ASSIGNMENT = re.compile(r"^[\w\s,]+=(?!=)")
_MAX_VALUES_PER_VARIABLE = 16


@dataclass
class Diagnosis:
    kind: str
    summary: str
    """It completes the headline."""
    facts: list[str] = field(default_factory=list)
    advice: str | None = None
    rows: list[int] | None = None
    batch: tuple[Any, Any] | None = None
    """The batch to save, if that is not the call's."""


class Scene:
    """Use it under `unobserved`. `last_call` is the number of the model's latest call."""

    def __init__(self, run: Run, step: Step, error: BaseException, last_call: int) -> None:
        self.run, self.step, self.error, self.last_call = run, step, error, last_call
        self.text = text_of(error)
        self.frames = [
            frame
            for frame in frames_of(error)
            if not (is_pystate_file(file := frame.f_code.co_filename) or _PLUMBING.search(file))
        ]
        """Innermost first."""

    @cached_property
    def lines(self) -> dict[FrameType, int]:
        """A frame that is still running has gone on since the exception."""
        return dict(traceback.walk_tb(self.error.__traceback__))

    def line_of(self, is_own: bool) -> tuple[str, int] | None:
        """The innermost line outside torch, or with `is_own` outside all libraries."""
        counts = is_user_code if is_own else is_outside_torch_and_pystate
        frame = next((x for x in self.frames if counts(x.f_code.co_filename)), None)
        return frame and (frame.f_code.co_filename, self.lines[frame])

    @cached_property
    def module(self) -> str | None:
        """The name of the model's innermost module that was running."""
        names = {id(module): name for module, name in self.run.inventory.model_index.names.items()}
        selves = (id(frame.f_locals.get("self")) for frame in self.frames)
        return next((names[one] for one in selves if one in names), None)

    @property
    def where(self) -> str:
        if self.phase != "forward":
            return "in backward" if self.phase == "backward" else "in the optimizer's update"
        return "outside the model" if self.module is None else f"in {module_label(self.module)}"

    @cached_property
    def phase(self) -> str:
        files = {frame.f_code.co_name: frame.f_code.co_filename for frame in self.frames}
        if "_engine_run_backward" in files or "_make_grads" in files:
            return "backward"
        is_updating = self.module is None and any("torch/optim/" in x for x in files.values())
        return "optimizer" if is_updating else "forward"

    @cached_property
    def calls(self) -> list[RecordedCall]:
        """The step function's call, if there is one, and then the latest of the model."""
        step, index = self.step, self.run.inventory.model_index
        kept = [*step.calls.outermost, *step.calls.inner] if step.calls else []
        kept += step.failed_calls
        latest = {call.module is None: call for call in sorted(kept, key=lambda x: x.number)}
        calls: list[Any] = [latest[key] for key in (True, False) if key in latest]
        if step.evaluations:
            calls = [step.evaluations.latest]
        with suppress(Exception):  # A device may be beyond use.
            return list(filter(None, (call.to_recording(index, None) for call in calls)))
        return []

    @cached_property
    def inputs(self) -> dict[str, Tensor]:
        return named_tensors(self.calls)

    def variables(self) -> Iterator[tuple[str, Tensor]]:
        """The tensors in the frames outside torch, from the outermost frame inwards."""
        for frame in reversed(self.frames):
            if is_outside_torch_and_pystate(frame.f_code.co_filename):
                for name, value in list(frame.f_locals.items()):
                    if isinstance(value, Tensor) or _is_small_container(value):
                        found = tensors_by_path(value).items()
                        yield from ((describe_path(name, path), tensor) for path, tensor in found)

    @cached_property
    def operands(self) -> dict[str, Tensor]:
        """The arguments of torch's function that raised, or the tensors that the line names."""
        is_traced = any("/_dynamo/convert_frame" in x.f_code.co_filename for x in self.frames)
        for frame in self.frames if self.phase == "forward" and not is_traced else ():
            code, variables = frame.f_code, frame.f_locals
            names = list(code.co_varnames[: code.co_argcount])
            if is_outside := is_outside_torch_and_pystate(code.co_filename):
                line = self.text_at(frame)
                names = re.findall(r"(?<![\w.])[A-Za-z_]\w*", _ASSIGNMENT.sub("", line))
            found = {name: variables.get(name) for name in names}
            if isinstance(owner := found.get("self"), nn.Module):
                found["weight"] = owner._parameters.get("weight")
            if (tensors := {x: y for x, y in found.items() if isinstance(y, Tensor)}) or is_outside:
                return tensors
        return {}

    @cached_property
    def source_text(self) -> str:
        """That of the traceback's files outside torch, and of the model's class."""
        files = {frame.f_code.co_filename for frame in self.frames}
        with suppress(TypeError, OSError):
            files.add(inspect.getfile(type(unwrapped(self.run.inventory.model_index.model))))
        outside = filter(is_outside_torch_and_pystate, files)
        return "".join(line for file in outside for line in linecache.getlines(file))

    def text_at(self, frame: FrameType) -> str:
        return linecache.getline(frame.f_code.co_filename, self.lines[frame]).partition("#")[0]


def named_tensors(calls: list[RecordedCall]) -> dict[str, Tensor]:
    return {
        name_of(call, path): tensor
        for call in calls
        for path, tensor in tensors_by_path((call.args, call.kwargs)).items()
    }


def name_of(call: RecordedCall, path: Path) -> str:
    """`path` leads into `(args, kwargs)`."""
    is_keyword, key, *rest = path
    if not is_keyword:
        function = unwrapped(call.function).forward if call.module is not None else call.function
        with suppress(TypeError, ValueError, IndexError):
            parameter = list(inspect.signature(function).parameters.values())[key]  # type: ignore[call-overload]
            if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD:
                return describe_path(parameter.name, tuple(rest))
    return describe_path(str(key), tuple(rest)) if is_keyword else describe_path("args", path[1:])


def describe_tensor(tensor: Tensor) -> str:
    dtype, device, shape = form_of(tensor)
    return f"{dtype_name(dtype)} {list(shape)}" + ("" if device.type == "cpu" else f" on {device}")


def _is_small_container(value: Any) -> bool:
    is_container = type(value) in (list, tuple, dict) or type(value).__name__ == "BatchEncoding"
    return is_container and len(value) <= _MAX_VALUES_PER_VARIABLE
