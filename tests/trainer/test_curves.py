"""The rate and the gradients of each step, and the rows that show them."""

import json
import math
import warnings
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F

import pystate
from pystate.trainer import SaveMetrics, TensorBoard
from tests.trainer.parts import loader, network, proxy_for, weights

pytestmark = [pytest.mark.usefixtures("no_state"), pytest.mark.filterwarnings("error::UserWarning")]
HALVING = {"lr_decay": "exponential", "lr_decay_options": {"gamma": 0.5}}


@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 99}, {"precision": "fp16"}])
def test_rows_by_step_have_the_figures_of_a_hand_written_loop(options):
    model, rows, losses = network(), [], []
    for step, (x, y) in enumerate(loader(4, 24), 1):
        losses.append(loss := F.cross_entropy(model(x), y))
        gradients, rate = torch.autograd.grad(loss, model.parameters()), 0.2 * 0.5**step
        if step % 2 == 0:
            norm = torch.cat([one.flatten() for one in gradients]).norm().item()
            mean = sum(losses[-2:]).item() / 2
            rows.append({"step": step, "epoch": 1, "loss": mean, "lr": rate, "grad_norm": norm})
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.data -= rate * gradient

    proxy = proxy_for(lr_decay_interval="step", **HALVING, **options)
    *found, epoch = proxy.train(loader(2, 24), grad_acc=2, log_every=2)
    torch.testing.assert_close(found, rows, atol=0, rtol=1e-2 if "precision" in options else 1e-5)
    assert list(epoch) == ["loss"]


def test_logging_changes_neither_the_training_nor_the_epochs_rows():
    def train(**options):
        proxy = proxy_for(network(0.3), optimizer="adam", precision="fp16")
        history = proxy.train(loader(shuffle=True), 2, loader(), **options)
        return weights(proxy.model).tolist(), [row for row in history if "step" not in row]

    assert train(log_every=1, eval_every=2) == train()


def test_validations_and_watch_reach_the_history_and_both_writers(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    writers = [SaveMetrics(path=tmp_path / "metrics.json"), TensorBoard(tmp_path)]
    options = {"log_every": 2, "eval_every": 3, "watch": {"out": None}}
    history = proxy_for().train(loader(), 2, loader(), writers, **options)

    def steps_with(name):
        return [row["step"] for row in history if name in row and "step" in row]

    assert steps_with("val_loss") == [3, 6, 9, 12]
    assert steps_with("watch/faults") == steps_with("watch/output_max") == [2, 4, 6, 8, 10, 12]
    assert history[-2]["val_loss"] == history[-1]["val_loss"]
    assert json.loads((tmp_path / "metrics.json").read_text()) == history
    board = events.EventAccumulator(str(tmp_path)).Reload()
    for name in ("loss", "lr", "grad_norm", "val_loss", "watch/faults"):
        assert [one.step for one in board.Scalars(f"steps/{name}")] == steps_with(name)
    assert [one.step for one in board.Scalars("loss")] == [6, 12]


@pytest.mark.parametrize("by", ["scaler", "watch", "a watch outside"])
def test_an_update_that_is_skipped_does_not_move_the_schedule(by):
    batches = [(x * (math.nan if n % 3 == 2 else 1), y) for n, (x, y) in enumerate(loader(1, 13))]
    proxy, options = (
        proxy_for(lr_decay_interval="step", **HALVING),
        {"on_fault": "skip", "out": None},
    )
    if by == "scaler":
        proxy.build(precision="fp16").run.scaler = torch.amp.GradScaler("cpu", 1024)
    outside = by == "a watch outside" and pystate.watch(proxy.model, proxy.run.optimizer, **options)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with outside or nullcontext():
            proxy.train(batches, watch=by == "watch" and options)
    assert (proxy.global_step, proxy.run.lr_decay.last_epoch) == (13, 9)


def test_a_warm_up_without_an_interval_warns():
    transformers = pytest.importorskip("transformers")

    def train(warm_up, **options):
        proxy = proxy_for()
        schedule = transformers.get_linear_schedule_with_warmup(proxy.run.optimizer, warm_up, 12)
        proxy.build(lr_decay=schedule, **options).train(loader())

    with pytest.warns(UserWarning, match=r"rate of 0.*lr_decay_interval"):
        train(3)
    with pytest.warns(UserWarning, match=r"once an epoch\. .*lr_decay_interval"):
        train(0)
    train(3, lr_decay_interval="epoch")
