"""Chooses the adapter for each optimizer and each wrapper."""

from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from pystate._common.distributed import is_dtensor
from pystate._common.model_index import ModelIndex
from pystate._common.wrappers import loaded_class
from pystate.monitor._live.optimizers import WatchedOptimizer
from pystate.monitor._stacks.base import Stack
from pystate.monitor._stacks.ddp import DataParallelStack, WatchedRedundancyOptimizer
from pystate.monitor._stacks.deepspeed import EngineStack, adapt_engine, find_engine
from pystate.monitor._stacks.fsdp import FlatStack, MeshStack
from pystate.monitor._stacks.layerwise import WatchedLayers
from pystate.monitor._stacks.paged import WatchedPages

_BY_CLASS: dict[str, type[WatchedOptimizer]] = {
    "ZeroRedundancyOptimizer": WatchedRedundancyOptimizer,
    "LayerWiseDummyOptimizer": WatchedLayers,
}
_MEGATRON = (
    "watch does not support Megatron-core: {}. It would see no gradient, and a replay would add to "
    "the real ones. Use Megatron's own checks for NaN, or DebugUnderflowOverflow for the forward."
)


def unwrap_optimizers(given: Any, scaler: Any) -> tuple[list[Any], Any]:
    """The optimizers that really step, inside accelerate's or Lightning's; and the scaler."""
    optimizers = []
    for optimizer in given if isinstance(given, (list, tuple)) else [given] * (given is not None):
        if _package_of(optimizer) == "megatron":
            raise TypeError(_MEGATRON.format(f"the optimizer is its {type(optimizer).__name__}"))
        while _is_optimizer(inner := getattr(optimizer, "optimizer", None)):
            scaler = scaler or getattr(optimizer, "scaler", None)
            is_schedule = not isinstance(optimizer, Optimizer) and hasattr(optimizer, "get_last_lr")
            if is_schedule or _package_of(optimizer) == "deepspeed":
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
    for name, parameter in model.named_parameters():
        if vars(parameter).get("main_grad") is not None:
            raise TypeError(_MEGATRON.format(f"the gradient of {name} lies in its main_grad"))


def adapt_optimizers(optimizers: list[Any], model_index: ModelIndex) -> list[WatchedOptimizer]:
    """One that is a part of another gets no adapter of its own."""
    adapters = list(
        {id(x.optimizer): x for x in (_adapt(y, model_index) for y in optimizers)}.values()
    )
    inner = {id(part) for one in adapters for part in one.parts() if part is not one.optimizer}
    return [one for one in adapters if id(one.optimizer) not in inner]


def may_be_taken_over() -> bool:
    """Whether a library is loaded that can put its own optimizer around one that is watched."""
    return bool(loaded_class("DeepSpeedEngine"))


def stacks_of_wrappers(modules: Iterable[nn.Module]) -> list[Stack]:
    kinds: list[tuple[Any, Any]] = [
        (DistributedDataParallel, DataParallelStack),
        (loaded_class("FullyShardedDataParallel"), FlatStack),
        (loaded_class("DeepSpeedEngine"), EngineStack),
    ]
    return [adapter(one) for one in modules for kind, adapter in kinds if isinstance(one, kind)]


def stacks_of(model_index: ModelIndex, wrappers: Iterable[nn.Module]) -> list[Stack]:
    shards = list(filter(is_dtensor, model_index.model.parameters()))
    meshes = [MeshStack(shards)] if shards else []
    return [*stacks_of_wrappers(dict.fromkeys([*wrappers, *model_index.names])), *meshes]


def _adapt(optimizer: Any, model_index: ModelIndex) -> WatchedOptimizer:
    if (engine := find_engine(optimizer)) is not None:
        return adapt_engine(engine, model_index)
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"watch: no engine steps this {type(optimizer).__name__}. Keep it alive.")
    if getattr(optimizer, "is_paged", False):
        return WatchedPages(optimizer, model_index)
    known = (_BY_CLASS.get(kind.__name__) for kind in type(optimizer).__mro__)
    return next(filter(None, known), WatchedOptimizer)(optimizer, model_index)


def _is_optimizer(value: Any) -> bool:
    is_deepspeeds = _package_of(value) == "deepspeed" and "Optimizer" in type(value).__name__
    return isinstance(value, Optimizer) or is_deepspeeds


def _package_of(value: Any) -> str:
    return type(value).__module__.partition(".")[0]
