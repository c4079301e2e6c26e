"""Spikes: what is said of them, what is done, and what a rerun adds."""

import math
import random
import warnings
from collections import deque
from contextlib import nullcontext, suppress

import pytest
import torch
from torch import nn
from torch.nn import functional

from pystate import NonFiniteError, SpikeError, load_incident, watch
from pystate.cli import main
from pystate.monitor._checks.spike_rule import HORIZON, LOSS, NORM, Series
from tests.helpers import default_type, to_default
from tests.monitor import healthy

pytestmark = [
    pytest.mark.filterwarnings("ignore:Step .*:RuntimeWarning"),
    pytest.mark.usefixtures("default_device"),
]
WAYS = pytest.mark.parametrize("how", ["plain", "run", "tape"])


def regressor():
    torch.manual_seed(0)
    layers = nn.Linear(8, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 1)
    return nn.Sequential(*layers)


def batch(number, bad_rows=(), size=16):
    generator = torch.Generator().manual_seed(number)
    with torch.device("cpu"):
        x = torch.randn(size, 8, generator=generator)
        y = x[:, :1] + 0.3 * torch.randn(size, 1, generator=generator)
        y[list(bad_rows)] += 60
    return tuple(to_default(x, y))


def train(how, bad=None, steps=70, model=None, between=None, clip=None, without=(), **options):
    """`bad` has the rows whose labels are wrong, by step. With `how` None, nothing is watched."""
    model, calls = model or regressor(), []
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    watching = how and watch(model, optimizer, tape=how == "tape", **{"out": None} | options)

    def step(x, y):
        calls.append(None)
        loss = functional.mse_loss(model(x), y)
        (watching.check(loss) if how == "plain" else loss).backward()
        return loss

    with watching or nullcontext():
        for number in (one for one in range(steps) if one not in without):
            if between is not None:
                between(number, model, optimizer)
            inputs = batch(number, (bad or {}).get(number, ()))
            watching.run(step, *inputs) if how == "run" else step(*inputs)
            if clip is not None:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
            optimizer.zero_grad()
    assert len(calls) == steps - len(without)
    return watching, [model.state_dict(), optimizer.state_dict()["state"], torch.get_rng_state()]


def same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@WAYS
@pytest.mark.parametrize("clip", [None, 0.1])
@pytest.mark.parametrize("rows", [[5], [0, 3, 15]])
def test_a_bad_label_is_traced_to_its_rows_and_the_run_stays_bit_identical(how, clip, rows):
    with pytest.warns(RuntimeWarning, match="Step 50, spike: The loss jumped") as caught:
        watching, state = train(how, {50: rows}, clip=clip)
    (alert,) = watching.alerts
    assert (alert.kind, alert.step, alert.rows, alert.path) == ("spike", 50, rows, None)
    assert set(alert.names) <= {"0", "3"}
    assert (len(caught), caught[0].filename) == (1, __file__)
    assert (watching.faults, watching.incidents) == (0, [])
    same(state, train(None, {50: rows}, clip=clip)[1])
    assert train(how, clip=clip)[0].alerts == []


def test_a_garbage_row_of_a_language_model_is_found():
    model = healthy.llama()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    with watch(model, optimizer, out=None) as watching:
        for number in range(130):
            ids = (torch.randint(16, (8, 1)) + torch.arange(24)) % 16
            if number == 120:
                ids[6] = torch.randint(128, (24,))
            model(input_ids=ids, labels=ids).loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
    assert [(one.kind, one.step, one.rows) for one in watching.alerts] == [("spike", 120, [6])]


@WAYS
def test_after_a_change_of_rate_the_batch_is_innocent(how):
    def raise_the_rate(number, model, optimizer):
        optimizer.param_groups[0]["lr"] = 2.0 if number == 50 else 1e-2

    alert = train(how, between=raise_the_rate)[0].alerts[0]
    assert (alert.kind, alert.step, alert.rows) == ("spike", 51, None)
    assert "The learning rate went from 0.01 to 2 in step 50." in alert.message
    with pytest.raises(SpikeError, match=r"(?s)batch\s+is\s+not\s+the\s+cause.*to\s+2\s+in"):
        train(how, between=raise_the_rate, on_spike="raise")


