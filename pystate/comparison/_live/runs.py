"""What a run of either model does at each call of a module, and the record of the reference's."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from pystate._common import torch_internals
from pystate._common.lines import NO_LINE
from pystate._common.nested import Path
from pystate._common.tracing import Tracer
from pystate._common.wrappers import unwrapped
from pystate.comparison._live.dropout import WithoutDropout
from pystate.comparison._live.leaves import leaves_of, results_of
from pystate.comparison._live.sides import Batch, Side
from pystate.comparison._rounding import coarsest_eps, eps_of
from pystate.kernels._unwrap import unobserved
from pystate.monitor._live.calls import never_compiled, passes_to_the_compiler
from pystate.monitor._live.recording import current_autocast

Key = tuple[str, int]
"""A module's name in the reference, and the number of its call."""
Edge = tuple[Any, int]
"""A node of the autograd graph, and the number of its output."""
ROOT: Key = "", 0
_TF32_EPS = 2.0**-10


class RunSettings(NamedTuple):
    batch: Batch
    backward: bool
    drops_out: bool
    padding: Tensor | None


@dataclass(eq=False)
class BoundaryValue:
    """A tensor of the reference, as it was when it entered or left a module."""

    tensor: Tensor
    edges: tuple[Edge | None, Edge | None]


@dataclass(eq=False)
class ModuleCall:
    key: Key
    parent: "ModuleCall | None"
    eps: float
    """Of the coarsest dtype that its own code has met."""
    first_dropout: int
    inputs: dict[Path, BoundaryValue] = field(default_factory=dict)
    outputs: dict[Path, BoundaryValue] = field(default_factory=dict)
    random: list[Tensor] = field(default_factory=list)
    dropouts: list[float] = field(default_factory=list)
    has_graph: bool = field(default_factory=torch.is_grad_enabled)
    """It is false under no_grad, and so in a reentrant checkpoint."""
    is_judged: bool = True
    """It is false once a value has reached it that could not be handed over."""


