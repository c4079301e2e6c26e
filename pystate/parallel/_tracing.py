"""Turns a call of a model into a graph of aten operations, without touching its weights."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any

import torch
from torch import Tensor, fx, nn

from pystate._common import torch_internals
from pystate._common.nested import Path, describe_path, flatten, rebuilder
from pystate.monitor._underflow.hooks import ModuleHooks
from pystate.parallel._checkpointing import noticing_checkpoints, warn_of_lost_checkpointing
from pystate.parallel._copies import copy_with, named_tensors, owner_and_key

_PLAIN = (type(None), int, float, complex, str, bytes, Enum, torch.dtype, torch.device)


class Call:
    """The arguments of one call, with the tensors taken out."""

    def __init__(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        tree = args, dict(kwargs)
        self._flat, self._rebuild = flatten(tree), rebuilder(tree)
        # Sorted, so that the order of keywords does not make another graph.
        paths = sorted(self._flat.leaves, key=repr)
        self._leaves = {path: self._flat.leaves[path] for path in paths}
        self.tensors = {path: x for path, x in self._leaves.items() if isinstance(x, Tensor)}
        for path, leaf in self._leaves.items():
            if not isinstance(leaf, (Tensor, *_PLAIN)):
                raise TypeError(
                    f"{describe_path('kwargs' if path[0] else 'args', path[1:])} is a "
                    f"{type(leaf).__name__}, which cannot be traced. Pass the model tensors, "
                    "numbers, strings and None, or lists, tuples and dicts of them."
                )

    def signature(self) -> tuple[Any, ...]:
        """Calls with equal signatures have the same graph."""
        return frozenset(self._flat.containers.items()), tuple(
            (path, x.shape, x.dtype, x.requires_grad)
            if isinstance(x, Tensor)
            else (path, type(x), x)
            for path, x in self._leaves.items()
        )

    def binder(self) -> Callable[[tuple[Tensor, ...]], Any]:
        """A function from other tensors to `(args, kwargs)`."""
        rebuild, paths = self._rebuild, list(self.tensors)
        plain = {path: x for path, x in self._leaves.items() if path not in self.tensors}
        return lambda tensors: rebuild(plain | dict(zip(paths, tensors, strict=True)))


@dataclass(frozen=True)
class Trace:
    module: fx.GraphModule
    sources: dict[str, tuple[str, Any]]
    """For a placeholder: "parameter" or "buffer" and a name, "input" and a position, or
    "constant" and a value."""
    build_output: Callable[[list[Any]], Any]
    replaced: list[str]
    """The buffers that the call assigns anew. Their values are the graph's last outputs."""


def trace(model: nn.Module, call: Call, device: torch.device, forward: Any = None) -> Trace:
    """`forward` is given for a model whose own has been replaced: it gets the copy to call."""
    # Not meta tensors: `torch.tensor(0.5, device=x.device)` would lose its value.
    mode = torch_internals.FakeTensorMode(allow_non_fake_inputs=True)

    def fake(tensor: Tensor) -> Tensor:
        with mode:
            made = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
        if isinstance(tensor, nn.Parameter):
            return nn.Parameter(made, tensor.requires_grad)
        return made.requires_grad_(tensor.requires_grad and tensor.is_leaf)

    try:
        with torch.inference_mode(False), torch.enable_grad(), noticing_checkpoints() as lost:
            twin = copy_with(model, lambda _, tensor: fake(tensor))
            names = _prepare(twin)
            flat = _FlatCall(twin, forward(twin) if forward else twin.forward, call.binder())
            inputs = [fake(x).requires_grad_(x.requires_grad) for x in call.tensors.values()]
            program = torch.export.export(flat, tuple(inputs), strict=False)
        traced = Trace(program.graph_module, _sources(program, names), *flat.found[0])
    except Exception as error:
        raise ValueError(
            f"{type(model).__name__} cannot be traced with these inputs. {_explain(error)}"
        ) from error
    if lost and torch.is_grad_enabled():
        warn_of_lost_checkpointing(model)
    return traced


