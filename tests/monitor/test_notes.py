"""What is often meant, or recurs and does no harm, is only noted. Its mistaken twin still warns."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from pystate import watch
from pystate._common.alert_kinds import KINDS
from pystate.monitor._checks.runner import CHECKS

pytestmark = pytest.mark.usefixtures("default_device")


def train(model, loss_of, out=None, steps=220, set_to_none=True, **options):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    with watch(model, optimizer, out=out, **options) as watching:
        for step in range(steps):
            optimizer.zero_grad(set_to_none)
            watching.check(loss_of(step, torch.randn(32, 8))).backward()
            optimizer.step()
    return watching


class Parts(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.body = nn.Linear(8, 8)
        self.heads = nn.ModuleDict({name: nn.Linear(8, 8) for name in ("main", "side")})
        self.run = forward

    def forward(self, step, x):
        return self.run(self, step, self.body(x).tanh())


def error(output):
    return (output - torch.randn_like(output)).square().mean()


def growing(model, step, hidden):
    return error(model.heads["main" if step < 100 else "side"](hidden))


def returned_early(model, step, hidden):
    return error(model.heads.main(hidden)), error(model.heads.side(hidden))


def computed_early(model, step, hidden):
    main, side = returned_early(model, step, hidden)
    return main + 0.1 * side if step >= 150 else main


def weighed_by_zero(model, step, hidden):
    main, side = returned_early(model, step, hidden)
    return main + 0.1 * (step >= 150) * side


def moving_average(model, step, hidden):
    codes = model.heads.side.weight
    nearest = codes[torch.cdist(hidden, codes).argmin(1)]
    codes.data.lerp_(hidden.detach()[:8], 0.01)
    model.heads.side.bias.data += 1e-3
    return error(model.heads.main(hidden + (nearest - hidden).detach()))


def new_codebook(model, step, hidden):
    model.heads.side.weight = nn.Parameter(model.heads.side.weight.detach() * 0.99)
    return error(model.heads.main(hidden))


MEANT = [growing, returned_early, computed_early, weighed_by_zero, moving_average, new_codebook]


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("forward", MEANT)
def test_a_part_that_rests_is_only_noted(forward, set_to_none, tmp_path):
    model = Parts(forward)

    def loss_of(step, x):
        result = model(step, x)
        return result[0] if type(result) is tuple else result

    watching = train(model, loss_of, tmp_path, set_to_none=set_to_none)
    assert (watching.alerts, list(tmp_path.iterdir())) == ([], [])
    assert {note.kind for note in watching.notes} <= {"no gradient", "zero gradient"}
    watching.report(tmp_path / "run.html")
    assert f"Note. Step {watching.notes[0].step}, " in (tmp_path / "run.html").read_text()


def detached(model, step, hidden):
    return error(model.heads.main(model.heads.side(hidden).detach() + hidden))


def through_data(model, step, hidden):
    return error(model.heads.main(model.heads.side(hidden).data + hidden))


def thrown_away(model, step, hidden):
    model.heads.side(hidden)
    return error(model.heads.main(hidden))


def never_weighed(model, step, hidden):
    return weighed_by_zero(model, 0, hidden)


@pytest.mark.parametrize(
    ("forward", "step"),
    [(detached, 16), (through_data, 63), (thrown_away, 220), (never_weighed, 220)],
)
def test_a_part_that_is_cut_off_by_mistake_still_warns(forward, step):
    model = Parts(forward)
    with pytest.warns(RuntimeWarning, match="heads.side.weight"):
        (alert,) = train(model, model).alerts
    assert alert.step == step


def test_berts_pooler_is_only_noted():
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    model = BertModel(BertConfig(vocab_size=9, num_hidden_layers=1, **sizes))
    watching = train(model, lambda _, x: error(model(torch.randint(9, (16, 4)))[0]), steps=70)
    assert [note.names for note in watching.notes] == [["pooler.dense.weight", "pooler.dense.bias"]]
    assert watching.alerts == []


@pytest.mark.parametrize("period", [4, 16, 50])
def test_a_lazy_gradient_penalty_is_no_alert(period, tmp_path):
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))

    def loss_of(step, x):
        loss = functional.softplus(model(x)).mean() + functional.softplus(-model(x + 1)).mean()
        if step % period:
            return loss
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        return loss + 20 * period * slope.square().sum(1).mean()

    watching = train(model, loss_of, tmp_path)
    assert (watching.alerts, list(tmp_path.iterdir())) == ([], [])
    assert period == 4 or "has a gradient penalty" in watching.notes[0].message


def test_a_spike_that_recurs_without_harm_becomes_a_note_unless_it_grows():
    model = nn.Linear(8, 8)

    def loss_of(step, x):
        return error(model(x)) + (step % 30 == 29) * (10 if step < 200 else 1000)

    with pytest.warns(RuntimeWarning, match="spike"):
        watching = train(model, loss_of)
    assert [alert.step for alert in watching.alerts] == [29, 59, 209]
    assert [note.step for note in watching.notes] == [89, 119, 149, 179]


@pytest.mark.parametrize("is_acting", [True, False])
def test_a_model_that_collects_its_own_data_may_spike_but_not_without_bounds(is_acting):
    model = nn.Linear(8, 8)

    def loss_of(step, x):
        with torch.no_grad():
            for row in x.split(1) if step % 60 == (0 if is_acting else 59) else ():
                model(row)
        return error(model(x)) * {60: 10, 120: 1e4}.get(step, 1)

    with pytest.warns(RuntimeWarning, match="spike"):
        watching = train(model, loss_of, steps=130)
    assert [alert.step for alert in watching.alerts] == [60, 120][is_acting:]


@pytest.mark.parametrize(
    ("ignore", "left"),
    [
        ("no gradient", []),
        (["spike", "no-gradient:side"], []),
        ({"no gradient": "heads.*.weight"}, [["heads.side.bias"]]),
        (
            {"no gradient": ["sid", "main"], "spike": None},
            [["heads.side.weight", "heads.side.bias"]],
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:Step 16, no gradient")
def test_a_kind_can_be_ignored_for_all_names_or_for_some(ignore, left):
    model = Parts(detached)
    watching = train(model, model, steps=20, ignore=ignore)
    assert ([alert.names for alert in watching.alerts], watching.notes) == (left, [])


@pytest.mark.parametrize("ignore", ["spikes", "spike:", [3], {"pooler": "spike"}])
def test_what_cannot_be_ignored_is_named(ignore):
    with pytest.raises((TypeError, ValueError), match="watch: ignore"):
        watch(nn.Linear(2, 2), ignore=ignore)


def test_each_kind_has_one_check():
    assert sorted(["hang", *(kind for check in CHECKS for kind in check.kinds)]) == sorted(KINDS)


def test_the_jump_from_a_loss_that_sets_in_is_only_noted():
    def sets_in(model, step, hidden):
        main, side = returned_early(model, step, hidden)
        return main + 5 * side if step >= 150 else main

    model = Parts(sets_in)
    watching = train(model, model)
    assert watching.alerts == []
    assert ("spike", 150) in [(note.kind, note.step) for note in watching.notes]


@pytest.mark.filterwarnings("ignore:Step .*:RuntimeWarning")
def test_a_bad_row_is_an_alert_even_as_a_resting_head_takes_its_turn():
    model = Parts(lambda model, task, hidden: model.heads[task](hidden))

    def loss_of(step, x):
        labels = torch.randn(32, 8)
        labels[5] += 100 * (step == 100)
        return functional.mse_loss(model("side" if step // 20 % 2 else "main", x), labels)

    watching = train(model, loss_of)
    assert [(one.kind, one.step, one.rows) for one in watching.alerts] == [("spike", 100, [5])]
