"""Turns the operations of one iteration into nodes."""

import linecache
import sys
import traceback
import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from pystate._common import torch_internals
from pystate._common.distributed import local
from pystate._common.lines import user_frames
from pystate._common.nested import tensors_in, tensors_with_fields
from pystate._common.text import dtype_name
from pystate._common.tracing import OpLocation, Tracer
from pystate.debugger._graph import MODULE_OUTPUT
from pystate.kernels._unwrap import has_memory

Stack = tuple[tuple[str, int], ...]
_DEEPEST_STACK = 32


@dataclass(eq=False)
class RecordedOp:
    name: str
    kind: str
    op: str
    outputs: list[tuple[str, list[int]]]
    inputs: list[tuple["RecordedOp", int]] = field(default_factory=list)
    stack: Stack = ()
    attributes: dict[str, Any] = field(default_factory=dict)


@dataclass
class _Memory:
    """What is known of a storage: who made each view of it, and who wrote to it last."""

    writer: tuple[RecordedOp, int]
    views: dict[Any, tuple[RecordedOp, int]] = field(default_factory=dict)


class NodeTracer(Tracer):
    """`numbers` lasts from iteration to iteration. `save` gets each output, under its node."""

    def __init__(
        self,
        names: Mapping[nn.Module, str],
        numbers: dict[tuple[str, str], dict[Any, int]],
        save: Callable[[str, int, Tensor], None],
        saves_views: bool,
    ) -> None:
        super().__init__(names)
        self.entries: dict[str, RecordedOp] = {}
        self.paused = False
        self.loss_scale = 1.0
        self._numbers, self._save, self._saves_views = numbers, save, saves_views
        self._calls: Counter[Any] = Counter()
        self._memory: weakref.WeakKeyDictionary[Any, _Memory] = weakref.WeakKeyDictionary()

    def add_value(self, name: str, op: str, tensor: Tensor, **attributes: Any) -> None:
        """A tensor that no operation of this iteration has made, or a gradient."""
        paused, self.paused = self.paused, True
        try:
            values = local(tensor)
            kind = "parameter" if op in ("Parameter", "Buffer") else "operator"
            inputs = [found] if op == "Gradient" and (found := self._producer(values)) else []
            stack = inputs[0][0].stack if inputs else ()
            self._add(RecordedOp(name, kind, op, [], inputs, stack, attributes), [values], [])
        finally:
            self.paused = paused

    def graph(self) -> dict[str, Any]:
        frames: dict[tuple[str, int], int] = {}
        stacks: dict[Stack, int] = {}
        nodes = [
            vars(entry)
            | {
                "inputs": [[producer.name, slot] for producer, slot in entry.inputs],
                "stack": stacks.setdefault(entry.stack, len(stacks)),
            }
            for entry in self.entries.values()
        ]
        return {
            "nodes": nodes,
            "stacks": [[frames.setdefault(one, len(frames)) for one in stack] for stack in stacks],
            "frames": [[*frame, linecache.getline(*frame).strip()] for frame in frames],
        }

    def run(
        self, site: OpLocation, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if self.paused or func is torch.ops.aten.detach.default:
            return func(*args, **kwargs)
        operands = tensors_in((args, kwargs))
        inputs = [found for one in operands if (found := self._producer(one))]
        result = func(*args, **kwargs)
        in_backward = torch_internals.current_autograd_node() is not None
        # Outside the model only what comes of it counts: the loss, but not the loading of data.
        is_ours = site.module is not None or in_backward or any(map(_is_computed, inputs))
        written = [operands[0]] if func._schema.is_mutable and operands else []
        outputs = tensors_in(result)
        if not (is_ours and outputs) or func.namespace in ("c10d", "profiler"):
            return result

        op = func.overloadpacket.__name__
        if op == "mul" and site.module is None and len(operands) == 2 and _in_grad_scaler():
            self.loss_scale = float(operands[1])
        place = {None: "(outside)", "": "(model)"}.get(site.module, site.module)
        forward: RecordedOp | None = site.tag if site.backward else None
        scope = f"Backward/{forward.name if forward else place}" if site.backward else str(place)
        scope = f"Recomputed/{scope}" if in_backward and not site.backward else scope
        stack = forward.stack if forward else _current_stack()
        is_new = not inputs or op.endswith("_like") or op.startswith("new_")
        attributes = {
            key: True
            for key in ("from_input", "from_weight")
            if not is_new and any(producer.attributes.get(key) for producer, _ in inputs)
        }
        name = self._name(scope, op, stack[:1])
        self.tag = entry = RecordedOp(name, "operator", str(func), [], inputs, stack, attributes)
        self._add(
            entry,
            outputs,
            written,
            keep="empty" not in op and (self._saves_views or not func.is_view),
        )
        return result

    def _leave_module(self, module: nn.Module, args: Any, output: Any) -> None:
        name, is_forward = (
            self._names.get(id(module)),
            torch_internals.current_autograd_node() is None,
        )
        if name is not None and is_forward and not self.paused and self.is_active_here():
            self.paused = True
            try:
                self._add_outputs(name, output)
            finally:
                self.paused = False
        super()._leave_module(module, args, output)

    def _add_outputs(self, module: str, output: Any) -> None:
        self._calls[module] += 1
        again = f"#{self._calls[module]}" if self._calls[module] > 1 else ""
        if tensors := [local(one) for _, one in tensors_with_fields(output)]:
            inputs = [found for one in tensors if (found := self._producer(one))]
            name = f"Outputs/{module or '(model)'}{again}"
            self._add(RecordedOp(name, "operator", MODULE_OUTPUT, [], inputs), tensors, [])

    def _name(self, scope: str, op: str, line: Stack) -> str:
        """Numbered by the line that calls it, so that a branch not taken renames no other node."""
        self._calls[scope, op, line] += 1
        numbers = self._numbers.setdefault((scope, op), {})
        return (
            f"{scope}/{op}-{numbers.setdefault((line, self._calls[scope, op, line]), len(numbers))}"
        )

    def _add(
        self, entry: RecordedOp, outputs: list[Tensor], written: list[Tensor], keep: bool = True
    ) -> None:
        self.entries.pop(entry.name, None)  # a gradient that has been added to
        self.entries[entry.name] = entry
        for slot, output in enumerate(outputs):
            shape = [] if output.is_nested else list(output.shape)
            entry.outputs.append((dtype_name(output.dtype), shape))
            if _is_plain(output) and entry.op not in ("Gradient", MODULE_OUTPUT):
                storage = output.untyped_storage()
                if storage not in self._memory or any(output is one for one in written):
                    self._memory[storage] = _Memory((entry, slot))
                self._memory[storage].views[_geometry(output)] = entry, slot
            if keep:
                self._save(entry.name, slot, output)

    def _producer(self, tensor: Tensor) -> tuple[RecordedOp, int] | None:
        memory = self._memory.get(tensor.untyped_storage()) if _is_plain(tensor) else None
        return None if memory is None else memory.views.get(_geometry(tensor), memory.writer)


def _is_plain(tensor: Tensor) -> bool:
    strided = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta)
    return has_memory(tensor) or (strided and not tensor.is_cpu and not tensor.is_cuda)


def _is_computed(source: tuple[RecordedOp, int]) -> bool:
    return source[0].op != "Input"


def _geometry(tensor: Tensor) -> Any:
    return tensor.storage_offset(), tensor.shape, tensor.stride()


def _in_grad_scaler() -> bool:
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_code is torch.amp.GradScaler.scale.__code__ for frame, _ in frames)


def _current_stack() -> Stack:
    frames = zip(user_frames(sys._getframe()), range(_DEEPEST_STACK), strict=False)
    return tuple((frame.f_code.co_filename, frame.f_lineno) for frame, _ in frames)
