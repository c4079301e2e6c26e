"""`pystate demo`: trains a small model until a gradient becomes NaN, and prints the report."""

import sys
from argparse import Namespace

import torch
from torch import Tensor, nn

from pystate.monitor import NonFiniteError, watch


class Distance(nn.Module):
    """The Euclidean distance, whose gradient is NaN where the two points are equal."""

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return (a - b).square().sum(-1).sqrt()


class Siamese(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 8))
        self.distance = Distance()

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        distances: Tensor = self.distance(self.encoder(a), self.encoder(b))
        return (distances - 1).square().mean()


def run(arguments: Namespace) -> int:
    torch.manual_seed(0)
    samples = torch.randn(1000, 16)
    model = Siamese()
    optimizer = torch.optim.Adam(model.parameters())
    print("Training on random pairs of samples. Sooner or later, one is paired with itself.\n")
    try:
        with watch(model, optimizer, out=arguments.out):
            for _ in range(5000):
                first, second = samples[torch.randint(len(samples), (2, 8))]
                model(first, second).backward()
                optimizer.step()
                optimizer.zero_grad()
    except NonFiniteError as error:
        print(f"NonFiniteError: {error}")
        return 0
    print("No fault was found. That is a bug.", file=sys.stderr)
    return 1
