"""Real architectures, and differences of the kinds that a port brings."""

from typing import NamedTuple

import pytest
import torch
from torch import nn

from tests.helpers import to_default

transformers = pytest.importorskip("transformers")


def small_model(kind, attention="eager"):
    """Its weights are the same on each device, like the numbers of `batch_for`."""
    device = torch.get_default_device()
    with torch.device("cpu"):
        return build(kind, attention).to(device)


def build(kind, attention):
    torch.manual_seed(0)
    options = {"vocab_size": 99, "attn_implementation": attention}
    if kind == "decoder":
        sizes = {"n_embd": 64, "n_head": 4, "n_layer": 3, "initializer_range": 0.1}
        ends = {"bos_token_id": 0, "eos_token_id": 0}
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **ends, **options))
    if kind == "encoder-decoder":
        sizes = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4}
        config = transformers.T5Config(**sizes, **options, decoder_start_token_id=0)
        return transformers.T5ForConditionalGeneration(config)
    sizes = {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [2, 2]}
    return transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes))


def batch_for(kind, length=24):
    draw = {"generator": torch.Generator().manual_seed(1), "device": "cpu"}
    if kind == "convolutional":
        (images,) = to_default(torch.randn(4, 3, 64, 64, **draw))
        return {"pixel_values": images, "labels": torch.tensor([0, 1, 1, 0])}
    (ids,) = to_default(torch.randint(1, 99, (2, length), **draw))
    mask = torch.arange(length) < torch.tensor([[length], [length // 2]])
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}


class WrongSlope(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.relu()

    @staticmethod
    def backward(context, gradient):
        return gradient * (context.saved_tensors[0] > 0.5)


class CustomReLU(nn.Module):
    def forward(self, x):
        return WrongSlope.apply(x)


def setting(name, value):
    return lambda module: setattr(module, name, value)


def transpose(module):
    module.weight.data = module.weight.data.T.contiguous()


def drop_the_residual(module):
    module.forward = lambda x: module.dropout(module.DenseReluDense(module.layer_norm(x)))


class Plant(NamedTuple):
    kind: str
    at: str
    change: object
    guilty: str = ""
    """If it is not the module that is changed, but this child of it."""
    phase: str = "forward"
    op: str | None = None

    @property
    def blame(self):
        return ".".join(filter(None, [self.at, self.guilty])), self.phase

    def apply(self, model):
        self.change(model.get_submodule(self.at))
        return model


BLOCK, FEED_FORWARD = "transformer.h.1", "encoder.block.1.layer.1"
CROSS = "decoder.block.1.layer.1.EncDecAttention"
LAYER = "resnet.encoder.stages.1.layers.1.layer.1"
PLANTS = {
    "a LayerNorm's eps": Plant(
        "decoder", f"{BLOCK}.ln_1", setting("eps", 1e-6), op="native_layer_norm"
    ),
    "exact GELU": Plant("decoder", f"{BLOCK}.mlp", setting("act", nn.GELU()), "act", op="gelu"),
    "an attention scale": Plant(
        "decoder", f"{BLOCK}.attn", lambda x: setattr(x, "scaling", x.scaling * 1.1)
    ),
    "a transposed weight": Plant("decoder", f"{BLOCK}.attn.c_proj", transpose, phase="weight"),
    "a lost residual": Plant("encoder-decoder", FEED_FORWARD, drop_the_residual),
    "other position buckets": Plant(
        "encoder-decoder",
        "encoder.block.0.layer.0.SelfAttention",
        setting("relative_attention_max_distance", 32),
    ),
    "swapped projections": Plant(
        "encoder-decoder",
        CROSS,
        lambda x: x.k.weight.data.copy_(x.v.weight),
        "k",
        phase="weight",
    ),
    "a wrong custom backward": Plant(
        "encoder-decoder",
        f"{FEED_FORWARD}.DenseReluDense",
        setting("act", CustomReLU()),
        "act",
        phase="backward",
    ),
    "reflected padding": Plant(
        "convolutional", f"{LAYER}.convolution", setting("padding_mode", "reflect")
    ),
    "a BatchNorm left training": Plant(
        "convolutional", f"{LAYER}.normalization", nn.Module.train, op="native_batch_norm"
    ),
    "stale running statistics": Plant(
        "convolutional", f"{LAYER}.normalization", lambda x: x.running_var.mul_(2), phase="weight"
    ),
    "average pooling": Plant(
        "convolutional",
        "resnet.embedder",
        setting("pooler", nn.AvgPool2d(3, 2, 1)),
        "pooler",
        op="avg_pool2d",
    ),
}
