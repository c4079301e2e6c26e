"""Marks a tensor that waits on the host with the GPU that it belongs on."""

import torch
from torch import Tensor

_HOME = "_pystate_home"


def set_home(tensor: Tensor, device: torch.device) -> None:
    vars(tensor)[_HOME] = device


def home_of(tensor: Tensor) -> torch.device | None:
    home: torch.device | None = vars(tensor).get(_HOME)
    return home
