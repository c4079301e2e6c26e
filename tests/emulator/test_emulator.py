"""The emulator behaves as a GPU does, and a mistake that a GPU would punish fails on it."""

import copy
import os
import signal
import threading

import pytest
import torch
from torch import nn

from pystate import build_info, scan
from tests.helpers import ROOT, run, run_python

pytestmark = pytest.mark.emulated


@pytest.fixture
def x():
    return torch.arange(6.0, device="cuda").view(2, 3)


def test_values_and_devices(x):
    assert (str(x.device), (x @ x.T).tolist()) == ("cuda:0", [[5, 14], [14, 50]])
    assert (x + torch.tensor(1.0)).sum() == 21
    assert x[torch.tensor([1])].sum() == 12
    assert (x.to(1) * 2).to(0).sum() == 30
    with torch.autocast("cuda"):
        assert ((x @ x.T).dtype, (x @ x.T).softmax(0).dtype) == (torch.float16, torch.float32)


def test_a_model_trains_as_on_the_cpu():
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0)
    model = nn.Sequential(nn.Conv1d(2, 3, 1), nn.BatchNorm1d(3), layer, nn.RMSNorm(4))
    model = nn.ModuleList([model, nn.LSTM(4, 4), nn.GRU(4, 4)])
    twin, batch = copy.deepcopy(model).cuda(), torch.randn(5, 2, 4)
    for each, device in ((model, "cpu"), (twin, "cuda")):
        each[2](each[1](each[0](batch.to(device)))[0])[0].sin().sum().backward()
        torch.optim.SGD(each.parameters(), 0.1).step()
    torch.testing.assert_close(twin.state_dict(), model.state_dict(), check_device=False)


def test_backward_runs_in_another_thread(x):
    threads = []
    x.requires_grad_().register_hook(lambda _: threads.append(threading.get_ident()))
    x.sin().sum().backward()
    assert len({*threads, threading.get_ident()}) == 2


def test_random_numbers_come_from_the_devices_generator():
    def mask():
        return nn.functional.dropout(torch.ones(99, device="cuda"))

    on_cpu, on_gpu = torch.get_rng_state(), torch.cuda.get_rng_state()
    first, second = mask(), mask()
    torch.cuda.set_rng_state(on_gpu)
    assert torch.equal(first, mask())
    assert not torch.equal(first, second)
    assert torch.equal(on_cpu, torch.get_rng_state())


def test_data_parallel_repeats_its_bits():
    def train():
        torch.manual_seed(0)
        layers = [layer for _ in range(20) for layer in (nn.Linear(64, 64), nn.Dropout())]
        model = nn.DataParallel(nn.Sequential(*layers).cuda())
        model(torch.randn(512, 64)).sum().backward()
        return torch.cat([weight.grad.flatten() for weight in model.parameters()])

    first = train()
    assert all(torch.equal(first, train()) for _ in range(5))


def test_a_graph_runs_only_when_it_is_replayed(x):
    graph, total = torch.cuda.CUDAGraph(), torch.zeros((), device="cuda")
    with torch.cuda.graph(graph):
        total += x.sum()
    assert total == 0
    x.mul_(2), graph.replay(), graph.replay()
    assert total == 60


@pytest.mark.parametrize(
    ("work", "expected"),
    [
        (lambda x: x + 1, {"syncs": 0, "ops": 1, "launches": 0}),
        (lambda x: x.sum().item(), {"syncs": 1, "bytes_to_host": 4}),
        (lambda x: x[x > 1], {"syncs": 1}),
        (lambda x: torch.ones(4).cuda(), {"bytes_to_device": 16}),
        (scan, {"syncs": 1, "ops": 0, "launches": 1}),
    ],
)
def test_the_counters(x, work, expected):
    import cudasim

    work(x)
    with cudasim.counting() as counts:
        work(x)
    assert counts.items() >= expected.items()


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x + torch.ones(3),
        lambda x: x @ torch.ones(3, 3),
        lambda x: x + x.to(1),
        lambda x: x @ x.T.to(1),
    ],
)
def test_mixed_devices_are_refused(x, mix):
    for _ in range(2):  # An operation's first call may differ, as it finds a library missing.
        with pytest.raises(RuntimeError, match="same device"):
            mix(x)


def test_a_download_arrives_only_with_a_wait(x):
    late = x.to("cpu", non_blocking=True)
    assert late.isnan().all()
    torch.cuda.synchronize()
    assert late.sum() == 15


SET_UP = """
import ctypes, torch, pystate
x, side = torch.full([4], 3.0, device="cuda"), torch.cuda.Stream()
assert pystate.scan(x).abs_max == 3
def side_copy(tensor, *args, **kwargs):
    with side: return tensor.cpu()
"""
RACE = -signal.SIGABRT, "RACE"
MISTAKES = {
    "the host reads device memory": ("ctypes.string_at(x.data_ptr(), 4)", -signal.SIGSEGV, ""),
    "pystate's wait is missing": (
        "torch.cuda.Stream.synchronize = lambda _: None; assert pystate.scan(x).abs_max == 3",
        1,
        "AssertionError",
    ),
    "torch reads on the wrong stream": ("with side: y = x * 2\ny + 1", *RACE),
    "a kernel reads on the wrong stream": ("with side: y = x * 2\npystate.scan(y)", *RACE),
    "a graph is launched on the wrong stream": (
        "with torch.cuda.graph(graph := torch.cuda.CUDAGraph()): y = x * 2\n"
        "with side: graph.replay()\ny + 1",
        *RACE,
    ),
    "pystate fetches on the wrong stream": (
        "torch.Tensor.to = side_copy; pystate.scan(x)",
        *RACE,
    ),
    "pinned memory changes during its upload": (
        "host = torch.ones(4).pin_memory(); host.cuda(non_blocking=True); host += 1; x.cpu()",
        *RACE,
    ),
    "the card is too small": ("torch.empty(1 << 28, device='cuda')", 1, "CUDA out of memory"),
    "a kernel has asserted": (
        "import cudasim; cudasim.device_assert(); x.cpu()",
        1,
        "device-side assert",
    ),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_planted_mistake_fails(name):
    mistake, status, symptom = MISTAKES[name]
    env = {"CUDASIM_TRAP": "1", "CUDASIM_MEMORY_MB": "512"}
    result = run_python(f"{SET_UP}print('set up', flush=True)\n{mistake}", env=env, check=False)
    assert (result.stdout, result.returncode) == ("set up\n", status)
    assert symptom in result.stderr


def test_the_extension_is_the_emulators_own():
    from pystate.kernels._extension import native

    assert native.__file__.startswith(str(ROOT / "build" / "cudasim"))
    assert build_info(check_devices=True).devices == {"cuda:0": "native", "cuda:1": "native"}


def test_an_install_without_nvcc_can_be_emulated():
    env = os.environ | {"WITHOUT_KERNELS": "1", "CUDASIM_DEVICES": "1"}
    command = ROOT / "tests/emulator/cudasim", ROOT, "pystate", "doctor"
    assert (
        "plain torch, because it was built without CUDA"
        in run(*command, env=env, check=False).stdout
    )
