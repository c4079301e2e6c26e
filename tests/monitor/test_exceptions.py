"""Something else raises first, and watch says which non-finite value is behind it."""

import math
import sys
from contextlib import nullcontext, suppress

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Normal
from torch.nn.parallel import DistributedDataParallel

from pystate import PartialState, load_incident, watch
from tests.helpers import default_type, run_python
from tests.monitor.cases import BY_NAME, INF, Block, Net, backward, with_zero_row
from tests.monitor.test_blame import line_of

pytestmark = pytest.mark.usefixtures("default_device")

TAPE = pytest.mark.parametrize("tape", [False, True])


def good():
    return torch.ones(3, 4)


class Actor(nn.Module):
    def __init__(self, then=lambda mean: mean):
        super().__init__()
        self.fc, self.then, self.calls = nn.Linear(4, 4, bias=False), then, 0

    def forward(self, x):
        self.calls += 1
        h = self.fc(x)
        return self.then(h / h.norm(dim=1, keepdim=True))  # culprit


def validate(mean):
    return Normal(mean, 1, validate_args=True).log_prob(torch.zeros(4)).sum()


def classify(mean):
    return F.binary_cross_entropy(mean.sigmoid(), torch.ones(3, 4))


def draw(mean):
    return mean.gather(1, torch.multinomial(mean.detach().softmax(1), 1)).sum()


def match(mean):
    with torch.no_grad():
        costs = mean @ mean.T
    if np.isnan(costs.cpu().numpy()).any():
        raise ValueError("matrix contains invalid numeric entries")
    return mean.sum()


def guard(mean):
    loss = mean.sum()
    assert math.isfinite(loss.item())
    return loss


def guard_in_a_helper(mean):
    def check(number):
        if not math.isfinite(number):
            raise RuntimeError("training has diverged")

    loss = mean.sum()
    check(loss.item())
    return loss


def reword(mean):
    try:
        return validate(mean)
    except ValueError as error:
        raise RuntimeError("training failed") from error


RAISERS = pytest.mark.parametrize(
    "raiser", [validate, classify, draw, match, guard, guard_in_a_helper, reword]
)
ERRORS = ValueError, RuntimeError, AssertionError


def watched(model, **options):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    return watch(model, optimizer, **{"out": None} | options), optimizer


def assert_blamed(watching, error=None):
    (incident,) = watching.incidents
    assert (incident.op, incident.line) == ("aten.div.Tensor", line_of(Actor, "# culprit"))
    assert incident.rows == [1]
    if error is not None and sys.version_info >= (3, 11):
        assert error.__notes__ == [f"\npystate: {incident}"]
    return incident


@TAPE
@RAISERS
@pytest.mark.parametrize("where", ["the model", "run", "with"])
def test_it_is_blamed_once_and_the_exception_goes_on(raiser, where, tape, capsys, tmp_path):
    model = Actor(raiser) if where == "the model" else Actor()
    watching, optimizer = watched(model, tape=tape, out=tmp_path)

    def step(x):
        (model(x) if where == "the model" else raiser(model(x))).backward()

    def train():
        with watching:
            for x in (good(), with_zero_row()):
                watching.run(step, x) if where == "run" else step(x)
                optimizer.step()

    with pytest.raises(ERRORS) as caught:
        train()
    assert type(caught.value) in ERRORS
    incident = assert_blamed(watching, caught.value)
    assert capsys.readouterr().err.count("Step 1: 0/0 in aten.div.Tensor, in the model.") == 1
    model = Actor(model.then)
    again = load_incident(incident.path).replay(model, step if where == "run" else None)
    assert (again.op, again.line) == (incident.op, incident.line)


def test_the_exception_is_the_same_object():
    errors = []

    def refuse(_):
        errors.append(ValueError("the mean is NaN"))
        raise errors[-1]

    model = Actor(refuse)
    with watched(model)[0] as watching, pytest.raises(ValueError, match="NaN") as caught:
        model(with_zero_row())
    assert caught.value is errors[0]
    assert_blamed(watching)


@TAPE
@pytest.mark.parametrize("is_inside", [True, False])
@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
@pytest.mark.parametrize("training", [True, False])
def test_a_rollout(training, mode, is_inside, tape):
    model = (Actor(validate) if is_inside else Actor()).train(training)
    watching = watched(model, tape=tape)[0]

    def roll_out():
        with watching, mode():
            for x in [good()] * 50 + [with_zero_row()]:
                model(x.clone()) if is_inside else validate(model(x.clone()))

    with pytest.raises(ValueError, match="Expected parameter loc") as caught:
        roll_out()
    assert_blamed(watching, caught.value)


