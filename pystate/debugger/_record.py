import os
import re
import warnings
import zlib
from collections.abc import Container, Iterable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import optimizer as optimizers

from pystate._common import torch_internals
from pystate._common.checks import one_of
from pystate._common.distributed import has_group
from pystate._common.hooks import UncopiedHook
from pystate._common.lines import warn_user
from pystate._common.model_index import ModelIndex
from pystate._common.nested import batch_tensors
from pystate._common.randomness import get_random_state
from pystate._common.tracing import is_replaying
from pystate.debugger._errors import integers, of_type
from pystate.debugger._tracer import NodeTracer
from pystate.debugger._writer import SummaryWriter, Writer
from pystate.kernels._unwrap import NoValues, dense_values, plain_torch
from pystate.monitor._live.levels import rate_in
from pystate.state._environment import read_launch


def record(
    model: nn.Module,
    dump_dir: str | os.PathLike[str],
    iterations: Iterable[int] | int | None = None,
    select: str | re.Pattern[str] | None = None,
    *,
    max_bytes: float = 32e9,
    values: Literal["full", "summary"] = "full",
) -> "Recorder":
    """Record the operations of a model, forward and backward, for as long as a `with` block runs.

    Args:
        iterations: Which to record. One starts at each call of the model, from 0.
        select: A regular expression. Only the nodes whose names it finds keep their values.
        max_bytes: At this size for one rank, or on a full disk, recording stops with a warning.
        values: With "summary", each tensor leaves only a checksum, statistics and a sketch of 32
            numbers. That is enough for `pystate diff`, but not for watchpoints.
    """
    torch_internals.require(torch_internals.RECORD)
    one_of(values, "record: values", ("full", "summary"))
    of_type("model", model, nn.Module)
    chosen = iterations if isinstance(iterations, range) else integers("iterations", iterations)
    rank = torch.distributed.get_rank() if has_group() else read_launch(os.environ).rank
    pattern = re.compile("" if select is None else select)
    kind = Writer if values == "full" else SummaryWriter
    writer = kind(Path(dump_dir).absolute() / f"rank_{rank}", type(model).__name__, max_bytes)
    return Recorder(ModelIndex(model), writer, chosen, pattern)


