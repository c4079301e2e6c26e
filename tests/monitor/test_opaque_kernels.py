"""Kernels that write where torch's dispatcher does not see them, as Triton's and graphs' do."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

from pystate import load_incident
from tests.monitor import test_tape
from tests.monitor.cases import Block, Net
from tests.monitor.test_blame import fault, line_of, summary

pytestmark = pytest.mark.usefixtures("default_device")


def launch(kernel, out, *inputs):
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.no_grad():
        out.data.copy_(kernel(*inputs))
    return out


def fused(forward, backward=lambda gradient, x: gradient):
    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return launch(forward, torch.empty_like(x), x)

        @staticmethod
        def backward(context, gradient):
            return launch(backward, torch.empty_like(gradient), gradient, *context.saved_tensors)

    return Fused.apply


@pytest.fixture(params=["clean", "dirty"])
def memory(request):
    """In deterministic mode `empty` is full of NaN, as a GPU's reused block may be."""
    torch.use_deterministic_algorithms(request.param == "dirty", warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


def with_a_negative():
    return torch.tensor([[1.0, 2, 3, 4], [1, -1, 1, 1], [4, 3, 2, 1]])


@pytest.mark.parametrize("is_in_a_function", [True, False])
def test_a_kernel_after_the_culprit_passes_its_origin_on(memory, is_in_a_function):
    double = fused(lambda x: x * 2)

    def forward(self, x):
        h = x.log()  # culprit
        if is_in_a_function:
            return double(self.fc(h))
        return self.fc(launch(torch.neg, torch.empty_like(h), h))

    incident = fault(Net(Block(forward)), with_a_negative())
    assert (*summary(incident), incident.rows) == ("forward", "log", "block", [1])
    assert incident.line == line_of(forward, "# culprit")


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_function_whose_kernel_makes_the_value_is_the_culprit(memory, phase):
    root = fused(torch.sqrt) if phase == "forward" else fused(torch.neg, lambda g, x: g * x.sqrt())

    def forward(self, x):
        return root(self.fc(x))  # culprit

    incident = fault(Net(Block(forward)), with_a_negative())
    assert (incident.phase, incident.op, incident.kind) == (phase, "Fused.apply", "unknown")
    assert (incident.module, incident.line) == ("block", line_of(forward, "# culprit"))
    assert "drop that data" not in str(incident)


def test_bad_data_that_passes_through_a_kernel_is_still_bad_data(memory):
    double = fused(lambda x: x * 2)
    incident = fault(Net(Block(lambda self, x: double(self.fc(x)))), with_a_negative().log())
    assert (incident.phase, incident.rows) == ("input", [1])


def test_memory_that_a_kernel_leaves_unwritten_is_named(request):
    torch.use_deterministic_algorithms(True, warn_only=True)
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))

    def forward(self, x):
        out = torch.empty_like(x)  # culprit
        launch(torch.neg, out[:2], x[:2])
        return self.fc(out)

    incident = fault(Net(Block(forward)), torch.ones(3, 4))
    assert (incident.kind, incident.line) == ("uninitialised memory", line_of(forward, "# culprit"))


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("is_inside", [False, True])
def test_a_graphed_module_inherits_or_is_the_culprit(is_inside):
    inner = Block(lambda self, x: self.fc(x).log() if is_inside else self.fc(x) * 2)
    inner = torch.cuda.make_graphed_callables(inner, (torch.ones(3, 4, requires_grad=True),))

    def forward(self, x):
        return self.inner(self.fc(x) if is_inside else self.fc(x).log())

    incident = fault(Net(Block(forward, inner=inner)), with_a_negative())
    expected = ("Graphed.apply", "block.inner") if is_inside else ("aten.log.default", "block")
    assert (incident.phase, incident.op, incident.module) == ("forward", *expected)


