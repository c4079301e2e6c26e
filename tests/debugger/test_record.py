"""Recording a run, and asking about it."""

import json
import os
import signal
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from pystate import NonFiniteError, PartialState, debugger, watch
from pystate.cli import main
from pystate.debugger import (
    DumpAnalyzer,
    DumpError,
    Watchpoint,
    _checking,
    _stored,
    _writer,
    record,
)
from tests.helpers import default_type, run_example
from tests.ranks import started

pytestmark = pytest.mark.usefixtures("default_device")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.norm, self.last = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)

    def forward(self, x, branch=False):
        h = self.norm(self.first(x))
        if branch:
            h = h * 3
        h = h * 2  # the doubling
        return self.last(h.relu_())


def train(model, steps=3, trained=None):
    optimizer, gradients = torch.optim.SGD((trained or model).parameters(), 0.1), []
    for step in range(steps):
        x = torch.randn(5, 4, dtype=model.last.weight.dtype)
        model(x, branch=step == 1).square().mean().backward()
        gradients.append(model.first.weight.grad.clone())
        optimizer.step()
        model.zero_grad()
    return gradients


@pytest.fixture
def dump(tmp_path):
    with record(model := Model(), tmp_path):
        gradients = train(model)
    analyzer = DumpAnalyzer(tmp_path)
    analyzer.gradients = gradients
    return analyzer


def values(dump, name):
    return [one.value() for one in dump.select_tensors(name) if one.node.name == name]


def test_nodes_have_their_values_edges_and_lines(dump):
    (doubling,) = dump.select_nodes(r"^\(model\)/mul-0", use_regex=True)
    assert doubling.stack[0]["code_line"].endswith("# the doubling")
    assert doubling in dump.select_nodes(
        "THE DOUBLING", select_by="code_stack", case_sensitive=False
    )
    assert [one.name for one in dump.get_input_nodes(doubling)] == [
        "norm/native_batch_norm-0",
        "(model)/mul-1",
    ]
    assert [one.name for one in dump.list_affected_nodes(doubling.get_output_tensors()[0])] == [
        "(model)/relu_-0"
    ]
    doubled, rectified = values(dump, "(model)/mul-0")[0], values(dump, "(model)/relu_-0")[0]
    assert (doubled.min() < 0, doubled.flags.writeable) == (True, False)
    np.testing.assert_array_equal(rectified, doubled.clip(0))
    assert [one is None for one in values(dump, "(model)/mul-1")] == [True, False, True]
    np.testing.assert_array_equal(
        values(dump, "Gradients/first.weight"), torch.stack(dump.gradients).cpu()
    )
    np.testing.assert_array_equal(
        values(dump, "first.weight")[0], Model().first.weight.numpy(force=True)
    )
    assert dump.select_nodes("Backward/(model)/mul-0/")[0].stack == doubling.stack
    assert len(values(dump, "norm.running_mean")) == len(values(dump, "(outside)/mean-0")) == 3
    assert not dump.select_nodes("randn")


def test_filters_and_bf16_and_previous_is_the_last_recorded(tmp_path):
    with record(
        model := Model().bfloat16(), tmp_path, iterations=[0, 3], select=r"^(last|first)\."
    ):
        train(model, 5, trained=model.last)
    dump = DumpAnalyzer(tmp_path)
    assert (dump.get_iterations(), values(dump, "norm.weight")) == ([0, 3], [None, None])
    np.testing.assert_array_equal(
        values(dump, "first.bias")[1], model.first.bias.detach().float().cpu()
    )
    watchpoint = Watchpoint(
        dump.select_tensors(r"^\w+\.weight", True), debugger.TensorUnchangedCondition()
    )
    hits = dump.check_watchpoints([watchpoint], error_on_no_value=True)
    assert [(h.tensor.node.name[:4], h.tensor.iteration, h.error_code) for h in hits] == [
        *(("firs", 0, 4), ("last", 0, 4), ("norm", 0, 32), ("firs", 3, 0), ("norm", 3, 32))
    ]
    assert str(hits[3]) == (
        "Watchpoint TensorUnchanged triggered on tensor:\nrank: 0\ngraph_name: Model\nnode_name: "
        "first.weight\nslot: 0\niteration: 3\nThreshold: {'rtol': 1e-05, 'atol': 1e-08}\n"
        "Hit detail: None."
    )


