import gc
import sys
from contextlib import nullcontext
from functools import partial

import pytest
import torch

from pystate import build_info
from pystate.kernels import _backend, _scan
from pystate.kernels._extension import native

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="module", autouse=True)
def quick_heap_walks():
    """Each watch searches the heap for wrappers. What is imported so far need not be searched."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def fresh_backend(monkeypatch):
    """Forgets which devices have been checked, and the log that `scan` keeps."""
    monkeypatch.setattr(_backend, "_obstacles", {})
    monkeypatch.setattr(_backend, "_warned", set())
    vars(_scan._idle).clear()
    yield
    vars(_scan._idle).clear()


@pytest.fixture
def cpu_as_gpu(monkeypatch, fresh_backend):
    """Sends CPU tensors the way that a GPU's go: through the self-check, pages and a late read."""
    monkeypatch.setattr(_backend, "ScanLog", partial(_backend.ScanLog, pages_on_cpu=True))
    monkeypatch.setattr(native, "try_scan", lambda tensor: None)


def _use(request, route):
    if route in ("deferred", "fallback"):
        request.getfixturevalue("cpu_as_gpu")
    if route == "fallback":
        request.getfixturevalue("monkeypatch").setattr(_backend, "kernels_work", lambda _: False)
    if route in build_info().cpu_isas:
        request.addfinalizer(partial(native.select_isa, native.active_isa()))
        native.select_isa(route)
    return torch.device("cuda" if route == "cuda" else "cpu")


@pytest.fixture(params=["cpu", CUDA])
def device(request):
    return _use(request, request.param)


@pytest.fixture
def default_device(device):
    """Runs a test on each device, although it names none."""
    with device if device.type != "cpu" else nullcontext():
        yield device


@pytest.fixture(params=[*build_info().cpu_isas, CUDA])
def kernel_device(request):
    """A device for each build of the kernels that this machine can run."""
    return _use(request, request.param)


@pytest.fixture(params=["cpu", "deferred", "fallback", CUDA])
def log_device(request):
    """A device for each route through the scan log."""
    return _use(request, request.param)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def _groups():
    groups = {}
    yield groups
    for group in groups.values():
        group.close()


@pytest.fixture
def group(_groups, request):
    """`group(3)` is three ranks that all tests share. Leave their process group in order.

    In a test that is marked `two_gpus`, each rank has a GPU, which `PartialState()` finds.
    """
    from tests.ranks import Ranks, torchrun_variables  # gpu-check must work without cloudpickle

    def get(size, per_node=None):
        gpus = request.node.get_closest_marker("two_gpus") is not None
        key = size, per_node, gpus
        if key not in _groups or not _groups[key].alive:
            _groups[key] = Ranks(torchrun_variables(size, per_node), gpus)
        return _groups[key]

    return get


@pytest.fixture(params=["gloo", pytest.param("nccl", marks=pytest.mark.two_gpus)])
def two_ranks(group):
    """Two shared ranks, over gloo and over NCCL."""
    return group(2)


@pytest.fixture
def no_state(monkeypatch):
    """This process as if no state had been made in it, by pystate or by accelerate."""

    def reset():
        for module in filter(None, map(sys.modules.get, ("pystate.state", "accelerate.state"))):
            module.AcceleratorState._reset_state(reset_partial_state=True)
            module.GradientState._reset_state()

    reset()
    yield
    reset()
