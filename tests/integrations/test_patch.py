import numpy as np
import pytest
import torch

import pystate
from pystate import patch_transformers

transformers = pytest.importorskip("transformers")
trainer_module = pytest.importorskip("transformers.trainer")
pytestmark = pytest.mark.usefixtures("no_state")

from tests.tagging import make_trainer  # noqa: E402


def in_use():
    return trainer_module.EvalLoopContainer, trainer_module.DebugUnderflowOverflow


OURS, THEIRS = (pystate.EvalLoopContainer, pystate.DebugUnderflowOverflow), in_use()


@pytest.mark.parametrize(
    "arguments",
    [
        {"include_for_metrics": ["inputs", "loss"]},
        {"eval_accumulation_steps": 2},
        {"eval_do_concat_batches": False},
        {"bf16_full_eval": True},
    ],
)
def test_evaluate_and_predict_give_identical_results(tmp_path, arguments):
    trainer = make_trainer(tmp_path, 7, **arguments)

    def results():
        seen = []
        trainer.compute_metrics = lambda prediction: seen.append(tuple(prediction)) or {}
        output = trainer.predict(trainer.eval_dataset)
        return output[:2], output.metrics["test_loss"], trainer.evaluate()["eval_loss"], seen

    expected = results()
    with patch_transformers():
        assert in_use() == OURS
        torch.testing.assert_close(results(), expected, rtol=0, atol=0)
    assert np.shape(expected[0][0][0])[-1] == 5


def test_the_debug_flag_still_reports(tmp_path, capsys):
    trainer = make_trainer(tmp_path, 2, debug="underflow_overflow", max_steps=1)
    trainer.model.classifier.weight.data[0, 0] = torch.inf
    with patch_transformers(), pytest.raises(ValueError, match="inf/nan detected") as caught:
        trainer.train()
    assert "pystate" in str(caught.traceback[-1].path)
    assert "classifier Linear" in capsys.readouterr().out


def test_a_cache_among_the_outputs_is_named(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 8}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_attention_heads=2, **sizes))
    arguments = transformers.TrainingArguments(str(tmp_path), report_to=[], use_cpu=True)
    trainer = transformers.Trainer(model, arguments, compute_metrics=lambda _: {})
    model.config.use_cache, model.config.keys_to_ignore_at_inference = True, []
    rows = [{"input_ids": torch.arange(6), "labels": torch.arange(6)}] * 4
    with patch_transformers():
        with pytest.raises(TypeError, match=r"a DynamicCache.*use_cache=False"):
            trainer.evaluate(rows)
        assert "eval_loss" in trainer.evaluate(rows, ignore_keys=["past_key_values", "cache"])
    assert not hasattr(transformers.Trainer.evaluation_loop, "__wrapped__")


def test_it_is_idempotent_and_can_be_undone():
    outer = patch_transformers()
    with patch_transformers():
        pass
    assert (in_use(), outer.active) == (OURS, True)
    patch_transformers().undo()
    assert (in_use(), outer.active) == (THEIRS, False)
    outer.undo()
    assert in_use() == THEIRS


@pytest.mark.parametrize(
    ("target", "value", "reason"),
    [
        ("transformers.__version__", "6.0.0", "major versions"),
        ("transformers.trainer.EvalLoopContainer", None, "does not use"),
        ("transformers.trainer.EvalLoopContainer.__init__", lambda self, new: None, "other arg"),
        ("transformers.trainer.EvalLoopContainer.flush", print, "also has flush"),
    ],
)
def test_an_unknown_transformers_is_left_alone(monkeypatch, target, value, reason):
    monkeypatch.setattr(target, value, raising=False)
    before = in_use()
    with pytest.warns(UserWarning, match=f"changed nothing.*{reason}"):
        assert not patch_transformers().active
    assert in_use() == before
