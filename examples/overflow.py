"""Trains in fp16 on data with one outlier. The line with `watch` is all that was added."""

from collections import OrderedDict

import torch
from torch import nn

import pystate


class Attention(nn.Linear):
    def forward(self, x):
        q, k, v = super().forward(x).chunk(3, -1)
        scores = q @ k.transpose(-1, -2) / 32**0.5
        return scores.softmax(-1) @ v


torch.manual_seed(0)
samples = torch.randn(400, 16, 8)
samples[234] *= 500

layers = {"embed": nn.Linear(8, 32), "attention": Attention(32, 96), "head": nn.Linear(32, 8)}
model = nn.Sequential(OrderedDict(layers))
optimizer = torch.optim.Adam(model.parameters())
pystate.watch(model, optimizer)

for batch in samples.split(4):
    with torch.autocast("cpu", torch.float16):
        loss = nn.functional.mse_loss(model(batch), batch)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
