"""A run that is stopped in any way goes on as if it had not been."""

import json
import multiprocessing
import os
import random
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from pystate.trainer import Checkpoint, EarlyStopping, SaveMetrics, load_weights
from tests.ranks import started
from tests.trainer.parts import On, loader, network, proxy_for, samples, weights

pytestmark = pytest.mark.usefixtures("no_state")


class Stream(IterableDataset):
    def __iter__(self):
        data = samples()
        for _ in range(23):
            x, y = data[random.randrange(23)]
            yield x + torch.rand(4), y


def noisy(batch):
    x, y = torch.utils.data.default_collate(batch)
    return x + torch.rand(4) + random.random(), y


class OwnOrder:
    def __init__(self, generator):
        self.rng = generator

    def __len__(self):
        return 23

    def __iter__(self):
        self.rng.shuffle(order := list(range(23)))
        return iter(order)


LOADERS = {
    "own Python sampler": lambda: loader(sampler=OwnOrder(random.Random(0))),
    "own NumPy sampler": lambda: loader(sampler=OwnOrder(np.random.default_rng(0))),
    "shuffled": lambda: loader(shuffle=True, collate_fn=noisy),
    "own generator": lambda: loader(shuffle=True, generator=torch.Generator().manual_seed(5)),
    "workers": lambda: loader(shuffle=True, collate_fn=noisy, num_workers=1),
    "persistent workers": lambda: loader(shuffle=True, num_workers=1, persistent_workers=True),
    "stream": lambda: DataLoader(Stream(), 4),
}


class Crash(Exception):
    pass


def run(folder, data="shuffled", *, during=None, every=1, **options):
    random.seed(0)
    proxy = proxy_for(network(0.3), optimizer="adam", precision="fp16", lr_decay="multi_step",
        lr_decay_options={"milestones": [1, 2]})  # fmt: skip
    callbacks = [Checkpoint(folder, every, keep_last=2), SaveMetrics(path=folder / "metrics.json")]
    callbacks.append(On(step_begin=during or id))
    history = proxy.train(LOADERS[data](), 3, loader(), callbacks, 2, resume_from=folder, **options)
    return weights(proxy.model).tolist(), history, json.loads((folder / "metrics.json").read_text())


def at(step, action):
    return lambda ctx: ctx.global_step == step and action()


def crash():
    raise Crash


@pytest.mark.parametrize("data", LOADERS)
def test_after_a_crash_at_any_step(tmp_path, data):
    expected = run(tmp_path / "whole", data)
    for step in (1, 3, 4, 8) if "workers" in data else range(9):
        with pytest.raises(Crash):
            run(tmp_path / str(step), data, during=at(step, crash))
        assert run(tmp_path / str(step), data) == expected, step
    assert run(tmp_path / "whole", data, during=lambda ctx: crash()) == expected


@pytest.mark.parametrize("data", ["shuffled", "own generator", "stream"])
@pytest.mark.parametrize("steps", [2, 3, 4])
def test_after_max_steps(tmp_path, data, steps):
    first = run(tmp_path / "parts", data, every=None, max_steps=steps)
    assert run(tmp_path / "parts", data, every=None, max_steps=steps) == first
    assert run(tmp_path / "parts", data, every=None) == run(tmp_path / "whole", data)


@pytest.mark.parametrize("step", range(1, 9))
def test_the_rows_by_step_come_once(tmp_path, step):
    options = {"log_every": 2, "eval_every": 3}
    with pytest.raises(Crash):
        run(tmp_path / "parts", every=3 - step % 3, during=at(step, crash), **options)
    assert run(tmp_path / "parts", **options) == run(tmp_path / "whole", **options)


def test_after_sigkill_anywhere_in_a_save(tmp_path):
    def killed(folder, countdown):
        real, left = os.fsync, [countdown]

        def fsync(descriptor):
            left[0] -= 1
            left[0] or os.kill(os.getpid(), signal.SIGKILL)
            real(descriptor)

        os.fsync = fsync
        run(folder)

    with started([{}]) as ranks:
        (expected,) = ranks.run(run, tmp_path / "whole")
    for countdown in (3, 17, 18, 19, 29):
        with started([{}]) as ranks:
            assert ranks.attempt(killed, tmp_path / "parts", countdown) == [None]
    with started([{}]) as ranks:
        assert ranks.run(run, tmp_path / "parts") == [expected]
    assert len(list((tmp_path / "parts").iterdir())) == 3


