"""The numbers are those of a loop written by hand."""

import dataclasses
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from pystate import GradientState, NonFiniteError, load_incident
from pystate.trainer import EarlyStopping, Metric, Proxy, TimeLimit
from tests.trainer.parts import Accuracy, On, loader, network, proxy_for, samples, weights

pytestmark = [pytest.mark.usefixtures("no_state"), pytest.mark.filterwarnings("error::UserWarning")]
close = torch.testing.assert_close


@pytest.mark.parametrize("watch", [False, {"out": None}])
@pytest.mark.parametrize("precision", ["no", "bf16", "fp16"])
@pytest.mark.parametrize("grad_acc", [1, 4])
def test_weights_are_bit_identical_to_a_hand_written_loops(precision, grad_acc, watch, device):
    data, warm_up = loader(4, 24, shuffle=True), {"start_factor": 0.1, "total_iters": 3}
    model = network(0.3).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, **warm_up)
    scaler = torch.amp.GradScaler(device.type, enabled=precision == "fp16")
    optimizer._opt_called = True
    for _ in range(3):
        for index, (x, y) in enumerate(data):
            dtype = torch.half if precision == "fp16" else torch.bfloat16
            with torch.autocast(device.type, dtype, precision != "no"):
                loss = F.cross_entropy(model(x.to(device)), y.to(device))
            scaler.scale(loss / min(grad_acc, 6 - index // grad_acc * grad_acc)).backward()
            if (index + 1) % grad_acc == 0 or index == 5:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                schedule.step()

    proxy = proxy_for(network(0.3).to(device), optimizer="adam", precision=precision)
    proxy.build(max_grad_norm=0.5).build(
        lr_decay="LinearLR", lr_decay_options=warm_up, lr_decay_interval="step"
    )
    proxy.train(data, 3, grad_acc=grad_acc, watch=watch)
    assert torch.equal(weights(proxy.model), weights(model))


@pytest.mark.parametrize("sized", [True, False])
@pytest.mark.parametrize(
    "loss",
    [
        nn.CrossEntropyLoss(),
        nn.CrossEntropyLoss(torch.tensor([1.0, 5, 0.1]), label_smoothing=0.1),
        nn.CrossEntropyLoss(ignore_index=1),
        nn.CrossEntropyLoss(reduction="sum"),
        lambda x, y: F.cross_entropy(x, y, ignore_index=2),
        lambda x, y: x.square().mean(),
    ],
)
def test_accumulation_gives_the_gradient_of_one_large_batch(loss, sized):
    large, small = proxy_for(loss=loss), proxy_for(loss=loss)
    large.train(loader(10))
    small.train(loader(2) if sized else iter(loader(2)), grad_acc=5)
    close(weights(small.model), weights(large.model))
    assert small.global_step == 3


@pytest.mark.parametrize("watch", [False, {"out": None}])
def test_a_causal_language_model_is_weighted_by_its_target_tokens(watch):
    transformers = pytest.importorskip("transformers")
    dropouts = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0)
    config = transformers.GPT2Config(vocab_size=50, n_embd=8, n_layer=1, n_head=1, **dropouts)
    ids = torch.randint(50, (3, 101))
    labels = ids.masked_fill(torch.arange(101) >= torch.tensor([[11], [0], [101]]), -100)
    data = [{"input_ids": x, "labels": y} for x, y in zip(ids, labels, strict=True)]

    def train(batch_size):
        torch.manual_seed(0)
        proxy = Proxy(transformers.GPT2LMHeadModel(config)).build(optimizer="sgd", lr=1)
        batches = DataLoader(data, batch_size)
        history = proxy.train(batches, 1, batches, grad_acc=3, watch=watch)
        return weights(proxy.model), history, proxy.predict(batches).logits

    close(train(1), train(3), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(("grad_acc", "updates"), [(2, 3), (3, 2), (9, 1)])
def test_a_short_last_group_is_a_whole_update(grad_acc, updates):
    norms, synced = [], []
    proxy = proxy_for(lr=0, max_grad_norm=99, lr_decay_interval="step")
    proxy.build(lr_decay="exponential", lr_decay_options={"gamma": 0.5})

    def note(ctx):
        state = GradientState()
        synced.append((state.sync_gradients, state.end_of_dataloader, state.num_steps))
        norms.extend([ctx.step.grad_norm] * ctx.step.updated)

    proxy.train([samples(4).tensors] * 5, grad_acc=grad_acc, callbacks=On(step_end=note))
    close(norms, norms[:1] * updates)
    assert proxy.run.lr_decay.last_epoch == updates
    assert synced == [((n % grad_acc == 0 or n == 5), n == 5, grad_acc) for n in range(1, 6)]
    assert (GradientState().in_dataloader, GradientState().num_steps) == (False, 1)


def test_means_are_weighted_by_samples_and_eval_has_its_own():
    class Target(Metric):
        def get(self, ctx):
            return {"score": ctx.step.y_true.mean()}

    batches = [
        (torch.zeros(n, 1), torch.full((n, 1), v)) for n, v in [(256, 0.7), (256, 0.8), (10, 0.9)]
    ]
    proxy = proxy_for(nn.Linear(1, 1, bias=False), loss=nn.L1Loss(), metrics=Target())
    mean = pytest.approx(393 / 522)
    assert proxy.train(batches, 1, batches[:1])[0]["score"] == mean
    assert proxy.eval(batches) == {"loss": mean, "score": mean}
    assert proxy.epoch.eval_loss == mean


def test_whole_dataset_metrics_and_predictions():
    def accuracy(prediction):
        return (prediction.predictions.argmax(-1) == prediction.label_ids).mean()

    proxy = proxy_for(metrics=[accuracy, Accuracy("batched")])
    (epoch,) = proxy.train(loader(), 1, loader())
    assert "accuracy" not in epoch
    assert (
        epoch["val_accuracy"]
        == proxy.eval(loader())["accuracy"]
        == pytest.approx(epoch["val_batched"])
    )
    close(proxy.predict(loader(shuffle=True)), proxy.model(samples().tensors[0]))
    ragged = [torch.ones(1, 1), torch.ones(1, 2)]
    assert Proxy(nn.Identity()).predict(ragged).tolist() == [[1, -100], [1, 1]]
    with pytest.warns(UserWarning, match="predict returns None"):
        assert Proxy(nn.Identity()).predict([torch.ones(1), torch.ones(1, 1)]) is None


def test_dict_batches_for_a_plain_model():
    class Whole(nn.Linear):
        def forward(self, batch):
            return super().forward(batch["input"])

    batches = [{"input": x, "label": y, "id": ["a"]} for x, y in loader()]
    by_keyword, whole = (
        proxy_for(torch.manual_seed(0) and kind(4, 3)) for kind in (nn.Linear, Whole)
    )
    assert by_keyword.train(batches) == whole.train(batches)


def test_max_steps_and_eval_every():
    seen, plain, proxy = [], proxy_for(network(0.5)), proxy_for(network(0.5))
    plain.train(loader(), None, loader(), max_steps=8, grad_acc=2)
    torch.manual_seed(0) and network()
    spy = On(validation_end=lambda ctx: seen.append(ctx.global_step))
    history = proxy.train(loader(), None, loader(), spy, 2, max_steps=8, eval_every=2)
    assert (proxy.global_step, len(history), seen) == (8, 3, [2, 4, 8])
    assert history == plain.history


def test_plateau_early_stopping_and_a_time_limit():
    proxy = proxy_for(
        lr_decay="ReduceLROnPlateau", lr_decay_options={"patience": 0, "threshold": 0.9}
    )
    history = proxy.train(loader(), 9, loader(), EarlyStopping(patience=2, min_delta=5))
    assert (len(history), proxy.run.optimizer.param_groups[0]["lr"]) == (3, pytest.approx(1e-3))
    assert (
        len(proxy.train(loader(), 9, callbacks=TimeLimit(0), grad_acc=2)) == proxy.global_step == 1
    )


def test_watch_blames_the_loss_and_can_skip():
    def loss(output, target):
        return (output[:, 0] * target).abs().sqrt().mean()

    batches = [(torch.ones(1, 4), torch.tensor([float(value)])) for value in (1, 1, 0, 1, 1, 1)]
    with pytest.raises(NonFiniteError, match=r"Step 1: .* backward of aten\.sqrt"):
        proxy_for(loss=loss).train(batches, grad_acc=2, watch={"out": None})
    skipping, without = proxy_for(loss=loss), proxy_for(loss=loss)
    with pytest.warns(RuntimeWarning, match="dropped"):
        skipping.train(batches, grad_acc=2, watch={"out": None, "on_fault": "skip"})
    without.train(batches[:2] + batches[4:], grad_acc=2)
    assert torch.equal(weights(skipping.model), weights(without.model))


@pytest.mark.parametrize(("smoothing", "compiled"), [(0, False), (0.1, False), (0, True)])
def test_a_loss_function_is_weighted_by_the_targets_that_it_counts(smoothing, compiled):
    def loss(output, target):
        return F.cross_entropy(output.mT, target, ignore_index=0, label_smoothing=smoothing)

    warnings.filterwarnings("ignore", "The .grad attribute")  # which dynamo itself reads
    loss = torch.compile(loss, backend="eager", fullgraph=True) if compiled else loss
    ids = torch.randint(1, 9, (4, 10))
    labels = ids.roll(1, 1).masked_fill(torch.arange(10) >= torch.tensor([[1], [10], [0], [4]]), 0)

    def results(size):
        torch.manual_seed(0)
        proxy = proxy_for(nn.Embedding(9, 9), loss=loss)
        batches = list(zip(ids.split(size), labels.split(size), strict=True))
        return proxy.train(batches, 1, batches, grad_acc=4), weights(proxy.model)

    close(results(1), results(4), atol=1e-5, rtol=1e-5)


def test_a_loss_at_the_head_of_a_tuple_is_no_prediction():
    class Both(nn.Linear):
        def forward(self, x, y):
            return F.cross_entropy(logits := super().forward(x), y), logits

    batches = [{"x": x, "y": y} for x, y in loader()]
    proxy = Proxy(Both(4, 3)).build(metrics=lambda p: {"rows": len(p.predictions)})
    assert [one.shape for one in proxy.predict(batches)] == [(23, 3)]
    assert proxy.eval(batches)["rows"] == 23


def test_an_incident_replays_with_a_plain_step_function(tmp_path):
    def loss(output, target):
        return (output * 0).sqrt().mean()

    with pytest.raises(NonFiniteError) as caught:
        proxy_for(loss=loss).train(loader(), watch={"out": tmp_path})
    model, saved = network(), load_incident(caught.value.incident.path)
    again = saved.replay(model, lambda batch: loss(model(batch[0]), batch[1]).backward())
    assert (again.op, again.line) == ("aten.sqrt.default", saved.line)


def test_a_summed_loss_is_reported_as_a_mean_at_any_batch_size():
    expected = pytest.approx(proxy_for().eval(loader())["loss"])
    summing = proxy_for(loss=nn.CrossEntropyLoss(reduction="sum"))
    assert [summing.eval(loader(size))["loss"] for size in (4, 20)] == [expected] * 2


@pytest.mark.parametrize("options", [{}, {"grad_acc": 3}, {"watch": {"out": None}}])
def test_lbfgs_by_name_is_that_of_a_hand_written_loop(options):
    model, search = network().double(), {"max_iter": 4, "line_search_fn": "strong_wolfe"}
    optimizer = torch.optim.LBFGS(model.parameters(), **search)

    def doubled(size):
        return [(x.double(), y) for x, y in loader(size)]

    for x, y in doubled(12):

        def closure(x=x, y=y):
            optimizer.zero_grad()
            (loss := F.cross_entropy(model(x), y)).backward()
            return loss

        optimizer.step(closure)

    proxy = proxy_for(network().double(), optimizer="lbfgs", lr=None, optimizer_options=search)
    proxy.train(doubled(12 // options.get("grad_acc", 1)), **options)
    close(weights(proxy.model), weights(model))
    with pytest.raises(ValueError, match="LBFGS needs a closure"):
        proxy.build(precision="fp16").train(loader())


def test_a_subclass_of_a_language_model_has_the_same_loss():
    transformers = pytest.importorskip("transformers")

    class Mine(transformers.GPT2LMHeadModel):
        pass

    def loss_of(kind):
        torch.manual_seed(0)
        sizes = {"vocab_size": 20, "n_embd": 8, "n_layer": 1, "n_head": 1, "initializer_range": 1.0}
        model = kind(transformers.GPT2Config(**sizes))
        rows = torch.randint(20, (4, 2)), torch.randint(20, (1, 9))
        return Proxy(model).eval([{"input_ids": x, "labels": x} for x in rows])

    assert loss_of(Mine) == loss_of(transformers.GPT2LMHeadModel)


@dataclasses.dataclass(frozen=True)
class Batch:
    x: torch.Tensor
    labels: torch.Tensor


class TakesBatch(nn.Sequential):
    def forward(self, batch):
        return super().forward(batch.x)


def test_a_dataclass_batch_is_moved_and_weighted():
    batches, seen = [Batch(x, y) for x, y in loader(10)], []
    proxy = proxy_for(TakesBatch(network()))
    assert proxy.eval(batches) == proxy_for().eval(loader(10))
    model = nn.Identity()
    model.register_forward_pre_hook(lambda _, args: seen.extend(args))
    Proxy(model, "meta").predict(batches[:1], collect=False)
    assert (type(seen[0]), seen[0].x.is_meta, batches[0].x.is_meta) == (Batch, True, False)
