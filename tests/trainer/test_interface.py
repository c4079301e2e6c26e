"""torch_lib's interface."""

import copy
import io
import json
import pickle
import sys

import pytest
import torch
from torch import nn

from pystate import TrainerCallback, trainer
from pystate.trainer import NOTHING, Proxy
from pystate.trainer._torch_lib import folders
from tests.trainer.parts import Accuracy, On, loader, network, proxy_for, weights

pytestmark = pytest.mark.usefixtures("no_state")


def names(container):
    return " ".join(type(handler).__name__.removesuffix("Handler") for handler in container)


def test_the_pipelines_keep_their_positions_also_after_a_run_with_options():
    proxy = proxy_for()
    proxy.train(loader(), eval_dataset=loader(), eval_every=2, watch={"out": None})
    proxy.eval(loader())
    proxy.predict(loader())
    run, epoch = proxy.run, proxy.run.train[1]
    assert names(run.train) == "Begin EpochIteration End"
    assert names(epoch) == (
        "EpochBegin Status Dataset Average Iteration "
        "LRDecay Status Dataset Average Iteration EpochEnd"
    )
    assert names(epoch[4]) == "StepBegin Forward Loss Optimizer Metrics Average Display StepEnd"
    assert names(epoch[4][3]) == "Backward"
    assert names(epoch[9]) == "Forward Loss Metrics Average Display"
    assert names(run.eval) == names(run.predict) == "Begin Status Dataset Iteration End"
    assert names(run.eval[3]) == "StepBegin Forward Loss Metrics Display StepEnd"
    assert names(run.predict[3]) == "StepBegin Forward Display StepEnd"
    assert run.train.find(trainer.BackwardHandler) is epoch[4][3][0]
    assert "\n    [6] StatusHandler(status='val')" in repr(run.train)


def test_options_are_handlers_that_come_and_go():
    proxy = proxy_for(precision="bf16", max_grad_norm=1, lr_decay_interval="step").build_train()
    batch = proxy.run.train[1][4]
    assert names(batch).startswith("StepBegin Autocast Optimizer StepLRDecay Metrics")
    assert (names(batch[1]), names(batch[2])) == ("Forward Loss", "Backward Clip")
    proxy.build(precision=NOTHING, max_grad_norm=NOTHING, lr_decay_interval="epoch")
    assert repr(proxy.run.train) == repr(proxy_for().run.train)


def test_a_handler_can_be_replaced_by_class_or_added_by_position():
    class Ascend(trainer.Handler):
        def handle(self, ctx):
            (-ctx.step.loss).backward()

    proxy, seen = proxy_for(), []
    proxy.handler.Backward = Ascend
    proxy.build_train().run.train[1][4].insert(2, lambda ctx: seen.append(ctx.step.progress))
    history = proxy.train(loader(12), 2)
    assert (seen, history[1]["loss"] > history[0]["loss"]) == ([(0, 2), (1, 2)] * 2, True)


def test_hooks_fire_in_order_and_end_follows_an_exception():
    proxy, seen = proxy_for(), []
    hooks = ["begin", "epoch_begin", "step_begin", "step_end", "epoch_end", "end"]
    spy = On(**{name: lambda ctx, name=name: seen.append(name) for name in hooks})
    proxy.train(loader(23), eval_dataset=loader(), callbacks=spy)
    assert seen == hooks
    proxy.eval(loader(23), callbacks=None)
    assert seen[6:] == ["begin", "step_begin", "step_end", "end"]
    with pytest.raises(ZeroDivisionError):
        proxy.train(loader(), callbacks=[On(step_begin=lambda ctx: 1 / 0), spy])
    assert seen[10:] == ["begin", "epoch_begin", "end"]
    assert "val_loss" not in proxy.train(loader())[0]
    assert len(seen) == 13


