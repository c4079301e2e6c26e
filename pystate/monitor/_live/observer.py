"""Follows the model's calls during a step: scans what passes, and records what a replay needs."""

import sys
import threading
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from pystate._common.anatomy import Anatomy, wrapped_by
from pystate.monitor._live.outputs import float_outputs, gradient_anchor, losses_in, seed_anchors
from pystate.monitor._live.recording import Recording, copy_batch, record
from pystate.monitor._live.step_scans import OUTPUT, OUTPUT_GRADIENT, Live, Readings

# Calls that no backward has followed may belong to an evaluation, which has no end in sight.
MOST_WITHOUT_BACKWARD = 32
MOST_RECORDINGS = 1024
# The gradient that enters the model is kept for the replay, unless that would cost real memory.
LARGEST_SEED_BYTES = 16 << 20


class _Thread(threading.local):
    outermost: nn.Module | None = None
    recording: Recording | None = None  # None while a call is passed over
    depth = 0  # of the outermost module in itself


class Observer:
    """`before` and `after` are called around each outermost call that counts."""

    def __init__(
        self,
        anatomy: Anatomy,
        training: bool,
        before: Callable[[], None],
        after: Callable[[], None],
    ) -> None:
        self.live = Live()
        self.recordings: list[Recording] = []
        self.wrappers: set[nn.Module] = set()  # DDP or torch.compile around the model
        self.paused = False
        self.running: Recording | None = None  # the step function's, while it runs
        self.model_losses: list[Tensor] = []  # those of the calls inside it
        self.wants_probe = False
        self.probe: Recording | None = None  # the step's first call of a module
        self._anatomy = anatomy
        self._training = training
        self._before, self._after = before, after
        self._thread = _Thread()

    def start(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Recording:
        self._before()
        self._anatomy.refresh()
        recording = record(self._anatomy, function, args, kwargs)
        if not self.recordings:
            self.live.add_each("earlier buffer", recording.buffers)
        self.recordings.append(recording)
        if len(self.recordings) > MOST_WITHOUT_BACKWARD:
            idle = [i for i, one in enumerate(self.recordings) if not one.saw_backward]
            if len(idle) > MOST_WITHOUT_BACKWARD or len(self.recordings) > MOST_RECORDINGS:
                # Never the first, whose buffers a skipped step goes back to.
                del self.recordings[idle[1] if len(idle) > MOST_WITHOUT_BACKWARD else 1]
        return recording

    def finish_step(self) -> tuple[Readings, list[Recording]]:
        readings, recordings, self.recordings = self.live.take(), self.recordings, []
        for recording in recordings:
            for index in recording.seeds:
                if (found := readings.of("seed").get((id(recording), index))) is not None:
                    recording.seeds[index] = float(found.abs_max)
        return readings, recordings

    def module_entered(self, module: nn.Module, args: Any) -> None:
        thread = self._thread
        if self.paused or (thread.outermost is not None and self._is_inside(module)):
            return
        # In backward, it is a checkpoint that is being recomputed.
        if not self._is_ours(module) or torch._C._current_graph_task_id() != -1:
            return
        recording = self.running
        evaluating = self._training and not (torch.is_grad_enabled() or module.training)
        if torch._C._are_functorch_transforms_active() or torch.jit.is_tracing():
            recording = None
        elif recording is None and not evaluating:
            recording = self.start(module, args, {})
        if self.wants_probe and recording is not None and self.probe is None:
            self.probe = record(self._anatomy, module, args, {})
        thread.outermost, thread.recording, thread.depth = module, recording, 0

    def module_left(self, module: nn.Module, kwargs: Any, output: Any) -> None:
        thread = self._thread
        recording = thread.recording
        if self.paused or thread.outermost is None:
            return
        name = self._anatomy.names.get(module, "" if module is thread.outermost else None)
        if recording is not None and name is not None:
            self._scan(recording, name, output)
        if self._leaves_outermost(module) and recording is not None:
            if self.wants_probe and self.probe is not None:
                self.probe.kwargs, self.wants_probe = copy_batch(kwargs), False
            if recording is self.running:
                self.model_losses += [loss.detach().clone() for loss in losses_in(output)]
                if not self._training:
                    self.live.add("output", "", float_outputs(output))
            else:
                self._finish_call(recording, kwargs, output)

    def module_failed(self, module: nn.Module) -> None:
        recording = self._thread.recording
        if not self.paused and self._leaves_outermost(module) and recording is not self.running:
            self.discard(recording)

    def discard(self, recording: Recording | None) -> None:
        """Forget a call that raised: its replay would too, and hide the later ones."""
        self.recordings = [one for one in self.recordings if one is not recording]

    def _is_ours(self, module: nn.Module) -> bool:
        inner: nn.Module | None = module
        while inner is not None and inner not in self._anatomy.names:
            inner = wrapped_by(inner)
        if inner is not None and module not in self._anatomy.names:
            if inner is not self._anatomy.model:
                return False
            self.wrappers.add(module)
        return inner is not None

    def _is_inside(self, module: nn.Module) -> bool:
        """No hook runs when Ctrl-C ends a call, so the outermost one may be over after all."""
        thread = self._thread
        if module is not thread.outermost:
            return True
        frame: FrameType | None = sys._getframe(5)  # the first above this call's own
        while frame is not None:
            if frame.f_code.co_name == "_call_impl" and frame.f_locals.get("self") is module:
                thread.depth += 1
                return True
            frame = frame.f_back
        thread.outermost = None
        if thread.recording is not self.running:
            self.discard(thread.recording)
        return False

    def _leaves_outermost(self, module: nn.Module) -> bool:
        thread = self._thread
        if module is not thread.outermost:
            return False
        thread.depth -= 1
        if thread.depth < 0:
            thread.outermost = thread.recording = None
        return thread.depth < 0

    def _scan(self, recording: Recording, name: str, output: Any) -> None:
        if type(output) is Tensor:
            tensors = [output] if output.is_floating_point() else []
        else:
            tensors = float_outputs(output)
        self.live.add(OUTPUT, name, tensors)
        for tensor in tensors if self._training else ():
            if (anchor := gradient_anchor(tensor)) is not None:
                anchor.register_hook(_Hook(self._scan_gradient, recording, name))

    def _scan_gradient(self, recording: Recording, name: str, gradient: Tensor) -> None:
        if not self.paused:
            recording.saw_backward = True
            self.live.add(OUTPUT_GRADIENT, name, [gradient])

    def _finish_call(self, recording: Recording, kwargs: Any, output: Any) -> None:
        recording.kwargs = copy_batch(kwargs)  # which torch hides from a global pre-hook
        if self._training:
            self.live.add("loss", "", losses_in(output))
            for index, anchor in enumerate(seed_anchors(output)):
                anchor.register_hook(_Hook(self._keep_seed, recording, index))
        else:
            self.live.add("output", "", float_outputs(output))
        self._after()

    def _keep_seed(self, recording: Recording, index: int, gradient: Tensor) -> None:
        if self.paused:
            return
        recording.saw_backward = True
        if gradient.numel() * gradient.element_size() <= LARGEST_SEED_BYTES:
            recording.seeds[index] = gradient.detach()
        else:
            recording.seeds[index] = 0.0  # until the scan is read
            self.live.add("seed", (id(recording), index), [gradient])


class _Hook(partial[None]):
    """A tensor hook. torch warns when one is lost in pickling, unless it says that it may be."""

    __torch_unserializable__ = True

    def __call__(self, /, gradient: Tensor | None) -> None:
        if gradient is not None:
            super().__call__(gradient)
