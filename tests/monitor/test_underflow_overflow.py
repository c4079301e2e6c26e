import copy
import gc
import pickle
import re
import weakref
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from math import inf, nan
from pathlib import Path

import pytest
import torch
from torch import nn

from pystate import DebugUnderflowOverflow
from pystate.kernels._log import ScanLog
from pystate.monitor._underflow import underflow_overflow
from tests.helpers import cuda_synchronisations


def aborts():
    return pytest.raises(ValueError, match="inf/nan detected")


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


def mlp(device="cpu"):
    body = nn.Sequential(nn.Linear(4, 4), nn.ReLU())
    return nn.Sequential(OrderedDict(body=body, head=nn.Linear(4, 4))).to(device)


def filled(value, device="cpu"):
    return torch.full((2, 4), value, device=device)


@pytest.fixture
def reads(monkeypatch):
    calls, read = [], ScanLog.read

    def counted(log, **options):
        calls.append(None)
        return read(log, **options)

    monkeypatch.setattr(ScanLog, "read", counted)
    return calls


def test_it_works_unreferenced_and_sees_weights_written_through_data(log_device, capsys):
    model = mlp(log_device)
    DebugUnderflowOverflow(model)
    gc.collect()
    model(filled(1.0, log_device))
    model.head.weight.data[0, 0] = nan
    with aborts():
        model(filled(1.0, log_device))
    assert "     nan      nan weight" in capsys.readouterr().out


def test_on_the_cpu_it_stops_in_the_module_at_fault():
    reached = []
    model = nn.Sequential(Apply(torch.log), Apply(reached.append))
    DebugUnderflowOverflow(model)
    with aborts():
        model(filled(-1.0))
    assert reached == []


def test_a_fault_in_the_roots_own_frame_is_reported_under_its_own_batch(log_device, capsys):
    model = Apply(torch.log)
    DebugUnderflowOverflow(model)
    with aborts():
        model(filled(-1.0, log_device))
    assert "during batch_number=0" in capsys.readouterr().out


def test_after_a_caught_abort_it_goes_on_with_bounded_history(log_device):
    model = mlp(log_device)
    debugger = DebugUnderflowOverflow(model, max_frames_to_save=4, trace_batch_nums=[0])
    model(filled(1.0, log_device))
    with aborts():
        model(filled(nan, log_device))
    for _ in range(5):
        model(filled(1.0, log_device))
    assert debugger.detected_overflow
    assert len(debugger.frames) == 4


HIDING_PLACES = {
    "kwargs['mask']": lambda t: ((), {"mask": t}, None),
    "kwargs['past'][0][1]": lambda t: ((), {"past": [(None, t)]}, None),
    "input[0]['x']": lambda t: (({"x": t},), {}, None),
    "output[1]": lambda t: ((), {}, [0, t]),
    "output['a']['b']": lambda t: ((), {}, {"a": {"b": t}}),
    "output[0][0][0]": lambda t: ((), {}, (((t,),),)),
}


@pytest.mark.parametrize("place", HIDING_PLACES)
@pytest.mark.parametrize(
    ("value", "word"), [(nan, "nans"), (inf, "infs"), (-inf, None), (1.0, None)]
)
def test_inside_containers_nan_and_plus_inf_count(log_device, capsys, place, value, word):
    args, kwargs, output = HIDING_PLACES[place](filled(value, log_device))
    model = Apply(lambda *args, **kwargs: output)
    debugger = DebugUnderflowOverflow(model)
    if word is None:
        model(*args, **kwargs)
        assert place not in debugger.frames[0]
        return
    with aborts():
        model(*args, **kwargs)
    printed = capsys.readouterr().out
    assert f"{place} has {word}" in printed
    assert f"{value:8} {value:8} {place}" in printed


def test_a_nan_in_a_model_output_is_found(capsys):
    outputs = pytest.importorskip("transformers.modeling_outputs")
    model = Apply(lambda x: outputs.CausalLMOutput(loss=x.sum() / 0 * 0, logits=x))
    DebugUnderflowOverflow(model)
    with aborts():
        model(filled(1.0))
    assert "output['loss'] has nans" in capsys.readouterr().out


def test_a_container_that_holds_itself_is_walked_once():
    loop = [filled(nan)]
    loop.append(loop)
    model = Apply(lambda **kwargs: 0)
    DebugUnderflowOverflow(model)
    with aborts():
        model(loop=loop)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("training", [True, pytest.param(False, marks=pytest.mark.real_gpu)])
