import warnings
import weakref
from collections import UserDict, namedtuple

import pytest
import torch

from pystate import build_info, scan, scan_many
from pystate.kernels import _backend, _log
from pystate.kernels._backend import new_log
from pystate.kernels._extension import native
from tests.helpers import cuda_synchronisations


def test_a_log_records_values_as_they_were_and_keeps_no_tensor(log_device):
    log, tensor = new_log(), torch.ones(5, device=log_device)
    log.append([tensor, "a note"])
    log.append([tensor.mul_(3)])
    reference = weakref.ref(tensor)
    del tensor
    assert reference() is None
    first, note, second = log.read()
    assert (first.abs_max, note, second.abs_max) == (1, "a note", 3)
    assert log.read() == []


def test_results_keep_their_order_across_pages_reads_and_routes(log_device, monkeypatch):
    monkeypatch.setattr(_log, "PAGE_ROWS", 8)
    log = new_log()
    dtypes = [torch.float32, torch.int64, torch.complex64, torch.bfloat16]
    for total in (3, 2, 50, 7):
        tensors = [
            torch.full((3,), i, dtype=dtypes[i % 4], device=log_device) for i in range(total)
        ]
        for start in range(0, total, 3):
            log.append(tensors[start : start + 3])
        assert [result.abs_max for result in log.read()] == list(range(total))


def test_only_a_deferred_result_has_to_be_waited_for(request):
    bad = [torch.tensor([torch.nan])]
    immediate = new_log()
    assert (immediate.append(bad), immediate.would_wait) == (True, False)
    request.getfixturevalue("cpu_as_gpu")
    deferred = new_log()
    assert (deferred.append(bad), deferred.would_wait) == (False, True)
    assert not deferred.read()[0].finite
    assert not deferred.would_wait


class DropsLastElement(native.ScanLog):
    def append(self, items):
        cut = lambda t: t[:-1] if t.ndim == 1 else t  # noqa: E731
        return super().append([cut(i) if torch.is_tensor(i) else i for i in items])


class HasNoCode(native.ScanLog):
    def append(self, items):
        if any(map(torch.is_tensor, items)) and self.room_for(items[0]):
            raise RuntimeError("cudaLaunchKernel failed: no kernel image is available")
        return super().append(items)


@pytest.mark.parametrize(
    ("kernels", "advice"),
    [(DropsLastElement, "failed their self-check"), (HasNoCode, "no kernel image.*Reinstall")],
)
def test_broken_kernels_warn_once_and_give_way_to_plain_torch(
    cpu_as_gpu, monkeypatch, kernels, advice
):
    monkeypatch.delenv("PYSTATE_REQUIRE_KERNELS", raising=False)
    monkeypatch.setattr(native, "ScanLog", kernels)
    tensor = torch.tensor([1.0, 9.0])
    with pytest.warns(RuntimeWarning, match=advice):
        assert scan(tensor).abs_max == 9
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert scan(tensor).abs_max == 9
    assert build_info().devices["cpu"].startswith("plain torch, because")

    monkeypatch.setenv("PYSTATE_REQUIRE_KERNELS", "1")
    with pytest.raises(RuntimeError, match="PYSTATE_REQUIRE_KERNELS forbids"):
        scan(tensor)


def test_sound_kernels_pass_the_self_check_without_touching_the_random_state(fresh_backend, device):
    state = torch.get_rng_state()
    device = torch.empty(0, device=device).device
    assert _backend.kernels_work(device)
    assert build_info().devices == {str(device): "native"}
    assert torch.equal(torch.get_rng_state(), state)


def test_a_build_without_cuda_says_how_to_get_it(fresh_backend, monkeypatch):
    monkeypatch.setattr(native, "cuda_version", None)
    assert "PYSTATE_CUDA=1" in _backend.find_obstacle(torch.device("cuda", 0))


def test_the_plain_torch_scan_reads_no_value_before_it_is_finished():
    # A meta tensor has no value to read, so any wait for one would raise here.
    for dtype in (torch.float16, torch.int32, torch.complex64, torch.bool):
        assert _log.start_scan(torch.empty(4, 5, dtype=dtype, device="meta")).numbers.is_meta


@pytest.mark.gpu
@pytest.mark.parametrize("use_kernels", [True, False])
def test_many_appends_cost_one_synchronisation(use_kernels):
    tensors = [torch.randn(100, device="cuda") for _ in range(50)]
    tensors.append(torch.randn(3, dtype=torch.complex64, device="cuda"))
    log = _log.ScanLog(lambda _: use_kernels)
    with cuda_synchronisations() as waits:
        for tensor in tensors:
            log.append([tensor])
        log.read()
    assert len(waits) == 1


@pytest.mark.gpu
def test_a_scan_runs_behind_the_work_on_the_current_stream():
    log, tensors = new_log(), torch.zeros(2, 1000, device="cuda")
    scan(tensors)
    for value, tensor in enumerate(tensors, start=1):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(100_000_000)
            log.append([tensor.fill_(value)])
    assert [result.abs_min for result in log.read()] == [1, 2]


@pytest.mark.gpu
def test_each_tensor_is_scanned_on_its_own_device():
    devices = ["cpu", *range(torch.cuda.device_count())]
    tensors = [torch.full((9,), float(i), device=device) for i, device in enumerate(devices)]
    assert [result.abs_max for result in scan_many(tensors)] == list(range(len(devices)))
    assert torch.cuda.current_device() == 0


@pytest.mark.gpu
@pytest.mark.parametrize("stream_has_a_page", [False, True])
def test_graph_capture_is_refused_and_survives(stream_has_a_page):
    tensor, log = torch.ones(10, device="cuda"), new_log()
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    scan(tensor)
    if stream_has_a_page:
        with torch.cuda.stream(stream):
            log.append([tensor])
            log.read()
    with torch.cuda.graph(graph, stream=stream):
        tensor.add_(1)
        with pytest.raises(RuntimeError, match="while a CUDA graph is being captured"):
            log.append([tensor])
    graph.replay()
    assert scan(tensor).abs_max == 2


def test_a_tree_is_outlined_and_each_of_its_tensors_scanned_once(log_device):
    a, b = (torch.full((3,), value, device=log_device) for value in (1.0, 2.0))
    cycle = [b]
    cycle.append(cycle)
    log, named = new_log(), namedtuple("Named", "x y")(b, "text")
    outline, count, _ = log.append_tree((a, UserDict(key=named), cycle, {1: None, 2: a}))
    assert (outline, count) == ((0, {"key": (1, ...)}, [1, ...], {1: None, 2: 0}), 2)
    assert [result.abs_max for result in log.read()] == [1, 2]


def test_a_tree_that_is_too_deep_is_an_error_and_no_crash():
    tree = []
    for _ in range(100_000):
        tree = [tree]
    with pytest.raises(ValueError, match="nested too deeply"):
        new_log().append_tree(tree)


@pytest.mark.parametrize("last", [1.0, float("nan")])
def test_results_are_dispensed_with_only_if_all_are_finite(kernel_device, last):
    log = new_log()
    log.append([torch.tensor(value, device=kernel_device) for value in (1.0, 1.0, last)])
    assert [result is None for result in log.read(dispensable=1)] == [last == 1, False, False]
