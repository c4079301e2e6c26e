"""`pystate run` checks all that a script trains, and ends by saying what it has found."""

import sys
import textwrap

import pytest

from tests.command.test_run import PYSTATE_RUN, TRAINING, incidents_in, own_lines, run_script
from tests.helpers import run
from tests.ranks import torchrun

pytestmark = pytest.mark.slow

TWO_MODELS = """
    actor, critic = nn.Linear(4, 1), nn.Linear(4, 1)
    optimizers = {one: torch.optim.Adam(one.parameters()) for one in (actor, critic)}
    for step in range(6):
        for model, optimizer in optimizers.items():
            optimizer.zero_grad()
            loss = model(torch.ones(2, 4)).sum()
            if step == 4 and model is BAD:
                loss = loss + torch.zeros(()).log()  # This leaves the gradients finite.
            loss.backward()
            optimizer.step()
"""


@pytest.mark.parametrize("bad", ["actor", "critic"])
def test_each_of_two_models_has_its_loss_checked(tmp_path, bad):
    result = run_script(tmp_path, TWO_MODELS.replace("BAD", bad), check=False)
    (incident,) = incidents_in(tmp_path / "incidents")
    assert (result.returncode, incident.step, incident.op) == (1, 4, "aten.log.default")


def test_a_later_trial_has_its_loss_checked(tmp_path):
    code = """
        for constant in (1.0, 0.0):
            model = nn.Linear(4, 1)
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            train(model, optimizer, 1, 1)
            (model(torch.ones(4)).sum() + torch.tensor(constant).log()).backward()
            optimizer.step()
    """
    result = run_script(tmp_path, code, check=False)
    assert own_lines(result)[-1] == "pystate: 5 updates checked. 1 fault (outside the domain: 1)."


def test_a_weight_that_is_nan_at_the_end_fails_the_run(tmp_path):
    code = """
        model = nn.Linear(4, 1)
        train(model, torch.optim.SGD(model.parameters(), 0.1), 1, 1, 1)
        model.bias.data /= 0 * model.bias.data
        print("done")
    """
    result = run_script(tmp_path, code, check=False)
    assert (result.returncode, result.stdout) == (1, "done\n")
    assert "bias" in result.stderr
    assert own_lines(result)[-1].startswith("pystate: 3 updates checked. 1 fault")


def test_a_nan_in_an_average_beside_the_model_is_a_fault(tmp_path):
    code = """
        import copy
        model = nn.Linear(4, 1)
        average = copy.deepcopy(model).requires_grad_(False)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(20):
            train(model, optimizer, 1)
            average.weight.lerp_(model.weight.detach(), float("nan") if step == 5 else 0.1)
    """
    result = run_script(tmp_path, code, check=False)
    (incident,) = incidents_in(tmp_path / "incidents")
    assert (result.returncode, incident.step) == (1, 8)
    assert "weight" in str(incident.damage)


def test_a_model_that_is_copied_from_master_weights_is_scanned(tmp_path):
    code = """
        model = nn.Linear(4, 1).half()
        masters = [one.detach().float().requires_grad_() for one in model.parameters()]
        optimizer = torch.optim.SGD(masters, 0.1)
        for step in range(4):
            model(torch.ones(4).half()).sum().backward()
            for master, one in zip(masters, model.parameters()):
                master.grad, one.grad = one.grad.float(), None
            optimizer.step()
            masters[1].data += 1e6 * (step == 3)
            for master, one in zip(masters, model.parameters()):
                one.data.copy_(master)
    """
    result = run_script(tmp_path, code, check=False)
    assert (result.returncode, "bias" in result.stderr) == (1, True)


@pytest.mark.parametrize("earlier_updates", [0, 3])
def test_weights_that_are_updated_by_hand_are_watched(tmp_path, earlier_updates):
    code = f"""
        if {earlier_updates}:
            other = nn.Linear(4, 2)
            train(other, torch.optim.SGD(other.parameters(), 0.1), *[1] * {earlier_updates})
        model = nn.Linear(4, 1)
        for step in range(20):
            model.zero_grad()
            (model(torch.ones(4)).sum() / (15 - step)).backward()
            with torch.no_grad():
                for weight in model.parameters():
                    weight -= 0.01 * weight.grad
    """
    run_script(tmp_path, code, check=False)
    (incident,) = incidents_in(tmp_path / "incidents")
    assert (incident.step, incident.op) == (15, "aten.div.Tensor")