def test_weights_that_were_written_to_are_blamed_by_a_replay(tmp_path):
    def spoil(number, model, optimizer):
        model[3].weight.data *= 20 if number == 50 else 1

    alert = train("plain", between=spoil, out=tmp_path)[0].alerts[0]
    assert (alert.step, alert.rows) == (50, None)
    assert "its input has not, so look at the weights" in alert.message
    assert f"pystate replay {alert.path} --model" in alert.message
    again = load_incident(alert.path).replay(regressor())
    assert (again.rows, "The last update did it" in again.explanation) == (None, True)


@WAYS
def test_skip_equals_a_run_without_that_batch(how):
    def model():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 1))

    with pytest.warns(RuntimeWarning, match="watch has dropped 1 of 70 updates"):
        watching, state = train(how, {50: [5]}, model=model(), on_spike="skip")
    assert watching.alerts[0].message.endswith("The update was dropped.")
    same(state, train(None, model=model(), without=[50])[1])


def test_raise_comes_before_the_update_and_ignore_says_nothing():
    model = regressor()
    with pytest.raises(SpikeError, match="Step 50, spike") as caught:
        train("run", {50: [5]}, model=model, on_spike="raise")
    assert caught.value.alert.rows == [5]
    same(model.state_dict(), train(None, steps=50)[1][0])
    assert train("run", {50: [5]}, on_spike="ignore")[0].alerts == []


def test_max_skips_counts_updates_that_are_dropped_in_a_row():
    options = {"on_spike": "skip", "max_skips": 3}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "watch has dropped")
        train("plain", dict.fromkeys([50, 51, 52, 54, 55, 56], (5,)), **options)
    with pytest.raises(SpikeError, match=r"(?s)Step 53, spike.*max_skips\s+is\s+3"):
        train("plain", dict.fromkeys(range(50, 60), (5,)), **options)


def test_max_skips_holds_for_faults_too():
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters())
    watching = watch(model, optimizer, out=None, on_fault="skip", max_skips=2)

    def step():
        optimizer.zero_grad()
        model(torch.tensor([1, math.nan])).backward()
        optimizer.step()

    with pytest.warns(RuntimeWarning, match="dropped"):
        step(), step()
    with pytest.raises(NonFiniteError, match=r"max_skips\s+is\s+2"):
        step()
    assert watching.faults == 3


def test_alerts_have_a_cap_of_their_own(tmp_path):
    bad = dict.fromkeys([40, 70, 100], (5,))
    options = {"out": tmp_path, "max_incidents": 0, "max_alerts": 2, "on_spike": "skip"}
    with pytest.warns(RuntimeWarning, match="dropped 3 of 110"):
        watching, _ = train("plain", bad, 110, **options)
    assert [one.path for one in watching.alerts] == sorted(tmp_path.iterdir())
    assert [one.path.name for one in watching.alerts] == [f"spike-0000{n}-rank-0" for n in (40, 70)]


@WAYS
def test_a_spike_is_saved_like_an_incident(how, tmp_path):
    (alert,) = train(how, {50: [5]}, out=tmp_path)[0].alerts
    saved = load_incident(alert.path)
    assert (saved.kind, saved.step, saved.rows, saved.headline) == (
        *("spike", 50, [5]),
        "Step 50: a spike.",
    )
    assert torch.equal(saved.batch, batch(50)[0].cpu())
    again = saved.replay(regressor())
    assert (again.verdict, again.rows) == ("found", [5])
    page = (alert.path / "report.html").read_text()
    assert "Row 5 of the batch caused it" in page
    assert (main(["report", str(alert.path)]), (alert.path / "report.html").read_text()) == (
        0,
        page,
    )


