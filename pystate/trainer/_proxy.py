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
    """Trains a model. It is also the `ctx` that handlers and callbacks get.

    The device is by default the model's own; among several ranks, this rank's.
    """

    def __init__(self, model: nn.Module, device: Any = None) -> None:
        super().__init__()
        check_model(model, "Proxy")
        state = PartialState()
        own = util.get_device(model) or torch.device("cpu")
        chosen = own if device is None else torch.device(device)
        unspecific = chosen.type == state.device.type if device is not None else own.type == "cpu"
        if state.num_processes > 1 and unspecific and chosen.index is None:
            chosen = state.device
        self.device = torch.empty(0, device=chosen).device  # with its index
        # Without a device, a model that is spread over several stays so.
        self.model = model if device is None and self.device == own else model.to(self.device)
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
        """Train, and return each epoch's results. Steps are those of the optimizer.

        Args:
            total_epochs: By default 1; with `max_steps`, as many as that takes.
            eval_dataset: Validation data. As with `callbacks`, None keeps the last call's.
            grad_acc: How many batches make one step.
            log_option: Has no effect.
            eval_every: Validate after this many steps too, not only after each epoch.
            resume_from: A Checkpoint's directory, which may be empty, or one checkpoint in it.
            watch: Run the steps under `pystate.watch`; a dict holds its options.
            split_data: False gives every rank the same batches. "already" takes each rank's loader
                as its share, which is assumed if it has a distributed sampler.
            log_every: Also put a row into the history after this many steps. It has a "step".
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
        """The loss and the metrics over a dataset, in which each sample counts once."""
        with self._aside_from_training():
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
        """The outputs for all samples, padded, on the CPU. With `collect=False` it keeps none."""
        collector = CollectHandler(padding_index) if collect else None
        with self._aside_from_training():
            self._evaluate(self.run.predict, dataset, callbacks, split_data, collector)
        return collector and collector.outputs()

    def count_params(
        self, format: str | None = None, decimal: int = 2, log: bool = True
    ) -> int | str:
        count = util.count_params(self.model, format, decimal)
        if log:
            logger.info("The model has %s parameters.", count)
        return count

    def summary(self, example_input: Any = NOTHING) -> None:
        """Print the layers and their parameter counts; given an input, their output shapes too."""
        x = to_device(example_input, self.device)
        keys = keyword_filter(self.model, x) if isinstance(x, Mapping) else None

        def call() -> Any:
            return self.model(x) if keys is None else self.model(**{key: x[key] for key in keys})

        known = x is not NOTHING and x is not None
        PartialState().print(describe_model(self.model, self.device, call if known else None))

    @contextmanager
    def _aside_from_training(self) -> Iterator[None]:
        """A callback may evaluate or predict. The training around it does not notice."""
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
        self.build_dataset(dataset, "eval").build_callbacks(callbacks)
        if self.run.eval_provider is NOTHING:
            raise ValueError("There is no data. Pass a DataLoader.")
        with ExitStack() as stack:
            stack.callback(setattr, self._run_state, "ranks", self._run_state.ranks)
            self._run_state.ranks = new_run_state(self.model, split).ranks
            parent, index = place_of(self, pipeline, "Iteration", "Evaluation")
            batch = parent[index]
            if extra is not None and not batch.find_all(type(extra)):
                shown = [i for i, one in enumerate(batch) if type(one) is self.handler.Display]
                stack.enter_context(inserted(batch, min(shown, default=len(batch)), extra))
            run_pipeline(self, pipeline)