@pytest.mark.parametrize(
    ("optimizer", "schedule", "options"),
    [("ada", "step", {"step_size": 1, "gamma": 0.5}), ("AdamW", "exponentiallr", {"gamma": 0.5})],
)
def test_optimizers_and_schedules_by_name(optimizer, schedule, options):
    proxy = Proxy(network()).build(
        nn.CrossEntropyLoss(), lr_decay=schedule, lr_decay_options=options
    )
    proxy.build(optimizer=optimizer, optimizer_options={"weight_decay": 0.2}).train(loader(), 2)
    group = proxy.run.optimizer.param_groups[0]
    assert (group["lr"], group["weight_decay"]) == (1e-4 / 4, 0.2)
    assert not torch.equal(weights(proxy.model), weights(network()))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: proxy_for(optimizer="adamm"), "no optimizer named 'adamm'. Did you mean 'adam"),
        (lambda: proxy_for(lr_decay="stepp"), "no schedule named"),
        (lambda: proxy_for(lr_decay="step"), "StepLR cannot be made with lr_decay_options"),
        (lambda: proxy_for(precision="fp61"), "precision is 'fp61'"),
        (lambda: proxy_for(loss=nn.MSELoss), "must be an instance"),
        (lambda: proxy_for(loss=None).train(loader()), "There is no loss"),
        (lambda: proxy_for(optimizer=None).train(loader()), "There is no optimizer"),
        (
            lambda: proxy_for(loss=nn.CrossEntropyLoss(reduction="none")).train(loader()),
            r"shape \(4,\)",
        ),
        (lambda: proxy_for().train(loader(count=0)), "loader is empty"),
        (lambda: proxy_for().train(iter([])), "gave no batch"),
        (lambda: proxy_for().train(loader().dataset), "Pass a DataLoader"),
        (lambda: proxy_for().train(loader(), grad_acc=0), "grad_acc is 0"),
        (lambda: proxy_for().train(loader(), eval_every=1), "needs an eval_dataset"),
        (lambda: proxy_for().train(loader(), callbacks=trainer.EarlyStopping()), "no eval_dataset"),
        (lambda: proxy_for().train(loader(), callbacks=trainer.SaveCheckpoint(1)), "set_base_path"),
        (lambda: proxy_for().count_params("G"), "format is 'G'"),
        (lambda: trainer.StatusHandler("trian"), "Did you mean 'train'"),
    ],
)
def test_a_mistake_is_a_clear_error(call, message, monkeypatch):
    monkeypatch.setattr(folders, "_chosen", {})
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_parsers_providers_and_several_inputs():
    class Pair(nn.Linear):
        def forward(self, pair):
            return super().forward(pair[0] + pair[1])

    class Growing(trainer.DataProvider):
        def get(self, ctx):
            return [(torch.ones(2, 1), "note", torch.zeros(2, 1))] * (ctx.epoch.current + 1)

    parser, seen = trainer.IndexParser(x=(0, 2), y=2, extra=1), []
    proxy = proxy_for(Pair(1, 1), loss=nn.MSELoss(), data_parser=parser)
    proxy.train(Growing(), 2, callbacks=On(step_end=lambda ctx: seen.append(ctx["step"].extra)))
    assert seen == ["note"] * 3


def test_frozen_parts_stay_in_eval_mode_and_old_gradients_do_not_leak():
    proxy, modes = proxy_for(network(0.5)), []
    proxy.model[1].eval()
    proxy.model(torch.ones(4)).sum().backward()
    spy = On(step_end=lambda ctx: modes.append((ctx.model.training, ctx.model[1].training)))
    proxy.train(loader(23), 2, loader(), spy)
    clean = proxy_for()
    clean.train(loader(23), 2)
    assert modes == [(True, False)] * 2
    assert torch.equal(weights(proxy.model), weights(clean.model))