def test_a_causal_transformer_encoder_is_healthy(log_device, training):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = nn.TransformerEncoder(layer, 2).to(log_device).train(training)
    debugger = DebugUnderflowOverflow(model)
    x = torch.randn(2, 5, 8, device=log_device)
    padding = torch.arange(5, device=log_device) >= torch.tensor([[3], [5]], device=log_device)
    with torch.set_grad_enabled(training):
        model(x, mask=nn.Transformer.generate_square_subsequent_mask(5, log_device), is_causal=True)
        model(x, src_key_padding_mask=padding)  # in eval, this makes nested tensors
    assert (debugger.batch_number, debugger.detected_overflow) == (2, False)


def test_bool_empty_and_unreadable_tensors_get_a_line(log_device):
    model = Apply(lambda *args: args[0])
    debugger = DebugUnderflowOverflow(model)
    mask = torch.tensor([True, False], device=log_device)
    model(mask, torch.empty(0, device=log_device), torch.empty(3, device="meta"))
    assert debugger.frames[0].splitlines()[-4:-1] == [
        "0.00e+00 1.00e+00 input[0]",
        "     inf 0.00e+00 input[1]",
        "       unreadable input[2]",
    ]


@pytest.mark.parametrize("ignore", [["mask", "soft*"], ["Apply", "Softmax"], re.compile("ma[sx]")])
def test_ignored_modules_may_hold_minus_inf(log_device, ignore):
    mask = Apply(lambda x: x.masked_fill(x == 0, -inf))
    model = nn.Sequential(OrderedDict(mask=mask, softmax=nn.Softmax(-1), out=nn.Identity()))
    x = torch.tensor([0.0, 1.0], device=log_device)
    with DebugUnderflowOverflow(model), aborts():
        model(x)
    with DebugUnderflowOverflow(model, ignore=ignore):
        model(x)
        with aborts():
            model(x * 0)