def test_a_tensor_is_judged_once_in_pieces_for_all_watchpoints(dump, monkeypatch):
    tensors, reads = dump.select_tensors("Gradients/first.weight", iterations=2), []
    conditions = [debugger.TensorRangeCondition(0, high, None, 0) for high in (0.01, 9)]
    watchpoints = [
        Watchpoint(tensors * 2, c) for c in (*conditions, debugger.TensorTooLargeCondition(0))
    ]
    real = _stored.StoredTensor.piece
    monkeypatch.setattr(_stored.StoredTensor, "piece", lambda *a: reads.append(a[1]) or real(*a))
    monkeypatch.setattr(_checking, "PIECE_ELEMENTS", 6)
    details = [hit.get_hit_detail() for hit in dump.check_watchpoints(watchpoints)]
    gradient = dump.gradients[2].double()
    assert (reads, type(details[-1])) == ([0, 6, 12], debugger.TensorTooLargeCondition)
    assert details[-1].param_dict == {"abs_mean_gt": pytest.approx(gradient.abs().mean().item())}
    assert details[-2].param_dict == {"range_percentage_gt": (gradient >= 0).sum() / 16 * 100}


def test_operator_overflow_names_the_first_operation_and_check_its_line(tmp_path, capsys):
    with record(model := Model(), tmp_path):
        (model(torch.randn(2, 4)) * 1e30).square().add(1).sum()
    dump = DumpAnalyzer(tmp_path)
    hits = dump.check_watchpoints(
        [Watchpoint(dump.select_tensors(""), debugger.OperatorOverflowCondition())]
    )
    assert [hit.tensor.node.name for hit in hits] == ["(outside)/pow-0"]
    assert main(["check", str(tmp_path), "--json"]) == 1
    (hit,) = json.loads(capsys.readouterr().out)
    assert (hit["check"], "1e30" in hit["source"]["code_line"]) == ("not finite", True)


def test_check_finds_dead_layers_and_exploding_gradients(tmp_path, capsys):
    model = Model()
    model.norm.bias.data.fill_(-99)
    with record(model, tmp_path / "dead"):
        train(model)
    with record(model := Model(), tmp_path / "exploding"):
        (model(torch.randn(5, 4)).sum() * 1e6).backward()
    assert [main(["check", str(tmp_path / name)]) for name in ("dead", "exploding", "none")] == [
        1,
        1,
        2,
    ]
    text = capsys.readouterr().out
    for part in (
        "all zero: (model)/relu_-0",
        "zero gradient: first.weight",
        "exploding gradient: ",
    ):
        assert part in text
    assert ": last.bias" not in text


def test_a_healthy_gpt2_is_unchanged_by_recording_and_has_no_hits(tmp_path, capsys):
    transformers = pytest.importorskip("transformers")

    def run(recording):
        torch.manual_seed(0)
        model = transformers.GPT2LMHeadModel(
            transformers.GPT2Config(vocab_size=99, n_embd=16, n_layer=2, n_head=2)
        )
        model.transformer.wpe.requires_grad_(False)
        optimizer, mask = (
            torch.optim.AdamW(model.parameters()),
            torch.tensor([[0, 0, 1, 1, 1], [1, 1, 1, 1, 0]]),
        )
        with record(model, tmp_path) if recording else nullcontext():
            for step in range(7):
                ids = torch.randint(99, (2, 5))
                with torch.set_grad_enabled(step != 4):
                    loss = model.train(step != 4)(
                        ids, attention_mask=mask, labels=ids.masked_fill(mask == 0, -100)
                    ).loss
                if step != 4:
                    loss.backward()
                if step in (1, 3, 6):
                    optimizer.step()
                    optimizer.zero_grad()
        return model.state_dict(), torch.rand(1)

    torch.testing.assert_close(run(True), run(False), rtol=0, atol=0)
    assert main(["check", str(tmp_path)]) == 0, capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.cpu_only