def test_capture_saves_the_step_before_or_after_its_update(tmp_path):
    model = regressor()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with watch(model, optimizer, out=tmp_path) as watching:
        model(batch(0)[0]).sum().backward()
        before = load_incident(watching.capture())
        optimizer.step()
        after = load_incident(watching.capture())
    assert [(one.kind, one.step) for one in (before, after)] == [("capture", 0)] * 2
    assert ["after the update" in str(one) for one in (before, after)] == [False, True]
    assert all(torch.equal(one.batch, batch(0)[0].cpu()) for one in (before, after))
    norm = nn.utils.get_total_norm([one.grad for one in model.parameters()])
    assert f"The gradient norm is {norm:.3g}" in str(before.replay(regressor()))
    assert (watching.faults, watching.incidents, watching.alerts) == (0, [], [])
    with pytest.raises(ValueError, match="out=None"):
        watch(model, out=None).capture()


class Glitch(nn.Module):
    """Stands for a faulty device: one call gives another result than its replays."""

    def __init__(self, factor, backward):
        super().__init__()
        self.factor, self.backward = factor, backward
        self.next_call = iter(range(10**6)).__next__  # No replay can see into a native method.

    def forward(self, x):
        is_faulty = self.next_call() == 50
        if is_faulty and self.backward:
            x.register_hook(lambda gradient: gradient * self.factor)
        return x * self.factor if is_faulty and not self.backward else x


@pytest.mark.parametrize("backward", [False, True])
def test_a_fault_that_does_not_repeat_is_not_reproducible(backward):
    model = regressor().insert(2, Glitch(math.nan, backward))
    with pytest.warns(RuntimeWarning):
        (alert,) = train("plain", model=model, on_fault="skip", max_skips=1)[0].alerts
    assert (alert.kind, alert.step) == ("not reproducible", 50)
    assert "Suspect a kernel or the device" in alert.message


@pytest.mark.parametrize("backward", [False, True])
def test_only_a_rerun_shows_that_a_spike_does_not_repeat(backward, tmp_path):
    def model():
        return regressor().insert(2, Glitch(300, backward))

    (alert,) = train("plain", model=model(), out=tmp_path)[0].alerts
    assert (alert.kind, alert.step, "device" in alert.message) == ("spike", 50, False)
    assert "Suspect a kernel" in load_incident(alert.path).replay(model()).explanation
    with pytest.raises(SpikeError) as caught, pytest.warns(RuntimeWarning, match="not reprod"):
        train("plain", model=model(), on_spike="raise")
    assert "Suspect a kernel" in caught.value.alert.message


def test_a_compiled_step_is_never_called_not_reproducible():
    model = regressor().insert(2, Glitch(300, backward=False))
    model[0].compile(backend="eager")
    with pytest.raises(SpikeError) as caught:
        train("plain", model=model, on_spike="raise")
    assert "Suspect a kernel" not in caught.value.alert.message


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("scale", [None, 1024.0])
@pytest.mark.parametrize("clipping", [None, "norm", "value"])
def test_metrics_have_the_loss_the_rate_and_the_norm_before_clipping(clipping, scale, fused):
    model, scaler = (
        regressor(),
        torch.amp.GradScaler(default_type(), scale or 1, enabled=bool(scale)),
    )
    optimizer = torch.optim.AdamW(model.parameters(), 0.02, fused=fused)

    def norm():
        return nn.utils.get_total_norm([one.grad for one in model.parameters()]).item()

    with watch(model, optimizer, scaler, out=None, tape=True) as watching:
        assert not watching.metrics().keys() & {"loss", "grad_norm", "lr"}
        for number in range(3):
            optimizer.zero_grad()
            losses = [functional.mse_loss(model(x), y) / 2 for x, y in map(batch, (number, 9))]
            for loss in losses:
                scaler.scale(loss).backward()
            expected = norm() / (scale or 1)
            if clipping is not None:
                scaler.unscale_(optimizer)
                getattr(nn.utils, f"clip_grad_{clipping}_")(model.parameters(), 0.01)
                expected = norm() if clipping == "value" else expected
            scaler.step(optimizer)
            scaler.update()
            found = [watching.metrics()[key] for key in ("loss", "grad_norm", "lr")]
            assert found == pytest.approx([sum(losses).item(), expected, 0.02], rel=1e-4)