@pytest.mark.parametrize("step", [1, 2])
def test_sigterm_saves_and_exits(tmp_path, step):
    before = signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit, match="143"):
        run(
            tmp_path / "parts",
            every=None,
            during=at(step, lambda: signal.raise_signal(signal.SIGTERM)),
        )
    assert Checkpoint(tmp_path / "parts").latest.name == f"000001-step-{step + 1}"
    assert signal.getsignal(signal.SIGTERM) is before
    assert run(tmp_path / "parts") == run(tmp_path / "whole")


def test_a_sigterm_that_reaches_the_workers_too_still_saves(tmp_path, set_threads):
    set_threads(2)  # Each worker then has a thread of torch's, which could get the signal too.

    def signal_the_job():
        workers = set(multiprocessing.active_children()) - others
        pids = " ".join(str(one.pid) for one in workers)
        subprocess.run(f"kill {pids} {os.getpid()}; sleep 0.5", shell=True, check=True)

    others = set(multiprocessing.active_children())
    with pytest.raises(SystemExit, match="143"):
        run(tmp_path / "parts", "workers", every=None, during=at(1, signal_the_job))
    assert run(tmp_path / "parts", "workers") == run(tmp_path / "whole", "workers")


def test_another_optimizer_is_an_error(tmp_path):
    proxy_for(optimizer="adam").train(loader(), callbacks=Checkpoint(tmp_path))
    with pytest.raises(ValueError, match=r"optimizer is AdamW, but the one in .* was Adam"):
        proxy_for(optimizer="adamw").train(loader(), 2, resume_from=tmp_path)


def test_the_best_is_kept_and_early_stopping_remembers(tmp_path):
    def train():
        scores = iter([0.2, 0.9, 0.3, 0.4, 0.5, 0.95])
        proxy, seen = proxy_for(metrics=lambda _: {"score": next(scores)}), []
        callbacks = [
            saving,
            EarlyStopping("val_score"),
            On(epoch_end=lambda c: seen.append(weights(c.model))),
        ]
        return proxy.train(loader(), 9, loader(), callbacks, resume_from=tmp_path), seen

    saving = Checkpoint(tmp_path, keep_last=1, monitor="val_score")
    (history, seen), model = train(), network()
    assert sorted(tmp_path.iterdir()) == [saving.best, saving.latest]
    load_weights(model, saving.best)
    assert (len(history), torch.equal(weights(model), seen[1])) == (5, True)
    assert train() == (history, [])


def test_damaged_newer_and_foreign_checkpoints(tmp_path):
    expected = run(tmp_path)
    newest = max(tmp_path.glob("0*"))
    with pytest.raises(ValueError, match=r"(weight|bias) is .* in this model, but"):
        proxy_for(torch.nn.Linear(1, 1)).train(loader(), resume_from=newest)
    (newest / "model.safetensors").write_bytes(b"")
    with pytest.warns(UserWarning, match=r"older checkpoint.*model\.safetensors is damaged"):
        assert run(tmp_path) == expected
    for folder in tmp_path.glob("0*"):
        (folder / "checkpoint.json").write_text("{}")
    with pytest.warns(UserWarning, match="older"), pytest.raises(ValueError, match="No checkpoint"):
        run(tmp_path)
    (folder / "checkpoint.json").write_text('{"format_version": 3}')
    with pytest.raises(NotImplementedError, match="Upgrade pystate"):
        load_weights(network(), folder)


@pytest.mark.parametrize("name", ["checkpoint-v1", "checkpoint-v2"])
def test_a_checkpoint_of_each_format_version_resumes(tmp_path, name):
    folder = shutil.copytree(Path(__file__).parent / "data" / name, tmp_path / "old")
    assert {file.suffix for file in folder.glob("*/*")} == {".json", ".safetensors"}
    seen = []
    resumed = run(folder, during=lambda ctx: seen.append(ctx.global_step))[0]
    assert seen[0] == 2
    torch.testing.assert_close(resumed, run(tmp_path / "whole")[0], atol=0.02, rtol=0)


@pytest.mark.parametrize(("name", "problem"), [("rnu", "does not exist"), ("", "holds no check")])
def test_a_mistyped_folder_does_not_start_from_scratch(tmp_path, name, problem):
    proxy = proxy_for()
    before = weights(proxy.model)
    with pytest.raises((FileNotFoundError, ValueError), match=f"{problem}.*saves into .*run"):
        proxy.train(
            loader(), 1, callbacks=Checkpoint(tmp_path / "run"), resume_from=tmp_path / name
        )
    torch.testing.assert_close(weights(proxy.model), before, rtol=0, atol=0)
