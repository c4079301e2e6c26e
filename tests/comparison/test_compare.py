"""`compare` on small models, each with one thing that makes a comparison hard."""

import copy
import inspect
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from pystate import compare
from tests.helpers import to_default

pytestmark = pytest.mark.usefixtures("default_device")

X = torch.randn(6, 8, generator=torch.Generator().manual_seed(2))


class Block(nn.Module):
    def __init__(self, code=lambda self, x: self.b(self.a(x))):
        super().__init__()
        self.a, self.b, self.code = nn.Linear(8, 8), nn.Linear(8, 8), code

    def forward(self, *args):
        return self.code(self, *args)


def net(*code):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), Block(*code), nn.LayerNorm(8), nn.Linear(8, 3))


def blames(*models, inputs=(X,), **options):
    return [(one.module, one.phase) for one in compare(*models, inputs, **options).divergences]


def test_an_error_between_two_children_is_their_parents_at_its_line():
    def wrong(self, x):
        hidden = self.a(x).tanh()
        hidden = hidden * 0.51
        return self.b(hidden)

    result = compare(net(lambda self, x: self.b(self.a(x).tanh() * 0.5)), net(wrong), (X,))
    (found,) = result.divergences
    assert (found.module, found.phase, found.op) == ("1", "forward", "aten.mul.Tensor")
    assert (found.file, found.line) == (__file__, inspect.getsourcelines(wrong)[1] + 2)
    assert found.relative_error == pytest.approx(0.02, rel=1e-3)
    assert found.error == pytest.approx(0.02 * 2**23, rel=1e-3)
    assert "hidden = hidden * 0.51" in str(result)
    assert "is 0.51, but 0.5 in the reference" in str(result)


def test_unequal_sequences_are_shown_where_they_part():
    models = net(lambda self, x: self.a(x).sigmoid()), net(lambda self, x: self.a(x).exp().log1p())
    assert "the candidate runs exp, log1p, where the reference runs sigmoid" in str(
        compare(*models, (X,))
    )


def test_a_small_error_is_named_and_not_the_module_that_magnifies_it():
    reference = nn.Sequential(Block(lambda _, x: x + 1), Block(lambda _, x: (x * 1e3).sin()))
    candidate = copy.deepcopy(reference)
    candidate[0].code = lambda _, x: x + 1.0001
    assert blames(reference, candidate) == [("0", "forward")]


def test_cancellation_that_the_reference_shares_is_rounding():
    shifted = nn.Sequential(Block(lambda _, x: x + 300), nn.LayerNorm(8))
    assert blames(shifted, copy.deepcopy(shifted).double()) == []


def test_a_long_sum_in_another_order_is_rounding_but_a_slightly_other_one_is_not():
    def total(factor):
        return Block(lambda _, x: (torch.ones(1, len(x)) @ (x * factor)).view(-1))

    inputs, reference = (torch.rand(300_000, 8),), Block(lambda _, x: x.sum(0))
    candidates = [total(factor) for factor in (1, 1 + 2e-6)]
    for one in candidates:
        one.load_state_dict(reference.state_dict())
    assert blames(reference, candidates[0], inputs=inputs, tolerance=4) == [("", "forward")]
    assert blames(reference, candidates[0], inputs=inputs) == []
    assert blames(reference, candidates[1], inputs=inputs) == [("", "forward")]


def test_tolerance_is_in_eps():
    models = net(lambda self, x: self.a(x)), net(lambda self, x: self.a(x) * (1 + 2**-13))
    assert blames(*models, tolerance=1000) == [("1", "forward")]
    assert blames(*models, tolerance=1050) == []


def test_one_changed_element_of_a_large_weight_counts():
    reference = nn.Embedding(20_000, 64)
    candidate = copy.deepcopy(reference).bfloat16()
    candidate.weight.data[77, 3] += 1
    assert blames(reference, candidate, inputs=(torch.tensor([1]),)) == [("", "weight")]


