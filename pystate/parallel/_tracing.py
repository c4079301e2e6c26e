"""Turns a call of a model into a graph of aten operations, without touching its weights."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any

import torch
from torch import Tensor, fx, nn

from pystate._common import torch_internals
from pystate._common.nested import Path, describe_path, flatten, rebuilder
from pystate.parallel._checkpointing import recording_checkpoints, warn_of_lost_checkpointing
from pystate.parallel._copies import copy_with, named_tensors, owner_and_key

_PLAIN = (type(None), int, float, complex, str, bytes, Enum, torch.dtype, torch.device)


class Call:
    """The arguments of one call, with the tensors taken out."""

    def __init__(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        tree = args, dict(kwargs)
        self._flat = flatten(tree)
        self._rebuild = rebuilder(tree)
        # The paths are sorted, so that another order of keywords gives the same graph.
        paths = sorted(self._flat.leaves, key=repr)
        self._leaves = {path: self._flat.leaves[path] for path in paths}
        self.tensors = {
            path: leaf for path, leaf in self._leaves.items() if isinstance(leaf, Tensor)
        }
        for path, leaf in self._leaves.items():
            if not isinstance(leaf, (Tensor, *_PLAIN)):
                raise TypeError(
                    f"{describe_path('kwargs' if path[0] else 'args', path[1:])} is a "
                    f"{type(leaf).__name__}, which cannot be traced. Pass the model tensors, "
                    "numbers, strings and None, or lists, tuples and dicts of them."
                )

    def signature(self) -> tuple[Any, ...]:
        """A hashable key. Calls with equal keys have the same graph."""
        return frozenset(self._flat.containers.items()), tuple(
            (path, leaf.shape, leaf.dtype, leaf.requires_grad)
            if isinstance(leaf, Tensor)
            else (path, type(leaf), leaf)
            for path, leaf in self._leaves.items()
        )

    def binder(self) -> Callable[[tuple[Tensor, ...]], Any]:
        """Return a function that rebuilds `(args, kwargs)` around other tensors."""
        rebuild = self._rebuild
        paths = list(self.tensors)
        plain = {path: leaf for path, leaf in self._leaves.items() if path not in self.tensors}
        return lambda tensors: rebuild(plain | dict(zip(paths, tensors, strict=True)))


@dataclass(frozen=True)
class Trace:
    """An exported call, and how its placeholders and outputs map to the model's."""

    module: fx.GraphModule
    sources: dict[str, tuple[str, Any]]
    """By placeholder name: ("parameter", name), ("buffer", name), ("input", position) or
    ("constant", value)."""
    build_output: Callable[[list[Any]], Any]
    """Rebuilds the model's return value from the graph's output tensors."""
    reassigned_buffers: list[str]
    """The buffers to which the call assigns new tensors. These are the graph's last outputs."""


def trace(model: nn.Module, call: Call, device: torch.device, forward: Any = None) -> Trace:
    """Export `call` on a copy of `model` that holds fake tensors.

    For a model whose `forward` has been replaced, pass `forward`: a function that takes the copy
    and returns the method to trace.
    """
    # With meta tensors instead, `torch.tensor(0.5, device=x.device)` would lose its value.
    mode = torch_internals.FakeTensorMode(allow_non_fake_inputs=True)

    def fake(tensor: Tensor) -> Tensor:
        with mode:
            result = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
        if isinstance(tensor, nn.Parameter):
            return nn.Parameter(result, tensor.requires_grad)
        return result.requires_grad_(tensor.requires_grad and tensor.is_leaf)

    try:
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            recording_checkpoints() as checkpoints,
        ):
            clone = copy_with(model, lambda _, tensor: fake(tensor))
            names = _prepare(clone)
            flat = _FlatCall(clone, forward(clone) if forward else clone.forward, call.binder())
            inputs = [
                fake(tensor).requires_grad_(tensor.requires_grad)
                for tensor in call.tensors.values()
            ]
            program = torch.export.export(flat, tuple(inputs), strict=False)
        build_output, reassigned = flat.results[0]
        traced = Trace(program.graph_module, _sources(program, names), build_output, reassigned)
    except Exception as error:
        raise ValueError(
            f"{type(model).__name__} cannot be traced with these inputs. {_explain(error)}"
        ) from error
    if checkpoints and torch.is_grad_enabled():
        warn_of_lost_checkpointing(model)
    return traced


class _Untraceable(Exception):
    """The model cannot be traced, for the reason that the message gives to the user."""


