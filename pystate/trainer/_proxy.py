"""`Proxy`, the entry point of the trainer."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import nn
from torch.utils.data import DataLoader

from pystate._common.checks import check_model, whole_number
from pystate._common.model_index import keeping_modes
from pystate._common.randomness import keeping_random_state
from pystate.state import PartialState
from pystate.trainer._building import Builder
from pystate.trainer._core.handler import Handler
from pystate.trainer._core.protocols import DataProvider
from pystate.trainer._core.status import named_results, proxy_status
from pystate.trainer._data.batches import keyword_filter, to_device
from pystate.trainer._handlers.ddp import compute_device_of
from pystate.trainer._handlers.results import INNER_KEY, AverageHandler, CollectHandler
from pystate.trainer._misspelt import value_of_unset
from pystate.trainer._pipelines import inserted, place_of
from pystate.trainer._running import new_run_state, run_pipeline, run_training
from pystate.trainer._summary import describe_model
from pystate.trainer._torch_lib import util
from pystate.trainer._torch_lib.base import NOTHING, logger

DATASET = DataLoader[Any] | DataProvider
Split = bool | Literal["already"]


class Proxy(Builder):
    """Trains and evaluates a model, in one process or under torchrun.

    Call `build` to set the loss and the optimizer, and then `train`, `eval` or `predict`. The proxy
    is also the `ctx` that handlers and callbacks receive: see `Context` for its fields.

    Args:
        model: The module to train. It is moved to the device in place.
        device: Where to run. None means the model's own device. With several ranks, this rank's
            device is used for a model on the CPU, and for a `device` of the ranks' type that has no
            index.

    Raises:
        TypeError: `model` is not a `torch.nn.Module`.

    Example:
        >>> import torch
        >>> from pystate.trainer import Proxy
        >>> batches = [(torch.ones(4, 2), torch.zeros(4, 1))] * 3
        >>> proxy = Proxy(torch.nn.Linear(2, 1))
        >>> proxy = proxy.build(loss=torch.nn.MSELoss(), optimizer="sgd", lr=0.1)
        >>> proxy.train(batches, total_epochs=2, eval_dataset=batches)
        [{'loss': ..., 'val_loss': ...}, {'loss': ..., 'val_loss': ...}]
        >>> proxy.predict(batches).shape
        torch.Size([12, 1])
    """

    def __init__(self, model: nn.Module, device: Any = None) -> None:
        super().__init__()
        check_model(model, "Proxy")
        state = PartialState()
        model_device = util.get_device(model) or torch.device("cpu")
        if device is None:
            chosen = model_device
            follows_rank = chosen.type == "cpu"
        else:
            chosen = torch.device(device)
            follows_rank = chosen.type == state.device.type
        if state.num_processes > 1 and follows_rank and chosen.index is None:
            chosen = state.device
        sharded_on = compute_device_of(model)
        if sharded_on is not None and device is None:
            chosen = sharded_on
        self.device = torch.empty(0, device=chosen).device  # This fills in the device's index.
        # Unless a device is given, a model that is spread over several devices is not moved.
        stays = device is None and self.device == model_device
        # FSDP places its shards itself, and may keep them on the CPU.
        self.model = model if stays or sharded_on is not None else model.to(self.device)
        self.build_train().build_eval().build_predict()

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            is_private = name.startswith("_")
            return super().__getattr__(name) if is_private else value_of_unset(type(self), name)

    def train(
        self,
        train_dataset: Any,
        total_epochs: int | None = None,
        eval_dataset: Any = NOTHING,
        callbacks: Any = NOTHING,
        grad_acc: int | None = 1,
        log_option: Any = None,
        *,
        max_steps: int | None = None,
        eval_every: int | None = None,
        resume_from: str | os.PathLike[str] | None = None,
        watch: bool | Mapping[str, Any] = False,
        split_data: Split = True,
        log_every: int | None = None,
    ) -> list[dict[str, float]]:
        """Train the model, and validate it after each epoch.

        A step always means one optimizer step. Each call counts its epochs and steps from 0, unless
        it resumes from a checkpoint.

        Args:
            train_dataset: A DataLoader, another iterable of batches, or a `DataProvider`. None
                keeps the data of the last call.
            total_epochs: How many epochs to run. None means 1, or as many as `max_steps` takes.
            eval_dataset: Validation data, of the same kinds. The default is no validation, and None
                keeps the last evaluation data.
            callbacks: A `Callback` or a list of them. None keeps those of the last call.
            grad_acc: How many batches are accumulated into one step. None keeps the last value.
            log_option: Has no effect. It is accepted for compatibility with torch_lib.
            max_steps: Stop after this many steps, if the epochs have not ended before.
            eval_every: Also validate every this many steps.
            resume_from: The directory of a `Checkpoint`, or one checkpoint in it. The newest intact
                checkpoint is used. A directory that has none is an error, unless this run's
                `Checkpoint` saves into it. Then training starts afresh.
            watch: True runs the steps under `pystate.watch`. A dict does too, and holds its
                options.
            split_data: How the ranks share the data. True deals the batches out round-robin, unless
                the loader is already split, as by a distributed sampler. "already" takes each
                rank's loader as that rank's share. False gives every rank the same batches.
            log_every: Also add a row to the history every this many steps, with the mean loss, the
                learning rate and the gradient norm.

        Returns:
            The history: a dict for each epoch with "loss", "val_loss" and the metrics. The rows of
            `log_every` lie between them, and differ by having a "step" key.

        Raises:
            TypeError: The data, a callback or a count is of the wrong type.
            ValueError: The data, the loss or the optimizer is missing, the settings conflict, or
                the checkpoint cannot be resumed.
            SystemExit: A `Checkpoint` has saved after SIGTERM. The exit status is 143.
        """
        if max_steps is not None:
            whole_number(max_steps, "max_steps", 0)
        for name, period in (("eval_every", eval_every), ("log_every", log_every)):
            if period is not None:
                whole_number(period, name, 1)
        self.epoch.initialize()
        self.build_total_epochs(1 if total_epochs is None and max_steps is None else total_epochs)
        self.build_grad_acc(grad_acc).build_callbacks(callbacks)
        self.build_dataset(train_dataset, "train").build_dataset(eval_dataset, "eval")
        if self.run.train_provider is NOTHING:
            raise ValueError("There is no training data. Pass a DataLoader to train().")
        self._run_state = new_run_state(self.model, split_data, max_steps)
        run_training(self, eval_every, log_every, resume_from, watch)
        return self.history

    def eval(
        self,
        dataset: Any,
        callbacks: Any = NOTHING,
        log_option: Any = None,
        *,
        split_data: Split = True,
    ) -> dict[str, float]:
        """Compute the loss and the metrics over a dataset, counting each sample once.

        A callback may call this during training, on all ranks, without changing the training.

        Args:
            dataset: A DataLoader, another iterable of batches, or a `DataProvider`. None keeps the
                last evaluation data.
            callbacks: A `Callback` or a list of them. None keeps those of the last call.
            log_option: Has no effect. It is accepted for compatibility with torch_lib.
            split_data: How the ranks share the data, as in `train`.

        Returns:
            The metrics by name, and "loss" if there is a loss. Every rank gets the results over the
            full dataset.

        Raises:
            TypeError: The data or a callback is of the wrong type.
            ValueError: There is no data, or the loader is empty.
        """
        with self._preserving_training_state():
            proxy_status.build("eval").clear_avg_info(self, INNER_KEY)
            self._evaluate(self.run.eval, dataset, callbacks, split_data, AverageHandler())
            return named_results("loss", self.epoch.eval_loss, self.epoch.eval_metrics)

    def predict(
        self,
        dataset: Any,
        callbacks: Any = NOTHING,
        log_option: Any = None,
        *,
        split_data: Split = True,
        padding_index: Any = -100,
        collect: bool = True,
    ) -> Any:
        """Run the model over a dataset, and return its outputs for all samples.

        Args:
            dataset: A DataLoader, another iterable of batches, or a `DataProvider`. None keeps the
                last evaluation data. A DataLoader with `shuffle=True` is read in dataset order.
            callbacks: A `Callback` or a list of them. None keeps those of the last call.
            log_option: Has no effect. It is accepted for compatibility with torch_lib.
            split_data: How the ranks share the data, as in `train`.
            padding_index: The value that pads outputs whose sizes differ from batch to batch.
            collect: False keeps no outputs, for a callback that reads `ctx.step.y_pred` itself.

        Returns:
            The concatenated outputs as CPU tensors, nested like the model's output but without a
            loss or a key-value cache. The result is None if `collect` is False, and None with a
            warning if the outputs cannot be concatenated.

        Raises:
            TypeError: The data or a callback is of the wrong type.
            ValueError: There is no data, or the loader is empty.
        """
        collector = CollectHandler(padding_index) if collect else None
        with self._preserving_training_state():
            self._evaluate(self.run.predict, dataset, callbacks, split_data, collector)
        return None if collector is None else collector.outputs()

    def count_params(
        self, format: str | None = None, decimal: int = 2, log: bool = True
    ) -> int | str:
        """Count the model's parameters, including frozen ones.

        Args:
            format: None returns an int. "K" or "M" returns text such as "1.23M".
            decimal: The number of decimal places in that text.
            log: Whether to also log the count to the "pystate.trainer" logger, at INFO level.
        """
        count = util.count_params(self.model, format, decimal)
        if log:
            logger.info("The model has %s parameters.", count)
        return count

    def summary(self, example_input: Any = NOTHING) -> None:
        """Print each layer's name, type and parameter count, on the main process.

        Args:
            example_input: An input for the model. If given, the model runs on it once, in eval
                mode, and the table also shows each layer's output shapes.
        """
        x = to_device(example_input, self.device)
        keys = keyword_filter(self.model, x) if isinstance(x, Mapping) else None

        def call() -> Any:
            return self.model(x) if keys is None else self.model(**{key: x[key] for key in keys})

        has_input = x is not NOTHING and x is not None
        PartialState().print(describe_model(self.model, self.device, call if has_input else None))

    @contextmanager
    def _preserving_training_state(self) -> Iterator[None]:
        """Restore the running training's state after a callback's `eval` or `predict`."""
        if not self._run_state.training:
            yield
            return
        with ExitStack() as stack:
            stack.enter_context(keeping_random_state([self.device]))
            stack.enter_context(keeping_modes(self.model.modules()))
            stack.callback(vars(self.step).update, dict(vars(self.step)))
            for owner, names in (
                (self, ("status", "dataset")),
                (self.run, ("callbacks", "eval_provider")),
                (self.epoch, ("eval_loss", "eval_metrics")),
                (self.inner, ("ended", "training_modes")),
                (self._run_state, ("training",)),
            ):
                for name in names:
                    stack.callback(setattr, owner, name, getattr(owner, name))
            self._run_state.training = False
            yield

    def _evaluate(
        self, pipeline: Any, dataset: Any, callbacks: Any, split: Split, extra: Handler | None
    ) -> None:
        """Run an eval or predict pipeline, with `extra` inserted before its Display handler."""
        self.build_dataset(dataset, "eval").build_callbacks(callbacks)
        if self.run.eval_provider is NOTHING:
            raise ValueError("There is no data. Pass a DataLoader.")
        with ExitStack() as stack:
            stack.callback(setattr, self._run_state, "ranks", self._run_state.ranks)
            self._run_state.ranks = new_run_state(self.model, split).ranks
            parent, index = place_of(self, pipeline, "Iteration", "Evaluation")
            batch = parent[index]
            if extra is not None and not batch.find_all(type(extra)):
                displays = [
                    i for i, child in enumerate(batch) if type(child) is self.handler.Display
                ]
                stack.enter_context(inserted(batch, min(displays, default=len(batch)), extra))
            run_pipeline(self, pipeline)