def test_the_example_finds_the_layer_that_was_left_out(tmp_path):
    output = run_example("frozen_layer.py", tmp_path).stdout
    assert output.split() == [f"transformer.h.3.mlp.c_proj.{name}" for name in ("weight", "bias")]


def test_a_killed_run_keeps_its_finished_iterations_and_is_never_overwritten(tmp_path):
    def killed():
        _writer.FILE_BYTES = 100
        with record(model := Model(), tmp_path):
            train(model)
            os.kill(os.getpid(), signal.SIGKILL)

    with started([{}]) as ranks:
        assert ranks.attempt(killed) == [None]
    assert [one.shape for one in values(DumpAnalyzer(tmp_path), "Gradients/last.bias")] == [
        (1,)
    ] * 2
    with pytest.raises(FileExistsError, match="earlier dump"):
        record(Model(), tmp_path)


def test_at_the_size_limit_it_stops_and_the_run_goes_on(tmp_path):
    with (
        pytest.warns(RuntimeWarning, match="stopped in iteration 1.*max_bytes"),
        record(model := Model(), tmp_path, max_bytes=3000),
    ):
        assert len(train(model)) == 3
    assert DumpAnalyzer(tmp_path).get_iterations() == [0]


@pytest.mark.cpu_only
def test_each_rank_has_its_folder(group, tmp_path):
    def run():
        with record(model := Model(), tmp_path, iterations=PartialState().process_index):
            train(model)

    group(2).run(run)
    dump = DumpAnalyzer(tmp_path)
    assert (dump.get_ranks(), dump.get_iterations(), dump.get_iterations(1)) == (
        [0, 1],
        [0, 1],
        [1],
    )


@pytest.mark.parametrize(
    ("pattern", "edit", "message"),
    [
        ("*/*0/*.safetensors", lambda data: data[:-1], r"tensors-0\.safetensors is damaged"),
        ("*/*0/*.safetensors", lambda data: b"PK" * 50, "no safetensors header"),
        ("*/*0/*.json", lambda data: data.replace(b"tensors-0", b"../../../x"), "leads outside"),
        ("*/*0/*.json", lambda data: data.replace(b'before": 0', b'before": 8'), "has changed"),
        ("*/graph-*", lambda data: data.replace(b"first", b"fyrst"), "has changed"),
        ("*/*0/*.safetensors", lambda data: data.replace(b"bias:0", b"bias:1", 1), "not those"),
        ("*/graph-*", lambda data: data[:99], r"graph-\w+\.json is damaged"),
        ("*/dump.json", lambda data: data.replace(b": 2", b": 3"), "Upgrade pystate"),
    ],
)
def test_a_bad_file_is_named(dump, tmp_path, pattern, edit, message):
    file = next(tmp_path.glob(pattern))
    file.write_bytes(edit(file.read_bytes()))
    with pytest.raises(DumpError, match=message):
        values(DumpAnalyzer(tmp_path), "last.bias")


def test_a_dump_of_format_version_1_still_opens():
    dump = DumpAnalyzer(Path(__file__).parent / "data" / "dump-v1")
    assert values(dump, "weight")[0].tolist() == [[2, 3]]
    assert values(dump, "Gradients/weight")[0].tolist() == [[1, 1]]