class _Untraceable(Exception):
    pass


class _FlatCall(nn.Module):
    """Only tensors go in and out, so torch.export need not know the model's containers."""

    def __init__(self, model: nn.Module, run: Any, bind: Any) -> None:
        super().__init__()
        self.model = model
        found: list[Any] = []

        def call(tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            args, kwargs = bind(tensors)
            before = dict(model.named_buffers())
            outputs, build = _split_output(run(*args, **kwargs))
            _refuse_lost_gradients(outputs)
            # torch.export would drop `self.total = self.total + x` without a word.
            replaced = {
                name: new.detach()
                for name, new in model.named_buffers()
                if before.get(name, new) is not new
            }
            found.append((build, list(replaced)))
            return *outputs, *replaced.values()

        # In closures, because torch.export undoes changes to a module's attributes.
        self._call, self._found = call, lambda: found

    @property
    def found(self) -> list[Any]:
        return self._found()

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return self._call(tensors)


def _prepare(twin: nn.Module) -> dict[str, str]:
    """Readies the copy for export. Returns, for each name of a tensor, the first that it has."""
    first: dict[int, str] = {}
    names = {}
    for name, tensor in list(named_tensors(twin)):
        names[name] = first.setdefault(id(tensor), name)
        owner, key = owner_and_key(twin, name)
        if key in vars(owner):  # as a buffer, it is looked up at each call and not frozen
            owner._buffers[key] = vars(owner).pop(key)
    for tied in (twin.named_parameters, twin.named_buffers):
        names |= {name: first[id(tensor)] for name, tensor in tied(remove_duplicate=False)}
    for module in twin.modules():
        # transformers returns a cache by default, which is no tensor and no use in training.
        if getattr(config := getattr(module, "config", None), "use_cache", None) is True:
            config.use_cache = False  # type: ignore[union-attr]
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            for number, hook in list(hooks.items()):
                if isinstance(getattr(hook, "__self__", None), ModuleHooks):
                    del hooks[number]
    return names


def _split_output(output: Any) -> tuple[tuple[Tensor, ...], Callable[[list[Any]], Any]]:
    leaves, rebuild = flatten(output).leaves, rebuilder(output)
    paths = [path for path, leaf in leaves.items() if isinstance(leaf, Tensor)]
    plain: dict[Path, Any] = {path: x for path, x in leaves.items() if not isinstance(x, Tensor)}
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
    """torch.export drops a custom backward, and freezes a weight that it cannot name."""
    seen: set[Any] = set()
    waiting: list[Any] = [output.grad_fn for output in outputs]
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            raise _Untraceable(
                f"It uses the autograd.Function {type(node).__name__.removesuffix('Backward')}, "
                "whose backward a trace would lose. Write it with torch's own operations."
            )
        if hasattr(node, "variable") and not isinstance(node.variable, torch_internals.FakeTensor):
            raise _stray(node.variable)
        seen.add(node)
        waiting += [parent for parent, _ in node.next_functions]


def _sources(program: Any, names: dict[str, str]) -> dict[str, tuple[str, Any]]:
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
                raise _stray(value)
            sources[spec.arg.name] = "constant", value
    return sources


def _stray(tensor: Tensor) -> _Untraceable:
    return _Untraceable(
        f"It uses a tensor of shape {tuple(tensor.shape)} that none of its modules holds. "
        "Register it as a parameter or a buffer."
    )


def _explain(error: Exception) -> str:
    if isinstance(error, _Untraceable):
        return str(error)
    reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    if "DataDependent" in type(error).__name__:
        return (
            "Its control flow depends on the values in a tensor. Use torch.where or torch.cond "
            f"there, or move that part out of the model. {reason}"
        )
    return f"Check that it runs on them, and that torch.export accepts it. {reason}"
