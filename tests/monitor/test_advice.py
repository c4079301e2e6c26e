"""An incident says only what was measured, and its advice follows from that."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pystate import NonFiniteError, watch
from tests.helpers import default_type
from tests.monitor.cases import INF, Block, Net
from tests.monitor.test_blame import fault, line_of

pytestmark = pytest.mark.usefixtures("default_device")


def words(incident):
    return " ".join(str(incident).split())


def tiny_llama():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes)
    return transformers.LlamaForCausalLM(config)


def test_masked_labels_under_a_count_of_tokens_and_the_users_own_line():
    model, ids = tiny_llama(), torch.ones(2, 4, dtype=torch.long)

    def step(labels):
        model(ids, labels=labels, num_items_in_batch=(labels != -100).sum()).loss.backward()

    for run in (True, False):
        incident = fault(model, torch.full_like(ids, -100), step=step, run=run)
        assert "how the labels are masked" in words(incident)
        assert "transformers" in incident.file
        assert f"called at {__file__}:{line_of(step, 'model(')} model(ids" in words(incident)


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_divergence_shows_the_last_steps_and_the_rate(kind, dtype):
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 32), nn.Linear(32, 8))
    optimizer, x = kind(model.parameters(), 10), torch.randn(16, 8)
    gain = 1 if dtype is torch.float16 or kind is torch.optim.SGD else 1e30

    def train():
        with watch(model, optimizer, out=None) as watching:
            for _ in range(50):
                with torch.autocast(default_type(), dtype, enabled=dtype is torch.float16):
                    loss = F.mse_loss(model(x).float(), x) * gain ** (watching.step > 0)
                losses.append(watching.check(loss).item())
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()

    losses = []
    with pytest.raises(NonFiniteError) as caught:
        train()
    text = words(caught.value)
    assert "step rate loss gradient norm" in text
    assert f" {len(losses) - 2} 10 {losses[-2]:.3g} " in text
    assert "learning rate. It was 10: lower it" in text
    assert "bf16" not in text


def test_a_climb_is_called_one_and_a_single_bad_batch_is_not():
    def train(sizes):
        model = Net(Block(lambda self, x: self.fc(x).square()))
        optimizer = torch.optim.SGD(model.parameters(), 0)
        with watch(model, optimizer, out=None):
            for size in sizes:
                optimizer.zero_grad()
                model(torch.ones(3, 4) * size).backward()
                try:
                    optimizer.step()
                except NonFiniteError as error:
                    return words(error)

    text = train([1, 1, 1, 1e2, 1e4, 1e6, 1e20])
    assert "had been climbing: the loss from 1 to 1e+12" in text
    assert "learning rate" not in text  # The weights have not moved.
    text = train([1, 2, 1, 2, 1, 1e20])
    assert "climbing" not in text
    assert "learning rate" not in text
    assert "in fp32" not in text


@pytest.mark.parametrize("is_clipped", [True, False])
def test_an_overflow_at_a_masked_position(is_clipped):
    def forward(self, x):
        ratio = self.fc(x).exp()
        return (ratio.clamp(max=30) if is_clipped else ratio) * (x < 100)

    incident = fault(Net(Block(forward)), torch.tensor([[1.0, 2, 3, 200]]))
    assert incident.op == "aten.exp.default"
    assert "Mask the operand before this operation" in words(incident)


def test_ctc_counts_frames_and_labels():
    def forward(self, x):
        targets = torch.tensor([[1, 2, 3], [1, 1, 2]])
        return F.ctc_loss(self.fc(x).log_softmax(2), targets, [5, 3], [3, 3])

    text = words(fault(Block(forward), torch.randn(5, 2, 4)))
    assert "Row 1 has 3 frames for 3 labels, and CTC needs at least 4." in text

    def unbatched(self, x):
        return F.ctc_loss(self.fc(x), torch.tensor([1, 2, 3]), torch.tensor(2), torch.tensor(3))

    assert "2 frames for 3 labels" in words(fault(Block(unbatched), torch.randn(2, 4)))


@pytest.mark.parametrize(
    ("value", "expected"),
    [(INF, "block.table held 1 +inf"), (2e38, "block.table held a magnitude of 2e+38")],
)
def test_an_absurd_buffer_is_named(value, expected):
    model = Net(Block(lambda self, x: self.fc(x) * (self.table * 4).sin()))
    model.block.register_buffer("table", torch.tensor([1, value, 1, 1]))
    text = words(fault(model, torch.ones(3, 4)))
    assert expected in text
    assert "in fp32" not in text


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("exp_avg", math.nan, "exp_avg of block.fc.weight was not finite before the update"),
        ("exp_avg_sq", math.nan, "exp_avg_sq of block.fc.weight was not finite before the update"),
        ("exp_avg_sq", INF, "exp_avg_sq of block.fc.weight was not finite before the update"),
        ("exp_avg_sq", -1.0, "exp_avg_sq of block.fc.weight is negative"),
        ("exp_avg", 3e38, "exp_avg of block.fc.weight has a magnitude of 2.7e+38"),
    ],
)
def test_a_bad_moment_that_was_loaded_is_named(key, value, expected, tmp_path):
    model = Net(Block(lambda self, x: self.fc(x) * 1e-4))
    optimizer = torch.optim.Adam(model.parameters())
    with watch(model, optimizer, out=tmp_path):
        model(torch.ones(3, 4)).backward()
        optimizer.step()
        state = optimizer.state_dict()
        state["state"][0][key][0, 0] = value
        optimizer.load_state_dict(state)
        model(torch.ones(3, 4)).backward()
        with pytest.raises(NonFiniteError) as caught:
            optimizer.step()
    incident = caught.value.incident
    for one in (incident, incident.replay(model, optimizer=optimizer)):
        assert (one.phase, one.verdict) == ("optimizer", "found")
        assert expected in words(one)


@pytest.mark.parametrize("kind", [torch.optim.Adam, partial(torch.optim.SGD, momentum=0.9)])
def test_a_loaded_moment_that_throws_a_weight_far_is_named_and_not_the_rate(kind):
    model = Net(Block(lambda self, x: self.fc(x).square()))
    optimizer = kind(model.parameters(), 1e-4)
    with watch(model, optimizer, out=None):
        model(torch.ones(3, 4)).backward()
        optimizer.step()
        state = optimizer.state_dict()
        key = next(name for name in state["state"][0] if name != "step")
        state["state"][0][key][0, 0] = 1e30
        optimizer.load_state_dict(state)
        optimizer.step()
        model(torch.ones(3, 4)).backward()
        with pytest.raises(NonFiniteError) as caught:
            optimizer.step()
    assert f"{key} of block.fc.weight has a magnitude of 9e+29" in words(caught.value)
    assert "learning rate" not in words(caught.value)


def test_a_finite_mask_is_no_absurd_buffer_and_a_negative_variance_is_named():
    model = Net(Block(lambda self, x: (self.fc(x) + self.mask) / 0.07))
    model.block.register_buffer("mask", torch.tensor([0, 0, 1, 1]) * torch.finfo().min)
    assert "initialised" not in words(fault(model, torch.ones(3, 4)))
    model = Net(Block(lambda self, x: self.norm(self.fc(x)), norm=nn.BatchNorm1d(4))).eval()
    model.block.norm.running_var[0] = -1
    assert "block.norm.running_var is negative" in words(fault(model, torch.ones(3, 4)))


def test_a_step_function_that_returns_nothing_is_still_blamed_in_forward():
    model = nn.Linear(4, 4)
    incident = fault(
        model, torch.ones(3, 4), step=lambda x: (model(x).abs() / (x - 1)).sum().backward()
    )
    assert (incident.phase, incident.kind) == ("forward", "division by zero")


def test_an_overflow_beside_an_earlier_one_is_still_an_overflow():
    model = Net(Block(lambda self, x: self.fc(x * x) @ torch.full((4, 1), 6e4).half())).half()
    model.block.fc.weight.data.fill_(6e4)
    assert fault(model, torch.tensor([[300, 2, 2, 2]]).half()).kind == "overflow"


def test_the_input_of_a_part_may_have_been_computed():
    model = Block(None)
    text = words(
        fault(model, torch.ones(3, 4), step=lambda x: model.fc(x / 0).sum().backward(), run=False)
    )
    assert "If code outside the modules has computed it" in text


def test_an_optimizer_fault_shows_no_stand_in():
    model = Net(nn.Embedding(5, 4)).half()
    text = words(fault(model, torch.tensor([0]), step=lambda x: (model(x) * 1e-3).backward()))
    assert "the gradient: float16 [5, 4], magnitudes 0 to 0.00025 lr 0.001, eps 1e-08" in text
    assert "6.55e+04" not in text


def test_a_backward_outside_run_is_replayed():
    model = Net(Block(lambda self, x: self.fc(x)))
    optimizer = torch.optim.SGD(model.parameters(), 0)
    with watch(model, optimizer, out=None) as watching:
        watching.run(lambda x: (model(x) * 0).sqrt(), torch.ones(3, 4)).backward()
        with pytest.raises(NonFiniteError, match=r"the backward of aten\.sqrt"):
            optimizer.step()
        optimizer.zero_grad()
        losses = []
        watching.run(lambda x: losses.append((model(x) * 0).sqrt()), torch.ones(3, 4))
        losses[0].backward()
        with pytest.raises(NonFiniteError) as caught:
            optimizer.step()
    assert caught.value.incident.verdict == "outside"


def test_code_that_was_not_replayed_is_not_vouched_for():
    model = Block(None)
    incident = fault(
        model, torch.ones(3, 4), step=lambda x: (model.fc(x) * 0).log().sum().backward(), run=False
    )
    text = words(incident)
    assert incident.verdict == "outside"
    assert "pystate run" in text
    assert "sound" not in text
    assert "in backward" not in text


@pytest.mark.parametrize("run", [True, False])
@pytest.mark.parametrize("pack", [lambda a, b: {"aux": b, "loss": a}, lambda a, b: (a, b)])
def test_a_nan_scalar_counts_only_if_backward_uses_it(pack, run):
    def forward(self, x):
        h = self.fc(x)
        return pack(h.mean(), h[h > 9].mean())

    def step(x, uses_both):
        output = model(x)
        loss, aux = (output["loss"], output["aux"]) if isinstance(output, dict) else output
        (loss + aux if uses_both else loss).backward()

    model = Block(forward)
    optimizer = torch.optim.SGD(model.parameters(), 0)
    with watch(model, optimizer, out=None) as watching:
        call = watching.run if run else lambda function, *args: function(*args)
        call(step, torch.ones(3, 4), False)
        optimizer.step()
        call(step, torch.ones(3, 4), True)
        with pytest.raises(NonFiniteError, match=r"0/0 in aten\.mean"):
            optimizer.step()