class _FlatCall(nn.Module):
    """Wraps a call so that only tensors go in and out.

    That way torch.export need not know the model's container types.
    """

    def __init__(self, model: nn.Module, run: Any, bind: Any) -> None:
        super().__init__()
        self.model = model
        results: list[Any] = []

        def call(tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            args, kwargs = bind(tensors)
            before = dict(model.named_buffers())
            outputs, build = _split_output(run(*args, **kwargs))
            _refuse_lost_gradients(outputs)
            # torch.export would silently drop `self.total = self.total + x`.
            reassigned = {
                name: new.detach()
                for name, new in model.named_buffers()
                if before.get(name, new) is not new
            }
            results.append((build, list(reassigned)))
            return *outputs, *reassigned.values()

        # The results live in a closure, because torch.export undoes changes to module attributes.
        self._call = call
        self._results = lambda: results

    @property
    def results(self) -> list[Any]:
        """For each call so far: its `Trace.build_output` and its `Trace.reassigned_buffers`."""
        return self._results()

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return self._call(tensors)


def _prepare(clone: nn.Module) -> dict[str, str]:
    """Prepare the copy for export. Return a map from each tensor's names to its first name."""
    first_names: dict[int, str] = {}
    names = {}
    for name, tensor in list(named_tensors(clone)):
        names[name] = first_names.setdefault(id(tensor), name)
        owner, key = owner_and_key(clone, name)
        if key in vars(owner):  # Export would freeze a plain attribute, but not a buffer.
            owner._buffers[key] = vars(owner).pop(key)
    for named in (clone.named_parameters, clone.named_buffers):
        names |= {name: first_names[id(tensor)] for name, tensor in named(remove_duplicate=False)}
    for module in clone.modules():
        # transformers returns a cache by default, which is not a tensor and training does not need.
        if getattr(config := getattr(module, "config", None), "use_cache", None) is True:
            config.use_cache = False  # type: ignore[union-attr]
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            for hook_id, hook in list(hooks.items()):
                if type(getattr(hook, "__self__", None)).__module__.startswith("pystate.monitor."):
                    del hooks[hook_id]
    return names


def _split_output(output: Any) -> tuple[tuple[Tensor, ...], Callable[[list[Any]], Any]]:
    """The tensors in `output`, and a function that rebuilds `output` around other tensors."""
    leaves, rebuild = flatten(output).leaves, rebuilder(output)
    paths = [path for path, leaf in leaves.items() if isinstance(leaf, Tensor)]
    plain: dict[Path, Any] = {
        path: leaf for path, leaf in leaves.items() if not isinstance(leaf, Tensor)
    }
    for path, leaf in plain.items():
        if not isinstance(leaf, _PLAIN):
            raise _Untraceable(
                f"{describe_path('output', path)} is a {type(leaf).__name__}. Return tensors, or "
                "lists, tuples and dicts of them; for a cache, pass use_cache=False."
            )
    if not paths:
        raise _Untraceable("It returns no tensor, so there is nothing to compute.")
    tensors = tuple(leaves[path] for path in paths)
    return tensors, lambda values: rebuild(plain | dict(zip(paths, values, strict=True)))


def _refuse_lost_gradients(outputs: tuple[Tensor, ...]) -> None:
    """Raise if the trace would compute other gradients than the model.

    torch.export drops a custom backward, and freezes a weight that no module of the model holds.
    """
    seen: set[Any] = set()
    pending: list[Any] = [output.grad_fn for output in outputs]
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            raise _Untraceable(
                f"It uses the autograd.Function {type(node).__name__.removesuffix('Backward')}, "
                "whose backward a trace would lose. Write it with torch's own operations."
            )
        if hasattr(node, "variable") and not isinstance(node.variable, torch_internals.FakeTensor):
            raise _unregistered_tensor_error(node.variable)
        seen.add(node)
        pending += [parent for parent, _ in node.next_functions]


def _sources(program: Any, names: dict[str, str]) -> dict[str, tuple[str, Any]]:
    """Build `Trace.sources` from the exported program's signature."""
    sources: dict[str, tuple[str, Any]] = {}
    position = 0
    for spec in program.graph_signature.input_specs:
        kind = spec.kind.name
        if kind == "USER_INPUT":
            sources[spec.arg.name] = "input", position
            position += 1
        elif kind in ("PARAMETER", "BUFFER"):
            sources[spec.arg.name] = kind.lower(), names[spec.target.removeprefix("model.")]
        else:
            value = program.constants[spec.target]
            if getattr(value, "is_meta", False):
                raise _unregistered_tensor_error(value)
            sources[spec.arg.name] = "constant", value
    return sources


def _unregistered_tensor_error(tensor: Tensor) -> _Untraceable:
    return _Untraceable(
        f"It uses a tensor of shape {tuple(tensor.shape)} that none of its modules holds. "
        "Register it as a parameter or a buffer."
    )


def _explain(error: Exception) -> str:
    if isinstance(error, _Untraceable):
        return str(error)
    first_line = str(error).strip().partition("\n")[0]
    reason = f"{type(error).__name__}: {first_line}"
    if "DataDependent" in type(error).__name__:
        return (
            "Its control flow depends on the values in a tensor. Use torch.where or torch.cond "
            f"there, or move that part out of the model. {reason}"
        )
    return f"Check that it runs on them, and that torch.export accepts it. {reason}"
