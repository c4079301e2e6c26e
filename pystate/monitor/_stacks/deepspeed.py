"""DeepSpeed's engine, and the optimizers that it puts around the user's."""

import gc
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from importlib import import_module
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from pystate._common import torch_internals
from pystate._common.model_index import ModelIndex
from pystate._common.patching import replaced
from pystate._common.wrappers import loaded_class
from pystate.kernels import scan
from pystate.monitor._live.bounds import Groups
from pystate.monitor._live.optimizers import LossScale, StepListener, WatchedOptimizer
from pystate.monitor._stacks.base import FullWeight, Shard, Span, Stack, StepReached
from pystate.monitor._tape.boundaries import without_tape

# A replay under stage 3 keeps so many whole gradients, as all of them would not fit.
_MOST_KEPT_GRADIENTS = 2


def find_engine(optimizer: Any) -> Any:
    """The engine that steps it, or None. No optimizer holds a reference to its engine."""
    for kind in loaded_class("DeepSpeedEngine"):
        for found in gc.get_referrers(kind, *kind.__subclasses__()):
            own = vars(found) if issubclass(type(found), kind) else {}
            if any(own.get(name) is optimizer for name in ("optimizer", "basic_optimizer")):
                return found
    return None


def adapt_engine(engine: Any, model_index: ModelIndex) -> WatchedOptimizer:
    if engine.pipeline_parallelism:
        raise TypeError(
            "watch cannot follow DeepSpeed's pipeline engine, whose schedule it cannot replay. "
            "Use ZeRO, or DebugUnderflowOverflow for the forward alone."
        )
    if isinstance(engine.optimizer, Optimizer):
        return WatchedEngine(engine, model_index)
    classes = {kind.__name__ for kind in type(engine.optimizer).__mro__}
    for name, adapter in _ADAPTERS.items():
        if name in classes:
            return adapter(engine, model_index)
    raise TypeError(f"watch does not know DeepSpeed's {type(engine.optimizer).__name__}. Use ZeRO.")


class EngineStack(Stack):
    def __init__(self, engine: Any) -> None:
        self._engine, stage = engine, int(engine.zero_optimization_stage())
        self.name = f"DeepSpeed ZeRO {stage}" if stage else "DeepSpeed"
        self.shards_weights = stage == 3

    def spans(self) -> list[Span]:
        return [Span.of(None)]  # Without pipeline stages, one engine spans all ranks.

    def pieces(self) -> dict[int, Shard]:
        """It marks the parameters of experts as not being reduced."""
        own = Shard.in_group()
        return {
            id(one): own if self.shards_weights or not getattr(one, "allreduce", True) else Shard()
            for one in self._engine.module.parameters()
        }

    @contextmanager
    def replaying(self) -> Iterator[None]:
        """The engine is passed by, so that no gradient reaches its partitions."""
        engine = self._engine
        kept: set[int] = set()
        autocast = import_module("deepspeed.runtime.torch_autocast").autocast_if_enabled

        def forward(*args: Any, **kwargs: Any) -> Any:
            with autocast(engine):
                return engine.module(*args, **kwargs)

        def backward(loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True) -> Any:
            loss = loss / engine.gradient_accumulation_steps() if scale_wrt_gas else loss
            loss.backward(retain_graph=retain_graph)
            return loss

        def step(*_: Any, **__: Any) -> None:
            raise StepReached

        def keep_if_spoilt(parameter: Any) -> None:
            if len(kept) < _MOST_KEPT_GRADIENTS and not scan(parameter.grad).finite:
                kept.add(id(parameter))
            if id(parameter) not in kept:
                parameter.grad = None

        with ExitStack() as stack:
            for function in (forward, backward, step):
                stack.enter_context(replaced(engine, function.__name__, function))
            for parameter in engine.module.parameters():
                if (hooks := parameter._post_accumulate_grad_hooks) is not None:
                    stack.callback(hooks.update, dict(hooks))
                    stack.callback(hooks.clear)
                    hooks.clear()
                    hooks.update({-1: keep_if_spoilt} if self.shards_weights else {})
            if self.shards_weights:
                stack.callback(engine.optimizer._partition_all_parameters)
            yield

    def full_weights(self, model_index: ModelIndex) -> dict[str, FullWeight | None]:
        shards: dict[str, Any] = {
            name: one for name, one in model_index.parameters().items() if hasattr(one, "ds_numel")
        }
        return {
            name: FullWeight(x.ds_numel * x.element_size(), x.requires_grad, partial(_gather, x))
            for name, x in shards.items()
        }


class WatchedEngine(WatchedOptimizer):
    """Without ZeRO and in fp32, the engine steps the user's optimizer as it is."""

    sees_loss = True

    def __init__(self, engine: Any, model_index: ModelIndex) -> None:
        self.wrapper = self._engine = engine
        super().__init__(engine.optimizer, model_index)

    def hook(self, listener: StepListener) -> list[AbstractContextManager[Any]]:
        own = self._engine.backward

        def backward(loss: Tensor, *args: Any, **kwargs: Any) -> Any:
            listener.before_own_backward(loss)
            with without_tape():
                return own(loss, *args, **kwargs)

        return [replaced(self._engine, "backward", backward), *self._hook_step(listener)]

    def _hook_step(self, listener: StepListener) -> list[AbstractContextManager[Any]]:
        return super().hook(listener)