class Recorder:
    def __init__(
        self,
        model_index: ModelIndex,
        writer: Writer,
        iterations: Container[int] | None,
        select: re.Pattern[str],
    ) -> None:
        self._model_index, self._writer = model_index, writer
        self._iterations, self._select = iterations, select
        self._iteration, self._depth = -1, 0
        self._steps = self._random = 0
        self._facts: dict[str, Any] = {}
        self._has_had_a_rate: dict[int, bool] = {}  # This has the id of each parameter stepped.
        self._numbers: dict[tuple[str, str], dict[Any, int]] = {}
        self._tracer: NodeTracer | None = None
        self._stopped = self._selected = False
        self._iteration_hooks, self._hooks = ExitStack(), ExitStack()
        for handle in (
            model_index.model.register_forward_pre_hook(
                UncopiedHook(self._enter), with_kwargs=True, prepend=True
            ),
            model_index.model.register_forward_hook(UncopiedHook(self._leave), always_call=True),
            optimizers.register_optimizer_step_pre_hook(partial(self._at_step, True)),
            optimizers.register_optimizer_step_post_hook(partial(self._at_step, False)),
        ):
            self._hooks.enter_context(handle)

    def close(self) -> None:
        """Finish the running iteration, and remove the hooks."""
        with self._hooks:
            self._finish_iteration()

    def __enter__(self) -> "Recorder":
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self.close()
        if kind is None and not (self._selected or self._stopped):
            warnings.warn(
                f"record saved no tensor in {self._iteration + 1} calls of the model. Check "
                "iterations= and select=.",
                stacklevel=2,
            )

    def _enter(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        self._depth += 1
        if self._depth > 1 or torch_internals.current_autograd_node() is not None or is_replaying():
            return  # It calls itself, is being recomputed, or is being replayed by watch.
        self._finish_iteration()
        self._iteration += 1
        if self._stopped or not (self._iterations is None or self._iteration in self._iterations):
            return
        self._model_index.refresh()
        self._facts = self._facts_so_far()
        self._random = self._random_checksum()
        self._writer.begin(self._iteration)
        names, saves_views = self._model_index.names, self._writer.keeps_values
        tracer = self._tracer = NodeTracer(names, self._numbers, self._save, saves_views)
        for name, parameter in self._model_index.parameters().items():
            trained = parameter.requires_grad
            tracer.add_value(name, "Parameter", parameter, from_weight=True, trained=trained)
            if trained and parameter.is_leaf:  # Under functional_call it may be a computed tensor.
                hook = partial(self._add_gradient, f"Gradients/{name}")
                self._iteration_hooks.enter_context(
                    parameter.register_post_accumulate_grad_hook(hook)
                )
        for name, buffer in model.named_buffers():
            if not nn.parameter.is_lazy(buffer):
                tracer.add_value(name, "Buffer", buffer)
        for name, tensor in batch_tensors(args, kwargs):
            tracer.add_value(f"Inputs/{name}", "Input", tensor, from_input=True)
        tracer.start(below_others=True)
        tracer._enter_module(model, args)  # its own hooks have come too late for this call

    def _leave(self, model: nn.Module, args: Any, output: Any) -> None:
        self._depth = max(0, self._depth - 1)
        if self._depth == 0 and self._tracer is not None:
            self._tracer._modules.clear()
            if self._random_checksum() != self._random:  # It matters only if the model draws.
                self._facts["random"] = self._random

    def _random_checksum(self) -> int:
        with plain_torch():
            state = get_random_state(self._model_index.devices())
            return zlib.crc32(torch.cat([state["torch"], *state["devices"]]).numpy().tobytes())

    def _facts_so_far(self) -> dict[str, Any]:
        parameters = self._model_index.parameters().items()
        rates = {n: self._has_had_a_rate.get(id(x)) for n, x in parameters if x.requires_grad}
        return {
            "steps_before": self._steps,
            "not_held": [name for name, has_had in rates.items() if has_had is None],
            "at_rate_zero": [name for name, has_had in rates.items() if has_had is False],
        }

    def _at_step(self, begins: bool, optimizer: Any, *_: Any) -> None:
        if is_replaying():
            return
        for group in optimizer.param_groups if begins else ():
            has_rate = rate_in(group) != 0
            for key in map(id, group["params"]):
                self._has_had_a_rate[key] = has_rate or self._has_had_a_rate.get(key, False)
        self._steps += not begins
        if self._tracer is not None:
            self._tracer.paused = begins or self._stopped

    def _add_gradient(self, name: str, parameter: Tensor) -> None:
        if self._tracer is not None and parameter.grad is not None and not is_replaying():
            self._tracer.add_value(name, "Gradient", parameter.grad)

    def _save(self, name: str, slot: int, tensor: Tensor) -> None:
        if self._stopped or not self._select.search(name):
            return
        try:
            with plain_torch():
                self._writer.add(f"{name}:{slot}", dense_values(tensor))
            self._selected = True
        except NoValues:
            pass  # the node stays, without a value
        except OSError as error:
            self._stop(error)

    def _finish_iteration(self) -> None:
        tracer, self._tracer = self._tracer, None
        if tracer is None:
            return
        self._iteration_hooks.close()
        tracer.stop()
        try:
            if not self._stopped:
                facts = self._facts | {"loss_scale": tracer.loss_scale}
                with plain_torch():
                    self._writer.finish(tracer.graph(), facts)
        except OSError as error:
            self._stop(error)

    def _stop(self, error: OSError) -> None:
        self._stopped = True
        self._writer.abandon()
        warn_user(
            f"Recording to {self._writer.folder} has stopped in iteration {self._iteration}: "
            f"{error.strerror or error}. The earlier iterations are kept, and the run goes on. "
            "Record less with iterations= or select=."
        )