@pytest.mark.parametrize(
    ("call", "kind"),
    [
        (lambda dump: debugger.TensorTooLargeCondition(), ValueError),
        (lambda dump: debugger.TensorRangeCondition(0, None, 5), ValueError),
        (lambda dump: debugger.TensorAllZeroCondition(None), TypeError),
        (lambda dump: Watchpoint([1], debugger.TensorOverflowCondition()), TypeError),
        (lambda dump: dump.select_tensors("", iterations=9), ValueError),
        (lambda dump: dump.select_tensors("", slots=0), TypeError),
        (lambda dump: dump.select_nodes("", ranks=1), ValueError),
        (lambda dump: dump.select_nodes("", select_by="name"), ValueError),
        (lambda dump: DumpAnalyzer(".", 2047), ValueError),
    ],
)
def test_bad_arguments(dump, call, kind):
    with pytest.raises(kind, match=rf"\[DebuggerParam{kind.__name__}\] code: 5054B08"):
        call(dump)


def test_the_workbook_keeps_text_as_text(tmp_path):
    openpyxl = pytest.importorskip("openpyxl")
    model = nn.Sequential()
    model.add_module("=SUM(1)", nn.Linear(2, 3))
    with record(model, tmp_path / "dump"):
        model(torch.ones(1, 2))
    book = openpyxl.load_workbook(DumpAnalyzer(tmp_path / "dump").export_graphs(tmp_path / "new"))
    assert book.sheetnames == ["info", "constant", "parameter", "operator", "statistics", "source"]
    assert [cell.value for cell in book["parameter"][2]] == [
        "=SUM(1).weight",
        "float32",
        "(3, 2)",
        "t-0",
        0,
        "Sequential",
    ]
    assert not [cell for sheet in book for row in sheet for cell in row if cell.data_type == "f"]
    assert (book["operator"].freeze_panes, len(book["source"].merged_cells.ranges)) == ("B2", 1)


def test_a_nodes_inputs_are_the_outputs_of_its_producers(dump):
    (product,) = dump.select_nodes("first/addmm")[:1]
    bias, x, weight = tensors = product.get_input_tensors(iterations=[1])
    assert [(one.node, one.slot, one.iteration, one.rank) for one in tensors] == [
        (node, 0, 1, 0) for node in dump.get_input_nodes(product)
    ]
    assert product.get_input_tensors([1], slots=[1]) == [x]
    (result,) = product.get_output_tensors([1])
    np.testing.assert_allclose(result.value(), x.value() @ weight.value() + bias.value(), 1e-4)
    assert (product.graph_name, product.root_graph_id) == ("Model", 0)
    assert (type(product), type(result)) == (debugger.Node, debugger.DebuggerTensor)


@pytest.mark.parametrize(("factor", "status"), [(1, 0), (1e6, 1)])
def test_check_judges_gradients_without_the_scalers_scale(tmp_path, factor, status):
    model, scaler = nn.Linear(4, 1), torch.amp.GradScaler(default_type())
    with record(model, tmp_path):
        scaler.scale(model(torch.ones(5, 4)).sum() * factor).backward()
    assert main(["check", str(tmp_path)]) == status


def test_check_lists_the_hits_in_the_order_in_which_they_ran(tmp_path, capsys):
    with record(model := nn.Linear(4, 1), tmp_path, select="outside|Gradients"):
        model(torch.ones(5, 4)).sum().backward()
        (model(torch.ones(5, 4)) - 99).sqrt().sum().backward()
    assert main(["check", str(tmp_path), "--json"]) == 1
    assert json.loads(capsys.readouterr().out)[0]["node"] == "(outside)/sqrt-0"


def iterations_in(folder):
    return sorted(path.name[-1] for path in folder.glob("rank_0/iteration-*"))


def test_a_mode_that_is_entered_around_one_call_ends_with_its_block(tmp_path):
    model, flags = nn.Linear(3, 1), is_in_torch_dispatch_mode()
    with record(model, tmp_path):
        with FlopCounterMode(display=False) as counter:
            model(torch.ones(2, 3))
        model(torch.ones(2, 3))
    assert (counter.get_total_flops(), iterations_in(tmp_path)) == (12, ["0", "1"])
    assert (torch._C._len_torch_dispatch_stack(), is_in_torch_dispatch_mode()) == (0, flags)