def test_an_update_that_cannot_be_watched_is_named_at_once(tmp_path):
    code = """
        weight = torch.ones(4, requires_grad=True)
        for step in range(20):
            weight.data -= 0.1 * torch.autograd.grad(weight.square().sum(), weight)[0]
        print("the loop has ended", file=sys.stderr)
    """
    said, ended, closing = run_script(tmp_path, code).stderr.splitlines()
    assert ("by hand" in said, ended) == (True, "the loop has ended")
    assert closing == "pystate: 0 updates checked. 1 blind spot (updates by hand: 1)."


def test_a_call_past_a_wrapper_is_watched(tmp_path):
    code = """
        model = nn.DataParallel(nn.Linear(4, 1))
        train(model.module, torch.optim.SGD(model.parameters(), 0.1), 1, 1, 0)
    """
    run_script(tmp_path, code, check=False)
    (incident,) = incidents_in(tmp_path / "incidents")
    assert (incident.step, incident.op) == (2, "aten.div.Tensor")


@pytest.mark.parametrize(
    ("flags", "found"),
    [((), "1 alert (spike: 1)"), (("--ignore", "spike"), "Nothing was found")],
)
def test_a_blanket_filter_hides_no_alert_but_ignore_does(tmp_path, flags, found):
    code = """
        import warnings
        warnings.filterwarnings("ignore")
        model = nn.Linear(4, 1)
        train(model, torch.optim.SGD(model.parameters(), 1e-6), *[1] * 30, 1e-3, 1)
    """
    result = run_script(tmp_path, code, *flags)
    assert ("Step 30, spike:" in result.stderr) == (not flags)
    assert result.stderr.splitlines()[-1] == f"pystate: 32 updates checked. {found}."


def test_trials_that_are_not_watched_are_freed_or_checked_at_the_end(tmp_path):
    code = """
        import gc, weakref
        kept, references = [], []
        for trial in range(24):
            model = nn.Linear(4, 1)
            divisor = torch.nan if trial == 20 else 1
            train(model, torch.optim.SGD(model.parameters(), 0.1), 1, divisor)
            kept += [model] * (trial in (0, 20))
            references.append(weakref.ref(model))
        gc.collect()
        print([trial for trial, reference in enumerate(references) if reference()])
    """
    result = run_script(tmp_path, code, check=False)
    assert (result.returncode, result.stdout) == (1, "[0, 20, 23]\n")
    assert "a Linear that was not watched held NaN in weight" in result.stderr


def on_two_ranks(folder, code):
    start = 'import torch.distributed as dist\ndist.init_process_group("gloo")\n'
    # gloo's threads abort a process that ends before them.
    start += "import atexit, time\natexit.register(time.sleep, 0.2)\n"
    (folder / "script.py").write_text(TRAINING + start + textwrap.dedent(code))
    launcher, env = torchrun(2).values()
    return run(sys.executable, *launcher, *PYSTATE_RUN[1:], "script.py", cwd=folder, env=env)


@pytest.mark.parametrize(
    ("bad", "said"),
    [("1.0, 0.0", "1 aten.log.default"), ("float('nan'), 1.0", "0 aten.mul.Tensor")],
)
def test_both_stages_of_a_pipeline_name_the_same_culprit(tmp_path, bad, said):
    code = """
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B
        rank, part = dist.get_rank(), nn.Linear(4, 4)
        optimizer = torch.optim.SGD(part.parameters(), 0.01)
        stage = PipelineStage(part, rank, 2, torch.device("cpu"))
        schedule = Schedule1F1B(stage, 2, loss_fn=lambda out, y: (out - y.log()).square().mean())
        try:
            for x, label in [(1.0, 1.0), (1.0, 1.0), (BAD)]:
                ones = torch.ones(4, 4)
                schedule.step(target=label * ones) if rank else schedule.step(x * ones)
                optimizer.step()
                optimizer.zero_grad()
        except Exception as error:
            open(f"said-{rank}", "w").write(f"{error.incident.rank} {error.incident.op}")
        dist.barrier()
    """
    on_two_ranks(tmp_path, code.replace("BAD", bad))
    assert [(tmp_path / f"said-{rank}").read_text() for rank in "01"] == [said] * 2


def test_ranks_that_bypass_ddp_are_watched_and_told_so(tmp_path):
    code = """
        model = nn.parallel.DistributedDataParallel(nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(12):
            train(model.module, optimizer, 1 + dist.get_rank())
            dist.barrier()
    """
    result = on_two_ranks(tmp_path, code)
    assert "Call the wrapper and not its .module" in result.stderr
    assert own_lines(result)[-1].startswith("pystate: 12 updates checked. 1 alert (replicas differ")


