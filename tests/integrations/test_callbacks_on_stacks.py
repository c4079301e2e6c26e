"""The callbacks on two ranks, under each strategy of their trainers."""

import warnings
from functools import partial
from importlib import import_module
from importlib.util import find_spec

import pytest

from pystate import NonFiniteError
from tests.integrations.stacked import TRAINERS, samples
from tests.monitor.stacks import FAULTS, Model
from tests.monitor.test_blame import line_of
from tests.ranks import started

STRATEGIES = {
    **{"ddp": "DDP", "ddp in fp16": "DDP", "fsdp1": "FSDP1", "fsdp2": "FSDP2 or tensor parallel"},
    **{f"deepspeed {stage}": f"DeepSpeed ZeRO {stage}" for stage in (1, 2, 3)},
}


def train(name, strategy, folder, numbers, fault=None, on_fault=None):
    """Returns the trained model's answer to one batch, and the incidents."""
    warnings.simplefilter("ignore")
    callbacks = []

    def callback(*trainer):
        kind = import_module(f"pystate.integrations.{name}").WatchCallback
        callbacks.append(kind(*trainer, on_fault=on_fault))
        return callbacks[0]

    try:
        answer = TRAINERS[name](strategy, folder, samples(numbers, fault), on_fault and callback)
    except NonFiniteError:
        answer = None
    assert all(one.watch.coverage().stacks == [STRATEGIES[strategy]] for one in callbacks)
    incidents = [one for each in callbacks for one in each.watch.incidents]
    return answer, [(one.step, one.rank, one.phase, one.op, one.line) for one in incidents]


@pytest.mark.slow
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("name", TRAINERS)
def test_all_ranks_are_unchanged_or_raise_or_skip_together(name, strategy, tmp_path):
    if not all(map(find_spec, [name, *({"deepspeed"} & set(strategy.split()))])):
        pytest.skip(f"needs {name} with {strategy}")
    with started(2) as ranks:
        run = partial(ranks.run, train, name, strategy, tmp_path, seconds=120)
        assert run(range(6), None, "raise") == run(range(6))
        (without, _), _ = run([0, 1, 2, 4, 5])
        # To a scaler, gradients that are not finite are an overflow, and it skips that step.
        for fault in ["loss"] if "fp16" in strategy else FAULTS:
            incident = 3, 1, *FAULTS[fault], line_of(Model, f"# {fault}")
            assert run(range(6), fault, "skip") == [(without, [incident])] * 2
            assert run(range(6), fault, "raise") == [(None, [incident])] * 2
        if "fp16" in strategy:
            assert run(range(6), "gradient", "raise") == run(range(6), "gradient")
