"""Turns the operations of one iteration into the nodes of a graph."""

import linecache
import sys
import threading
import traceback
import weakref
from collections import Counter
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor, nn

from pystate._common import torch_internals
from pystate._common.distributed import local
from pystate._common.lines import user_frames
from pystate._common.nested import tensors_in, tensors_with_fields
from pystate._common.text import dtype_name
from pystate._common.tracing import OpLocation, Tracer, log_sum_outputs
from pystate._common.wrappers import identity_of
from pystate.debugger._graph import MODULE_OUTPUT
from pystate.kernels._unwrap import has_storage

Stack = tuple[tuple[str, int], ...]
_MAX_STACK_DEPTH = 32


@dataclass(eq=False)
class RecordedOp:
    """One node of the graph. The field names are the keys of a node in the graph file."""

    name: str
    kind: str
    op: str
    outputs: list[tuple[str, list[int]]]
    inputs: list[tuple["RecordedOp", int]] = field(default_factory=list)
    stack: Stack = ()
    attributes: dict[str, Any] = field(default_factory=dict)


@dataclass
class _StorageProducers:
    """The node and slot that last wrote to a storage, and those that made each view of it."""

    writer: tuple[RecordedOp, int]
    views: dict[Any, tuple[RecordedOp, int]] = field(default_factory=dict)