def test_clipping_that_refuses_a_fault_in_backward():
    case = BY_NAME["distance_of_equal_rows"]
    model = case.build()
    watching = watched(model)[0]
    model(case.batch).backward()
    with pytest.raises(RuntimeError, match="cannot be clipped"), watching:
        nn.utils.clip_grad_norm_(model.parameters(), 1, error_if_nonfinite=True)
    assert [(one.phase, one.line) for one in watching.incidents] == [("backward", case.line)]


@TAPE
def test_a_nan_from_a_loss_outside_the_model_is_named_only_with_the_tape(tape):
    model = Actor()
    watching = watched(model, tape=tape)[0]
    with pytest.raises(ValueError, match="Expected parameter"), watching:
        validate((model(good()) - 9).sqrt())
    (incident,) = watching.incidents
    assert (incident.verdict, incident.op) == (
        ("found", "aten.sqrt.default") if tape else ("outside", None)
    )


def kinds_in(watching):
    return [incident.kind for incident in watching.incidents]


def fail_with(error):
    def fail(_):
        raise error

    return fail


@TAPE
@pytest.mark.parametrize(
    ("error", "batch"),
    [
        (KeyError("labels"), good),
        (RuntimeError("shapes cannot be multiplied"), good),
        (SystemExit(0), good),
        (KeyboardInterrupt(), with_zero_row),
    ],
)
def test_unrelated_exceptions_get_no_replay_and_no_noise(error, batch, tape, capsys):
    model = Actor(fail_with(error))
    watching = watched(model, tape=tape)[0]
    with pytest.raises(type(error)), watching:
        model(batch())
    assert (model.calls, watching.incidents, capsys.readouterr().err) == (1, [], "")
    assert not hasattr(error, "__notes__")


@TAPE
@pytest.mark.parametrize(
    "text", ["CUDA out of memory", "DefaultCPUAllocator: can't allocate memory"]
)
def test_running_out_of_memory_gets_no_replay_even_beside_a_nan(text, tape):
    model = Actor(fail_with(RuntimeError(text)))
    watching = watched(model, tape=tape)[0]
    with pytest.raises(RuntimeError), watching:
        model(with_zero_row())
    assert (model.calls, [one.kind for one in watching.incidents]) == (1, ["out of memory"])


@TAPE
def test_masks_and_missing_data_do_not_explain_an_exception(tape, capsys):
    def forward(self, x):
        scores = self.fc(x.nan_to_num()).masked_fill(x.isnan(), -INF)
        return Normal(scores.softmax(1), -1.0, validate_args=True)

    model = Block(forward)
    watching = watched(model, tape=tape)[0]
    with pytest.raises(ValueError, match="invalid values"), watching:
        model(torch.tensor([[1, 2, 3, math.nan]]))
    assert (watching.faults, kinds_in(watching), capsys.readouterr().err) == (0, ["crash"], "")


@TAPE
def test_a_slip_beside_a_harmless_nan_is_not_explained(tape, capsys):
    def forward(self, x):
        errors = self.fc(good()) - x  # A NaN marks a missing target.
        return errors.view(7, 7)

    model = Block(forward)
    watching = watched(model, tape=tape)[0]
    with pytest.raises(RuntimeError, match="invalid for input"), watching:
        model(torch.tensor([[1, 2, 3, math.nan]]))
    assert (watching.faults, kinds_in(watching), capsys.readouterr().err) == (0, ["shape"], "")


def test_a_guard_on_an_infinite_loss():
    model = Actor()
    watching = watched(model, tape=True)[0]

    def step():
        loss = model(good()).abs().sum() / 0
        assert loss.isfinite()

    with pytest.raises(AssertionError), watching:
        step()
    assert [one.kind for one in watching.incidents] == ["division by zero"]


def test_a_large_observation_that_is_gone_is_said_to_be():
    model = Actor().eval()
    watching = watched(model)[0]
    with pytest.raises(ValueError, match="Expected"), watching, torch.no_grad():
        validate(model(torch.zeros(1 << 18, 4)))
    assert "arguments are gone" in str(watching.incidents[0])


def test_clipping_that_refuses_scaled_gradients_is_told_of_the_scale():
    model, scaler = nn.Linear(4, 4), torch.amp.GradScaler(default_type(), 2.0**30)
    watching = watch(model, torch.optim.SGD(model.parameters(), 0), scaler, out=None, tape=True)
    with torch.autocast(default_type(), torch.float16):
        scaler.scale(model(good()).float().sum()).backward()
    with pytest.raises(RuntimeError, match="cannot be clipped"), watching:
        nn.utils.clip_grad_norm_(model.parameters(), 1, error_if_nonfinite=True)
    assert "scaled by 1.07374e+09" in str(watching.incidents[0])


