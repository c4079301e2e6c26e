"""A GPU on which the kernels cannot run: an install without nvcc, or another maker's card."""

import pytest
import torch
from torch import nn

from pystate import scan, stats, watch
from pystate.kernels import _backend
from pystate.kernels._pack import pack_small
from tests.helpers import peak_gpu_bytes, run_python

pytestmark = pytest.mark.gpu
MB = 1 << 20


@pytest.fixture(autouse=True)
def no_kernels(monkeypatch, fresh_backend):
    monkeypatch.delenv("PYSTATE_REQUIRE_KERNELS", raising=False)
    monkeypatch.setattr(_backend, "_examine", lambda device: _backend._TOO_OLD)


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.T, lambda x: x[:, ::2]])
@pytest.mark.parametrize(
    "measure",
    [
        scan,
        lambda x: _backend.start_norms_of((x,)),
        lambda x: _backend.checksums_of([x]),
        lambda x: stats(x, previous=x),
    ],
    ids=["scan", "norms", "checksum", "stats"],
)
def test_temporaries_stay_under_64_mb(measure, view):
    large = view(torch.ones(4096, 6144, dtype=torch.bfloat16, device="cuda"))
    before = torch.cuda.memory_allocated()
    assert 0 < peak_gpu_bytes(lambda: measure(large)) - before <= 64 * MB


@pytest.mark.emulated
def test_the_operations_that_watch_adds_to_a_step_do_not_grow_with_the_model():
    from cudasim import counting

    def added(depth):
        layers = [one for _ in range(depth) for one in (nn.Linear(4, 4), nn.BatchNorm1d(4))]
        model, x = nn.Sequential(*layers).cuda(), torch.randn(8, 4, device="cuda")
        optimizer = torch.optim.SGD(model.parameters(), 0, fused=True)

        def fourth_step():
            for _ in range(4):
                with counting() as counts:
                    model(x).square().mean().backward()
                    optimizer.step()
                    optimizer.zero_grad()
            assert counts["launches"] == 0
            return counts["ops"]

        bare = fourth_step()
        with watch(model, optimizer, out=None):
            return fourth_step() - bare

    assert added(3) == added(30) > 0


def test_small_tensors_are_still_packed():
    values = torch.randn(3, 5, device="cuda")
    packed = [values.half()[0], values[1, 2], values.long(), values[:0], values]
    expected = [one.clone() for one in packed]
    packs, left = pack_small([*packed, None, values.T, values.repeat(9, 1), "text"], 200)
    values.zero_()
    copies = [copy for at in range(9) for pack in packs if (copy := pack.copy_of(at)) is not None]
    torch.testing.assert_close(copies, expected, rtol=0, atol=0)
    assert (len(packs), left) == (3, [6, 7, 8])


def test_on_rocm_the_verdicts_are_right():
    code = """
        import copy, torch
        from tests.kernels import rocm
        rocm.imitate()
        import pystate
        from pystate.kernels._extension import native
        from tests.monitor.cases import BY_NAME
        from tests.monitor.test_blame import fault, summary

        torch.set_default_device("cuda")
        assert not native.can_scan(torch.ones(1))
        for case in BY_NAME.values():
            incident = fault(case.build(), case.batch)
            assert summary(incident) == (case.phase, case.op, case.module), incident
        relu = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU())
        tanh = torch.nn.Sequential(copy.deepcopy(relu[0]), torch.nn.Tanh())
        print([one.module for one in pystate.compare(relu, tanh, torch.randn(2, 4)).divergences])
    """
    result = run_python(code, env={"PYSTATE_REQUIRE_KERNELS": "0"})
    assert (result.stdout, result.stderr) == ("['1']\n", "")