class ModelRun:
    """One forward, and perhaps its backward. Subclasses say what happens at each boundary."""

    def __init__(self, side: Side, other: Side, settings: RunSettings) -> None:
        self.side, self.settings = side, settings
        self.counts: Counter[str] = Counter()
        self.calls: dict[Key, ModuleCall] = {}
        self.stack: list[ModuleCall] = []
        self.dropouts: list[float] = []
        self.has_drawn = False
        self.other = other
        self._owners: list[tuple[int, Key]] = []

    def run(self, tracer: Tracer | None = None) -> None:
        side, settings = self.side, self.settings
        with side.isolated(self._listen, settings.backward), ExitStack() as stack:
            args, kwargs = side.own_batch(settings.batch, self.other, settings.backward)
            self.before_forward(stack)
            random = self.random_state()
            if not settings.drops_out:
                stack.enter_context(WithoutDropout(self.dropouts))
            if tracer is None:
                output = side.model(*args, **kwargs)
            else:
                output = stack.enter_context(tracer).call(NO_LINE, side.model, *args, **kwargs)
            with unobserved():
                self.has_drawn = not all(map(torch.equal, random, self.random_state()))
            if settings.backward:
                self.run_backward(output)

    def before_forward(self, cleanup: ExitStack) -> None:
        pass

    def enter(self, call: ModuleCall, module: nn.Module, inputs: dict[Path, Tensor]) -> bool:
        """Returns whether the call is followed. If not, it counts as its caller's own code."""
        raise NotImplementedError

    def leave(self, call: ModuleCall, outputs: dict[Path, Tensor]) -> None:
        raise NotImplementedError

    def pass_over(self, outputs: dict[Path, Tensor]) -> None:
        """A call that is not followed has returned these."""

    def run_backward(self, output: Any) -> None:
        raise NotImplementedError

    def owner_of(self, node: Any) -> Key:
        """The call whose own code has made this node of the graph."""
        place = bisect_right(self._owners, node._sequence_nr(), key=itemgetter(0))
        return self._owners[place - 1][1] if place else ROOT

    def owner_now(self) -> tuple[Key, str] | None:
        """The call whose own code is running, and the phase."""
        if (node := torch_internals.current_autograd_node()) is not None:
            return self.owner_of(node), "backward"
        return (self.stack[-1].key, "forward") if self.stack else None

    def random_state(self) -> list[Tensor]:
        return [one.get_state() for one in self.generators()]

    def generators(self) -> list[torch.Generator]:
        indices = [one.index for one in self.side.devices if one.type == "cuda"]
        return [torch.default_generator, *(torch.cuda.default_generators[n] for n in indices)]

    @passes_to_the_compiler
    def _listen(self, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = self._enter(module, args, kwargs)
        output = forward(*args, **kwargs)
        self._leave(call, output)
        return output

    @never_compiled
    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> ModuleCall | None:
        if torch_internals.current_graph_task_id() != -1:
            return None  # A checkpoint is being recomputed.
        name, parent = self.side.keys[module], self.stack[-1] if self.stack else None
        call = ModuleCall((name, self.counts[name]), parent, 0, len(self.dropouts))
        self.counts[name] += 1
        with unobserved():
            inputs = leaves_of({**dict(enumerate(args)), **kwargs})
            call.eps = max(_eps_of_module(module), coarsest_eps(*inputs.values()))
            if parent is not None:
                parent.eps = max(parent.eps, coarsest_eps(*inputs.values()))
            if not self.enter(call, module, inputs):
                if parent is not None:
                    parent.eps = max(parent.eps, call.eps)
                return None
        self.calls[call.key] = call
        self.stack.append(call)
        self._note_owner()
        return call

    @never_compiled
    def _leave(self, call: ModuleCall | None, output: Any) -> None:
        if torch_internals.current_graph_task_id() != -1:
            return
        with unobserved():
            outputs = results_of(output) if call and call.key == ROOT else leaves_of(output)
            if call is None:
                return self.pass_over(outputs)
            del self.stack[self.stack.index(call) :]  # The model may have caught an exception.
            for one in filter(None, (call, call.parent)):
                one.eps = max(one.eps, coarsest_eps(*outputs.values()))
            call.dropouts = sorted(self.dropouts[call.first_dropout :])
            self.leave(call, outputs)
        self._note_owner()

    def _note_owner(self) -> None:
        owner = self.stack[-1].key if self.stack else ROOT
        self._owners.append((torch_internals.next_autograd_sequence_nr(), owner))


class CallTracer(Tracer):
    """It attends to the own code of some calls, each in forward or in backward."""

    def __init__(self, run: ModelRun, wanted: Collection[tuple[Key, str]]) -> None:
        super().__init__(run.side.names)
        self.followed, self.wanted = run, wanted


class ValueCopies:
    """A tensor that passes several boundaries unchanged has one copy."""

    def __init__(self) -> None:
        self._known = WeakIdKeyDictionary()

    def take(self, tensors: dict[Path, Tensor]) -> dict[Path, BoundaryValue]:
        return {path: self._take(one) for path, one in tensors.items()}

    def _take(self, tensor: Tensor) -> BoundaryValue:
        version, value = self._known.get(tensor, (None, None))
        if version != version_of(tensor):
            value = BoundaryValue(
                tensor.detach().resolve_conj().resolve_neg().clone(), edges_of(tensor)
            )
            self._known[tensor] = version_of(tensor), value
        assert isinstance(value, BoundaryValue)
        return value


def version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def edges_of(tensor: Tensor) -> tuple[Edge | None, Edge | None]:
    """Its own, and its base's: a view drops out of the graph if it is changed in place."""
    base = tensor._base
    if base is not None and not (base.numel() == tensor.numel() and tensor.is_contiguous()):
        base = None
    return _edge_of(tensor), _edge_of(base) if base is not None and base.is_contiguous() else None


def _edge_of(tensor: Tensor) -> Edge | None:
    return None if tensor.grad_fn is None else (tensor.grad_fn, tensor.output_nr)


def _eps_of_module(module: nn.Module) -> float:
    inner = unwrapped(module)
    own = [x for x in (*inner._parameters.values(), *inner._buffers.values()) if x is not None]
    eps = max([coarsest_eps(*own), *map(eps_of, current_autocast().values())])
    if own and own[0].is_cuda:
        is_convolution = isinstance(inner, (nn.modules.conv._ConvNd, nn.RNNBase))
        backends: Any = torch.backends
        backend = backends.cudnn.conv if is_convolution else backends.cuda.matmul
        eps = max(eps, _TF32_EPS if backend.fp32_precision == "tf32" else 0)
    return eps
