"""Tensors and graphs that pile up are named, and those that are let go in time are not."""

import linecache
import weakref
from collections import deque
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from pystate import watch

pytestmark = [
    pytest.mark.filterwarnings("ignore:Step .* memory growth"),
    pytest.mark.usefixtures("default_device"),
]


class Steps:
    """Yields the loss and 2 MiB of features after each update."""

    def __init__(self, count, batches=None, **options):
        self.model = nn.Linear(4, 1)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.01)
        self.watch = watch(self.model, self.optimizer, out=None, ignore="not learning", **options)
        self._count, self._batches = count, batches or range(count)

    def __iter__(self):
        with self.watch:
            while self.watch.step < self._count:
                for _ in self._batches:
                    self.optimizer.zero_grad()
                    loss = self.model(torch.randn(8, 4)).square().mean()
                    loss.backward()
                    self.update()
                    yield loss, torch.ones(1 << 19)

    def update(self):
        self.optimizer.step()

    def found(self):
        alerts = [one for one in self.watch.alerts if one.kind == "memory growth"]
        return [(*x.names, linecache.getline(x.file or "", x.line or 0).strip()) for x in alerts]


@pytest.mark.parametrize("tape", [False, True])
def test_a_running_sum_of_losses(tape):
    steps, total = Steps(210, tape=tape), 0
    for loss, _ in steps:
        total += loss
    assert steps.found() == [("total", "total += loss")]
    assert steps.watch.alerts[0].step == 64


def test_a_list_of_losses_in_an_object():
    steps, log = Steps(110), SimpleNamespace(curves={"train": []})
    for loss, _ in steps:
        log.curves["train"].append(loss)
    assert steps.found() == [("log.curves['train']", 'log.curves["train"].append(loss)')]


def test_features_in_an_attribute_of_the_model(default_device):
    steps = Steps(210)
    steps.model.seen = []
    for _, features in steps:
        steps.model.seen.append({"features": features})
    assert [name for name, _ in steps.found()] == ["model.seen"]
    where = "the host" if default_device.type == "cpu" else "cuda:0"
    assert f"MiB on {where}. At this rate" in steps.watch.alerts[0].message


def test_what_is_bounded_or_let_go_is_healthy():
    steps, numbers, latest, window = Steps(310), [], deque(maxlen=100), []
    constant = steps.model.weight.sum()
    recent, bank = [], torch.empty(310, 1 << 19, device="cpu")
    for loss, features in steps:
        recent, bank[steps.watch.step - 1] = [*recent[-50:], loss], 1
        numbers.append((loss.item(), loss.detach()))
        latest.append(loss)
        window = [*window[-20:], features]
        derived = constant + loss
    assert (steps.found(), derived.requires_grad) == ([], True)


@pytest.mark.cpu_only
def test_what_is_gathered_for_one_epoch_is_healthy():
    steps, gathered = Steps(500, DataLoader(range(250))), []
    for _, features in steps:
        gathered.append(features)
        if len(gathered) == 250:
            gathered.clear()
    assert steps.found() == []


def test_the_search_keeps_no_variable_alive():
    steps, references = Steps(70), []
    for _, features in steps:
        assert not any(reference() is not None for reference in references)
        references.append(weakref.ref(features))
