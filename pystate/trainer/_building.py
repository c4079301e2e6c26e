"""The `build` methods of a Proxy, which check their arguments and store them in the context."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import Dataset, IterableDataset

from pystate._common.checks import one_of, whole_number
from pystate.state import PartialState
from pystate.trainer import _pipelines
from pystate.trainer._by_name import construct, default_lr, optimizer_class, schedule_class
from pystate.trainer._core.best_metric import choose_mode
from pystate.trainer._core.context import Context
from pystate.trainer._core.fsdp1 import outermost_units
from pystate.trainer._core.parsers import IndexParser
from pystate.trainer._core.protocols import (
    CallbackContainer,
    ConstantProvider,
    DataProvider,
    MetricContainer,
)
from pystate.trainer._pipelines import apply_build_options
from pystate.trainer._torch_lib import util
from pystate.trainer._torch_lib.base import NOTHING

P = TypeVar("P", bound="Builder")
Options = Mapping[str, Any] | None


class Builder(Context):
    """The base class of Proxy that holds its `build` methods."""

    # The class and options of a schedule that was given by name, so that it can be made again.
    _named_schedule: tuple[Any, dict[str, Any]] | None = None

    def build(
        self: P,
        loss: Any = None,
        metrics: Any = None,
        optimizer: Any = None,
        lr: float | None = None,
        lr_decay: Any = None,
        optimizer_options: Options = None,
        lr_decay_options: Options = None,
        data_parser: Any = None,
        *,
        precision: str | None = None,
        max_grad_norm: float | None = None,
        lr_decay_interval: str | None = None,
    ) -> P:
        """Set the loss, the optimizer and the other settings that last from call to call.

        An argument that is None keeps its current setting. NOTHING removes the loss, the metrics,
        the optimizer, the schedule, mixed precision or clipping.

        Args:
            loss: Called as `loss(output, target)`, and returns a tensor of one element. Without
                one, the trainer uses the loss that the model returns.
            metrics: A `Metric`, a function of an `EvalPrediction`, or a list of these.
            optimizer: An optimizer, its class, or the name of one in `torch.optim`, in any case.
            lr: The learning rate. With None, an existing optimizer keeps its rate, and one that is
                given by name or class takes the last `lr` that was passed, or else 1e-4 (1 for
                LBFGS). A new rate also becomes the schedule's base rate.
            lr_decay: A schedule, its class, or the name of one in `torch.optim.lr_scheduler`.
            optimizer_options: Keyword arguments for the optimizer's constructor. For an existing
                optimizer, they are set in every parameter group.
            lr_decay_options: Keyword arguments for a schedule that is given by name or class. The
                extra key "monitor" names the result that a ReduceLROnPlateau follows.
            data_parser: A `DataParser`, or a function of `ctx`, which splits `ctx.step.batch` into
                `(x, y_true, extra)`. The default takes the batch's first two items as the input
                and the target.
            precision: "fp16" or "bf16" runs the forward and the loss under autocast, and "fp16"
                also uses a GradScaler. "fp32" or "no" turns mixed precision off.
            max_grad_norm: Clip the gradients to this total norm before each optimizer step.
            lr_decay_interval: Step the schedule once per "epoch", which is the default, or once per
                optimizer "step".

        Returns:
            The proxy, so that calls can be chained.

        Raises:
            TypeError: The loss, a metric, the parser, the optimizer or the schedule is of the wrong
                type.
            ValueError: A name or an option is unknown, or a value is out of range.
        """
        _check_choice("precision", precision, ("fp16", "bf16", "fp32", "no"))
        _check_choice("lr_decay_interval", lr_decay_interval, ("epoch", "step"))
        if max_grad_norm not in (None, NOTHING) and not 0 < max_grad_norm <= math.inf:
            raise ValueError(f"max_grad_norm is {max_grad_norm}, but must be above 0.")
        self.build_loss(loss).build_metrics(metrics).build_data_parser(data_parser)
        if lr_decay is not None:
            # Otherwise the old schedule would set the new optimizer's rate.
            self._named_schedule = None
        self.build_optimizer(optimizer, lr, optimizer_options)
        self.build_lr_decay(lr_decay, lr_decay_options)

        run = self.run
        if precision is not None:
            run.precision = precision if precision in ("fp16", "bf16") else NOTHING
            run.scaler = self._new_scaler() if precision == "fp16" else NOTHING
        if max_grad_norm is not None:
            run.max_grad_norm = max_grad_norm
        if lr_decay_interval is not None:
            run.lr_decay_interval = lr_decay_interval
        if (precision, max_grad_norm, lr_decay_interval) != (None, None, None):
            apply_build_options(self)
        return self

    def build_train(self: P) -> P:
        """Assemble the pipeline `run.train` from the classes in `handler`, and return the proxy.

        Call it after replacing a class in `handler`. Edits to the old pipeline are lost.
        """
        self.run.train = _pipelines.training(self.handler)
        apply_build_options(self)
        return self

    def build_eval(self: P) -> P:
        """Assemble `run.eval` from the classes in `handler`, and return the proxy."""
        self.run.eval = _pipelines.evaluation(self.handler, "eval")
        apply_build_options(self)
        return self

    def build_predict(self: P) -> P:
        """Assemble `run.predict` from the classes in `handler`, and return the proxy."""
        self.run.predict = _pipelines.evaluation(self.handler, "predict")
        apply_build_options(self)
        return self

    def build_loss(self: P, loss: Any) -> P:
        """Set `loss` as `build` does, and return the proxy. A module is moved to the device."""
        if loss is not None:
            self.run.loss = _callable("loss", loss)
            if isinstance(loss, nn.Module):
                loss.to(self.device)  # it may hold class weights
        return self

    def build_metrics(self: P, metrics: Any) -> P:
        """Set `metrics` as `build` does, and return the proxy."""
        if metrics is not None:
            self.run.metrics = metrics if metrics is NOTHING else MetricContainer(metrics)
        return self

    def build_data_parser(self: P, data_parser: Any) -> P:
        """Set `data_parser` as `build` does, and return the proxy. NOTHING sets the default."""
        if data_parser is not None:
            parser = _callable("data_parser", data_parser)
            self.run.data_parser = IndexParser() if parser is NOTHING else parser
        return self

    def build_callbacks(self: P, callbacks: Any) -> P:
        """Set the callbacks, and return the proxy.

        `callbacks` is a `Callback` or a list of them. None keeps the current ones, and NOTHING
        removes them.
        """
        if callbacks is not None:
            self.run.callbacks = callbacks if callbacks is NOTHING else CallbackContainer(callbacks)
        return self

    def build_total_epochs(self: P, total_epochs: int | None) -> P:
        """Set `epoch.total` to `total_epochs` unless that is None, and return the proxy."""
        if total_epochs is not None:
            self.epoch.total = whole_number(total_epochs, "total_epochs", 0)
        return self

    def build_grad_acc(self: P, grad_acc: int | None) -> P:
        """Set `grad_acc`, the batches per optimizer step, unless it is None. Return the proxy."""
        if grad_acc is not None:
            self.run.grad_acc = whole_number(grad_acc, "grad_acc", 1)
        return self

    def build_optimizer(
        self: P, optimizer: Any, lr: float | None = None, optimizer_options: Options = None
    ) -> P:
        """Set the optimizer or change its options, and return the proxy.

        A schedule that was given by name is made again for a new optimizer.

        Args:
            optimizer: An optimizer, its class, or its name in `torch.optim`. None keeps the current
                one.
            lr: The learning rate, as in `build`.
            optimizer_options: Keyword arguments for the constructor, or values to set in every
                parameter group of an existing optimizer.

        Raises:
            TypeError: `optimizer` is no optimizer, class or name.
            ValueError: The name or an option is unknown, or there are options but no optimizer.
        """
        run = self.run
        options = dict(optimizer_options or {})
        if lr is not None:
            options["lr"] = run.lr = lr
        if isinstance(optimizer, (str, type)):
            kind = optimizer_class(optimizer) if isinstance(optimizer, str) else optimizer
            options = {"lr": run.lr if run.lr is not NOTHING else default_lr(kind)} | options
            run.optimizer = construct(kind, self.model.parameters(), options, "optimizer_options")
        else:
            if optimizer is not None and not hasattr(optimizer, "param_groups"):
                raise TypeError(f"optimizer is {optimizer!r:.60}, not an optimizer or its name.")
            if optimizer is not None:
                run.optimizer = optimizer
            if optimizer_options and run.optimizer is NOTHING:
                raise ValueError("optimizer_options needs an optimizer.")
            for group in run.optimizer.param_groups:
                if unknown := options.keys() - group.keys():
                    raise ValueError(f"The optimizer has no option {unknown.pop()!r}.")
                group.update(options)
            if "lr" in options:
                _rebase(run.optimizer, run.lr_decay)
        if optimizer is not None or ("lr" in options and self._schedule_is_unused()):
            self._make_schedule()
        return self

    def build_lr_decay(self: P, lr_decay: Any, lr_decay_options: Options = None) -> P:
        """Set the learning-rate schedule, and return the proxy.

        Args:
            lr_decay: A schedule, its class, or its name in `torch.optim.lr_scheduler`. A class or a
                name is constructed as soon as there is an optimizer. None keeps the current
                schedule, and NOTHING removes it.
            lr_decay_options: Keyword arguments for the constructor. The extra key "monitor" names
                the result that a ReduceLROnPlateau follows.

        Raises:
            TypeError: `lr_decay` is no schedule, class or name.
            ValueError: The name is unknown, the constructor rejects the options, or constructor
                options come without a class or a name.
        """
        options = dict(lr_decay_options or {})
        if "monitor" in options or lr_decay is not None:
            self.run.lr_decay_monitor = options.pop("monitor", NOTHING)
        if isinstance(lr_decay, (str, type)):
            kind = schedule_class(lr_decay) if isinstance(lr_decay, str) else lr_decay
            if self.run.lr_decay_monitor and issubclass(kind, ReduceLROnPlateau):
                mode = options.get("mode")
                name = self.run.lr_decay_monitor
                options["mode"] = choose_mode(mode, name, "lr_decay_options")
            self._named_schedule = kind, options
            self._make_schedule()
        elif options:
            raise ValueError("lr_decay_options go with the name of a schedule, in the same call.")
        elif lr_decay is not None:
            if not hasattr(lr_decay, "step"):
                raise TypeError(f"lr_decay is {lr_decay!r:.60}, not a schedule or its name.")
            self._named_schedule = None
            self.run.lr_decay = lr_decay
        return self

    def build_dataset(self: P, dataset: Any, mode: str) -> P:
        """Set the training or the evaluation data, and return the proxy.

        Args:
            dataset: A DataLoader, another iterable of batches, or a `DataProvider`. None keeps the
                current data, and NOTHING removes it.
            mode: "train" or "eval".

        Raises:
            TypeError: `dataset` is not iterable, or is a map-style Dataset without a loader.
            ValueError: `mode` is unknown, or the loader is empty in a single-process run.
        """
        _check_choice("mode", mode, ("train", "eval"))
        if dataset is None:
            return self
        if dataset is not NOTHING and not isinstance(dataset, DataProvider):
            unbatched = isinstance(dataset, Dataset) and not isinstance(dataset, IterableDataset)
            if unbatched or not isinstance(dataset, Iterable):
                raise TypeError(
                    f"The {mode} data is a {type(dataset).__name__}. Pass a DataLoader, another "
                    "iterable of batches, or a DataProvider."
                )
            if util.length_of(dataset) == 0 and PartialState().num_processes == 1:
                raise ValueError(f"The {mode} loader is empty: it has no batch to give.")
            dataset = ConstantProvider(dataset)
        self.run[f"{mode}_provider"] = dataset
        return self

    def _new_scaler(self) -> Any:
        if not outermost_units(self.model):
            return torch.amp.GradScaler(self.device.type)
        # With a plain GradScaler, only the ranks whose shards overflow would skip the step.
        from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

        return ShardedGradScaler(self.device.type)

    def _make_schedule(self) -> None:
        """Construct the schedule that was given by name, if there is an optimizer for it."""
        if self._named_schedule and self.run.optimizer is not NOTHING:
            kind, options = self._named_schedule
            if self._schedule_is_unused():
                # Constructing the old schedule may have changed the rate, as a warm-up does.
                for group in self.run.optimizer.param_groups:
                    group["lr"] = group.pop("initial_lr", group["lr"])
            self.run.lr_decay = construct(kind, self.run.optimizer, options, "lr_decay_options")

    def _schedule_is_unused(self) -> bool:
        schedule = self.run.lr_decay
        is_for_this_optimizer = getattr(schedule, "optimizer", None) is self.run.optimizer
        return is_for_this_optimizer and getattr(schedule, "last_epoch", None) == 0


def _rebase(optimizer: Any, schedule: Any) -> None:
    """Make the current rate the schedule's base rate.

    Many schedules compute each rate from the initial one, which would undo a new rate.
    """
    for group in optimizer.param_groups:
        if "initial_lr" in group:
            group["initial_lr"] = group["lr"]
    if getattr(schedule, "optimizer", NOTHING) is optimizer:
        if hasattr(schedule, "base_lrs"):
            schedule.base_lrs = [group["lr"] for group in optimizer.param_groups]
        for part in getattr(schedule, "_schedulers", ()):
            _rebase(optimizer, part)


def _check_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if value is not None and value is not NOTHING:
        one_of(value, name, choices)


def _callable(name: str, value: Any) -> Any:
    if isinstance(value, type) or not callable(value):
        raise TypeError(f"{name} is {value!r:.60}, but must be an instance that can be called.")
    return value
