"""Which checkpoints are kept, and what each holds."""

import json
import os
import shutil
import signal
import warnings

import pytest
import torch
from torch import nn
from torch.ao.quantization.observer import PerChannelMinMaxObserver

from pystate.trainer import Checkpoint, EarlyStopping, SaveMetrics, load_weights
from tests.trainer.parts import On, loader, network, proxy_for, weights

pytestmark = [pytest.mark.usefixtures("no_state"), pytest.mark.filterwarnings("error::UserWarning")]

LOWER = "nll cross_entropy CrossEntropy mape rmse wer dice_loss brier_score neg_log_likelihood l1"
HIGHER = "accuracy top5_acc f1_score roc_auc rougeL recall@5 certainty r2 log_likelihood mAP score"


@pytest.mark.parametrize(("names", "mode"), [(LOWER, "min"), (HIGHER, "max")])
def test_known_names_have_their_direction(names, mode):
    modes = {name: EarlyStopping(f"val_{name}").mode for name in names.split()}
    assert modes == dict.fromkeys(modes, mode)


def train_with_scores(saving, name, scores):
    remaining = iter(scores)
    proxy = proxy_for(metrics=lambda _: {name: next(remaining)})
    proxy.train(loader(count=4), len(scores), loader(count=4), saving)
    return sorted(int(folder.name.rpartition("-")[2]) for folder in saving.directory.iterdir())


def test_the_lowest_nll_is_kept(tmp_path):
    saving = Checkpoint(tmp_path, keep_last=1, monitor="val_nll")
    assert train_with_scores(saving, "nll", [3, 2, 1, 1.5]) == [3, 4]


@pytest.mark.parametrize("name", ["quality", "negative_recall", "bouldin_score"])
def test_of_an_unknown_name_both_extremes_are_kept(tmp_path, name):
    with pytest.warns(UserWarning, match=f"whether 'val_{name}' is better high or low"):
        saving = Checkpoint(tmp_path, keep_last=1, monitor=f"val_{name}")
    assert train_with_scores(saving, name, [2, 3, 2, 1, 2]) == [2, 4, 5]


def test_a_plateau_warns_of_an_unknown_name_unless_it_has_a_mode():
    def mode_of(**options):
        return proxy_for(lr_decay="ReduceLROnPlateau", lr_decay_options=options).run.lr_decay.mode

    assert (mode_of(monitor="val_nll"), mode_of(monitor="val_x", mode="min")) == ("min", "min")
    with pytest.warns(UserWarning, match="whether 'val_x' is better"):
        mode_of(monitor="val_x")


def test_a_damaged_checkpoint_is_neither_the_best_nor_among_the_last(tmp_path):
    def train(epochs):
        torch.manual_seed(0)
        x, saving = torch.ones(2, 4), Checkpoint(tmp_path, keep_last=2, monitor="val_loss")
        proxy = proxy_for(nn.Linear(4, 4), loss=nn.MSELoss(), lr=0.2)
        proxy.train([(x, 3 * x)], epochs, [(x, 2 * x)], saving, resume_from=tmp_path)
        return saving

    first, best = train(2).best, nn.Linear(4, 4)
    load_weights(best, first)
    os.truncate(first / "model.safetensors", 20)
    with pytest.warns(UserWarning, match="older checkpoint"):
        train(2)
    assert len(list(tmp_path.iterdir())) == 3
    load_weights(model := nn.Linear(4, 4), train(6).best)
    assert torch.equal(weights(model), weights(best))
    assert not first.exists()


def test_a_checkpoint_spares_the_best_of_another_in_its_directory(tmp_path):
    scores, best = iter([2, 1, 3, 4]), Checkpoint(tmp_path, keep_last=1, monitor="val_nll")
    proxy = proxy_for(metrics=lambda _: {"nll": next(scores)})
    proxy.train(loader(count=4), 4, loader(count=4), [best, Checkpoint(tmp_path, keep_last=1)])
    assert best.best.name.endswith("step-2")