def test_gradients_that_a_scaler_would_skip_do_not_explain_one():
    model, scaler = nn.Linear(4, 4), torch.amp.GradScaler(default_type(), 2.0**30)
    watching = watch(model, torch.optim.SGD(model.parameters(), 0), scaler, out=None)
    with torch.autocast(default_type(), torch.float16):
        scaler.scale(model(good()).float().sum()).backward()
    assert not model.weight.grad.isfinite().all()
    with pytest.raises(ZeroDivisionError), watching:
        _ = 1 / 0
    assert not watching.incidents


@TAPE
def test_a_loop_that_catches_it_trains_on_as_without_watch(tape):
    def train(is_watched):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Dropout(0.1), Actor(validate))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        with watch(model, optimizer, out=None, tape=tape) if is_watched else nullcontext() as w:
            for x in (good(), with_zero_row(), good(), with_zero_row(), good()):
                with suppress(ValueError):
                    model(x).backward()
                optimizer.step()
        return model[1].fc.weight.tolist(), w and w.faults

    assert train(True) == (train(False)[0], 2)


def test_skip_restores_the_buffers_before_the_exception_goes_on():
    model = Block(lambda self, x: validate(self.norm(x / 0)), norm=nn.BatchNorm1d(4))
    with watched(model, on_fault="skip")[0], pytest.raises(ValueError, match="Expected"):
        model(good())
    assert model.norm.running_mean.tolist() == [0] * 4


def test_inference_and_a_compiled_model():
    model = Actor(validate)
    with watch(model, out=None) as watching, pytest.raises(ValueError, match="Expected"):
        model(with_zero_row())
    assert_blamed(watching)
    model = Actor()
    compiled = torch.compile(model, backend="eager")
    watching = watched(compiled)[0]
    with pytest.raises(ValueError, match="Expected"), watching:
        validate(compiled(with_zero_row()))
    assert_blamed(watching)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "status", "last_line"),
    [
        ("validate(mean)", 1, "saved in"),
        ("sys.excepthook = sys.__excepthook__; validate(mean)", 1, "saved in"),
        ("loss = mean.sum(); sys.exit('my guard')", 1, "my guard"),
        ("loss = mean.sum(); exit('my guard')", 1, "my guard"),
        ("mean.sum().backward(); raise SystemExit(3)", 3, "saved in"),
    ],
)
@pytest.mark.cpu_only
def test_with_the_one_line_an_uncaught_exception_or_an_exit(ending, status, last_line, tmp_path):
    code = f"""
        import sys
        from tests.monitor.test_exceptions import *
        model = Actor()
        watched(model, out={str(tmp_path)!r})
        mean = model(with_zero_row())
        {ending}
    """
    result = run_python(code, check=False)
    assert (result.returncode, result.stdout) == (status, "")
    assert result.stderr.count("# culprit") == len(list(tmp_path.iterdir())) == 1
    assert last_line in result.stderr.splitlines()[-1]


@pytest.mark.parametrize("has_collective", [False, True])
@pytest.mark.cpu_only
def test_one_rank_raises_and_waits_for_no_other(group, has_collective, tmp_path):
    def on_a_rank():
        rank, total = PartialState().process_index, torch.zeros(1)

        def reduce(mean):
            torch.distributed.all_reduce(total)
            return mean

        model = DistributedDataParallel(Actor(reduce) if has_collective else Actor())
        watching = watched(model, out=tmp_path)[0]
        with suppress(ValueError), watching:
            validate(model(with_zero_row() if rank else good()))
            watching._detach()
        # The next collective shows that the replay has run none.
        ranks = torch.tensor([rank + 1.0, 0])
        torch.distributed.all_reduce(ranks)
        return ranks[0].item(), [(x.rank, x.module, x.verdict) for x in watching.incidents]

    found = (1, None, "failed") if has_collective else (1, "", "found")
    (first, second) = group(2).run(on_a_rank)
    assert (first, second[0], second[1][0][::2]) == ((3, []), 3, found[::2])


@pytest.mark.cpu_only
def test_a_rank_that_only_received_the_nan_does_not_suspect_the_hardware(group):
    def on_a_rank():
        rank = PartialState().process_index
        model = DistributedDataParallel(Net(Actor()))
        watching = watched(model)[0]
        with suppress(RuntimeError), watching:
            backward(model)(with_zero_row() if rank else good())
            nn.utils.clip_grad_norm_(model.parameters(), 1, error_if_nonfinite=True)
        return " ".join(str(watching.incidents[0]).split())

    received, made = group(2).run(on_a_rank)
    assert "may have come from another rank" in received
    assert "hardware" not in received
    assert "in forward" not in received
    assert made.startswith("Step 0, rank 1: 0/0 in aten.div.Tensor, in block.")
