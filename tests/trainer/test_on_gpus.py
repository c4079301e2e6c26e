"""The trainer on GPUs: the numbers of a hand-written loop, an exact resume, and no waits."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from pystate import NonFiniteError
from pystate.trainer import Checkpoint, Proxy
from tests.helpers import cuda_synchronisations
from tests.trainer.parts import On, loader, network, proxy_for, samples, weights
from tests.trainer.test_ranks import script, wrapped
from tests.trainer.test_resume import Crash, at, crash

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("no_state")]


def on_gpu(data):
    return TensorDataset(*(tensor.cuda() for tensor in data.tensors))


def with_ignored(data):
    x, y = data.tensors
    return TensorDataset(x, y.masked_fill(torch.arange(len(y)) % 3 == 0, -100))


SOURCES = {
    "from the host": lambda: loader(),
    "pinned": lambda: loader(pin_memory=True),
    "ignored labels, from the host": lambda: DataLoader(with_ignored(samples()), 4),
    "a set on the GPU": lambda: DataLoader(on_gpu(samples()), 4),
    "a list on the GPU": lambda: list(DataLoader(on_gpu(samples()), 4)),
    "ignored labels, on the GPU": lambda: DataLoader(on_gpu(with_ignored(samples())), 4),
}


@pytest.mark.parametrize("loss", [nn.CrossEntropyLoss(), lambda x, y: F.cross_entropy(x, y)])
@pytest.mark.parametrize("source", SOURCES)
def test_the_results_are_the_cpus(source, loss):
    def train(device):
        proxy = Proxy(network(), device).build(loss=loss, optimizer="sgd", lr=0.1)
        seen = []
        spy = On(step_end=lambda ctx: ctx.step.current == 3 and seen.append(ctx.epoch.train_loss))
        history = proxy.train(SOURCES[source](), 2, SOURCES[source](), [spy], 2, log_every=2)
        return weights(proxy.model).cpu(), history, seen, proxy.eval(SOURCES[source]())

    torch.testing.assert_close(train("cuda"), train("cpu"), atol=1e-5, rtol=1e-4)


def waits_in_each_step(proxy, data, **options):
    """Without the first batch and the end of the epoch, when the mean loss is read."""
    with cuda_synchronisations() as waits:
        marks = []
        proxy.train(data, callbacks=[On(step_begin=lambda _: marks.append(len(waits)))], **options)
    return marks[-1] - marks[1]


@pytest.mark.parametrize("grad_acc", [1, 2])
@pytest.mark.parametrize(
    "source", [name for name in SOURCES if name != "ignored labels, on the GPU"]
)
def test_no_step_waits_for_the_gpu(source, grad_acc):
    proxy = proxy_for(network().cuda(), max_grad_norm=1, precision="bf16")
    assert waits_in_each_step(proxy, SOURCES[source](), grad_acc=grad_acc) == 0


def test_a_log_line_waits():
    assert waits_in_each_step(proxy_for(network().cuda()), loader(), log_every=1) >= 4


@pytest.mark.two_gpus
def test_no_step_waits_on_several_ranks(group):
    def count():
        proxy = proxy_for()
        proxy.train(loader(2))  # DDP rebuilds its buckets once.
        return proxy.device.type, waits_in_each_step(proxy, loader(1), grad_acc=3)

    assert group(2).run(count) == [("cuda", 0)] * 2


@pytest.mark.parametrize("precision", ["no", "fp16"])
def test_a_resume_is_exact_after_a_crash_at_any_step(tmp_path, precision):
    def run(folder, during=id):
        proxy = proxy_for(network(0.3).cuda(), optimizer="adam", precision=precision)
        callbacks = [Checkpoint(folder, 1), On(step_begin=during)]
        data = loader(shuffle=True)
        history = proxy.train(data, 2, loader(), callbacks, 2, resume_from=folder, log_every=2)
        return weights(proxy.model).tolist(), history

    expected = run(tmp_path / "whole")
    for step in range(1, 6):
        with pytest.raises(Crash):
            run(tmp_path / str(step), at(step, crash))
        assert run(tmp_path / str(step)) == expected, step


def test_watch_blames_and_a_skipped_step_stays_out_of_the_mean():
    batches = [(torch.ones(1, 4) * value, torch.tensor([0])) for value in (1, torch.nan, 1)]
    with pytest.raises(NonFiniteError, match=r"Step 1: .* was not finite"):
        proxy_for(network().cuda()).train(batches, watch={"out": None})
    with pytest.warns(RuntimeWarning):
        skipped = proxy_for(network().cuda()).train(
            batches, watch={"out": None, "on_fault": "skip"}
        )
    assert skipped[0]["loss"] == proxy_for(network().cuda()).train(batches[::2])[0]["loss"]


@pytest.mark.two_gpus
@pytest.mark.parametrize("how", [None, "ddp", "fsdp", "fsdp, offloaded"])
def test_two_gpus_give_the_results_of_one_process(group, how):
    expected = script(6, "loader", 2)
    for result in group(2).run(script, 3, "loader", 2, how):
        torch.testing.assert_close(result, expected, atol=1e-5, rtol=1e-4, check_device=False)


@pytest.mark.two_gpus
def test_shards_that_fsdp_keeps_on_the_cpu_stay_there(group):
    def place():
        proxy = proxy_for(wrapped(network(), "fsdp, offloaded"))
        proxy.train(loader())
        return proxy.device.type, {weight.device.type for weight in proxy.model.parameters()}

    assert group(2).run(place) == [("cuda", {"cpu"})] * 2
