"""A run goes on with other ranks, other batches or another sharding."""

import shutil
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler

from pystate import PartialState
from pystate.trainer import Checkpoint, Metric, load_weights
from tests.trainer.parts import On, loader, network, proxy_for, samples, weights

pytestmark = pytest.mark.usefixtures("no_state")
DATA = Path(__file__).parent / "data"
COUNT = 48


class Shuffled(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (samples(COUNT)[index] for index in torch.randperm(COUNT))


class OwnLoader(DataLoader):
    pass


def distributed(size):
    state, data = PartialState(), samples(COUNT)
    sampler = DistributedSampler(data, state.num_processes, state.process_index, seed=3)
    return DataLoader(data, size, sampler=sampler)


LOADERS = {
    "shuffled": lambda size: loader(size, COUNT, shuffle=True),
    "generator": lambda size: loader(size, COUNT, shuffle=True, generator=torch.Generator()),
    "persistent": lambda size: loader(
        size, COUNT, shuffle=True, num_workers=1, persistent_workers=True
    ),
    "distributed": distributed,
    "batch sampler": lambda size: DataLoader(
        samples(COUNT), batch_sampler=BatchSampler(RandomSampler(range(COUNT)), size, False)
    ),
    "stream": lambda size: DataLoader(Shuffled(), size),
    "subclass": lambda size: OwnLoader(samples(COUNT), size, shuffle=True),
    "list": lambda size: list(loader(size, COUNT)),
}


class Target(Metric):
    def get(self, ctx):
        return ctx.step.y_true.float().mean()


def leg(folder, data, size, steps, grad_acc=1):
    """Train up to that step. Returns the samples of each epoch, the history and the warnings."""
    seen = [[], []]

    def note(ctx):
        seen[ctx.epoch.current] += [] if ctx.step.filler else ctx.step.x[:, 0].tolist()

    proxy = proxy_for(network(0.3), optimizer="adam", metrics=Target("target"))
    torch.manual_seed(PartialState().process_index)
    callbacks = [Checkpoint(folder), On(step_end=note)]
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        history = proxy.train(LOADERS[data](size), 2, None, callbacks, grad_acc,
            max_steps=steps, resume_from=folder)  # fmt: skip
    return seen, history, [str(one.message) for one in said], weights(proxy.model).tolist()


def on(group, ranks, *arguments):
    return [leg(*arguments)] if ranks == 1 else group(ranks).run(leg, *arguments)


def check_each_sample_once(results):
    x, y = samples(COUNT).tensors
    for epoch in range(2):
        assert sorted(v for seen, *_ in results for v in seen[epoch]) == sorted(x[:, 0].tolist())
    assert [row["target"] for row in results[-1][1]] == pytest.approx([y.float().mean().item()] * 2)


@pytest.mark.parametrize("ranks", [(2, 3, 1, 2), (1, 2, 1, 3)])
@pytest.mark.parametrize("data", LOADERS)
def test_no_sample_is_lost_or_repeated(group, tmp_path, data, ranks):
    # The ranks change twice in the first epoch, and then once more.
    results = []
    for count, steps in zip(ranks, (2, 4, 23, None), strict=True):
        first, *others = on(group, count, tmp_path, data, 2, steps)
        assert any("not bit-identical" in text for text in first[2]) == bool(results)
        results += [first, *others]
    check_each_sample_once(results)


@pytest.mark.parametrize("data", ["shuffled", "distributed"])
def test_the_batch_size_and_grad_acc_may_change_with_the_ranks(group, tmp_path, data):
    results = on(group, 2, tmp_path, data, 3, 3) + on(group, 1, tmp_path, data, 7, 4, 2)
    assert "ranks=2, where this run has 1 and grad_acc=1" in results[-1][2][0]
    check_each_sample_once(results + on(group, 3, tmp_path, data, 2, None))


def test_the_rest_of_an_epoch_resumes_bit_for_bit(group, tmp_path):
    on(group, 3, tmp_path / "whole", "shuffled", 2, 2)
    shutil.copytree(tmp_path / "whole", tmp_path / "parts")
    on(group, 2, tmp_path / "parts", "shuffled", 2, 5)
    parts, whole = (on(group, 2, tmp_path / x, "shuffled", 2, None)[0] for x in ("parts", "whole"))
    assert (parts[1], parts[3]) == (whole[1], whole[3])


def test_what_cannot_be_shared_out_anew_is_refused(group, tmp_path):
    def train():
        batches = list(loader())[PartialState().process_index :: 2]
        saving = Checkpoint(tmp_path / "own")
        proxy_for().train(batches, 1, None, saving, max_steps=1, split_data="already")

    group(2).run(train)
    with pytest.raises(ValueError, match=r"ranks=2.*each rank has data of its own"):
        proxy_for().train(list(loader()), resume_from=tmp_path / "own")
    leg(tmp_path / "stream", "stream", 2, 1)
    with pytest.raises(ValueError, match=r"batch_size=2.*cannot be regrouped"):
        leg(tmp_path / "stream", "stream", 3, None)


def test_a_change_of_the_order_warns(tmp_path):
    def train(seed, steps):
        data = loader(sampler=DistributedSampler(samples(), 1, 0, seed=seed))
        proxy_for().train(
            data, 1, None, Checkpoint(tmp_path), max_steps=steps, resume_from=tmp_path
        )

    train(0, 2)
    with pytest.warns(UserWarning, match="differs in seed, so this epoch may lose and repeat"):
        train(1, None)


def test_tied_weights_of_a_sharded_model_are_saved(group, tmp_path):
    def tied():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        model[1].weight = model[0].weight
        return model

    def train():
        from torch.distributed.fsdp import fully_shard

        PartialState()
        proxy_for(model := fully_shard(tied())).train(loader(), callbacks=Checkpoint(tmp_path))
        return weights(model)

    trained = group(2).run(train)[0]
    load_weights(model := tied(), tmp_path)
    assert torch.equal(weights(model), trained)


def sharded_leg(folder, how, steps, **options):
    """Whatever the ranks, a step has six samples."""
    state, model = PartialState(), nn.Sequential(network(), nn.Linear(3, 1), nn.Linear(1, 3))
    model[0][0].requires_grad_(False)
    size = 6 // state.num_processes
    if how == "fsdp2":
        from torch.distributed.fsdp import fully_shard

        model = fully_shard(model)
    elif how == "fsdp1":
        from torch.distributed.fsdp import FullyShardedDataParallel

        model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
    elif how == "plan":
        from pystate.parallel import plan
        from tests.parallel.models import SLOW

        model, size = plan(model, (torch.ones(6, 4),), state.num_processes, SLOW).apply(model), 6
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(bit-identical|no gradients|full_state_dict)")
        proxy = proxy_for(model, optimizer="adamw", lr=0.01, max_grad_norm=0.1, **options)
        history = proxy.train(loader(size, 24), 2, None, Checkpoint(folder),
            max_steps=steps, resume_from=folder, log_every=3)  # fmt: skip
    return history


def saved_weights(folder):
    load_weights(model := nn.Sequential(network(), nn.Linear(3, 1), nn.Linear(1, 3)), folder)
    return weights(model)


@pytest.mark.parametrize(
    "legs",
    [
        [(2, "fsdp2"), (3, "fsdp2"), (1, None)],
        [(1, None), (2, "plan"), (3, "fsdp2")],
        [(2, "fsdp1"), (3, "fsdp1"), (2, "fsdp1")],
    ],
)
def test_a_sharded_model_goes_on_as_one_process_would(group, tmp_path, legs):
    expected = sharded_leg(tmp_path / "whole", None, None)
    for (ranks, how), steps in zip(legs, (2, 5, None), strict=True):
        arguments = tmp_path / "parts", how, steps
        history = group(ranks).run(sharded_leg, *arguments)[0] if how else sharded_leg(*arguments)
    torch.testing.assert_close(history, expected, atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(*(saved_weights(tmp_path / name) for name in ("parts", "whole")))
    assert {x.suffix for x in tmp_path.rglob("*") if x.is_file()} == {".json", ".safetensors"}


@pytest.mark.parametrize("how", ["fsdp1", "fsdp2"])
def test_a_sharded_model_resumes_bit_for_bit_and_shares_its_frozen_files(group, tmp_path, how):
    def train(name, steps):
        return sharded_leg(tmp_path / name, how, steps, precision="fp16")

    group(2).run(train, "parts", 2)
    assert group(2).run(train, "parts", None) == group(2).run(train, "whole", None)
    assert torch.equal(*(saved_weights(tmp_path / name) for name in ("parts", "whole")))
    frozen = [
        x
        for x in (tmp_path / "parts").rglob("*.safetensors")
        if "frozen" in str(x.relative_to(tmp_path))
    ]
    assert {file.stat().st_nlink for file in frozen} == {3}


@pytest.mark.parametrize("version", [1, 2])
def test_a_sharded_checkpoint_of_each_format_version_resumes(group, tmp_path, version):
    folder = shutil.copytree(DATA / f"sharded-v{version}", tmp_path / "old")
    if version == 1:
        errors = group(3).attempt(sharded_leg, folder, "fsdp2", None)
        assert all("Resume once with the old number" in str(error) for error in errors)
    group(2).run(sharded_leg, folder, "fsdp2", None)
    sharded_leg(tmp_path / "whole", None, None)
    torch.testing.assert_close(saved_weights(folder), saved_weights(tmp_path / "whole"))