def test_the_stock_callbacks_and_their_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "_chosen", {})
    trainer.set_base_path(tmp_path)
    trainer.set_namespace("run")
    saving = [trainer.SaveCheckpoint([2]), trainer.SaveMetrics(save_per=[1, 3])]
    saving.append(
        trainer.SaveCheckpoint(3, lambda ctx: "all.pt", save_optimizer=True, save_epoch=True)
    )
    history = proxy_for(metrics=Accuracy("acc")).train(loader(), 3, loader(), saving)
    assert list(history[0]) == ["loss", "acc", "val_loss", "val_acc"]
    assert json.loads((tmp_path / "run/metrics.json").read_text()) == history[::2]
    network().load_state_dict(torch.load(tmp_path / "run/checkpoint/checkpoint_2.pth"))
    assert torch.load(tmp_path / "run/checkpoint/all.pt")["epoch"] == 3
    (tmp_path / "run/metrics.json").write_text("[oops")
    with pytest.raises(ValueError, match=r"metrics\.json is not JSON"):
        proxy_for().train(loader(), callbacks=saving)


def test_tensorboard(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    history = proxy_for().train(loader(), 2, callbacks=trainer.TensorBoard(tmp_path, every_steps=5))
    log = events.EventAccumulator(str(tmp_path)).Reload()
    assert [one.value for one in log.Scalars("loss")] == pytest.approx([e["loss"] for e in history])
    assert [one.step for one in log.Scalars("lr")] == [5, 10]


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_is_a_bar_only_on_a_terminal(monkeypatch, terminal):
    monkeypatch.setattr(
        sys, "stderr", type("Stream", (io.StringIO,), {"isatty": lambda _: terminal})()
    )
    history = proxy_for().train(iter(loader()))
    text = sys.stderr.getvalue()
    assert text.endswith(f"epoch 1/1 train  6/6 batches  00:00  loss: {history[0]['loss']:.5f}\n")
    assert ("\r" in text) == terminal


def test_summary_and_counts(capsys):
    proxy = proxy_for()
    proxy.model[0].requires_grad_(False)
    proxy.summary(torch.ones(5, 4))
    lines = capsys.readouterr().out.splitlines()
    assert lines[2].split(maxsplit=3) == ["0", "Linear", "40", "[5, 8]"]
    assert lines[-1] == "67 parameters, of which 27 are trained"
    assert (repr(proxy.count_params()), proxy.count_params("K")) == ("67", "0.07K")


def test_nothing_and_the_context():
    proxy = proxy_for()
    proxy.train(loader())
    assert (
        proxy.custom.unknown.more(1)[2] + 3
        is pickle.loads(pickle.dumps(NOTHING))
        is trainer.Nothing()
    )
    assert (bool(NOTHING), float(NOTHING), list(NOTHING), str(NOTHING)) == (False, 0, [], "NOTHING")
    assert proxy.ctx_check(["run.loss", "epoch.train_loss"])
    assert not proxy.ctx_check("run.metrics")
    step, proxy.step = proxy.step, None
    del proxy.custom.absent
    assert proxy.step is step
    proxy.step.initialize()
    assert torch.equal(weights(copy.deepcopy(proxy).model), weights(proxy.model))


def test_a_part_that_a_callback_freezes_later_stays_in_eval_mode():
    proxy, modes = proxy_for(network(0.5)), []
    spy = On(
        epoch_begin=lambda ctx: ctx.epoch.current == 1 and ctx.model[1].eval(),
        step_end=lambda ctx: modes.append(ctx.model[1].training),
    )
    proxy.train(loader(23), 3, callbacks=spy)
    assert modes == [True, False, False]


@pytest.mark.parametrize("hook", ["step_end", "epoch_end"])
def test_a_callback_may_evaluate_and_predict_without_changing_the_training(hook):
    def train(during):
        proxy, ends = proxy_for(network(0.5)), []
        spy = On(**{hook: during}, end=lambda ctx: ends.append(ctx.global_step))
        return proxy.train(loader(shuffle=True), 2, loader(), spy), ends

    def evaluate(ctx):
        assert ctx.eval(loader(count=5))["loss"] > 0
        assert len(ctx.predict(loader(count=3))) == 3

    assert train(evaluate) == train(id)


@pytest.mark.parametrize("calls_ours", [False, True])
def test_the_steps_of_the_users_own_optimizer_handler_are_counted(calls_ours):
    class Own(trainer.OptimizerHandler if calls_ours else trainer.HandlerContainer):
        def handle(self, ctx):
            super().handle(ctx)
            ctx.run.optimizer.step()
            ctx.run.optimizer.zero_grad()

    proxy = proxy_for()
    proxy.handler.Optimizer = Own
    history = proxy.build_train().train(loader(), 9, max_steps=8)
    assert (len(history), proxy.global_step) == (2, 8)
    assert len(proxy.train(loader(), 9, loader(), trainer.EarlyStopping("val_loss", 1, 9))) == 2


def test_an_iteration_of_the_users_own_and_a_container_before_it():
    class Own(trainer.HandlerContainer):
        @trainer.TorchGrad
        def handle(self, ctx):
            for batch, index, total in trainer.IterTool(ctx.dataset, index=True, total=True):
                ctx.step.from_dict({"batch": batch, "current": index, "total": total, "time": 0})
                super().handle(ctx)

    own, stock = (proxy_for(lr_decay="step", lr_decay_options={"step_size": 1}) for _ in range(2))
    own.handler.Iteration = Own
    own.build_train().run.train[1].insert(0, trainer.HandlerContainer(trainer.EmptyHandler()))
    assert own.train(loader(), 2, loader()) == stock.train(loader(), 2, loader())


def test_building_again_sets_the_rate_that_was_asked_for():
    def rates(proxy):
        seen = []
        spy = On(step_end=lambda ctx: seen.append(ctx.run.optimizer.param_groups[0]["lr"]))
        proxy.train(loader(23), 3, callbacks=spy)
        return pytest.approx(seen)

    warm = {"lr_decay": "LinearLR", "lr_decay_options": {"start_factor": 0.5, "total_iters": 1}}
    assert rates(proxy_for(**warm).build(optimizer="sgd", **warm)) == [0.05, 0.1, 0.1]
    assert rates(proxy_for(**warm).build(**warm)) == [0.05, 0.1, 0.1]
    assert rates(proxy_for(**warm).build(lr=0.2)) == [0.1, 0.2, 0.2]
    used = proxy_for(lr_decay="lambda", lr_decay_options={"lr_lambda": lambda epoch: 1})
    assert (rates(used), rates(used.build(lr=0.01))) == ([0.1] * 3, [0.01] * 3)


def test_a_schedule_of_another_optimizer_is_an_error():
    proxy = proxy_for()
    proxy.build(lr_decay=torch.optim.lr_scheduler.StepLR(proxy.run.optimizer, 1)).train(loader())
    with pytest.raises(ValueError, match="belongs to another optimizer"):
        proxy.build(optimizer="adam").train(loader())


def test_a_plateau_knows_which_way_its_result_improves():
    def mode(**options):
        return proxy_for(lr_decay="ReduceLROnPlateau", lr_decay_options=options).run.lr_decay.mode

    assert (mode(), mode(monitor="val_loss"), mode(monitor="val_accuracy")) == ("min", "min", "max")
    assert mode(monitor="val_accuracy", mode="min") == "min"


def test_a_proxy_can_be_copied_after_training():
    proxy = proxy_for()
    proxy.train(loader(), watch={"out": None})
    assert copy.deepcopy(proxy).train(loader()) == proxy.train(loader())


@pytest.mark.parametrize(
    ("name", "meant"),
    {
        "fit": "train",
        "trian": "train",
        "test": "eval",
        "validate": "eval",
        "predic": "predict",
    }.items(),
)
def test_calling_a_method_that_is_not_there_names_the_right_one(name, meant):
    proxy = proxy_for()
    assert (bool(proxy[name]), proxy.check(name)) == (False, False)
    with pytest.raises(AttributeError, match=f"no method '{name}'. Call '{meant}'"):
        proxy[name](loader())
    assert proxy.training is proxy.anything() is NOTHING


def test_the_other_kind_of_callback_is_told_where_it_goes():
    with pytest.raises(TypeError, match=r"a TrainerCallback.*Trainer.*pystate.trainer.Callback"):
        proxy_for().train(loader(), callbacks=TrainerCallback())
