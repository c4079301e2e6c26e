"""Training scripts that crash, each with a healthy twin. A model wrote them.

pystate run -m benchmarks.failures.crashes label_too_large [healthy]
"""

import resource
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn


class Crash(NamedTuple):
    function: Callable[[bool], None]
    kind: str
    words: tuple[str, ...]


CRASHES = {}
BAD_STEP = 21


def crash(kind, *words):
    """`words` must all be in the report."""

    def register(function):
        CRASHES[function.__name__] = Crash(function, kind, words)
        return function

    return register


def train(model, make_batch, spoil, healthy, loss_of=F.cross_entropy):
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(30):
        x, y = make_batch()
        if step == BAD_STEP and not healthy:
            x, y = spoil(x, y)
        loss = loss_of(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def with_value(tensor, place, value):
    tensor[place] = value
    return tensor


def mlp(*middle):
    return nn.Sequential(nn.Linear(6, 16), *middle, nn.ReLU(), nn.Linear(16, 4))


def points():
    return torch.randn(8, 6), torch.randint(4, (8,))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.positions = nn.Embedding(50, 8), nn.Embedding(12, 8)
        self.head = nn.Linear(8, 5)

    def forward(self, tokens):
        return self.head(self.words(tokens) + self.positions(torch.arange(tokens.shape[1])))


def sentences(length=10):
    return torch.randint(50, (4, length)), torch.randint(5, (4, length))


def token_loss(scores, tags):
    return F.cross_entropy(scores.flatten(0, 1), tags.flatten())


def convnet():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 4))


def images():
    return torch.randn(8, 3, 8, 8), torch.randint(4, (8,))


@crash("out of range", "y holds 4 in row 5", "0 to 3", "module 2")
def label_too_large(healthy):
    """A label counts from 1."""
    train(mlp(), points, lambda x, y: (x, with_value(y, 5, 4)), healthy)


@crash("out of range", "y holds -1 in row 2")
def label_is_minus_one(healthy):
    """Padding is marked with -1, and the loss ignores -100."""
    train(Tagger(), sentences, lambda x, y: (x, with_value(y, (2, 7), -1)), healthy, token_loss)


@crash("out of range", "y holds 255 in row 3")
def void_pixels(healthy):
    """A segmentation mask marks unlabelled pixels with 255."""
    masks = lambda: (torch.randn(4, 3, 6, 6), torch.randint(2, (4, 6, 6)))  # noqa: E731
    train(nn.Conv2d(3, 2, 1), masks, lambda x, y: (x, with_value(y, (3, 0), 255)), healthy)


@crash("out of range", "tokens holds 50 in row 1", "words, with 50 entries")
def added_token(healthy):
    """A token was added to the tokenizer, and not to the embedding."""
    train(Tagger(), sentences, lambda x, y: (with_value(x, (1, 3), 50), y), healthy, token_loss)


@crash("out of range", "positions, with 12 entries", "14 positions")
def sequence_too_long(healthy):
    """A sequence is longer than the table of positions."""
    train(Tagger(), sentences, lambda *_: sentences(14), healthy, token_loss)


@crash("out of range", "y holds 6 in row 0", "of size 4")
def gathers_a_missing_action(healthy):
    """An action indexes a Q-network's output, which has fewer."""
    loss_of = lambda values, y: values.gather(1, y[:, None]).square().mean()  # noqa: E731
    train(mlp(), points, lambda x, y: (x, with_value(y, 0, 6)), healthy, loss_of)


@crash("out of range", "y holds 9 in row 4")
def one_hot_of_a_new_class(healthy):
    """`one_hot` meets a class that it has no column for."""
    loss_of = lambda scores, y: F.mse_loss(scores, F.one_hot(y, 4).float())  # noqa: E731
    train(mlp(), points, lambda x, y: (x, with_value(y, 4, 9)), healthy, loss_of)


@crash("shape", "in module 0", "dimension 1 was 6")
def extra_feature(healthy):
    """One file has a further column."""
    train(mlp(), points, lambda x, y: (torch.randn(8, 7), y), healthy)


@crash("shape", "in module 0", "dimension 1 was 3")
def grey_images(healthy):
    """A batch of images has one channel."""
    train(convnet(), images, lambda x, y: (x[:, :1], y), healthy)


@crash("shape", "in module 3", "dimension 2 was 8")
def larger_images(healthy):
    """Images of another size fail only at the linear layer."""
    train(convnet(), images, lambda x, y: (torch.randn(8, 3, 10, 10), y), healthy)


