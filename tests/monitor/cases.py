"""Kinds of failure from public reports, each with two operations. The culprit's line is marked."""

import inspect
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import nn

INF = float("inf")


class Block(nn.Module):
    """Runs `function(self, x)`, with an identity `fc` whose weights are scaled by `gain`."""

    def __init__(self, function, gain=1.0, **more):
        super().__init__()
        self.function, self.fc = function, nn.Linear(4, 4, bias=False)
        self.fc.weight.data = torch.eye(4) * gain
        for name, module in more.items():
            self.add_module(name, module)

    def forward(self, x):
        return self.function(self, x)


class Net(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.block = block

    def forward(self, x):
        return self.block(x).float().mean()


@dataclass
class Case:
    function: object
    values: torch.Tensor
    phase: str
    op: str
    kind: str
    module: str = "block"
    gain: float = 1.0
    layers: dict = field(default_factory=dict)

    @property
    def batch(self):
        return self.values.to(torch.get_default_device())

    def build(self):
        torch.manual_seed(0)
        layers = {name: make() for name, make in self.layers.items()}
        return Net(Block(self.function, self.gain, **layers)).to(self.batch.dtype)

    @property
    def line(self):
        lines, start = inspect.getsourcelines(self.function)
        return start + next(index for index, text in enumerate(lines) if "# culprit" in text)


def half(value, *shape):
    return torch.full(shape or (3, 4), value, dtype=torch.float16)


def with_zero_row():
    return torch.tensor([[1.0, 2, 3, 4], [0, 0, 0, 0], [4, 3, 2, 1]])


def linear_overflows(self, x):
    h = self.fc(x)  # culprit
    return F.layer_norm(h, [4])


def convolution_overflows(self, x):
    h = F.conv1d(x[:, :, None], self.fc.weight[:, :, None])  # culprit
    return F.layer_norm(h.squeeze(-1), [4])


def residual_overflows(self, x):
    h = x + self.fc(x)  # culprit
    return F.layer_norm(h, [4])


def gate_overflows_in_place(self, x):
    h = self.fc(x)
    h[1:].mul_(2)  # culprit
    return F.layer_norm(h, [4])


def scores_overflow(self, x):
    q = self.fc(x)
    scores = q @ q.T  # culprit
    return (scores / 100).softmax(-1) @ x


def batched_scores_overflow(self, x):
    q = self.fc(x)[None]
    scores = torch.einsum("bid,bjd->bij", q, q)  # culprit
    return (scores / 100).softmax(-1)


def attention_row_is_masked(self, x):
    h, causal = x[:, None], torch.full((3, 3), -INF).triu(1)
    masks = {"attn_mask": causal, "key_padding_mask": torch.tensor([[-INF, 0, 0]])}
    out, _ = self.attention(h, h, h, need_weights=True, **masks)  # culprit
    return out[1:]


def logit_row_is_masked(self, x):
    logits = self.fc(x) + torch.where(x == 0, -INF, 0)
    return logits.log_softmax(-1)[::2]  # culprit


def log_in_the_other_branch(self, x):
    h = self.fc(x)
    large = torch.log2(h)  # culprit
    return torch.where(h > 2, large, 2 * h)


def reciprocal_in_the_other_branch(self, x):
    h = self.fc(x)
    large = h.reciprocal()  # culprit
    return torch.where(h > 2, large, h)


def distance_of_equal_rows(self, x):
    h = self.fc(x)
    squares = (h[0] - h[1]).square().sum()
    return squares.sqrt()  # culprit


def root_in_place_on_a_view(self, x):
    h = self.fc(x)
    h[:2].pow_(0.5)  # culprit
    return h


def overflow_into_batch_norm(self, x):
    h = self.fc(x)  # culprit
    return self.norm(h)


def exp_into_batch_norm(self, x):
    h = self.fc(x).exp()  # culprit
    return self.norm(h)


def no_tokens_count(self, x):
    labels = torch.full((3,), -100)
    total = F.cross_entropy(self.fc(x), labels, reduction="sum")
    return total / (labels >= 0).sum()  # culprit


def mean_over_no_tokens(self, x):
    return F.cross_entropy(self.fc(x), torch.full((3,), -100))  # culprit


def fp8_row_over_zero(self, x):
    h = self.fc(x)
    scale = h.abs().amax(1, keepdim=True) / 448
    scaled = h / scale  # culprit
    return scaled.to(torch.float8_e4m3fn).float() * scale


def fp8_scale_of_zero(self, x):
    h = self.fc(x)
    scale = 448 / h.abs().amax(1, keepdim=True)  # culprit
    return (h * scale).to(torch.float8_e4m3fn).float() / scale


def label_on_a_masked_logit(self, x):
    logits = self.fc(x) + torch.tensor([0, 0, 0, -INF])
    losses = F.cross_entropy(logits, torch.tensor([0, 3, 1]), reduction="none")  # culprit
    return losses * 2


def harmless_inf_beside_the_fault(self, x):
    h = self.fc(x).clone()
    h[0] = h[0].detach().mul(0).log()
    h[1] = h[1] * 1e38 * 1e38  # culprit
    return h[1:]


def mask_by_multiplying(self, x):
    mask = torch.zeros(3, 4).masked_fill(x > 3, -INF)
    return (mask * (x < 2) + self.fc(x)).softmax(-1)  # culprit


NORM, ONES = {"norm": lambda: nn.BatchNorm1d(4)}, torch.ones(3, 4)
ATTENTION = {"attention": lambda: nn.MultiheadAttention(4, 1)}
CASES = [
    Case(linear_overflows, half(300), "forward", "mm", "overflow", "block.fc", 300),
    Case(convolution_overflows, half(300), "forward", "convolution", "overflow", gain=300),
    Case(residual_overflows, half(4e4), "forward", "add", "overflow"),
    Case(gate_overflows_in_place, half(4e4), "forward", "mul_", "overflow"),
    Case(scores_overflow, half(200), "forward", "mm", "overflow"),
    Case(batched_scores_overflow, half(200), "forward", "bmm", "overflow"),
    Case(
        attention_row_is_masked,
        ONES,
        "forward",
        "_softmax",
        "inf - inf",
        "block.attention",
        1,
        ATTENTION,
    ),
    Case(logit_row_is_masked, with_zero_row(), "forward", "_log_softmax", "inf - inf"),
    Case(log_in_the_other_branch, with_zero_row(), "backward", "log2", "0/0"),
    Case(
        reciprocal_in_the_other_branch, with_zero_row(), "forward", "reciprocal", "division by zero"
    ),
    Case(distance_of_equal_rows, ONES, "backward", "sqrt", "division by zero"),
    Case(root_in_place_on_a_view, with_zero_row(), "backward", "pow_", "division by zero"),
    Case(overflow_into_batch_norm, half(300), "forward", "mm", "overflow", "block.fc", 300, NORM),
    Case(exp_into_batch_norm, half(20), "forward", "exp", "overflow", layers=NORM),
    Case(no_tokens_count, ONES, "forward", "div", "0/0"),
    Case(mean_over_no_tokens, ONES, "forward", "nll_loss_forward", "0/0"),
    Case(fp8_row_over_zero, with_zero_row(), "forward", "div", "0/0"),
    Case(fp8_scale_of_zero, with_zero_row(), "forward", "reciprocal", "division by zero"),
    Case(
        label_on_a_masked_logit, ONES, "forward", "nll_loss_forward", "a mask's inf used as a value"
    ),
    Case(harmless_inf_beside_the_fault, ONES, "forward", "mul", "overflow"),
    Case(mask_by_multiplying, with_zero_row(), "forward", "mul", "0 * inf"),
]
BY_NAME = {case.function.__name__: case for case in CASES}


def backward(model):
    """A step function."""

    def step(batch):
        loss = model(batch)
        loss.backward()
        return loss

    return step


def same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