def test_a_step_function_that_updates_still_has_its_loss_in_the_metrics():
    model = regressor()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step(x, y):
        (loss := functional.mse_loss(model(x), y)).backward()
        optimizer.step()
        return loss

    with watch(model, optimizer, out=None) as watching:
        assert watching.run(step, *batch(0)).item() == watching.metrics()["loss"]


@pytest.mark.parametrize(
    "options", [{"on_spike": "drop"}, {"max_skips": -1}, {"max_skips": 1.5}, {"max_alerts": "3"}]
)
def test_a_bad_option_is_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        watch(regressor(), **options)


class OnlyTheLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = regressor()

    def forward(self, x, y):
        return functional.mse_loss(self.net(x), y)


@pytest.mark.parametrize(("is_compiled", "size"), [(False, 16), (False, 20_000), (True, 16)])
def test_a_hidden_state_has_the_rows_of_a_model_that_returns_only_its_loss(
    is_compiled, size, tmp_path
):
    model = OnlyTheLoss()
    if is_compiled:
        model.compile(backend="eager")
    optimizer, rows = torch.optim.AdamW(model.parameters(), 1e-2), list(range(5, size, 2000))
    with watch(model, optimizer, out=tmp_path) as watching:
        for number in range(51):
            model(*batch(number, rows if number == 50 else (), size)).backward()
            optimizer.step()
            optimizer.zero_grad()
    (alert,) = watching.alerts
    assert (alert.rows, "pystate replay" in alert.message) == (
        None if is_compiled else rows,
        is_compiled,
    )
    assert load_incident(alert.path).replay(OnlyTheLoss()).rows == rows


@pytest.mark.parametrize("seed", range(20))
def test_the_limits_never_hide_a_spike_from_the_rule(seed):
    draw = random.Random(seed)
    series, bounds = Series("loss", draw.choice([LOSS, NORM])), deque(maxlen=HORIZON)
    level, sign = 1.0, draw.choice([1, 1, -1])
    for _ in range(400):
        bounds.append(series.bound())
        level *= draw.choice([1, 1, 1, 0.9, 0.2, 1.1])
        value = sign * level * draw.lognormvariate(0, draw.choice([0.01, 0.01, 0.3, 3]))
        assert series.check(value, 1) is None or value > max(bounds)
        series.add(value, is_short=False)


def test_an_outlier_among_the_first_steps_hides_no_later_spike():
    assert [one.step for one in train("plain", {3: [5], 12: [5]}, steps=30)[0].alerts] == [12]


def test_spikes_that_keep_being_dropped_are_warned_of():
    with pytest.warns(RuntimeWarning, match="8 in 66 updates.*never learns what is dropped"):
        train("plain", dict.fromkeys(range(30, 70, 5), (5,)), on_spike="skip", max_skips=2)


def test_a_load_is_named_as_the_cause():
    def load(number, model, optimizer):
        if number == 50:
            model.load_state_dict({name: 9 * one for name, one in model.state_dict().items()})

    assert "weights were loaded" in train("plain", between=load)[0].alerts[0].message


def test_a_penalty_outside_the_model_casts_no_doubt_on_the_device():
    model = regressor()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    with watch(model, optimizer, out=None) as watching:
        for number in range(51):
            x, y = batch(number)
            penalty = (100 if number == 50 else 0) * model[0].weight.square().sum()
            watching.check(functional.mse_loss(model(x), y) + penalty).backward()
            optimizer.step()
            optimizer.zero_grad()
    (alert,) = watching.alerts
    assert (alert.kind, alert.rows, "Look at penalty terms" in alert.message) == (
        "spike",
        None,
        True,
    )