@crash("shape", "in module 1", "dimension 0 was 8", "drop_last")
def last_batch_of_one(healthy):
    """Batch norm gets an epoch's last batch, of one row."""
    train(mlp(nn.BatchNorm1d(16)), points, lambda x, y: (x[:1], y[:1]), healthy)


@crash("shape", "outside the model", "dimension 0 was 8")
def fixed_batch_size(healthy):
    """A `view` has the batch size written into it."""
    loss_of = lambda scores, y: F.cross_entropy(scores.view(8, 4), y)  # noqa: E731
    train(mlp(), points, lambda x, y: (x[:5], y[:5]), healthy, loss_of)


@crash("shape", "outside the model", "target: int64 [7]")
def a_label_is_missing(healthy):
    """A collator has filtered the labels, and not the inputs."""
    train(mlp(), points, lambda x, y: (x, y[:7]), healthy)


@crash("shape", "in module 0", "but had [8, 3, 8, 8]")
def squeezed_batch(healthy):
    """A `squeeze` has taken a dimension too many."""
    train(convnet(), images, lambda x, y: (x[0, 0], y), healthy)


@crash("dtype", "in module 0", "is float64, but was float32")
def numpy_doubles(healthy):
    """One batch comes from NumPy, in float64."""
    train(mlp(), points, lambda x, y: (x.double(), y), healthy)


@crash("dtype", "in words", "is float32, but was int64")
def tokens_as_floats(healthy):
    """Padding with `torch.zeros` has made the tokens floats."""
    train(Tagger(), sentences, lambda x, y: (x.float(), y), healthy, token_loss)


@crash("dtype", "outside the model", "target: float32 [8]")
def labels_as_floats(healthy):
    """A missing value has turned a column of labels into floats."""
    train(mlp(), points, lambda x, y: (x, y.float()), healthy)


@crash("dtype", "in module 0", "is uint8, but was float32")
def raw_pixels(healthy):
    """One batch has skipped its conversion to floats."""
    train(convnet(), images, lambda x, y: (x.to(torch.uint8), y), healthy)


@crash("crash", "the graph of an earlier pass", "Detach")
def carried_state(healthy):
    """A hidden state is carried to the next step with its graph."""
    model, state = nn.GRU(6, 4), None
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(30):
        outputs, state = model(torch.randn(5, 8, 6), state)
        optimizer.zero_grad()
        outputs.square().mean().backward()
        optimizer.step()
        state = state.detach() if healthy else state


@crash("crash", "changed in place")
def writes_in_place(healthy):
    """An in-place ReLU follows a sigmoid, whose derivative needs its own result."""
    train(mlp(nn.Sigmoid(), nn.ReLU(inplace=not healthy)), points, lambda *batch: batch, healthy)


def _allow_only(more_bytes):
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    limit = pages * resource.getpagesize() + more_bytes
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


def wide():
    return nn.Sequential(nn.Linear(6, 4096), nn.ReLU(), nn.Linear(4096, 4))


@crash("out of memory", "largest so far", "weights 176 KiB")
def one_huge_batch(healthy):
    """One batch has many times the usual rows."""
    _allow_only(1 << 30)
    train(wide(), points, lambda x, y: (x.repeat(20_000, 1), y.repeat(20_000)), healthy)


@crash("out of memory", "had been growing", "`features`")
def keeps_its_features(healthy):
    """A hook appends every step's features to a list."""
    _allow_only(1 << 30)
    model, features = wide(), []

    def keep(module, inputs, output):
        features.append(output.mean().item() if healthy else output.detach())

    model[1].register_forward_hook(keep)
    batch = lambda: (torch.randn(3072, 6), torch.randint(4, (3072,)))  # noqa: E731
    train(model, batch, lambda *batch: batch, healthy)


@crash("out of memory", "`total`", "keeps the graphs", "torch.no_grad")
def validates_with_gradients(healthy):
    """A validation sums its losses without `no_grad`."""
    _allow_only(1 << 30)
    train(model := wide(), points, lambda *batch: batch, healthy)
    model.eval()
    total = 0
    with torch.set_grad_enabled(not healthy):
        for _ in range(40):
            total += model(torch.randn(3072, 6)).square().mean()


if __name__ == "__main__":
    torch.manual_seed(0)
    CRASHES[sys.argv[1]].function("healthy" in sys.argv)
