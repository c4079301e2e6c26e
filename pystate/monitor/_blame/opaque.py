"""Tells a replay's tracer where each custom Function and each CUDA graph begins and ends."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import torch
from torch.autograd.function import Function, FunctionCtx

from pystate._common.nested import tensors_in
from pystate._common.patches import patched, replaced
from pystate._common.tracing import OpLocation
from pystate.kernels._unwrap import plain_torch, unobserved
from pystate.monitor._blame.diagnosis import describe_tensor
from pystate.monitor._blame.tracer import BlameTracer
from pystate.monitor._blame.unseen import OpaqueCall
from pystate.monitor._blame.values import nonfinite_values, values_of

_FORWARD_CALL = "_pystate_forward_call"


@contextmanager
def following_opaque_calls(blame: BlameTracer) -> Iterator[None]:
    """Wraps each Function's own methods, since an alias of `apply` would bypass a patch of that."""
    with ExitStack() as stack:
        for function_class in set(_subclasses_of(Function)):
            for name in ("forward", "backward"):
                if isinstance(method := vars(function_class).get(name), staticmethod):
                    op = f"{function_class.__name__}.apply"
                    wrapper = _following(blame, op, method.__func__, name == "backward")
                    stack.enter_context(replaced(function_class, name, staticmethod(wrapper)))
        replay = torch.cuda.CUDAGraph.replay

        @wraps(replay)
        def replay_graph(graph: Any) -> None:
            unseen = blame.origin_tracker.unseen
            if blame.is_active_here() and not unseen.running:
                # Its inputs are static tensors, which the step has just written to.
                site = _site_here(blame, "CUDAGraph.replay")
                unseen.last_graph = OpaqueCall(site, unseen.spreading())
            replay(graph)

        stack.enter_context(patched("torch.cuda:CUDAGraph.replay", lambda _: replay_graph))
        yield


def _following(
    blame: BlameTracer, op: str, method: Callable[..., Any], is_backward: bool
) -> Callable[..., Any]:
    tracker = blame.origin_tracker

    @wraps(method)
    def followed(*args: Any, **kwargs: Any) -> Any:
        if not blame.is_active_here():
            return method(*args, **kwargs)
        context = args[0] if args and isinstance(args[0], FunctionCtx) else None
        call = OpaqueCall(_site_here(blame, op), [], first_origin=len(tracker.shadow.origins))
        with unobserved():
            inputs = tensors_in((args, kwargs))
            call.inherited = [origin for tensor in inputs for origin in tracker.origins_of(tensor)]
            call.operands = [
                describe_tensor(x) for x in map(values_of, inputs[:5]) if x is not None
            ]
        if is_backward:
            forward: OpaqueCall | None = getattr(context, _FORWARD_CALL, None)
            call.site = (call.site if forward is None else forward.site)._replace(backward=True)
            if forward is not None and not call.inherited:  # It reads what forward has saved.
                call.inherited = [*forward.inherited, *filter(None, [forward.culprit])]
        elif context is not None:
            setattr(context, _FORWARD_CALL, call)
        tracker.unseen.running.append(call)
        try:
            result = method(*args, **kwargs)
            with unobserved(), plain_torch():
                for output in tensors_in(result):
                    if (values := nonfinite_values(output)) is None:
                        continue
                    if tracker.source_of(values)[0] == "other":  # It may be a graph's static one.
                        tracker.unseen.adopt(values)
                    tracker.assign(values, tracker.origin_masks(output, values), call.site)
            return result
        finally:
            tracker.unseen.running.pop()

    return followed


def _site_here(blame: BlameTracer, op: str) -> OpLocation:
    module, line, own_line = blame.position()
    return OpLocation(op, module, line, own_line=own_line)


def _subclasses_of(base: type[Function]) -> Iterator[type[Function]]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _subclasses_of(subclass)