def test_the_rows_of_a_batch_that_has_time_first():
    model = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 16), nn.Linear(8, 1))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    with watch(model, optimizer, out=None) as watching:
        for number in range(51):
            x = torch.randn(12, 6, 8)
            y = x[..., :1].clone()
            y[:, 4] += 60 if number == 50 else 0
            watching.check(functional.mse_loss(model(x), y)).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert [one.rows for one in watching.alerts] == [[4]]


def spikes_of(loss_of, optimizers=1, before_step_50=None, out=None):
    model = regressor()
    weights = list(model.parameters())
    each = [torch.optim.SGD(weights[start::optimizers], 0.01) for start in range(optimizers)]
    with watch(model, each, out=out) as watching:
        for number in range(51):
            if number == 50 and before_step_50:
                before_step_50(model)
            watching.check(loss_of(model, number)).backward()
            for optimizer in each:
                optimizer.step()
            model.zero_grad()
    return watching.alerts


def with_a_bad_label(model, number):
    x, y = batch(number, [5] * (number == 50))
    return functional.mse_loss(model(x), y)


@pytest.mark.parametrize("weight_of_row_2", [1, 30])
def test_a_huge_input_is_found_although_the_loss_bounds_its_gradient(weight_of_row_2):
    def loss_of(model, number):
        (x, y), weights = batch(number), torch.ones(16, 1)
        if number == 50:
            x[7] *= 1000
            weights[2] = weight_of_row_2
        return ((model(x) - y).abs() * weights).mean()

    assert [alert.rows for alert in spikes_of(loss_of)] == [[7]]


def test_two_optimizers_that_share_a_backward_give_one_alert():
    assert [(one.step, one.rows) for one in spikes_of(with_a_bad_label, optimizers=2)] == [
        (50, [5])
    ]


def test_a_harmless_load_hides_no_bad_row():
    def reload(model):
        model.load_state_dict(model.state_dict())

    assert [alert.rows for alert in spikes_of(with_a_bad_label, 1, reload)] == [[5]]


def test_a_replay_does_not_blame_the_weights_for_a_change_of_a_small_output(tmp_path):
    def loss_of(model, number):
        x, y = batch(number, [0, 1] * (number == 50), size=2)
        return functional.mse_loss(model(x), y - x[:, :1])

    def nudge(model):
        model[-1].bias.data += 0.3

    *_, alert = spikes_of(loss_of, 1, nudge, tmp_path)
    assert "All rows" in load_incident(alert.path).replay(regressor()).explanation


def test_one_bad_row_of_two_is_not_most_rows():
    def loss_of(model, number):
        x, y = batch(number, [1] * (number == 50), size=2)
        return functional.mse_loss(model(x), y)

    assert spikes_of(loss_of)[-1].rows == [1]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("seed", [0, 1, 4, 5, 6, 7, 8])  # With 2 and 3, the run stays stable.
def test_no_row_of_a_small_batch_is_blamed_for_too_high_a_rate(seed):
    torch.manual_seed(seed)
    truth, width = torch.randn(32, 4) / 4, 64
    layers = (
        nn.Linear(32, width),
        nn.ReLU(),
        nn.Linear(width, width),
        nn.ReLU(),
        nn.Linear(width, 4),
    )
    model = nn.Sequential(*layers)
    optimizer = torch.optim.SGD(model.parameters(), 0.08, momentum=0.9)
    warmup = torch.optim.lr_scheduler.LinearLR(optimizer, 0.05, total_iters=150)
    with suppress(NonFiniteError), watch(model, optimizer, out=None) as watching:
        for x in torch.randn(500, 2, 32):
            optimizer.zero_grad()
            watching.check(functional.mse_loss(model(x), x @ truth)).backward()
            optimizer.step()
            warmup.step()
    findings = *watching.alerts, *watching.incidents
    assert {one.rows is None for one in findings} == {True}
    assert any("learning rate" in " ".join(str(one).split()) for one in findings)
