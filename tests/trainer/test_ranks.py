"""The same script on several ranks."""

import signal

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.data import DataLoader, DistributedSampler

from pystate import NonFiniteError, PartialState
from pystate.trainer import Checkpoint
from tests.helpers import run_example
from tests.trainer.parts import Accuracy, On, loader, network, proxy_for, samples, weights

pytestmark = pytest.mark.usefixtures("no_state")


def wrapped(model, how):
    device = PartialState().device
    if how in ("fsdp", "fsdp, offloaded"):
        from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

        policy = OffloadPolicy() if how == "fsdp" else CPUOffloadPolicy()
        return fully_shard(model, offload_policy=policy)
    return nn.parallel.DistributedDataParallel(model.to(device)) if how == "ddp" else model


def script(batch_size, source, grad_acc=1, how=None):
    def data(**options):
        made = loader(batch_size, **options)
        return {"loader": made, "list": list(made), "iterator": iter(made)}.get(source, made)

    proxy = proxy_for(
        wrapped(network(), how), loss=nn.CrossEntropyLoss(ignore_index=1), max_grad_norm=1
    )
    proxy.build(metrics=[Accuracy("accuracy"), lambda p: {"rows": len(p.label_ids)}])
    torch.manual_seed(PartialState().process_index if source == "loader" else 0)
    epochs = 1 if source == "iterator" else 2
    history = proxy.train(data(shuffle=True), epochs, data(), grad_acc=grad_acc)
    return weights(proxy.model), history, proxy.eval(data()), proxy.predict(data())


@pytest.mark.parametrize(
    ("size", "source", "grad_acc", "how"),
    [
        *((2, "loader", 1, None), (3, "loader", 1, None), (3, "loader", 2, None)),
        *((3, "list", 2, None), (3, "iterator", 3, None), (2, "loader", 2, "ddp")),
        (2, "loader", 2, "fsdp"),
    ],
)
def test_every_result_equals_the_single_process_one(group, size, source, grad_acc, how):
    expected = script(3 * size, source, grad_acc)
    assert expected[2]["rows"] == 23
    for result in group(size).run(script, 3, source, grad_acc, how):
        torch.testing.assert_close(result, expected, atol=1e-5, rtol=1e-5)


def test_a_distributed_sampler_is_not_split_again_and_its_duplicates_do_not_count(group):
    def train():
        proxy, seen = proxy_for(), []
        data = DataLoader(samples(), 4, sampler=DistributedSampler(samples()))
        proxy.train(data, 2, callbacks=On(step_end=lambda ctx: seen.append(ctx.step.x)))
        x, y = samples().tensors
        torch.testing.assert_close(proxy.predict(data), proxy.model(x))
        torch.testing.assert_close(proxy.predict(data, split_data="already"), proxy.model(x))
        assert proxy.eval(data)["loss"] == pytest.approx(proxy.run.loss(proxy.model(x), y).item())
        return [len(x) for x in seen], torch.equal(seen[0], seen[2])

    assert group(3).run(train) == [([4] * 4, False)] * 3


def test_a_dataset_is_split_unless_it_knows_its_own_place(group):
    def rows(name, count, place):
        data = samples(8)
        setattr(data, name, count)
        data.rank = PartialState().process_index if place == "own" else place
        return len(proxy_for().predict(DataLoader(data, 2)))

    for attributes in [("num_processes", 4, None), ("world_size", 2, None), ("world_size", 2, 0)]:
        assert group(2).run(rows, *attributes) == [8, 8]
    assert group(2).run(rows, "world_size", 2, "own") == [16, 16]


def test_a_model_that_is_partly_tensor_parallel_trains_as_one_process_would(group):
    def train(is_cut):
        model = nn.Sequential(network(), nn.Linear(3, 3))
        if is_cut:
            from torch.distributed.tensor import init_device_mesh, parallel

            mesh = init_device_mesh("cpu", (PartialState().num_processes,))
            cuts = {"0": parallel.ColwiseParallel(), "3": parallel.RowwiseParallel()}
            parallel.parallelize_module(model[0], mesh, cuts)
            with pytest.raises(ValueError, match="LBFGS needs the full weights"):
                proxy_for(model, optimizer="lbfgs").train(loader())
        history = proxy_for(model, max_grad_norm=0.1).train(loader(), 1, loader())
        return history, weights(model)

    torch.testing.assert_close(group(2).run(train, True), [train(False)] * 2, atol=1e-6, rtol=1e-5)


def test_lbfgs_searches_alike_on_all_ranks(group):
    def train(size):
        options = {"max_iter": 4, "line_search_fn": "strong_wolfe"}
        proxy = proxy_for(network().double(), optimizer="lbfgs", optimizer_options=options)
        proxy.train([(x.double(), y) for x, y in loader(size)], grad_acc=2)
        return weights(proxy.model)

    torch.testing.assert_close(group(2).run(train, 3), [train(6)] * 2)