@pytest.mark.parametrize("backward", [False, True])
def test_operations_in_place_equal_those_that_are_not(backward):
    def build(inplace):
        model = net(lambda self, x: self.b(x).add_(x) if inplace else self.b(x) + x)
        return nn.Sequential(nn.ReLU(inplace), *model[:2], nn.ReLU(inplace), model[3])

    assert blames(build(False), build(True), backward=backward) == []
    candidate = build(True)
    candidate[3] = nn.LeakyReLU(inplace=True)
    assert blames(build(False), candidate, backward=backward) == [("3", "forward")]
    assert X.min() < 0


def test_masks_agree_in_any_dtype_and_a_moved_one_does_not():
    def build(diagonal):
        def masked(self, x):
            allowed = torch.ones_like(x, dtype=torch.bool).tril(diagonal)
            return self.b(self.a(x).masked_fill(~allowed, -math.inf))

        model = net(masked)
        model[1].b = nn.Softmax(-1)
        return model

    assert blames(build(1), build(1).half(), backward=True) == []
    assert blames(build(1), build(2)) == [("1", "forward")]


def test_a_nan_in_the_candidate_alone_is_named_where_it_is_born():
    result = compare(net(lambda self, x: x.abs().sqrt()), net(lambda self, x: x.sqrt()), (X,))
    assert [(one.module, one.error) for one in result.divergences] == [("1", math.inf)]


def test_a_tuple_stands_for_a_dict_and_a_later_output_counts():
    reference = net(lambda self, x: {"first": x, "second": self.a(x)})[:2]
    assert blames(reference, net(lambda self, x: (x, self.a(x)))[:2]) == []
    assert blames(reference, net(lambda self, x: (x, -self.a(x)))[:2]) == [("1", "forward")]


def test_another_shape_is_named_although_the_candidate_then_fails():
    result = compare(net(), net(lambda self, x: self.b(self.a(x))[:, :4]), (X,))
    assert result.first.module == "1"
    assert "float32 [6, 4], where the reference's is float32 [6, 8]" in result.first.message


def test_a_result_is_true_only_if_the_models_are_close():
    def build(scale):
        return net(lambda self, x: self.a(x) * scale)

    assert compare(build(1), build(1), (X,))
    assert not compare(build(1), build(2), (X,))


def test_dropout_draws_the_same_mask_and_another_rate_is_found():
    def build(p):
        return net(lambda self, x: self.b(F.dropout(self.a(x), p)))

    same = compare(build(0.3), build(0.3), (X,), backward=True)
    assert (same.close, same.notes) == (True, [])
    assert blames(build(0.3), build(0.1)) == [("1", "forward")]


def test_masks_that_cannot_match_turn_dropout_off_with_a_note():
    reference = net(lambda self, x: F.dropout(self.a(x), 0.3))
    candidate = net(lambda self, x: F.dropout(self.a(x).T.contiguous(), 0.3).T)
    result = compare(reference, candidate, (X,))
    assert result.close
    assert "Dropout was turned off in both" in str(result)


def test_a_module_that_is_called_twice_is_judged_in_each_call():
    def build(scale):
        return net(lambda self, x: self.a(self.a(x) * scale))

    assert blames(build(1), build(2)) == [("1", "forward")]
    halves = net(lambda self, x: torch.cat([self.a(one) for one in x.chunk(2)]))
    result = compare(net(lambda self, x: self.a(x)), halves, (X,))
    assert result.close
    assert (
        "Called a different number of times, so compared as part of their callers: 1.a (1 and 2)"
        in str(result)
    )


def test_a_detach_is_a_fault_of_backward_alone():
    models = net(lambda self, x: self.a(x) + x), net(lambda self, x: self.a(x) + x.detach())
    assert blames(*models) == []
    assert blames(*models, backward=True) == [("1", "backward")]


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_changes_nothing(reentrant):
    candidate = net(lambda self, x: self.b(checkpoint(self.a, x, use_reentrant=reentrant)))
    assert blames(net(), candidate, backward=True) == []
    assert blames(candidate, net(), backward=True) == []


def test_no_grad_around_a_child_is_its_parents_fault():
    candidate = net(lambda self, x: self.b(torch.no_grad()(self.a)(x)))
    assert blames(net(), candidate, backward=True) == [("1", "backward")]


def renamed():
    model = net()
    ported = Block(lambda self, x: self.layers(x))
    del ported.a, ported.b
    ported.layers, ported.spare = model, nn.Linear(2, 2)
    model[2].eps = 0.1
    return ported