def test_two_checkpoints_leave_sigterm_as_it_was(tmp_path):
    before = signal.getsignal(signal.SIGTERM)
    savers = [Checkpoint(tmp_path / name) for name in "ab"]
    kill = On(step_begin=lambda ctx: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        proxy_for().train(loader(), callbacks=[*savers, kill])
    assert [one.latest.name for one in savers] == ["000001-step-1"] * 2
    assert signal.getsignal(signal.SIGTERM) is before


class Graph(nn.Module):
    """Its sparse buffer gains an edge at each call."""

    def __init__(self, layout):
        super().__init__()
        self.register_buffer("edges", torch.eye(3).to_sparse(layout=layout))

    def forward(self, x):
        dense = self.edges.to_dense()
        dense.view(-1)[torch.randint(9, ())] += 0.1
        self.edges = dense.to_sparse(layout=self.edges.layout)
        return x @ dense


GROWING = {
    "lazy": lambda: [nn.LazyLinear(3), nn.LazyBatchNorm1d()],
    "observer": lambda: [PerChannelMinMaxObserver(ch_axis=1)],
    "csr": lambda: [Graph(torch.sparse_csr)],
    "coo": lambda: [Graph(torch.sparse_coo)],
}


@pytest.mark.parametrize("kind", GROWING)
def test_state_that_takes_its_shape_in_training_resumes(tmp_path, kind):
    warnings.filterwarnings("ignore", "Sparse CSR")

    def train(folder, epochs):
        model = nn.Sequential(network(), *GROWING[kind]())
        proxy = proxy_for(model, optimizer="adam")
        proxy.train(loader(), epochs, None, Checkpoint(folder), resume_from=folder)
        return {name: (x.layout, x.to_dense().tolist()) for name, x in model.state_dict().items()}

    train(tmp_path / "parts", 1)
    assert train(tmp_path / "parts", 2) == train(tmp_path / "whole", 2)


def test_a_buffer_of_another_size_is_an_error(tmp_path):
    def model(size):
        made = network()
        made.register_buffer("table", torch.ones(size))
        return made

    proxy_for(model(2)).train(loader(), callbacks=Checkpoint(tmp_path))
    with pytest.raises(ValueError, match=r"(?s)does not fit this model.*table"):
        load_weights(model(3), tmp_path)


def train_the_head(folder, epochs, *callbacks, **options):
    model = network()
    model[0].requires_grad_(False)
    saving = Checkpoint(folder, **options)
    proxy_for(model).train(loader(), epochs, None, [*callbacks, saving], resume_from=folder)
    return model


def frozen_files(folder):
    return [file.stat().st_ino for file in sorted(folder.glob("*/frozen.safetensors"))]


def test_frozen_weights_are_shared_while_they_are_unchanged(tmp_path):
    def change(ctx):
        if ctx.epoch.current == 2:
            ctx.model[0].weight.data.add_(1)

    train_the_head(tmp_path / "run", 1)
    model = train_the_head(tmp_path / "run", 4, On(epoch_begin=change))
    a, b, c, d = frozen_files(tmp_path / "run")
    assert a == b != c == d
    newest = Checkpoint(tmp_path / "run").latest
    assert "0.weight" not in (newest / "model.json").read_text()
    alone = shutil.move(newest, tmp_path / "alone")
    shutil.rmtree(tmp_path / "run")
    load_weights(loaded := network(), alone)
    assert torch.equal(weights(loaded), weights(model))


def test_damaged_frozen_weights_are_written_anew(tmp_path):
    def damage(ctx):
        for file in tmp_path.glob("*/frozen.safetensors"):
            file.write_bytes(b"")

    model = train_the_head(tmp_path, 2, On(epoch_begin=damage), keep_last=1)
    load_weights(loaded := network(), tmp_path)
    assert torch.equal(weights(loaded), weights(model))


def test_without_hard_links_frozen_weights_are_copied(tmp_path, monkeypatch):
    def refuse(*paths):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    train_the_head(tmp_path, 2)
    assert len(set(frozen_files(tmp_path))) == 2


def test_a_crash_before_the_first_checkpoint_repeats_no_row(tmp_path):
    def train(*more):
        callbacks = [SaveMetrics(path=file), *more, Checkpoint(tmp_path / "run")]
        return proxy_for().train(loader(), 2, None, callbacks, resume_from=tmp_path / "run")

    (file := tmp_path / "metrics.json").write_text('[{"of": "an earlier run"}]')
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            train(On(epoch_end=lambda ctx: 1 / 0))
    history = train()
    assert json.loads(file.read_text()) == [{"of": "an earlier run"}, *history]