class NodeTracer(Tracer):
    """A dispatch mode that makes a node for each operation, and calls `save` on its outputs.

    `save` takes the node's name, the slot and the tensor. `op_numbers` is shared by the tracers of
    all iterations, so that an operation keeps its name from one to the next.
    """

    def __init__(
        self,
        names: Mapping[nn.Module, str],
        op_numbers: dict[tuple[str, str], dict[Any, int]],
        save: Callable[[str, int, Tensor], None],
        saves_views: bool,
    ) -> None:
        super().__init__(names)
        self.entries: dict[str, RecordedOp] = {}
        self.paused = False
        self.loss_scale = 1.0
        self._thread = threading.get_ident()
        self._op_numbers = op_numbers
        self._save = save
        self._saves_views = saves_views
        self._calls: Counter[Any] = Counter()
        self._storages: weakref.WeakKeyDictionary[Any, _StorageProducers] = (
            weakref.WeakKeyDictionary()
        )

    def add_value(self, name: str, op: str, tensor: Tensor, **attributes: Any) -> None:
        """Add a node for a parameter, a buffer, an input or a gradient."""
        was_paused = self.paused
        self.paused = True
        try:
            values = local(tensor)
            kind = "parameter" if op in ("Parameter", "Buffer") else "operator"
            producer = self._producer(values) if op == "Gradient" else None
            inputs = [producer] if producer else []
            stack = inputs[0][0].stack if inputs else ()
            self._add(RecordedOp(name, kind, op, [], inputs, stack, attributes), [values], [])
        finally:
            self.paused = was_paused

    def graph(self) -> dict[str, Any]:
        """The content of the graph file. Each stack and each frame is stored only once."""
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
            "stacks": [
                [frames.setdefault(frame, len(frames)) for frame in stack] for stack in stacks
            ],
            "frames": [[*frame, linecache.getline(*frame).strip()] for frame in frames],
        }

    def run(
        self, site: OpLocation, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if self.paused or func is torch.ops.aten.detach.default:
            return func(*args, **kwargs)
        operands = tensors_in((args, kwargs))
        inputs = [origin for operand in operands if (origin := self._producer(operand))]
        result = func(*args, **kwargs)
        in_backward = torch_internals.current_autograd_node() is not None
        # Outside the model, only what derives from it is recorded: the loss, but not data loading.
        is_relevant = site.module is not None or in_backward or any(map(_is_computed, inputs))
        written = [operands[0]] if func._schema.is_mutable and operands else []
        outputs = tensors_in(result)
        if not (is_relevant and outputs) or func.namespace in ("c10d", "profiler"):
            return result

        op = func.overloadpacket.__name__
        if op == "mul" and site.module is None and len(operands) == 2 and _in_grad_scaler():
            self.loss_scale = float(operands[1])
        module_name = {None: "(outside)", "": "(model)"}.get(site.module, site.module)
        forward: RecordedOp | None = site.tag if site.backward else None
        scope = (
            f"Backward/{forward.name if forward else module_name}"
            if site.backward
            else str(module_name)
        )
        if in_backward and not site.backward:
            scope = f"Recomputed/{scope}"
        stack = forward.stack if forward else self._stack_here(in_backward)
        # A factory such as zeros_like does not depend on the values of its input.
        is_factory = not inputs or op.endswith("_like") or op.startswith("new_")
        attributes = {
            key: True
            for key in ("from_input", "from_weight")
            if not is_factory and any(producer.attributes.get(key) for producer, _ in inputs)
        }
        name = self._name(scope, op, stack[:1])
        self.tag = entry = RecordedOp(name, "operator", str(func), [], inputs, stack, attributes)
        # torch.empty and its relatives return uninitialized memory, which is not worth saving.
        keep = "empty" not in op and (self._saves_views or not func.is_view)
        self._add(entry, outputs, written, keep, log_sum_outputs(func))
        return result

    def _stack_here(self, in_backward: bool) -> Stack:
        """The file and line of each frame of the user's code, innermost first.

        A GPU's backward runs in a thread of autograd's, while the one that called it waits.
        """
        frames = user_frames(sys._getframe())
        if in_backward and threading.get_ident() != self._thread:
            frames = chain(frames, user_frames(sys._current_frames().get(self._thread)))
        innermost = islice(frames, _MAX_STACK_DEPTH)
        return tuple((frame.f_code.co_filename, frame.f_lineno) for frame in innermost)

    def _leave_module(self, module: nn.Module, args: Any, output: Any) -> None:
        name = self._names.get(identity_of(module))
        is_forward = torch_internals.current_autograd_node() is None
        if name is not None and is_forward and not self.paused and self.is_active_here():
            self.paused = True
            try:
                self._add_outputs(name, output)
            finally:
                self.paused = False
        super()._leave_module(module, args, output)

    def _add_outputs(self, module: str, output: Any) -> None:
        self._calls[module] += 1
        call_suffix = f"#{self._calls[module]}" if self._calls[module] > 1 else ""
        if tensors := [local(tensor) for _, tensor in tensors_with_fields(output)]:
            inputs = [origin for tensor in tensors if (origin := self._producer(tensor))]
            name = f"Outputs/{module or '(model)'}{call_suffix}"
            self._add(RecordedOp(name, "operator", MODULE_OUTPUT, [], inputs), tensors, [])

    def _name(self, scope: str, op: str, line: Stack) -> str:
        """Name an operation. Its number belongs to the line that calls it.

        That way, a branch that is not taken does not rename the other nodes.
        """
        self._calls[scope, op, line] += 1
        numbers = self._op_numbers.setdefault((scope, op), {})
        number = numbers.setdefault((line, self._calls[scope, op, line]), len(numbers))
        return f"{scope}/{op}-{number}"

    def _add(
        self,
        entry: RecordedOp,
        outputs: list[Tensor],
        written: list[Tensor],
        keep: bool = True,
        unsaved: Container[int] = (),
    ) -> None:
        self.entries.pop(entry.name, None)  # An accumulated gradient moves to the end.
        self.entries[entry.name] = entry
        for slot, output in enumerate(outputs):
            shape = [] if output.is_nested else list(output.shape)
            entry.outputs.append((dtype_name(output.dtype), shape))
            if has_storage(output) and entry.op not in ("Gradient", MODULE_OUTPUT):
                storage = output.untyped_storage()
                if storage not in self._storages or any(output is target for target in written):
                    self._storages[storage] = _StorageProducers((entry, slot))
                self._storages[storage].views[_geometry(output)] = entry, slot
            if keep and slot not in unsaved:
                self._save(entry.name, slot, output)

    def _producer(self, tensor: Tensor) -> tuple[RecordedOp, int] | None:
        """The node and slot that produced `tensor`, or None if this iteration has not seen it."""
        producers = self._storages.get(tensor.untyped_storage()) if has_storage(tensor) else None
        return (
            None if producers is None else producers.views.get(_geometry(tensor), producers.writer)
        )


def _is_computed(source: tuple[RecordedOp, int]) -> bool:
    return source[0].op != "Input"


def _geometry(tensor: Tensor) -> Any:
    return tensor.storage_offset(), tensor.shape, tensor.stride()


def _in_grad_scaler() -> bool:
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_code is torch.amp.GradScaler.scale.__code__ for frame, _ in frames)
