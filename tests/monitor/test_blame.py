"""watch names the culprit."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from pystate import NonFiniteError, watch
from tests.helpers import default_type
from tests.monitor import cases
from tests.monitor.cases import BY_NAME, INF, Block, Net, backward, half, with_zero_row

pytestmark = pytest.mark.usefixtures("default_device")


def fault(model, *batches, step=None, run=True, optimizer=None, scaler=None):
    """The incident of one update over these batches."""
    optimizer = optimizer or torch.optim.Adam(model.parameters())
    step = step or backward(model)

    def train():
        with watch(model, optimizer, scaler, out=None) as watching:
            for batch in batches:
                watching.run(step, batch) if run else step(batch)
            if scaler is None:
                optimizer.step()  # the step
            else:
                scaler.step(optimizer)
                scaler.update()

    with pytest.raises(NonFiniteError) as caught:
        train()
    return caught.value.incident


def line_of(function, text):
    lines, start = inspect.getsourcelines(function)
    return start + next(index for index, line in enumerate(lines) if text in line)


def summary(incident):
    return incident.phase, incident.op and incident.op.split(".")[1], incident.module


@pytest.mark.parametrize("run", [True, False])
@pytest.mark.parametrize("name", BY_NAME)
def test_each_kind_of_failure(name, run):
    case = BY_NAME[name]
    incident = fault(case.build(), case.batch, run=run)
    assert summary(incident) == (case.phase, case.op, case.module)
    assert (incident.file, incident.line, incident.kind) == (cases.__file__, case.line, case.kind)
    assert (incident.step, incident.rank, incident.verdict) == (0, 0, "found")
    assert len(str(incident).splitlines()) <= 24


@pytest.mark.parametrize("name", ["log_in_the_other_branch", "linear_overflows"])
def test_on_each_device_and_route(log_device, name):
    case = BY_NAME[name]
    incident = fault(case.build().to(log_device), case.batch.to(log_device))
    assert (*summary(incident), incident.line) == (case.phase, case.op, case.module, case.line)


def test_the_message_says_what_where_and_what_to_do():
    case = BY_NAME["fp8_row_over_zero"]
    text = str(fault(case.build(), case.batch))
    for part in [
        "Step 0: 0/0 in aten.div.Tensor, in block.",
        f"cases.py:{case.line}\n             scaled = h / scale",
        "float32 [3, 1], magnitudes 0 to 0.00893",
        "batch rows 1\n",
        "the loss; the gradient of block.fc.weight",
        "Keep the divisor from 0",
    ]:
        assert part in text


@pytest.mark.parametrize(
    ("make", "op", "kind"),
    [
        (torch.optim.Adam, "addcdiv_", "0/0"),
        (lambda p: torch.optim.AdamW(p, foreach=True), "addcdiv_", "0/0"),
        (lambda p: torch.optim.RMSprop(p, centered=True), "addcdiv_", "0/0"),
        (lambda p: torch.optim.SGD(p, lr=6e4), "add_", "overflow"),
    ],
)
def test_a_fault_in_the_optimizer(make, op, kind):
    model = Net(nn.Sequential(nn.Embedding(5, 4))).half()
    optimizer = make(model.parameters())
    torch.optim.lr_scheduler.StepLR(optimizer, 1)

    def step(batch):
        (model(batch) * 100).backward()

    incident = fault(model, torch.tensor([0, 1]), step=step, optimizer=optimizer)
    assert (*summary(incident), incident.kind) == ("optimizer", op, "block.0", kind)
    assert (incident.step, incident.line) == (0, line_of(fault, "# the step"))


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    "name",  # CUDA's autocast runs exp in fp32.
    ["overflow_into_batch_norm", pytest.param("exp_into_batch_norm", marks=pytest.mark.cpu_only)],
)
def test_a_skipped_step_that_poisons_a_buffer(name, fused):
    case, scaler = BY_NAME[name], torch.amp.GradScaler(default_type())
    model = case.build().float()

    def step(batch):
        with torch.autocast(default_type(), torch.float16):
            loss = model(batch)
        scaler.scale(loss).backward()
        return loss

    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    incident = fault(model, case.batch, step=step, optimizer=optimizer, scaler=scaler)
    assert (*summary(incident), incident.line) == ("forward", case.op, case.module, case.line)
    assert "block.norm.running_mean" in str(incident)


def test_a_scale_below_1_is_fatal():
    case, scaler = (
        BY_NAME["distance_of_equal_rows"],
        torch.amp.GradScaler(default_type(), init_scale=1.0),
    )
    model = case.build()
    incident = fault(
        model, case.batch, step=lambda x: scaler.scale(model(x)).backward(), scaler=scaler
    )
    assert summary(incident) == ("backward", "sqrt", "block")
    assert "scale is down to 0.5" in str(incident)


@pytest.mark.parametrize(("value", "op"), [(1e5, "_to_copy"), (300.0, "mm")])
@pytest.mark.parametrize("run", [True, False])
def test_under_autocast_the_cast_or_the_product(value, op, run):
    model = Net(Block(lambda self, x: self.fc(x), gain=value))
    with torch.autocast(default_type(), torch.float16):
        incident = fault(model, torch.full((3, 4), 300.0), run=run)
    assert summary(incident) == ("forward", op, "block.fc")


@pytest.mark.parametrize("value", [torch.nan, INF, -INF])
def test_a_bad_batch(value):
    batch = torch.ones(3, 4)
    batch[2, 1] = value
    incident = fault(Net(nn.Linear(4, 4)), batch)
    assert (summary(incident), incident.rows) == (("input", None, None), [2])
    assert "the batch's args[0] was not finite" in str(incident)


@pytest.mark.parametrize("row", [0, 4])
def test_a_bad_weight_whether_or_not_the_batch_uses_it(row):
    model = Net(nn.Embedding(5, 4))
    model.block.weight.data[row] = torch.nan
    assert summary(fault(model, torch.tensor([0, 1]))) == ("input", None, "block")


def test_a_mask_in_the_batch_is_not_blamed():
    model = Net(Block(lambda self, x: (self.fc(x[0]) + x[1]).softmax(-1)))
    mask = torch.zeros(3, 4).masked_fill(with_zero_row() < 2, -INF)
    incident = fault(model, (torch.ones(3, 4), mask))
    assert (summary(incident), incident.rows) == (("forward", "_softmax", "block"), [1])


@pytest.mark.parametrize("as_number", [False, True])
def test_a_loss_outside_the_model_through_run(as_number):
    model = nn.Linear(4, 4)

    def step(batch):
        loss = model(batch).sum() + batch.sum().log()
        loss.backward()
        return loss.item() if as_number else loss

    incident = fault(model, -torch.ones(1, 4), step=step)
    assert (*summary(incident), incident.kind) == ("forward", "log", None, "outside the domain")
    assert incident.line == line_of(step, ".log()")


def test_a_loss_outside_the_model_without_run_is_said_to_be_outside():
    model = nn.Linear(4, 4)
    incident = fault(
        model, half(0).float(), step=lambda x: (model(x) * 0).sqrt().sum().backward(), run=False
    )
    assert (summary(incident), incident.verdict) == (("backward", None, None), "outside")

    optimizer = torch.optim.SGD(model.parameters())
    optimizer.zero_grad()
    with watch(model, optimizer, out=None) as watching:
        watching.check(model(torch.ones(4)).sum() + INF).backward()
        with pytest.raises(NonFiniteError, match=r"watching.check\(model") as caught:
            optimizer.step()
    assert (summary(caught.value.incident), caught.value.incident.verdict) == (
        ("forward", None, None),
        "outside",
    )


@pytest.mark.parametrize("largest_seed", [0, 1 << 20])
@pytest.mark.parametrize("name", ["log_in_the_other_branch", "scores_overflow"])
def test_a_fault_inside_is_found_although_the_loss_is_outside(monkeypatch, name, largest_seed):
    monkeypatch.setattr("pystate.monitor._step.kept_calls.MAX_OUTPUT_GRAD_BYTES", largest_seed)
    case = BY_NAME[name]
    model = case.build().block
    incident = fault(
        model, case.batch, step=lambda x: model(x).float().square().mean().backward(), run=False
    )
    assert (*summary(incident), incident.line) == (case.phase, case.op, "", case.line)


def test_parts_that_are_called_one_by_one():
    case = BY_NAME["log_in_the_other_branch"]
    model = nn.ModuleDict({"a": nn.Linear(4, 4, bias=False), "b": case.build()})
    incident = fault(model, case.batch, step=lambda x: model.b(model.a(x)).backward(), run=False)
    assert summary(incident) == ("backward", "log2", "b.block")


@pytest.mark.parametrize("run", [True, False])
def test_inside_a_sequential_the_line_is_the_callers(run):
    model = nn.Sequential(nn.Identity(), Block(None, 300).fc).half()

    def step(batch):
        output = model(batch)
        output.float().square().sum().backward()

    incident = fault(model, half(300), step=step, run=run)
    assert (*summary(incident), incident.line) == ("forward", "mm", "1", line_of(step, "model("))


@pytest.mark.parametrize("run", [True, False])
def test_with_accumulation_the_right_batch_or_the_sum(run):
    case = BY_NAME["log_in_the_other_branch"]
    incident = fault(case.build(), case.batch + 1, case.batch, case.batch + 2, run=run)
    assert (summary(incident), incident.rows) == (("backward", "log2", "block"), [1])

    model = nn.Linear(1, 1, bias=False).half()
    model.weight.data.fill_(0.01)
    incident = fault(model, *[half(4e4, 1)] * 2, step=lambda x: model(x).sum().backward(), run=run)
    assert (*summary(incident), incident.kind) == ("backward", "add_", "", "overflow")


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("name", ["logit_row_is_masked", "log_in_the_other_branch"])
def test_under_checkpointing(name, reentrant):
    case = BY_NAME[name]
    inner = case.build().block
    outer = Block(
        lambda self, x: checkpoint(self.inner, self.fc(x), use_reentrant=reentrant), inner=inner
    )
    incident = fault(Net(outer), case.batch)
    assert (*summary(incident), incident.line) == (case.phase, case.op, "block.inner", case.line)


def test_a_custom_backward_is_blamed_at_its_own_line():
    class Odd(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x * 2

        @staticmethod
        def backward(context, gradient):
            return gradient / 0

    incident = fault(Net(Block(lambda self, x: Odd.apply(self.fc(x)))), torch.ones(3, 4))
    assert (*summary(incident), incident.line) == ("backward", "div", "block", line_of(Odd, "/ 0"))


def test_the_same_dropout_is_drawn_again():
    model = Net(Block(lambda self, x: 1 / F.dropout(self.fc(x), 0.02).amin(1)))
    torch.manual_seed(3)
    dropped = (F.dropout(torch.ones(64, 4), 0.02) == 0).any(1).nonzero().flatten().tolist()
    torch.manual_seed(3)
    assert fault(model, torch.ones(64, 4)).rows == dropped


def test_sparse_gradients():
    model = Net(nn.Embedding(5, 4, sparse=True))
    optimizer = torch.optim.SparseAdam(model.parameters())
    incident = fault(
        model,
        torch.tensor([0, 0]),
        step=lambda x: (model(x) * 0).sqrt().backward(),
        optimizer=optimizer,
    )
    assert summary(incident) == ("backward", "sqrt", None)


@pytest.mark.parametrize("second_time", ["clean", "failed"])
def test_a_fault_that_does_not_repeat_is_still_reported(second_time):
    factors = [torch.nan, *[1] * (second_time == "clean")]
    incident = fault(Net(Block(lambda self, x: self.fc(x) * factors.pop(0))), torch.ones(3, 4))
    assert (summary(incident), incident.verdict) == (("forward", None, "block"), second_time)
    assert "the output of block had 12 NaN" in str(incident)
    assert ("replay was clean" if second_time == "clean" else "IndexError") in str(incident)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference(mode):
    case = BY_NAME["linear_overflows"]
    model = case.build().block.eval()
    with watch(model, out=None), mode():
        model(half(1))
        with pytest.raises(NonFiniteError) as caught:
            model(case.batch)
    assert (*summary(caught.value.incident), caught.value.incident.step) == (
        "forward",
        "mm",
        "fc",
        1,
    )


@pytest.mark.parametrize("largest_seed", [0, 1 << 20])
def test_a_forward_fault_is_found_although_the_outer_loss_has_a_finite_gradient(
    monkeypatch, largest_seed
):
    monkeypatch.setattr("pystate.monitor._step.kept_calls.MAX_OUTPUT_GRAD_BYTES", largest_seed)
    model = Block(lambda self, x: self.rnn(self.fc(x).log())[0], rnn=nn.LSTM(4, 4))
    incident = fault(model, -torch.ones(3, 4), step=lambda x: model(x).mean().backward(), run=False)
    assert summary(incident) == ("forward", "log", "")


def test_an_output_that_the_outer_loss_leaves_out_is_not_blamed():
    model = Block(lambda self, x: torch.stack([x / 0, (self.fc(x) * 0).sqrt()]))
    incident = fault(
        model, torch.ones(3, 4), step=lambda x: model(x)[1].sum().backward(), run=False
    )
    assert summary(incident) == ("backward", "sqrt", "")


def test_a_fault_between_the_calls_of_parts_is_not_put_down_to_the_batch():
    model = nn.Sequential(Block(None).fc, nn.Linear(4, 4))
    incident = fault(
        model,
        -torch.ones(3, 4),
        step=lambda x: model[1](model[0](x).log()).sum().backward(),
        run=False,
    )
    assert (summary(incident), incident.verdict) == (("forward", None, None), "outside")


def test_an_overflow_in_the_statistics_of_instance_norm():
    model = Net(nn.InstanceNorm1d(3, affine=True, track_running_stats=True))
    incident = fault(model, torch.arange(12.0).view(1, 3, 4) * 1e25)
    assert summary(incident) == ("forward", "native_batch_norm", "block")
    assert ("buffer", "block.running_var") in incident.damage


def test_an_inf_that_passes_through_item_is_no_mask():
    def keep_a_scale(self, x):
        self.scale.fill_(x.amax().reciprocal().item())
        return self.fc(x)

    block = Block(keep_a_scale)
    block.register_buffer("scale", torch.ones(1))
    assert summary(fault(Net(block), torch.zeros(3, 4))) == ("forward", "reciprocal", "block")


def test_a_target_too_long_for_ctc_is_no_overflow():
    targets = torch.tensor([[1, 1, 1]])
    model = Net(Block(lambda self, x: F.ctc_loss(self.fc(x)[:, None], targets, [3], [3])))
    assert fault(model, torch.ones(3, 4)).kind == "outside the domain"


@pytest.mark.parametrize(("depth", "where"), [(8, "updating 0"), (16, r"in module \d")])
def test_a_diverged_run_is_told_to_lower_its_rate(depth, where, device):
    model = nn.Sequential(*(nn.Linear(4, 4, device="cpu") for _ in range(depth))).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 1e6)
    with watch(model, optimizer, out=None):
        model(torch.ones(2, 4)).sum().backward()
        optimizer.step()
        model(torch.ones(2, 4)).sum().backward()
        with pytest.raises(NonFiniteError, match=f"overflow in .*, {where}") as caught:
            optimizer.step()
    text = " ".join(str(caught.value).split())
    assert "to 1e+06, in " in text
    assert "too high a learning rate" in text
    assert "in fp32" not in text


def test_a_batch_without_targets_is_explained():
    model = Block(lambda self, x: F.cross_entropy(self.fc(x), torch.full((3,), -100)))
    text = " ".join(str(fault(model, torch.ones(3, 4))).split())
    assert "Every target of this batch is ignore_index" in text
    assert "int64 [3], values -100 to -100" in text
    assert "largest weight" not in text


@pytest.mark.parametrize("seed", range(3))
def test_an_overflow_is_not_blamed_on_a_later_one_among_its_huge_values(seed):
    torch.manual_seed(seed)
    model = nn.ModuleDict({"embed": nn.Embedding(300, 16), "out": nn.Linear(16, 300)})
    model.rnn = nn.RNN(16, 16, 2, nonlinearity="relu")
    optimizer = torch.optim.AdamW(model.parameters(), 20.0)

    def train():
        with watch(model, optimizer, out=None, tape=True):
            for ids in torch.randint(300, (5, 36, 20)):
                scores = model.out(model.rnn(model.embed(ids[:-1]))[0]).flatten(0, 1)
                nn.functional.nll_loss(scores.log_softmax(1), ids[1:].flatten()).backward()
                optimizer.step()
                optimizer.zero_grad()

    with pytest.raises(NonFiniteError) as caught:
        train()
    assert (caught.value.incident.module, caught.value.incident.rows) == ("rnn", None)


@pytest.mark.parametrize("holder", ["attribute", "list"])
def test_the_models_own_state_is_not_taken_for_a_faulty_device(holder):
    class Counting(nn.Linear):
        calls, seen = 0, []

        def forward(self, x):
            if holder == "list":
                self.seen.append(None)
            else:
                self.calls += 1
            factor = self.calls + len(self.seen) - 10
            return super().forward(x) * factor / factor

    model = Counting(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with pytest.warns(RuntimeWarning), watch(model, optimizer, out=None, on_fault="skip") as w:  # noqa: PT031
        for _ in range(12):
            model(torch.randn(32, 8)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    (incident,) = w.incidents
    assert (incident.op, w.alerts) == ("aten.div.Tensor" if holder == "attribute" else None, [])
    assert ("The step changes" in str(incident), "hardware" in str(incident)) == (True, False)
    assert model.calls + len(model.seen) == 12


def test_a_scaler_does_not_hide_a_culprit_in_the_loss():
    model, scaler = nn.Linear(8, 1), torch.amp.GradScaler(default_type(), 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def train():
        with watch(model, optimizer, scaler, out=None, tape=True):
            for _ in range(9):
                out = model(torch.randn(32, 8))
                scaler.scale(torch.where(out > 0, out.sqrt(), out).mean()).backward()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()

    with pytest.raises(NonFiniteError, match=r"aten\.sqrt\.default, outside the model"):
        train()
