"""Small models and data, and the loop that one would write by hand."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from pystate._common.distributed import is_dtensor
from pystate.trainer import Callback, Metric, Proxy


def samples(count=23):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(count, 4, generator=generator)
    return TensorDataset(x, torch.randint(3, (count,), generator=generator))


def network(dropout=0.0):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Dropout(dropout), nn.Tanh(), nn.Linear(8, 3))


def proxy_for(model=None, **options):
    options = {"loss": nn.CrossEntropyLoss(), "optimizer": "sgd", "lr": 0.1} | options
    return Proxy(network() if model is None else model).build(**options)


def loader(batch_size=4, count=23, **options):
    return DataLoader(samples(count), batch_size, **options)


def weights(model):
    whole = (
        p.to(p.device_mesh.device_type).full_tensor() if is_dtensor(p) else p
        for p in model.parameters()
    )
    return torch.cat([p.detach().flatten() for p in whole])


class Accuracy(Metric):
    def get(self, ctx):
        return (ctx.step.y_pred.argmax(-1) == ctx.step.y_true).float().mean()


class On(Callback):
    def __init__(self, **hooks):
        vars(self).update(hooks)