@pytest.mark.parametrize("names", [{"": "layers"}, lambda name: f"layers.{name}"])
def test_names_pair_renamed_modules_and_the_rest_is_listed(names):
    result = compare(net(), renamed(), (X,), names=names)
    assert [one.module for one in result.divergences] == ["layers.2"]
    assert result.only_in_reference == []
    assert {"spare", "spare.weight"} <= set(result.only_in_candidate)
    assert "Only in the candidate: " in str(result)


def test_without_names_the_models_are_still_held_against_each_other():
    result = compare(net(), renamed(), (X,))
    assert [one.module for one in result.divergences] == [""]
    assert "1.a.weight" in result.only_in_reference


def wrong_about_tanh(graph, _):
    for node in graph.graph.nodes:
        if node.target == "tanh":
            node.target = "sigmoid"
    graph.recompile()
    return graph


@pytest.mark.parametrize("in_place", [False, True])
def test_a_compilers_fault_is_narrowed_down(in_place):
    def build():
        model = net()
        model[1].a = Block(lambda self, x: self.a(x).tanh())
        return model

    def compiled(model, backend):
        torch.compiler.reset()
        if not in_place:
            return torch.compile(model, backend=backend)
        model.compile(backend=backend)
        return model

    assert blames(build(), compiled(build(), "aot_eager"), backward=True) == []
    result = compare(build(), candidate := compiled(build(), wrong_about_tanh), (X,))
    assert [one.module for one in result.divergences] == ["1.a"]
    assert "only when it is compiled" in str(result)
    assert not torch.allclose(candidate(*to_default(X)), build()(*to_default(X)))

    faulty = build()
    faulty[2].eps = 0.1
    assert blames(build(), compiled(faulty, "aot_eager")) == [("2", "forward")]


def test_the_report_plots_each_error_and_keeps_names_as_text(tmp_path):
    models = [nn.Sequential() for _ in range(2)]
    for model, activation in zip(models, (nn.ReLU(), nn.Tanh()), strict=True):
        model.extend(net()).add_module("<script>", activation)
    compare(*models, X).report(tmp_path / "new" / "page.html")
    page = (tmp_path / "new" / "page.html").read_text()
    assert page.count("<circle") >= 15
    assert "&lt;script&gt;" in page
    assert "<script>" not in page


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"candidate": len}, TypeError, "candidate is a builtin_function_or_method"),
        ({"inputs": "text"}, TypeError, "inputs is a str"),
        ({"tolerance": -1}, ValueError, "tolerance is -1"),
        ({"names": ["a"]}, TypeError, "must be a function, or a dict"),
        ({"names": {"nowhere": "else"}}, ValueError, "no name of the reference begins"),
        ({"candidate": net().to("meta")}, ValueError, "0.weight of the candidate"),
        ({"reference": nn.LazyLinear(3)}, ValueError, "lazy modules"),
    ],
)
def test_bad_arguments(change, error, words):
    with pytest.raises(error, match=words):
        compare(**{"reference": net(), "candidate": net(), "inputs": (X,)} | change)


class Doubling(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: 2 * gradient)


def test_a_wrong_backward_that_the_reference_has_no_operation_for_is_its_callers():
    wrong = net(lambda self, x: Doubling.apply(self.b(self.a(x))))
    assert blames(net(), wrong, backward=True) == blames(wrong, net(), backward=True)
    assert blames(net(), wrong, backward=True) == [("1", "backward")]


def test_a_weight_that_only_the_candidate_has_frozen_is_named():
    frozen = net()
    frozen[1].a.weight.requires_grad_(False)
    assert "1.a.weight gets no gradient" in str(compare(net(), frozen, (X,), backward=True))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda y: torch.distributions.Normal(y, 1.0),
        lambda y: y.cpu().numpy(),
        lambda y: y.sum().item(),
        lambda y: y.masked_fill(torch.arange(8) == 0, -1e9),
    ],
)
def test_any_kind_of_output_is_compared(wrap):
    torch.manual_seed(0)
    right = Block(lambda self, x: wrap(self.a(x)))
    wrong = copy.deepcopy(right)
    assert blames(right, wrong) == []
    wrong.code = lambda self, x: wrap(2 * self.a(x))
    assert blames(right, wrong) == [("", "forward")]


