"""A sharded model with the tools around it: checkpoints, watch, the trainer."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn

from pystate import NonFiniteError, PartialState, watch
from pystate.parallel import Cluster, _randomness, plan, unshard
from tests.parallel.models import SLOW, Lambda, batch_for, build, call, mlp, whole
from tests.ranks import started
from tests.trainer.parts import loader, network, proxy_for, weights


def sharded(name):
    return plan(build(name), batch_for(name), 2, SLOW).apply(build(name))


def test_a_meta_model_is_filled_from_a_distributed_checkpoint(group, tmp_path):
    pytest.importorskip("transformers")

    def run(made):
        import torch.distributed.checkpoint as dcp

        saved = made.apply(build("llama")).state_dict()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "TypedStorage")  # torch 2.10 warns of its own code
            dcp.save(saved, checkpoint_id=tmp_path)
        with torch.device("meta"):
            empty = build("llama")
        model = made.apply(empty)
        assert all(one.to_local().isnan().all() for one in model.parameters())
        assert sum(one.to_local().untyped_storage().nbytes() for one in model.parameters()) == (
            made.parameter_bytes
        )
        dcp.load(model.state_dict(), checkpoint_id=tmp_path)
        return whole(call(model, batch_for("llama"))[1])

    made = plan(model := build("llama"), batch_for("llama"), 2, SLOW)
    for result in group(2).run(run, made):
        torch.testing.assert_close(result, call(model, batch_for("llama"))[1])


def test_a_buffer_that_no_checkpoint_fills_is_named(group):
    def run():
        with torch.device("meta"):
            model = Lambda(lambda self, x: self.net(x) * self.scale, net=mlp())
            model.register_buffer("scale", torch.ones(8), persistent=False)
        plan(model, batch_for("mlp"), 2).apply(model)(*batch_for("mlp"))

    assert all("scale is still on the meta device" in str(x) for x in group(2).attempt(run))


def test_ranks_with_their_own_seeds_follow_rank_zero_and_keep_them(group):
    def run(cut=True):
        torch.manual_seed(PartialState().process_index if cut else 0)
        model = nn.Sequential(mlp(), nn.Dropout())
        model = plan(model, batch_for("mlp"), 2, SLOW).apply(model) if cut else model
        return whole(model(*batch_for("mlp"))), torch.rand(4)

    (first, drawn_first), (second, drawn_second) = group(2).run(run)
    torch.testing.assert_close((first, drawn_first), run(cut=False))
    assert torch.equal(first, second)
    assert not torch.equal(drawn_first, drawn_second)


def test_dropout_as_on_a_gpu_draws_another_mask_for_each_part_and_step(group):
    def run():
        model, ones = nn.Dropout(), torch.ones(2, 4095)
        model = plan(model, (ones,), 2, SLOW).apply(model)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(_randomness, "draws_full_masks", lambda _: False)
            return torch.cat([model(ones), model(ones)])

    first, second = group(2).run(run)
    assert torch.equal(first, second)
    assert len(first.unique(dim=0)) == 4


def test_the_trainer_gives_the_results_of_one_process(group, no_state):
    def run(cut=True):
        model = network()
        model = plan(model, (torch.ones(4, 4),), 2, SLOW).apply(model) if cut else model
        proxy = proxy_for(model, optimizer="adamw", max_grad_norm=0.5)
        history = proxy.train(loader(), 2, loader(), grad_acc=2, watch=True)
        return weights(model), history, proxy.predict(loader())

    for result in group(2).run(run):
        torch.testing.assert_close(result, run(cut=False), atol=1e-5, rtol=1e-4)


def test_watch_finds_the_operation_on_every_rank(group):
    def run():
        model = Lambda(lambda self, x: self.net(x).sqrt(), net=nn.Sequential(mlp(), nn.Dropout()))
        model = plan(model, batch_for("mlp"), 2, SLOW).apply(model)
        optimizer = torch.optim.Adam(model.parameters())
        with watch(model, optimizer, out=None):
            model(*batch_for("mlp")).sum().backward()
            optimizer.step()

    for error in group(2).attempt(run):
        assert isinstance(error, NonFiniteError), error.trace
        assert error.incident.op == "aten.sqrt.default"


def test_autocast_and_a_frozen_layer_are_followed(group):
    def run(cut=True):
        model = sharded("mlp") if cut else build("mlp")
        model(*batch_for("mlp"))
        model[0].requires_grad_(False)
        with torch.autocast("cpu", torch.bfloat16):
            loss, output = call(model, batch_for("mlp"))
        loss.backward()
        return whole(output), model[0].weight.grad, whole(model[2].weight.grad)

    for result in group(2).run(run):
        torch.testing.assert_close(result, run(cut=False), atol=0.02, rtol=0.02)


def test_a_deep_copy_has_weights_of_its_own(group):
    def run():
        model = sharded("mlp")
        twin = copy.deepcopy(model)
        for parameter in twin.parameters():
            nn.init.zeros_(parameter)
        return [bool(one(*batch_for("mlp")).any()) for one in (model, twin)]

    assert group(2).run(run) == [[True, False]] * 2


def test_a_buffer_that_the_model_replaces_is_never_left_stale(group):
    def forward(self, x):
        self.total = self.total + x.mean()
        return self.net(x) + self.total

    def run(cut=True):
        model = Lambda(forward, net=build("mlp"))
        model.register_buffer("total", torch.zeros(()))
        model = plan(model, batch_for("mlp"), 2, SLOW).apply(model) if cut else model
        return [whole(model(*batch_for("mlp"))) for _ in range(3)], model.total

    for result in group(2).run(run):
        torch.testing.assert_close(result, run(cut=False))


def test_unshard_gives_a_model_that_saves_and_generates(group, tmp_path):
    transformers = pytest.importorskip("transformers")

    def run(cut=True):
        model = sharded("gpt2").eval() if cut else build("gpt2").eval()
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        call(model, batch_for("gpt2"))[0].backward()
        optimizer.step()
        plain = unshard(model) if cut else model
        optimizer.step() if cut else None  # The copy has weights of its own.
        assert plain.lm_head.weight is plain.transformer.wte.weight
        if cut and dist.get_rank() == 0:
            plain.save_pretrained(tmp_path)
        prompt = batch_for("gpt2")["input_ids"][:1]
        return weights(plain), plain.generate(prompt, max_new_tokens=4, pad_token_id=0)

    expected = run(cut=False)
    torch.testing.assert_close(group(2).run(run), [expected] * 2)
    loaded = transformers.GPT2LMHeadModel.from_pretrained(tmp_path)
    torch.testing.assert_close(weights(loaded), expected[0])
    with pytest.raises(ValueError, match="not sharded by a plan"):
        unshard(loaded)


def test_what_a_sharded_model_cannot_do_says_what_to_do(tmp_path):
    transformers = pytest.importorskip("transformers")

    def run():
        model, batch = sharded("gpt2"), batch_for("gpt2")
        arguments = transformers.TrainingArguments(str(tmp_path), use_cpu=True, report_to=[])
        rows = [{"input_ids": row, "labels": row} for row in batch["input_ids"]]
        for attempt in (
            lambda: model.generate(batch["input_ids"]),
            lambda: model.save_pretrained(tmp_path),
            lambda: transformers.Trainer(model, arguments, train_dataset=rows).train(),
            lambda: nn.parallel.DistributedDataParallel(model),
        ):
            with pytest.raises(RuntimeError, match=r"pystate.parallel.unshard\(model\)"):
                attempt()
        return list(tmp_path.iterdir())

    with started(2) as ranks:
        assert ranks.run(run, seconds=120) == [[], []]


def test_losing_activation_checkpointing_warns(group):
    def forward(self, x):
        return torch.utils.checkpoint.checkpoint(self.net, x, use_reentrant=False)

    with pytest.warns(UserWarning, match="activation checkpointing"):
        plan(Lambda(forward, net=mlp()), batch_for("mlp"), 2)

    def run():
        made, model = plan(build("llama"), batch_for("llama"), 2), build("llama")
        model.gradient_checkpointing_enable()
        with pytest.warns(UserWarning, match="activation checkpointing"):
            made.apply(model)

    pytest.importorskip("transformers")
    group(2).run(run)


def test_all_ranks_measure_the_same_cluster(group, no_state):
    first, second = group(2).run(Cluster.measure)
    assert first == second
    assert first.compute < Cluster().compute
    assert first.latency != Cluster().latency
    with pytest.warns(UserWarning, match="not measured"):
        assert Cluster.measure().latency == Cluster().latency


def test_ranks_that_disagree_all_get_an_error(group):
    def other_batches():
        sharded("mlp")(*batch_for("mlp", seed=dist.get_rank()))

    def other_plans():
        cluster = SLOW if PartialState().process_index else None
        plan(mlp(), batch_for("mlp"), 2, cluster).apply(mlp())

    def too_few():
        plan(mlp(), batch_for("mlp"), 4).apply(mlp())

    for function, message in [
        (other_batches, "ranks [1] called the sharded model with another batch"),
        (other_plans, "ranks [1] have another plan"),
        (too_few, "for 4 devices, but this run has 2 ranks"),
    ]:
        for error in group(2).attempt(function):
            assert message in str(error)