@pytest.mark.parametrize("length", [5, 32])
@pytest.mark.parametrize("is_masked", [False, True])
def test_an_overflow_in_fused_attention_is_called_one(length, is_masked):
    def forward(self, x):
        q = self.wide(x) * 1e25
        keep = torch.ones(length, length, dtype=torch.bool).tril() if is_masked else None
        return F.scaled_dot_product_attention(q, q, q, keep)

    incident = fault(Net(Block(forward, wide=nn.Linear(8, 8))), torch.randn(2, 2, length, 8))
    assert ("attention" in incident.op, incident.kind) == (True, "overflow")


@pytest.mark.parametrize("length", [5, 32])
def test_masked_attention_is_not_blamed_for_a_fault_behind_it(length):
    def forward(self, x):
        q, keep = self.wide(x), torch.ones(length, length, dtype=torch.bool).tril()
        return (F.scaled_dot_product_attention(q, q, q, keep) * 0).square().sqrt()

    incident = fault(Net(Block(forward, wide=nn.Linear(8, 8))), torch.randn(2, 2, length, 8))
    assert summary(incident) == ("backward", "sqrt", "block")


@torch.library.custom_op("pystate_tests::picky_exp", mutates_args=())
def picky_exp(x: torch.Tensor) -> torch.Tensor:
    assert x.dtype == torch.float32
    assert x.abs().max() == 100
    return x.exp()


@torch.library.custom_op("pystate_tests::aligned_exp", mutates_args=())
def aligned_exp(x: torch.Tensor) -> torch.Tensor:
    assert x.stride(0) % 8 == 0
    return x.exp()


@pytest.mark.parametrize(("op", "kind"), [(picky_exp, "unknown"), (aligned_exp, "overflow")])
def test_a_trial_keeps_the_strides_and_one_that_cannot_run_says_so(op, kind):
    model = Net(Block(lambda self, x: self.fc(op(F.pad(x, (0, 4))[:, :4]))))
    incident = fault(model, torch.full((3, 4), 100.0))
    assert (incident.op, incident.kind) == (f"{op._opoverload}", kind)


@pytest.mark.parametrize("allocate", [torch.empty_like, torch.zeros_like])
@pytest.mark.parametrize("is_culprit", [False, True])
def test_the_tape_replays_what_a_kernel_wrote_outside_the_model(
    memory, allocate, is_culprit, tmp_path
):
    def step(model, x):
        divisor = allocate(x)  # the allocation
        launch(torch.log if is_culprit else torch.exp, divisor, x - 1)
        scaled = model(x) / divisor
        (scaled * (x + is_culprit).log()).sum().backward()  # the logarithm

    incident = test_tape.fault(step, out=tmp_path)
    line = line_of(step, "# the allocation" if is_culprit else "# the logarithm")
    op = "a kernel outside torch" if is_culprit else "aten.log.default"
    for one in (incident, load_incident(incident.path).replay(test_tape.Policy())):
        assert (one.op, one.line, one.rows) == (op, line, [0])


def test_a_workspace_that_a_kernel_may_have_written_is_not_called_data_outright():
    workspace = torch.zeros(3, 4)
    model = Net(Block(lambda self, x: self.fc(launch(torch.log, workspace, x))))
    assert "suspect that kernel" in " ".join(str(fault(model, with_a_negative())).split())


def test_an_optimizers_kernel_is_not_taken_for_a_bad_weight():
    class Signed(torch.optim.Optimizer):
        def step(self):
            for weight in self.param_groups[0]["params"]:
                launch(lambda x, g: x - g / g.abs(), weight, weight, weight.grad)

    model = Net(nn.Linear(4, 4))
    incident = fault(model, torch.zeros(3, 4), optimizer=Signed(model.parameters(), {}))
    assert (incident.phase, incident.op) == ("optimizer", "a kernel outside torch")


def test_ctc_with_its_lengths_on_the_cpu():
    def forward(self, x):
        lengths = torch.tensor([[3], [3]], device="cpu")
        return F.ctc_loss(self.fc(x)[:, None], torch.ones(1, 3, dtype=torch.long), *lengths)

    assert "ctc_loss" in fault(Net(Block(forward)), torch.ones(3, 4)).op