def test_what_could_not_be_compared_is_said():
    assert "holds NaN" in str(compare(nn.ReLU(), nn.Tanh(), (X * math.nan,)))
    with pytest.raises(ValueError, match="returns no tensor"):
        compare(nn.ReLU(), nn.Tanh(), (X[:0],))
    with pytest.raises(ValueError, match=r"cannot run on one batch. weight is \[2, 7\]"):
        compare(nn.Linear(8, 2), nn.Linear(7, 2), (X,))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("backward", [False, True])
def test_a_torchscript_module_counts_as_its_callers_code(backward):
    def scripted(activation):
        return torch.jit.script(nn.Sequential(copy.deepcopy(plain[0]), activation))

    plain = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
    assert blames(plain, scripted(nn.Tanh()), backward=backward) == []
    assert blames(plain, scripted(nn.ReLU()), backward=backward)[0] == ("", "forward")
    outer = nn.Sequential(plain), nn.Sequential(scripted(nn.Tanh()))
    assert blames(*outer, backward=backward) == blames(*outer[::-1], backward=backward) == []
    assert [one.grad for one in outer[1].parameters()] == [None, None]


def small_llama(attention):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 20}
    config = transformers.LlamaConfig(num_attention_heads=2, attn_implementation=attention, **sizes)
    return transformers.LlamaForCausalLM(config).eval()


def test_a_cache_that_is_part_of_a_graph_is_copied():
    right, wrong, ids = small_llama("sdpa"), small_llama("sdpa"), torch.randint(20, (2, 6))
    wrong.model.layers[0].self_attn.scaling *= 2
    cache = right(ids).past_key_values
    found = blames(right, wrong, inputs={"input_ids": ids[:, :1], "past_key_values": cache})
    assert (found, cache.get_seq_length()) == ([("model.layers.0.self_attn", "forward")], 6)


@pytest.mark.parametrize("backward", [False, True])
def test_padding_that_two_attentions_fill_differently_is_no_divergence(backward):
    mask = torch.tensor([[0, 0, 1, 1], [1, 1, 1, 1]])
    inputs = {"input_ids": torch.randint(20, (2, 4)), "attention_mask": mask}
    eager, sdpa = small_llama("eager"), small_llama("sdpa")
    assert blames(eager, sdpa, inputs=inputs, backward=backward) == []
    sdpa.model.layers[0].self_attn.scaling *= 2
    assert blames(eager, sdpa, inputs=inputs) == [("model.layers.0.self_attn", "forward")]


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_tf32_is_off_for_the_comparison_and_on_again_after_it(request):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high")
    faulty = net()
    faulty[2].eps = 1e-4
    result = compare(net(), faulty, (X,))
    assert [one.module for one in result.divergences] == ["2"]
    assert "TF32 was turned off" in str(result)
    assert torch.get_float32_matmul_precision() == "high"


@pytest.mark.cpu_only
@pytest.mark.parametrize("finish", [torch.Tensor.to_sparse, str, lambda x: (X, x.to_sparse())])
def test_results_that_cannot_be_read_are_no_agreement(finish):
    class Scale(nn.Module):
        def __init__(self, factor):
            super().__init__()
            self.inner, self.factor = nn.Tanh(), factor

        def forward(self, x):
            return finish(self.inner(x) * self.factor)

    with pytest.raises(ValueError, match="cannot be compared"):
        compare(Scale(1), Scale(5), (X,))


@pytest.mark.parametrize("backward", [False, True])
def test_what_forward_writes_to_a_buffer_is_compared(backward):
    reference = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.BatchNorm1d(8))
    candidate = nn.Sequential(*copy.deepcopy(reference))
    assert compare(reference, candidate, (X,), backward=backward)
    candidate[2].momentum = 0.9
    result = compare(reference, candidate, (X,), backward=backward)
    assert [(one.module, one.phase) for one in result.divergences] == [("2", "forward")]
    assert "writes to the buffer 2.running_" in result.first.message
    assert compare(reference.eval(), candidate.eval(), (X,), backward=backward)