def test_uneven_shares_that_the_user_has_made(group):
    def train():
        batches = list(loader())
        own = [batches[:2], batches[2:3], []][PartialState().process_index]
        proxy = proxy_for()
        proxy.train(own, grad_acc=2, split_data="already")
        return weights(proxy.model)

    alone = proxy_for()
    alone.train([[column[:12] for column in samples().tensors]])
    torch.testing.assert_close(group(3).run(train), [weights(alone.model)] * 3)


def test_without_splitting_every_rank_gets_the_same_batches(group):
    def train():
        proxy, seen = proxy_for(), []
        torch.manual_seed(PartialState().process_index)
        spy = On(step_end=lambda ctx: seen.extend(ctx.step.x[:, 0].tolist()))
        proxy.train(loader(shuffle=True), callbacks=spy, split_data=False)
        return seen, len(proxy.predict(loader(), split_data=False))

    first, second = group(2).run(train)
    assert (first, len(first[0]), first[1]) == (second, 23, 23)


def test_a_part_that_thaws_and_the_parameters_of_a_loss_are_trained_together(group):
    def train(batch_size):
        model, scale = network(), nn.Parameter(torch.tensor(1.0 + PartialState().process_index))
        model[0].requires_grad_(False)
        proxy = proxy_for(
            model,
            loss=lambda output, target: nn.functional.cross_entropy(output * scale, target),
            optimizer=torch.optim.SGD([*model.parameters(), scale]),
            max_grad_norm=0.5,
        )
        thaw = On(epoch_end=lambda ctx: model.requires_grad_())
        proxy.train(loader(batch_size), 2, callbacks=thaw, grad_acc=2)
        return weights(model), scale.detach()

    torch.testing.assert_close(group(2).run(train, 2), [train(4)] * 2)


def test_all_ranks_end_with_the_same_buffers(group):
    def train():
        proxy = proxy_for(nn.Sequential(network(), nn.BatchNorm1d(3)))
        proxy.train(loader(4, 24))
        return proxy.model[1].running_mean.tolist()

    first, second = group(2).run(train)
    assert first == second


def test_gradients_are_exchanged_once_a_step(group):
    def count():
        model, calls = wrapped(network(), "ddp"), []
        model.register_comm_hook(
            None, lambda _, bucket: calls.append(1) or allreduce_hook(None, bucket)
        )
        proxy_for(model).train(loader(2), grad_acc=4)
        return len(calls)

    assert group(2).run(count) == [2, 2]


@pytest.mark.parametrize(
    ("size", "how"),
    [
        *((3, None), (2, "fsdp")),
        *(
            pytest.param(2, x, marks=pytest.mark.two_gpus, id=f"{x}, nccl")
            for x in (None, "fsdp", "fsdp, offloaded")
        ),
    ],
)
def test_a_sigterm_to_one_rank_saves_all_and_they_resume_exactly(group, tmp_path, size, how):
    def train(folder, signalled=None):
        def maybe_signal(ctx):
            if (ctx.global_step, PartialState().process_index) == (signalled, 1):
                signal.raise_signal(signal.SIGTERM)

        proxy = proxy_for(wrapped(network(0.3), how), optimizer="adam")
        torch.manual_seed(PartialState().process_index)
        callbacks = [Checkpoint(folder), On(step_begin=maybe_signal)]
        history = proxy.train(
            loader(1, shuffle=True), 2, loader(), callbacks, 2, resume_from=folder
        )
        return weights(proxy.model).tolist(), history

    ranks = group(size)
    assert [error.code for error in ranks.attempt(train, tmp_path / "parts", 6)] == [143] * size
    assert ranks.run(train, tmp_path / "parts") == ranks.run(train, tmp_path / "whole")


def test_a_save_that_fails_on_one_rank_fails_on_all(group, tmp_path):
    def train():
        spy = On(state_dict=lambda: {"it": object() if PartialState().process_index else 0})
        proxy_for().train(loader(), callbacks=[spy, Checkpoint(tmp_path)])

    assert all("cannot be saved" in str(error) for error in group(2).attempt(train, seconds=20))
    assert not list(tmp_path.iterdir())


def test_watch_names_the_rank(two_ranks):
    def train():
        batches = [(torch.ones(1, 4) * value, torch.tensor([0])) for value in (1, 1, 1, torch.nan)]
        proxy_for().train(batches, watch={"out": None})

    for error in two_ranks.attempt(train):
        assert (type(error), error.incident.rank, error.incident.step) == (NonFiniteError, 1, 1)


@pytest.mark.slow
def test_the_examples(tmp_path):
    def run(*arguments):
        return run_example(*arguments, cwd=tmp_path).stdout

    assert float(run("classifier.py").split()[-1]) > 0.9
    assert "steps 0 to 1" in run("finetune.py", "--max_steps", "1")
    assert "steps 1 to 2" in run("finetune.py", "--max_steps", "2")
