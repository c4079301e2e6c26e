"""Chooses the adapter for each optimizer and each wrapper."""

from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from pystate._common.distributed import is_dtensor
from pystate._common.model_index import ModelIndex
from pystate._common.wrappers import loaded_class
from pystate.monitor._stacks.base import Stack
from pystate.monitor._stacks.by_hand import WatchedByHand
from pystate.monitor._stacks.ddp import DataParallelStack, WatchedRedundancyOptimizer
from pystate.monitor._stacks.deepspeed import EngineStack, adapt_engine, find_engine
from pystate.monitor._stacks.fsdp import FlatStack, MeshStack
from pystate.monitor._stacks.layerwise import WatchedLayers
from pystate.monitor._stacks.optimizers import WatchedOptimizer
from pystate.monitor._stacks.paged import WatchedPages

_ADAPTERS_BY_CLASS_NAME: dict[str, type[WatchedOptimizer]] = {
    "ZeroRedundancyOptimizer": WatchedRedundancyOptimizer,
    "LayerWiseDummyOptimizer": WatchedLayers,
    "UpdatesByHand": WatchedByHand,
}
_MEGATRON = (
    "watch does not support Megatron-core: {}. It would see no gradient, and a replay would add to "
    "the real ones. Use Megatron's own checks for NaN, or DebugUnderflowOverflow for the forward."
)


def unwrap_optimizers(given: Any, scaler: Any) -> tuple[list[Any], Any]:
    """Return the optimizers inside any accelerate or Lightning wrappers, and the GradScaler.

    The scaler is `scaler`, or else one that a wrapper holds. A disabled scaler is returned as None.
    """
    if given is None:
        given = []
    elif not isinstance(given, (list, tuple)):
        given = [given]
    optimizers = []
    for optimizer in given:
        if _package_of(optimizer) == "megatron":
            raise TypeError(_MEGATRON.format(f"the optimizer is its {type(optimizer).__name__}"))
        while _is_optimizer(inner := getattr(optimizer, "optimizer", None)):
            scaler = scaler or getattr(optimizer, "scaler", None)
            is_scheduler = not isinstance(optimizer, Optimizer) and hasattr(
                optimizer, "get_last_lr"
            )
            if is_scheduler or _package_of(optimizer) == "deepspeed":
                break
            optimizer = inner
        if not _is_optimizer(optimizer):
            raise TypeError(
                f"watch: optimizer is a {type(optimizer).__name__}, not a torch.optim.Optimizer."
            )
        optimizers.append(optimizer)
    if scaler is not None and not hasattr(scaler, "get_scale"):
        raise TypeError(f"watch: scaler is a {type(scaler).__name__}, not a torch.amp.GradScaler.")
    return optimizers, scaler if scaler is not None and scaler.is_enabled() else None


def refuse_unknown_gradients(model: nn.Module) -> None:
    """Raise TypeError if the model keeps its gradients in `main_grad`, as Megatron-core does."""
    for name, parameter in model.named_parameters():
        if vars(parameter).get("main_grad") is not None:
            raise TypeError(_MEGATRON.format(f"the gradient of {name} lies in its main_grad"))


def adapt_optimizers(optimizers: list[Any], model_index: ModelIndex) -> list[WatchedOptimizer]:
    """Return an adapter for each distinct optimizer, except those that are part of another."""
    adapters = {}
    for optimizer in optimizers:
        adapter = _adapt(optimizer, model_index)
        adapters[id(adapter.optimizer)] = adapter
    inner_ids = {
        id(part)
        for adapter in adapters.values()
        for part in adapter.parts()
        if part is not adapter.optimizer
    }
    return [adapter for adapter in adapters.values() if id(adapter.optimizer) not in inner_ids]


def may_be_taken_over() -> bool:
    """Whether a loaded library may wrap a watched optimizer in an optimizer of its own."""
    return bool(loaded_class("DeepSpeedEngine"))


def stacks_of_wrappers(modules: Iterable[nn.Module]) -> list[Stack]:
    """Return a `Stack` for each of `modules` that is a DDP, FSDP1 or DeepSpeed wrapper."""
    adapters: list[tuple[Any, Any]] = [
        (DistributedDataParallel, DataParallelStack),
        (loaded_class("FullyShardedDataParallel"), FlatStack),
        (loaded_class("DeepSpeedEngine"), EngineStack),
    ]
    return [
        adapter(module)
        for module in modules
        for wrapper_class, adapter in adapters
        if isinstance(module, wrapper_class)
    ]


def stacks_of(model_index: ModelIndex, wrappers: Iterable[nn.Module]) -> list[Stack]:
    """Return the stacks of the wrappers around and inside the model, and of its DTensors."""
    shards = list(filter(is_dtensor, model_index.model.parameters()))
    meshes = [MeshStack(shards, model_index.names)] if shards else []
    return [*stacks_of_wrappers(dict.fromkeys([*wrappers, *model_index.names])), *meshes]


def _adapt(optimizer: Any, model_index: ModelIndex) -> WatchedOptimizer:
    if (engine := find_engine(optimizer)) is not None:
        return adapt_engine(engine, model_index)
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"watch: found no DeepSpeed engine that steps this {type(optimizer).__name__}. Keep a "
            "reference to the engine."
        )
    if getattr(optimizer, "is_paged", False):
        return WatchedPages(optimizer, model_index)
    for base in type(optimizer).__mro__:
        if base.__name__ in _ADAPTERS_BY_CLASS_NAME:
            return _ADAPTERS_BY_CLASS_NAME[base.__name__](optimizer, model_index)
    return WatchedOptimizer(optimizer, model_index)


def _is_optimizer(value: Any) -> bool:
    is_from_deepspeed = _package_of(value) == "deepspeed" and "Optimizer" in type(value).__name__
    return isinstance(value, Optimizer) or is_from_deepspeed


def _package_of(value: Any) -> str:
    return type(value).__module__.partition(".")[0]
