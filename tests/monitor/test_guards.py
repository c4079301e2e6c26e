"""A script's own guard against NaN is heard of in all its forms, and is never a fault."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional

from pystate import NonFiniteError, watch

pytestmark = [
    pytest.mark.filterwarnings("ignore:Step .*:RuntimeWarning"),
    pytest.mark.usefixtures("default_device"),
]


def clears_first(model, optimizer, loss, set_to_none=True):
    optimizer.zero_grad(set_to_none)
    loss.backward()
    if loss.isfinite():
        optimizer.step()


def zeroes_first(model, optimizer, loss):
    clears_first(model, optimizer, loss, set_to_none=False)


def zeroes_last(model, optimizer, loss):
    loss.backward()
    if loss.isfinite():
        optimizer.step()
    optimizer.zero_grad(set_to_none=False)


def step_on(optimizer, loss):
    if loss is not None:
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def withholds_backward(model, optimizer, loss):
    step_on(optimizer, loss if loss.isfinite() else None)


def replaces_the_loss(model, optimizer, loss):
    step_on(optimizer, loss if loss.isfinite() else torch.zeros((), requires_grad=True))


def replaces_it_by_the_weights(model, optimizer, loss):
    step_on(optimizer, loss if loss.isfinite() else 0 * sum(map(torch.sum, model.parameters())))


def clears_and_steps(model, optimizer, loss):
    loss.backward()
    if not nn.utils.clip_grad_norm_(model.parameters(), 1).isfinite():
        optimizer.zero_grad()
    step_on(optimizer, None)


def scrubs_the_gradients(model, optimizer, loss):
    loss.backward()
    for weight in model.parameters():
        weight.grad.nan_to_num_(0, 0, 0)
    step_on(optimizer, None)


GUARDS = [
    clears_first,
    zeroes_first,
    zeroes_last,
    withholds_backward,
    replaces_the_loss,
    replaces_it_by_the_weights,
    clears_and_steps,
    scrubs_the_gradients,
]


def train(guard, is_bad, tape, steps=120):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with watch(model, optimizer, out=None, tape=tape) as w:
        for step in range(steps):
            labels = torch.randn(32, 1) + (math.nan if is_bad(step) else 0)
            loss = functional.mse_loss(model(torch.randn(32, 8)), labels)
            guard(model, optimizer, loss if tape else w.check(loss))
    assert all(weight.isfinite().all() for weight in model.parameters())
    return w


@pytest.mark.parametrize("tape", [False, True])
@pytest.mark.parametrize("guard", GUARDS)
def test_one_guarded_step_is_neither_a_fault_nor_an_alert(guard, tape):
    w = train(guard, lambda step: step == 21, tape, steps=30)
    assert (w.faults, w.alerts) == (0, [])


@pytest.mark.parametrize("tape", [False, True])
@pytest.mark.parametrize("period", [5, 99])
@pytest.mark.parametrize("guard", GUARDS)
def test_most_steps_guarded_give_one_alert_and_none_for_their_consequence(guard, period, tape):
    w = train(guard, lambda step: step > 20 and step % period, tape, steps=100 + (period == 5))
    assert [one.kind for one in w.alerts] == ["steps dropped"]
    assert "the loss was NaN" in w.alerts[0].message


def accumulate_with(guard, is_bad, way, batches):
    model = nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step(label):
        loss = (model(torch.randn(32, 8)) - torch.randn(32, 1) - label).square().mean()
        if guard != "withholds" or loss.isfinite():
            loss.backward()
        if guard != "withholds" and not loss.isfinite():
            model.zero_grad(set_to_none=guard == "clears")
        return w.check(loss) if way == "check" else loss

    with watch(model, optimizer, out=None, tape=way == "tape") as w:
        for number in range(batches):
            label = math.nan if is_bad(number) else 0
            _held = w.run(step, label) if way == "run" else step(label)
            if number % 4 == 3:
                step_on(optimizer, None)
    return w


@pytest.mark.parametrize("way", ["tape", "check", "run"])
@pytest.mark.parametrize("guard", ["withholds", "clears", "zeroes"])
def test_a_guarded_batch_in_any_place_of_an_accumulation_is_no_fault(guard, way):
    w = accumulate_with(guard, lambda number: number in (20, 41, 62, 83), way, 100)
    assert (w.faults, w.alerts) == (0, [])


@pytest.mark.parametrize("way", ["tape", "check", "run"])
def test_an_accumulation_that_keeps_only_its_first_batch(way):
    w = accumulate_with("withholds", lambda number: number > 4 and number % 4, way, 120)
    assert [one.kind for one in w.alerts] == ["steps dropped"]


@pytest.mark.parametrize("tape", [False, True])
def test_a_last_step_whose_gradients_are_cleared_is_only_noted(tape):
    def guard(model, optimizer, loss):
        loss.backward()
        step_on(optimizer, None) if loss.isfinite() else optimizer.zero_grad()

    w = train(guard, lambda step: step == 29, tape, steps=30)
    assert (w.faults, w.alerts, [note.step for note in w.notes]) == (0, [], [29])


@pytest.mark.parametrize(("bad", "clips"), [(0, False), (1, True), (20, False), (21, True)])
def test_a_bad_loss_among_accumulated_ones_is_still_a_fault(bad, clips):
    """Labels that are all ignored give a NaN loss, and gradients of zero."""
    model = nn.Linear(8, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    w = watch(model, optimizer, out=None)

    def accumulate():
        for number in range(24):
            labels = torch.full((4,), -100 if number == bad else 1)
            w.check(functional.cross_entropy(model(torch.randn(4, 8)), labels)).backward()
            if clips:
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            if number % 4 == 3:
                step_on(optimizer, None)

    with w, pytest.raises(NonFiniteError) as caught:
        accumulate()
    assert caught.value.incident.step == bad // 4


def test_updates_that_are_empty_for_a_finite_loss_are_left_alone():
    model = nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with watch(model, optimizer, out=None, tape=True) as w:
        for step in range(101):
            loss = model(torch.randn(32, 8)).square().mean() * 100 * (step % 5 == 0)
            loss.backward()
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            step_on(optimizer, None)
    assert "steps dropped" not in [one.kind for one in (*w.alerts, *w.notes)]
    assert w.metrics()["grad_norm"] == pytest.approx(norm.item(), rel=1e-3)


def test_a_guard_is_heard_of_after_many_harmless_empty_updates():
    model = nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with watch(model, optimizer, out=None, tape=True) as w:
        for step in range(60):
            label = math.nan if step > 24 else 0
            loss = (model(torch.randn(32, 8)) - label).square().mean() * (step % 2)
            if not loss.isfinite():
                loss = torch.zeros((), requires_grad=True)
            step_on(optimizer, loss)
    assert "steps dropped" in [one.kind for one in w.alerts]


def test_a_step_function_that_mostly_gives_up():
    model = nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step(label):
        loss = (model(torch.randn(32, 8)) - label).square().mean()
        return loss if loss.isfinite() else None

    with watch(model, optimizer, out=None) as w:
        for number in range(60):
            step_on(optimizer, w.run(step, math.nan if number % 5 else 0))
    (alert,) = w.alerts
    assert (alert.kind, "no backward followed" in alert.message) == ("steps dropped", True)


@pytest.mark.parametrize("criterion", [functional.mse_loss, nn.MSELoss()])
@pytest.mark.parametrize("label", [0, math.nan])
def test_a_script_that_stops_at_a_nan_loss(label, criterion):
    model = nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with watch(model, optimizer, out=None, tape=True) as w:
        for step in range(11):
            labels = torch.randn(32, 1) + (label if step == 10 else 0)
            loss = criterion(model(torch.randn(32, 8)), labels)
            if step < 10:
                step_on(optimizer, loss)
        del loss
    ended = [one.step for one in w.alerts if "has ended on a step" in one.message]
    assert (ended, len(w.alerts)) == (([10], 1) if label else ([], 0))
