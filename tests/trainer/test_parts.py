"""torch_lib's building blocks, used by themselves."""

import json

import pytest
import torch
from torch import nn

from pystate import trainer
from pystate.trainer import NOTHING
from pystate.trainer._torch_lib import folders
from tests.trainer.parts import Accuracy, On, loader, network, proxy_for

pytestmark = pytest.mark.usefixtures("no_state")


def test_the_utilities():
    class Holder:
        shared, number = trainer.SingleConst(), trainer.Count()

        @trainer.MethodChaining
        @trainer.InvocationDebug("Holder.set")
        def set(self, value):
            self.shared = value

    assert (Holder().set(1).set(2).shared, Holder().shared, Holder.number, Holder.number) == (
        1,
        1,
        0,
        1,
    )
    single = trainer.Singleton(Holder)
    assert single() is single()
    cast = trainer.type_cast([{"a": torch.ones(1)}, "text", [torch.ones(1)]], dtype=torch.half)
    assert (cast[0]["a"].dtype, cast[1], type(cast[2])) == (torch.half, "text", tuple)
    assert list(trainer.IterTool("ab", progress=True, total=True)) == [
        ("a", (0, 2), 2),
        ("b", (1, 2), 2),
    ]
    assert trainer.list_take("a", (0, 1)) == ("a", NOTHING)
    assert (trainer.safe_divide(1, 0), trainer.BaseList(1), trainer.get_dtype(1)) == (0, [1], None)
    registry = trainer.Registry("layers")
    registry.register()(nn.Linear)
    assert len(registry.build_sequential([{"name": "Linear", "args": [1, 1], "num": 2}])) == 2


def test_the_small_helpers():
    assert (trainer.is_nothing(NOTHING), trainer.is_nothing(None)) == (True, False)
    assert (trainer.check_nothing(NOTHING, 1, 2), trainer.check_nothing(None, 1, 2)) == (2, 1)
    assert trainer.dict_merge({"a": 1, "b": 1}, {"b": 2}) == {"a": 1, "b": 2}
    assert (trainer.get_device(network()), trainer.get_device(1)) == (torch.device("cpu"), None)
    assert list(trainer.Iter("ab")) == ["a", "b"]


def test_a_base_is_a_bag_and_a_constant_is_set_once_in_each(caplog):
    class Bag(trainer.Base):
        size = trainer.MultiConst()

    first, second = Bag(), Bag()
    first.from_dict({"size": 1, "inner": {"key": 0}})
    first["size"] = second["size"] = 2
    assert (first.size, second.size, first["absent"]) == (1, 2, NOTHING)
    assert (first.check("inner.key"), first.check("inner.other")) == (True, False)
    try:
        raise KeyError("ignored")
    except KeyError:
        assert first.process_exc() is NOTHING
    assert "Bag.size is set already" in caplog.text
    assert "KeyError: 'ignored'" in caplog.text


def test_the_type_aliases_hold_what_they_name():
    def holds(alias, *kinds):
        return alias.__args__[: len(kinds)] == kinds

    assert holds(trainer.NUMBER, *trainer.NUMBER_T)
    assert isinstance(0.5, trainer.NUMBER_T)
    assert holds(trainer.T_M, torch.Tensor, nn.Module)
    assert holds(trainer.T_M_SEQ, torch.Tensor, nn.Module)
    assert holds(trainer.C_SEQ, trainer.Handler)
    assert holds(trainer.M_SEQ, trainer.Metric)
    assert trainer.DataProvider in trainer.DATASET.__args__


def test_a_registry_builds_from_a_file(tmp_path):
    trainer.Registry("activations").register("leaky")(nn.LeakyReLU)
    (tmp_path / "it.json").write_text(json.dumps({"name": "leaky", "args": [0.5]}))
    item = trainer.load_json(tmp_path / "it.json")
    assert trainer.registry_mapper["activations"].build_single(item).negative_slope == 0.5


def test_the_output_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "_chosen", {})
    trainer.set_base_path(tmp_path)
    trainer.set_namespace("run")
    found = trainer.get_checkpoint_path(), trainer.get_metric_path(), trainer.get_log_path()
    names = "checkpoint", "metrics.json", "runtime.log"
    assert found == tuple(trainer.join_path(trainer.get_namespace_path(), one) for one in names)
    trainer.safe_makedirs(found[0])
    assert (tmp_path / "run" / "checkpoint").is_dir()


def test_a_context_has_six_groups_that_reset():
    ctx = trainer.Context()
    for name in ("Run", "Epoch", "Step", "Handler", "Custom", "Inner"):
        group = ctx[name.lower()]
        assert type(group) is getattr(trainer, f"{name}Context")
        assert isinstance(group, trainer.TempContext)
        group.mine = 1
        group.initialize()
        assert group.mine is NOTHING
    assert (ctx.run.grad_acc, type(ctx.run.data_parser)) == (1, trainer.IndexParser)
    stock = vars(ctx.handler)
    assert (stock.pop("Handler"), stock.pop("Container")) == (
        trainer.Handler,
        trainer.HandlerContainer,
    )
    assert stock == {name: getattr(trainer, f"{name}Handler") for name in stock}
    assert len(stock) == 18


def test_each_phase_has_its_status():
    seen = []
    noting = On(step_end=lambda ctx: seen.append(type(ctx.status)))
    noting.epoch_end = noting.step_end
    proxy, data = proxy_for(), trainer.ConstantProvider(loader(23))
    proxy.train(data, 1, data, trainer.CallbackContainer([noting]))
    proxy.eval(data, noting)
    proxy.predict(data, noting)
    kinds = [trainer.TrainStatus, trainer.ValStatus, trainer.EvalStatus, trainer.PredictStatus]
    assert seen == kinds == [trainer.proxy_status[x] for x in ("train", "val", "eval", "predict")]


def test_a_batch_can_be_taken_through_the_handlers_by_hand():
    class Swapped(trainer.DataParser):
        def get(self, ctx):
            return *reversed(ctx.step.batch), None

    x, y = next(iter(loader()))
    ctx = proxy_for(data_parser=Swapped()).build_loss(nn.CrossEntropyLoss(label_smoothing=0.5))
    ctx.build_metrics(trainer.MetricContainer(Accuracy("right")))
    ctx.step.batch = y, x
    for name in ("Status", "Forward", "Loss", "Metrics"):
        ctx.handler[name]()(ctx)
    trainer.AverageHandler().average(ctx)
    assert ctx.epoch.train_loss == pytest.approx(ctx.run.loss(ctx.model(x), y).item())
    assert ctx.epoch.train_metrics == {"right": (ctx.model(x).argmax(1) == y).float().mean()}
    trainer.AverageHandler().clear(ctx)
    assert ctx.epoch.train_loss is NOTHING


def test_evaluation_and_prediction_are_built_again_from_the_handlers():
    class Doubling(trainer.ForwardHandler):
        def handle(self, ctx):
            super().handle(ctx)
            ctx.step.y_pred = 2 * ctx.step.y_pred

    largest = trainer.DatasetMetric(lambda prediction: prediction.predictions.max(), "largest")
    proxy = proxy_for(metrics=largest)
    before = proxy.predict(loader())
    proxy.handler.Forward = Doubling
    assert torch.equal(proxy.build_predict().predict(loader()), 2 * before)
    assert proxy.eval(loader())["largest"] == before.max()
    assert proxy.build_eval().eval(loader())["largest"] == 2 * before.max()
