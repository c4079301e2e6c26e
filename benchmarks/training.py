"""Whole training steps to watch. The models are built from a config, so nothing is downloaded."""

import copy
import gc
import random
import time
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import pystate
from pystate.monitor._tape.boundaries import without_tape

transformers = pytest.importorskip("transformers")


class Training:
    """One model's steps. The fused AdamW is the fastest optimizer to compare with."""

    def __init__(self, model, batch, *, accumulate=1, autocast=None, clips=False):
        self.model, self.batch = model.train(), batch
        self.accumulate, self.autocast, self.clips = accumulate, autocast, clips
        self.trained = [one for one in model.parameters() if one.requires_grad]
        self.device = self.trained[0].device
        self.optimizer = torch.optim.AdamW(self.trained, 1e-6, fused=True)

    def step(self):
        """The host reads nothing, as in a tuned loop."""
        for _ in range(self.accumulate):
            with (
                torch.autocast(self.device.type, self.autocast) if self.autocast else nullcontext()
            ):
                loss = self.model(**self.batch).loss
            loss.backward()
        if self.clips:
            nn.utils.clip_grad_norm_(self.trained, 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def seconds(self, steps=1, seed=0):
        torch.manual_seed(seed)
        torch.get_device_module(self.device).synchronize()
        start = time.perf_counter()
        for _ in range(steps):
            self.step()
        torch.get_device_module(self.device).synchronize()
        return time.perf_counter() - start

    def watch(self, **options):
        return pystate.watch(self.model, self.optimizer, out=None, **options)


class Regression(Training):
    """The loss is computed outside the model, as in reinforcement learning."""

    def step(self):
        self.model(self.batch).square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()


def twins(training):
    training.seconds()  # This makes the optimizer's state.
    other = copy.deepcopy(training)
    training.seconds(), other.seconds()
    return training, other


def weight_among_1000(step, steps):
    """Each hundred steps after the first have one sample, so any stands for the later ones."""
    return 900 / (steps - 100) if step >= 100 else 1


def timed_pairs(twins, turns, *, steps_per_turn=1, steady=False, tolerance=0, tape=False):
    """The twins take turns in random order, one of them under a new watch. Then they swap roles.

    Two copies of a model differ in speed by where their memory lies, which the swap cancels. With
    `steady`, the pairs are weighted as in a long run, where one step in 100 is sampled.
    """
    pairs, order = [], random.Random(0)  # Every rank must draw the same order.
    for watched, bare in (twins, twins[::-1]):
        with watched.watch(ranges_every=100 if steady else None, tape=tape) as watching:
            gc.collect()  # Otherwise one side would pay for the garbage of building the models.
            first = watching.step
            for turn in range(turns):
                sides = order.sample([watched, bare], 2)
                seconds = {}
                for side in sides:
                    with without_tape() if tape and side is bare else nullcontext():
                        seconds[side] = side.seconds(steps_per_turn, turn)
                weight = weight_among_1000(turn, turns)
                if steady and turn > 0:
                    weight = (100 / steps_per_turn - 1) / (turns - 1)
                pairs.append(
                    (weight, seconds[watched] / steps_per_turn, seconds[bare] / steps_per_turn)
                )
        assert (watching.step - first, watching.faults) == (turns * steps_per_turn, 0)
        assert watching.history[-1].outputs
        for ours, theirs in zip(watched.trained, bare.trained, strict=True):
            assert (ours - theirs).abs().max() <= tolerance
    return pairs


def llama(layers, hidden, heads, mlp, vocabulary):
    config = transformers.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=hidden,
        num_attention_heads=heads,
        num_key_value_heads=min(heads, 4),
        intermediate_size=mlp,
        vocab_size=vocabulary,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config)


def bert(layers, hidden):
    config = transformers.BertConfig(
        vocab_size=64,
        hidden_size=hidden,
        num_hidden_layers=layers,
        num_attention_heads=2,
        intermediate_size=2 * hidden,
    )
    return transformers.BertForMaskedLM(config)


def t5(**sizes):
    """By default, of t5-small's size."""
    config = transformers.T5Config(decoder_start_token_id=0, use_cache=False, **sizes)
    return transformers.T5ForConditionalGeneration(config)


def resnet50(width=64):
    sizes = [width * factor for factor in (4, 8, 16, 32)]
    config = transformers.ResNetConfig(embedding_size=width, hidden_sizes=sizes, num_labels=1000)
    return transformers.ResNetForImageClassification(config)


class LoraLinear(nn.Module):
    def __init__(self, base, rank):
        super().__init__()
        like = {"bias": False, "device": base.weight.device}
        self.base, self.dropout = base, nn.Identity()
        self.down = nn.Linear(base.in_features, rank, **like)
        self.up = nn.Linear(rank, base.out_features, **like)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x) + self.up(self.down(self.dropout(x)))


def with_lora(model, rank):
    """On every linear layer but the head, as PEFT's "all-linear"."""
    model.requires_grad_(False)
    for parent in list(model.model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.Linear):
                setattr(parent, name, LoraLinear(child, rank))
    return model


def tokens(model, rows, length):
    ids = torch.randint(2, model.config.vocab_size, (rows, length), device=model.device)
    return {"input_ids": ids, "labels": ids}


def images(model, rows, side):
    pixels = torch.randn(rows, 3, side, side, device=model.device)
    labels = torch.randint(1000, (rows,), device=model.device)
    return {"pixel_values": pixels.to(memory_format=torch.channels_last), "labels": labels}