def test_a_replay_by_watch_is_no_iteration(tmp_path):
    model = nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters())
    with record(model, tmp_path), watch(model, optimizer, out=None):
        model(torch.full((2, 3), 3e38)).sum().backward()
        with pytest.raises(NonFiniteError, match=r"overflow in the backward of aten\.addmm"):
            optimizer.step()
    assert (iterations_in(tmp_path), torch._C._len_torch_dispatch_stack()) == (["0"], 0)


@pytest.mark.parametrize("lazy", [True, False])
def test_a_lazy_module_and_weights_that_are_computed(tmp_path, lazy):
    model = nn.LazyBatchNorm1d() if lazy else nn.BatchNorm1d(4)
    with record(model, tmp_path):
        weights = {} if lazy else {"weight": model.weight * 2}
        torch.func.functional_call(model, weights, torch.randn(3, 4)).sum().backward()
    assert DumpAnalyzer(tmp_path).select_tensors("native_batch_norm", use_regex=True)


def test_check_passes_a_healthy_transformer(tmp_path):
    """CUDA's efficient attention pads its logsumexp with +inf."""
    model = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    with record(model, tmp_path):
        model(torch.randn(2, 10, 16)).sin().mean().backward()
        torch.optim.AdamW(model.parameters()).step()
    assert main(["check", str(tmp_path)]) == 0


def test_every_operation_of_a_checkpointed_backward_has_a_line(tmp_path):
    class Checkpointed(nn.Linear):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=True)

    with record(model := Checkpointed(4, 4), tmp_path):
        model(torch.randn(2, 4, requires_grad=True)).sum().backward()
    nodes = DumpAnalyzer(tmp_path).select_nodes("Backward/")
    assert len(nodes) > 3
    assert all(__file__ in str(node.stack) for node in nodes)


@pytest.mark.two_gpus
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_a_run_under_data_parallel_is_recorded(tmp_path):
    model = nn.DataParallel(nn.Sequential(nn.Linear(4, 4), nn.ReLU()))
    with record(model, tmp_path):
        for _ in range(2):
            model(torch.randn(6, 4)).sum().backward()
    dump = DumpAnalyzer(tmp_path)
    rectified = dump.select_tensors("^module.1/relu", True, iterations=1)
    assert [one.value().shape for one in rectified] == [(3, 4)] * 2
    assert dump.select_nodes("Backward/module.0/")
    with pytest.warns(UserWarning, match="DataParallel"), record(model.module, tmp_path / "inner"):
        model(torch.randn(6, 4)).sum().backward()


def test_two_recorders_leave_torch_as_it_was_whichever_ends_first(tmp_path):
    def patched():
        return torch.ctc_loss, sys.modules["torch.nn.parallel.data_parallel"].parallel_apply

    before, first, second = patched(), nn.Linear(2, 2), nn.Linear(2, 2)
    with record(second, tmp_path / "second"), record(first, tmp_path / "first"):
        for _ in range(3):
            second(first(torch.ones(2))).sum().backward()
    assert patched() == before


@pytest.mark.parametrize("values", ["full", "summary"])
@pytest.mark.parametrize("width", [4, 300])
def test_damaged_values_are_never_read_as_valid(tmp_path, values, width):
    for folder in ("intact", "damaged"):
        torch.manual_seed(0)
        with record(model := torch.nn.Linear(width, width), tmp_path / folder, values=values):
            model(torch.randn(width, width)).sum().backward()
    (file,) = (tmp_path / "damaged").rglob("*.safetensors")
    data = bytearray(file.read_bytes())
    data[-9] ^= 1
    file.write_bytes(data)
    with pytest.raises(DumpError, match="have changed since they were recorded"):
        [one.summary() for one in DumpAnalyzer(tmp_path / "damaged").select_tensors("")]
    assert main(["diff", str(tmp_path / "intact"), str(tmp_path / "damaged")]) == 2
