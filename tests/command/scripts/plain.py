"""A diffusion loss whose weight divides by the signal-to-noise ratio. With `faulty`, one is 0."""

import sys

import torch
from torch import nn

torch.manual_seed(0)
signal = torch.linspace(0.99, 0 if "faulty" in sys.argv else 0.01, 20)
model = nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.1), nn.SiLU(), nn.Linear(16, 4))
optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler("cpu", 2.0**24)
uses_scaler = "faulty" not in sys.argv

for _ in range(30):
    x, noise = torch.randn(2, 8, 4)
    level = signal[torch.randint(20, (8, 1))]
    with torch.autocast("cpu", torch.float16):
        error = (model(level.sqrt() * x + (1 - level).sqrt() * noise) - noise).square()
    ratio = level / (1 - level)
    loss = (error * ratio.clamp(max=5) / ratio).mean()  # culprit
    optimizer.zero_grad()
    if uses_scaler:
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    else:
        loss.backward()
        optimizer.step()

print(scaler.get_scale() < 2**24, [one.tolist() for one in model.parameters()])