def test_ranks_follow_a_new_optimizer_together(tmp_path):
    code = """
        model = nn.parallel.DistributedDataParallel(nn.Linear(4, 1))
        train(model, torch.optim.SGD(model.parameters(), 0.1), 1, 1, 1)
        try:
            train(model, torch.optim.Adam(model.parameters()), 1, 1 - dist.get_rank())
        except Exception as error:
            said = f"{error.incident.rank} {error.incident.step}"
            open(f"said-{dist.get_rank()}", "w").write(said)
        dist.barrier()
    """
    on_two_ranks(tmp_path, code)
    assert [(tmp_path / f"said-{rank}").read_text() for rank in "01"] == ["1 4"] * 2


def test_the_closing_line_counts_another_ranks_validation(tmp_path):
    code = """
        model = nn.parallel.DistributedDataParallel(nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        train(model, optimizer, 1, 1, 1)
        with torch.no_grad():
            model.module.eval()(torch.ones(4)).sum() / (1 - dist.get_rank())
        train(model.train(), optimizer, 1, 1)
    """
    result = on_two_ranks(tmp_path, code)
    assert own_lines(result)[1:] == ["pystate: 5 updates checked. 1 alert (validation: 1)."]


def test_a_rank_keeps_its_number_after_the_group_is_destroyed(tmp_path):
    code = """
        model = nn.parallel.DistributedDataParallel(nn.Linear(4, 1))
        train(model, torch.optim.SGD(model.parameters(), 0.1), 1, 1, 1)
        with torch.no_grad():
            model.module.eval()(torch.ones(4)).sum() / (1 - dist.get_rank())
        dist.barrier()
        dist.destroy_process_group()
    """
    assert "validation pass on rank 1" in " ".join(on_two_ranks(tmp_path, code).stderr.split())


@pytest.mark.parametrize("value", ["0.0", "nan"])
def test_a_model_that_is_freed_with_a_nan_fails_the_run(tmp_path, value):
    code = f"""
        import gc
        def trial():
            model = nn.Linear(4, 1)
            train(model, torch.optim.SGD(model.parameters(), 0.1), 1, 1, 1)
            model.bias.data.fill_(float("{value}"))
        trial()
        gc.collect()
    """
    result = run_script(tmp_path, code, check=False)
    is_said = "After step 3, a Linear held NaN in bias" in result.stderr
    assert (result.returncode, is_said) == ((1, True) if value == "nan" else (0, False))


def test_unwatched_updates_that_end_in_nan_fail_the_run(tmp_path):
    code = """
        model = nn.Linear(4, 1, bias=False)
        for step in range(20):
            loss = model(torch.zeros(4) / (15 - step) + 1).square().sum()
            model.weight.data -= 0.01 * torch.autograd.grad(loss, model.weight)[0]
    """
    result = run_script(tmp_path, code, check=False)
    assert (result.returncode, "held NaN in weight" in result.stderr) == (1, True)


def test_bare_tensors_that_are_updated_by_hand_are_named_at_once(tmp_path):
    code = """
        weight = torch.ones(4, requires_grad=True)
        for step in range(20):
            weight.square().sum().backward()
            weight.data -= 0.01 * weight.grad
        print("the loop has ended", file=sys.stderr)
    """
    said, ended, _ = run_script(tmp_path, code).stderr.splitlines()
    assert ("calls no module" in said, ended) == (True, "the loop has ended")


def test_the_closing_line_does_not_call_an_unchecked_run_healthy(tmp_path):
    code = """
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        model(torch.ones(4)).sum().backward()
    """
    assert own_lines(run_script(tmp_path, code, "--max-alerts", "0"))[-1] == (
        "pystate: 0 updates checked. No watched optimizer has stepped. Alerts were turned off."
    )


def test_a_resumed_trainer_gives_its_step(tmp_path):
    pytest.importorskip("transformers")
    code = """
        from transformers import Trainer, TrainingArguments
        class Model(nn.Linear):
            def forward(self, x):
                return {"loss": super().forward(x).sum() / (5 - trainer.state.global_step)}
        options = {"optim": "sgd", "save_steps": 4, "use_cpu": True, "disable_tqdm": True}
        for steps, resume in ((4, False), (6, True)):
            arguments = TrainingArguments("out", max_steps=steps, **options)
            trainer = Trainer(Model(4, 1), arguments, None, [{"x": torch.ones(4)}] * 8)
            trainer.train(resume)
    """
    run_script(tmp_path, code, check=False)
    assert [incident.step for incident in incidents_in(tmp_path / "incidents")] == [5]