class WatchedHalfPrecision(WatchedEngine):
    """It updates master weights, a group at a time, and not at all after an overflow."""

    _is_dropped = False

    @property
    def inner(self) -> Any:
        return self.optimizer.optimizer

    def parameters(self) -> list[Tensor]:
        return [one for one in self._engine.module.parameters() if one.requires_grad]

    def trained(self) -> list[Tensor]:
        return [one for group in self.inner.param_groups for one in group["params"]]

    def names_of(self, parameters: Any) -> list[str]:
        places = {id(one): f"master partition {n}" for n, one in enumerate(self.trained())}
        own = {id(parameter): name for name, parameter in self._model_index.parameters().items()}
        return [own.get(id(one)) or places.get(id(one), "a parameter") for one in parameters]

    def updated(self, gradients: list[Tensor | None]) -> list[Tensor]:
        return self.trained()

    def groups(self) -> Groups:
        return self.inner.param_groups  # type: ignore[no-any-return]

    def has_any_gradient(self) -> bool:
        return True  # Only its own step clears them.

    def loss_scale(self) -> LossScale | None:
        if (scaler := getattr(self.optimizer, "torch_autocast_gradscaler", None)) is not None:
            return LossScale(scale := scaler.get_scale(), scale < 1)
        if not self._engine.fp16_enabled():
            return None
        scale, lowest = self._engine._get_optimizer_loss_scale(), 0
        if self._engine.dynamic_loss_scale():
            lowest = (self._engine.dynamic_loss_scale_args() or {}).get("min_scale", 1)
        return LossScale(scale, scale <= lowest)

    def drop_update(self) -> None:
        self._is_dropped = True

    def _hook_step(self, listener: StepListener) -> list[AbstractContextManager[Any]]:
        own, load = self.optimizer.step, self.optimizer.load_state_dict

        @torch_internals.disable_dynamo  # type: ignore[untyped-decorator]
        def step(*args: Any, **kwargs: Any) -> Any:
            self._is_dropped = False
            listener.before_update(self, (), {})
            result = self._skip(own) if self._is_dropped else own(*args, **kwargs)
            listener.after_update(self, (), {})
            return result

        def load_state_dict(*args: Any, **kwargs: Any) -> Any:
            result = load(*args, **kwargs)
            listener.after_load(self.optimizer)
            return result

        return [replaced(self.optimizer, one.__name__, one) for one in (step, load_state_dict)]

    def _skip(self, step: Any) -> Any:
        """As after an overflow, so that the engine holds the schedule back. The scale stays."""
        self.optimizer.zero_grad()
        self.optimizer.overflow = True

    def _is_undisturbed(self) -> bool:
        return not (self.inner._optimizer_step_pre_hooks or self.inner._optimizer_step_post_hooks)


class WatchedPartitions(WatchedHalfPrecision):
    """ZeRO 1 in bf16, with gradients in fp32. Each rank has a flat partition of each group."""

    splits_state = splits_gradients = True

    def gradients(self) -> list[Tensor | None]:
        return list(chain.from_iterable(self._gradients_by_group()))

    def gradient_names(self, places: list[int]) -> list[str]:
        groups = [n for n, own in enumerate(self._gradients_by_group()) for _ in own]
        return list(dict.fromkeys(f"partition {groups[place]}" for place in places))

    def _gradients_by_group(self) -> list[list[Any]]:
        return [[one] for one in self.optimizer.fp32_groups_gradient_flat_partition]


class WatchedStages1And2(WatchedPartitions):
    def _gradients_by_group(self) -> list[list[Any]]:
        zero = self.optimizer
        if zero.cpu_offload:
            getattr(zero, "_wait_for_offload_copies", tuple)()
            return [[one.grad] for one in zero.single_partition_of_fp32_groups]
        return [list(zero.averaged_gradients.get(n) or ()) for n in range(len(zero.bit16_groups))]

    def _skip(self, step: Any) -> None:
        """Its step holds the only code that clears all its buffers."""
        zero = self.optimizer
        with (
            replaced(zero, "check_grad_overflow", True),
            replaced(zero, "check_overflow", lambda **_: setattr(zero, "overflow", True)),
            replaced(zero, "_update_scale", lambda _: None),
        ):
            step()


class WatchedStage3(WatchedPartitions):
    def __init__(self, engine: Any, model_index: ModelIndex) -> None:
        super().__init__(engine, model_index)
        self.shows_gradients = self.shows_state = not self.optimizer.swap_optimizer

    def blind_spots(self) -> list[str]:
        swapped = (
            "DeepSpeed swaps the optimizer's partitions to NVMe, so gradients, master weights and "
            "state are not scanned. Offload to the CPU to have them watched."
        )
        return [swapped] if self.optimizer.swap_optimizer else []

    def trained(self) -> list[Tensor]:
        return [] if self.optimizer.swap_optimizer else self.optimizer.fp32_partitioned_groups_flat

    def _gradients_by_group(self) -> list[list[Any]]:
        zero = self.optimizer
        if zero.offload_optimizer:
            torch.get_device_module(self._engine.device).synchronize()  # They may be on their way.
            return [[one.grad] for one in self.trained()]
        return [list(zero.averaged_gradients.get(n) or ()) for n in range(len(zero.fp16_groups))]

    def _skip(self, step: Any) -> None:
        zero = self.optimizer
        zero._pre_step()
        zero._partition_all_parameters()
        zero.overflow = True
        zero._overflow_clean_up(zero.loss_scale)


def _gather(shard: Any) -> Tensor:
    with import_module("deepspeed").zero.GatheredParameters([shard]):
        whole: Tensor = shard.detach().to("cpu", copy=True)
    return whole


_ADAPTERS = {
    "DeepSpeedZeroOptimizer_Stage3": WatchedStage3,
    "DeepSpeedZeroOptimizer": WatchedStages1And2,
    "BF16_Optimizer": WatchedPartitions,
    "FP16_Optimizer": WatchedHalfPrecision,
    "FP16_UnfusedOptimizer": WatchedHalfPrecision,
}