def test_a_pattern_that_matches_nothing_is_pointed_out():
    with pytest.warns(UserWarning, match="ignore='haed' matches no module"):
        DebugUnderflowOverflow(mlp(), ignore=["haed"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": print}, "not a torch.nn.Module"),
        ({"max_frames_to_save": -1}, "use 0 or more"),
        ({"trace_batch_nums": 3}, r"use a list such as \[1, 3\]"),
        ({"ignore": [nn.ReLU()]}, "ignore holds a ReLU"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        DebugUnderflowOverflow(**{"model": mlp(), **options})


@pytest.mark.parametrize("make", [lambda model: nn.Linear(4, 4), lambda m: copy.deepcopy(m.head)])
def test_a_module_added_later_is_watched_under_its_own_name(make):
    model = mlp()
    debugger = DebugUnderflowOverflow(model)
    model(filled(1.0))
    model.body.insert(0, make(model))
    debugger.reset_saved_frames()
    model(filled(1.0))
    titles = [re.search(r"^ {18}(\S*) \w+$", frame, re.M)[1] for frame in debugger.frames]
    assert titles == ["body.0", "body.1", "body.2", "body", "head", ""]


def test_replicas_report_from_their_own_threads(log_device):
    def replicate(module):
        replica = module._replicate_for_data_parallel()
        replica._parameters = module._parameters
        replica._modules = {name: replicate(child) for name, child in module._modules.items()}
        return replica

    model = mlp(log_device)
    debugger = DebugUnderflowOverflow(model)
    with ThreadPoolExecutor(3) as pool:
        values = [1.0] * 20 + [nan]
        runs = [pool.submit(replicate(model), filled(value, log_device)) for value in values]
    assert [type(run.exception()) for run in runs] == [type(None)] * 20 + [ValueError]
    assert debugger.batch_number == 20


def test_a_deep_copy_is_watched_until_close_and_a_pickled_one_is_not():
    model = mlp()
    with DebugUnderflowOverflow(model) as debugger:
        twin = copy.deepcopy(model)
        twin(filled(1.0))
        assert debugger.batch_number == 0
        with aborts():
            twin(filled(nan))
        assert pickle.loads(pickle.dumps(model))(filled(nan)).isnan().all()
    assert twin(filled(nan)).isnan().all()


def test_a_model_that_an_earlier_release_pickled_with_its_hooks_still_runs():
    """Under DebugUnderflowOverflow, watch and record. The pickle names their classes' modules."""
    model = torch.load(Path(__file__).parent / "data/model-with-hooks.pt", weights_only=False)
    assert model(torch.tensor([1.0, inf])).tolist() == [inf, inf]


@pytest.mark.parametrize("kept", [0, 1, 3, 9])
def test_a_short_history_is_the_end_of_a_whole_one(log_device, kept):
    def frames_and_calls(most):
        model = nn.Sequential(shared := mlp(log_device), nn.Sequential(shared))
        debugger = DebugUnderflowOverflow(model, most)
        for module in (model, shared, model):
            module(filled(1.0, log_device))
            yield debugger.frames[::-1][:kept], debugger.total_calls, debugger.batch_number

    runs = [torch.manual_seed(0) and list(frames_and_calls(most)) for most in (kept, None)]
    assert runs[0] == runs[1]


def test_a_watched_model_can_be_exported():
    model = mlp()
    DebugUnderflowOverflow(model)
    exported = torch.export.export(model, (filled(1.0),), strict=False)
    assert torch.equal(exported.module()(filled(2.0)), model(filled(2.0)))


def test_close_leaves_no_hook():
    model = mlp()
    debugger = DebugUnderflowOverflow(model)
    debugger.close()
    debugger.close()
    for module in model.modules():
        assert not any(value for name, value in vars(module).items() if "_hooks" in name)


def test_it_holds_no_tensor(log_device):
    model = mlp(log_device)
    DebugUnderflowOverflow(model)
    x = filled(1.0, log_device)
    references = [weakref.ref(x), weakref.ref(model(x))]
    del x
    assert [reference() for reference in references] == [None, None]


def test_the_log_is_read_once_per_outermost_call(log_device, reads):
    model, x = mlp(log_device), filled(1.0, log_device)
    DebugUnderflowOverflow(model)
    model(x)
    reads.clear()
    model(x)
    assert len(reads) == 1
    model.body(x)
    assert len(reads) == 2
    with aborts():
        model.body(x * nan)


def test_a_full_log_is_read_on_the_way(log_device, monkeypatch):
    monkeypatch.setattr(underflow_overflow, "MOST_UNREAD_CALLS", 3)
    reached = []
    model = nn.Sequential(*[nn.Identity() for _ in range(3)], Apply(reached.append))
    DebugUnderflowOverflow(model)
    with aborts():
        model(filled(nan, log_device))
    assert reached == []


def test_a_forward_that_raises_still_reports_what_led_to_it(cpu_as_gpu, capsys):
    model = nn.Sequential(Apply(torch.log), Apply(lambda p: torch.multinomial(p, 1)))
    debugger = DebugUnderflowOverflow(model)
    with pytest.raises(RuntimeError, match="probability tensor"):
        model(filled(-1.0))
    assert capsys.readouterr().out.rstrip().endswith("     nan      nan output")
    model(filled(2.0))
    assert debugger.batch_number == 1


def test_an_interrupted_forward_does_not_blind_the_next(log_device):
    def interrupt(x):
        if x.sum() == 0:
            raise KeyboardInterrupt
        return x

    model = nn.Sequential(nn.Sequential(Apply(interrupt)))
    DebugUnderflowOverflow(model)
    with pytest.raises(KeyboardInterrupt):
        model[0](filled(0.0, log_device))
    with aborts():
        model(filled(nan, log_device))


def test_a_compiled_model_is_watched():
    model = mlp()
    debugger = DebugUnderflowOverflow(model)
    compiled = torch.compile(model, backend="eager")
    compiled(filled(1.0))
    assert (debugger.batch_number, debugger.total_calls) == (1, 5)
    with aborts():
        compiled(filled(nan))


def test_it_changes_neither_results_nor_gradients(device):
    model = mlp(device)
    twin, x = copy.deepcopy(model), torch.randn(3, 4, device=device)
    DebugUnderflowOverflow(model)
    for each in (model, twin):
        each(x).sum().backward()
    assert torch.equal(model.body[0].weight.grad, twin.body[0].weight.grad)
    assert torch.equal(torch.vmap(model)(x), torch.vmap(twin)(x))


@pytest.mark.gpu
def test_a_forward_on_the_gpu_synchronises_once():
    model, x = mlp("cuda"), filled(1.0, "cuda")
    DebugUnderflowOverflow(model)
    model(x)
    with cuda_synchronisations() as waits:
        model(x)
    assert len(waits) == 1


@pytest.mark.gpu
def test_a_model_spread_over_devices_reports_its_first_bad_frame(capsys):
    last = torch.cuda.device_count() - 1
    model = nn.Sequential(
        mlp(0), Apply(lambda x: x.to(last) / 0), mlp(last), Apply(torch.Tensor.cpu), mlp()
    )
    DebugUnderflowOverflow(model, max_frames_to_save=1)
    with aborts():
        model(filled(1.0, 0))
    assert " 1 Apply\n" in capsys.readouterr().out
